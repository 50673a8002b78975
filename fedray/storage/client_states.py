"""Recent clients' states stay in memory. The rest lie in write-once files, which checkpoints share."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash

from fedray.base import files
from fedray.base.vectors import Vector

MEMORY_BYTES = 512 * 2**20
PATTERN = "clients-*.f32"


@dataclass
class Index:
    """This says where each client's state lies. A file has raw float32 states, and is named by its checksum."""

    shape: tuple[int, ...] = ()
    places: dict[int, tuple[str, int]] = field(default_factory=dict)

    @property
    def files(self) -> set[str]:
        return {name for name, _ in self.places.values()}


class ClientStates:
    def __init__(self, folder: Path, index: Index) -> None:
        self.folder = folder
        self.index = index
        self.recent: dict[int, Vector] = {}

    def get(self, client: int) -> Vector | None:
        if client in self.recent or client not in self.index.places:
            return self.recent.get(client)
        name, row = self.index.places[client]
        count = self._bytes // 4
        return np.fromfile(self.folder / name, np.float32, count, offset=row * self._bytes).reshape(self.index.shape)

    def put(self, client: int, state: Vector) -> None:
        self.index.shape = state.shape
        self.index.places.pop(client, None)
        self.recent[client] = state
        if len(self.recent) * self._bytes > MEMORY_BYTES:
            self._write(self._unwritten())
            self.recent.clear()

    def flush(self) -> Index:
        """Put every state on disk. Files that are mostly outdated hand over what is left in them."""
        live = Counter(name for name, _ in self.index.places.values())
        sparse = {name for name, count in live.items() if 4 * count * self._bytes < (self.folder / name).stat().st_size}
        self._write(self._unwritten() + [client for client, (name, _) in self.index.places.items() if name in sparse])
        return self.index

    @property
    def _bytes(self) -> int:
        return 4 * math.prod(self.index.shape)

    def _unwritten(self) -> list[int]:
        return [client for client in self.recent if client not in self.index.places]

    def _write(self, clients: list[int]) -> None:
        if not clients:
            return
        digest = xxhash.xxh3_64()
        unnamed = self.folder / "clients-unnamed.f32"
        with files.replacing(unnamed) as partial, partial.open("wb") as file:
            for client in clients:
                state = self.get(client)
                assert state is not None
                digest.update(state.data)
                file.write(state.data)
        name = unnamed.replace(self.folder / f"clients-{digest.hexdigest()}.f32").name
        self.index.places.update({client: (name, row) for row, client in enumerate(clients)})
