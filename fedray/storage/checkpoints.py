"""Checkpoints: atomic, checksummed, and without pickle.

Each is one safetensors file of vectors, whose `state` entry is JSON that refers to them by name.
"""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash
from pydantic import TypeAdapter

from fedray.base import files
from fedray.storage import client_states
from fedray.storage.client_states import ClientStates, Index
from fedray.storage.state import State

LEAST_SECONDS, COST_RATIO = 5.0, 60
_PATTERN = "round-*.safetensors"


@dataclass
class _Saved:
    state: State
    clients: Index


class Checkpoints:
    """Keeps the newest two. A run is deterministic, so rounds after the last one are simply played again."""

    def __init__(self, folder: Path, seconds: float | None) -> None:
        self.folder, self.seconds = folder, seconds
        self.kept: set[str] = set()
        """The newest checkpoint's own file, and the client files that it needs."""
        self.round = 0
        self._schedule(0)

    @property
    def due(self) -> bool:
        return time.monotonic() >= self.next_time

    def load(self, warn: Callable[[str], None]) -> tuple[State | None, ClientStates]:
        for path in sorted(self.folder.glob(_PATTERN), reverse=True):
            if _is_whole(path):
                vectors = safetensors.numpy.load_file(path)
                saved = _adapter().validate_json(vectors["state"].tobytes(), context=vectors)
                logs = {self.folder.parent / name: size for name, size in saved.state.log_sizes.items()}
                if all(_is_whole(self.folder / name) for name in saved.clients.files) and all(
                    log.exists() and log.stat().st_size >= size for log, size in logs.items()
                ):
                    self.kept, self.round = {path.name, *saved.clients.files}, saved.state.clock.round
                    return saved.state, ClientStates(self.folder, saved.clients)
            warn(f"The checkpoint {path.name} is damaged. Going back to the one before it, or else to the start.")
        return None, ClientStates(self.folder, Index())

    def save(self, state: State, clients: ClientStates) -> None:
        if state.clock.round == self.round:
            return
        began, arrays = time.monotonic(), dict[int, Any]()
        saved = _Saved(state, clients.flush())
        text = _adapter().dump_json(saved, context=arrays)
        vectors = {name: np.ascontiguousarray(array) for name, array in arrays.values()}
        content = safetensors.numpy.save({"state": np.frombuffer(text, np.uint8), **vectors})
        name = f"round-{state.clock.round:08}-{xxhash.xxh3_64_hexdigest(content)}.safetensors"
        files.write(self.folder / name, content)
        files.sync(self.folder)
        previous, self.kept, self.round = self.kept, {name, *saved.clients.files}, state.clock.round
        for pattern in (_PATTERN, client_states.PATTERN, ".*.partial"):
            for path in self.folder.glob(pattern):
                if path.name not in previous and path.name not in self.kept:
                    path.unlink()
        self._schedule(time.monotonic() - began)

    def _schedule(self, cost: float) -> None:
        wait = max(LEAST_SECONDS, COST_RATIO * cost) if self.seconds is None else self.seconds
        self.next_time = time.monotonic() + wait


@cache
def _adapter() -> TypeAdapter[_Saved]:
    return TypeAdapter(_Saved)


def _is_whole(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return path.stem.endswith(hashlib.file_digest(file, xxhash.xxh3_64).hexdigest())  # type: ignore[arg-type]
