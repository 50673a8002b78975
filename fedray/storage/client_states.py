"""Recent clients' states stay in memory. The rest lie in write-once files, which checkpoints share."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from fedray.base import files
from fedray.base.vectors import Vector

MEMORY_BYTES = 512 * 2**20
PATTERN = "clients-*.f32"


class Place(NamedTuple):
    """A file has raw float32 states, and is named by its checksum. A state is some of its entries."""

    file: str
    start: int
    length: int


@dataclass
class Index:
    places: dict[int, Place] = field(default_factory=dict)
    """A client's state is listed under its number, and what it was at the mark under `~number`."""
    changed: set[int] | None = None
    """These clients' states have changed since the mark, if one has been set."""

    @property
    def files(self) -> set[str]:
        return {place.file for place in self.places.values()}


class ClientStates:
    """A mark keeps every state as it was in the best round. Nothing is copied for that: old states just stay."""

    def __init__(self, folder: Path, index: Index) -> None:
        self.folder = folder
        self.index = index
        self.recent: dict[int, Vector] = {}
        self.recent_bytes = 0

    def get(self, client: int) -> Vector | None:
        if client in self.recent or client not in self.index.places:
            return self.recent.get(client)
        place = self.index.places[client]
        return np.fromfile(self.folder / place.file, np.float32, place.length, offset=4 * place.start)

    def at_mark(self, client: int) -> Vector | None:
        return self.get(~client if client in (self.index.changed or ()) else client)

    def put(self, client: int, state: Vector) -> None:
        changed = self.index.changed
        if changed is not None and client not in changed:
            changed.add(client)
            if client in self.recent:
                self.recent[~client] = self.recent.pop(client)
            if client in self.index.places:
                self.index.places[~client] = self.index.places.pop(client)
        self._drop(client)
        self.recent[client] = state
        self.recent_bytes += state.nbytes
        if self.recent_bytes > MEMORY_BYTES:
            self._write(self._unwritten())
            self.recent.clear()
            self.recent_bytes = 0

    def mark(self) -> None:
        for client in self.index.changed or ():
            self._drop(~client)
        self.index.changed = set()

    def flush(self) -> Index:
        """Put every state on disk. Files that are mostly outdated hand over what is left in them."""
        live_bytes = Counter[str]()
        for place in self.index.places.values():
            live_bytes[place.file] += 4 * place.length
        sparse = {name for name, live in live_bytes.items() if 4 * live < (self.folder / name).stat().st_size}
        self._write(self._unwritten() + [key for key, place in self.index.places.items() if place.file in sparse])
        return self.index

    def _drop(self, key: int) -> None:
        self.index.places.pop(key, None)
        if key in self.recent:
            self.recent_bytes -= self.recent.pop(key).nbytes

    def _unwritten(self) -> list[int]:
        return [key for key in self.recent if key not in self.index.places]

    def _write(self, keys: list[int]) -> None:
        if not keys:
            return
        digest = xxhash.xxh3_64()
        unnamed = self.folder / "clients-unnamed.f32"
        spans = {}
        with files.replacing(unnamed) as partial, partial.open("wb") as file:
            for key in keys:
                state = self.get(key)
                assert state is not None
                spans[key] = (file.tell() // 4, state.size)
                digest.update(state.data)
                file.write(state.data)
        name = unnamed.replace(self.folder / f"clients-{digest.hexdigest()}.f32").name
        self.index.places.update({key: Place(name, *span) for key, span in spans.items()})
