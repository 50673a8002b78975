"""Checkpoints are atomic and checksummed, and use no pickle.

Each is one safetensors file of vectors, whose `state` entry is JSON that refers to them by name.
"""

import hashlib
import json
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
from fedray.storage import client_states, migrations
from fedray.storage.client_states import ClientStates, Index
from fedray.storage.folder import FORMAT
from fedray.storage.state import State

LEAST_SECONDS = 5.0
COST_RATIO = 60
_PATTERN = "round-*.safetensors"


@dataclass
class _Saved:
    state: State
    clients: Index
    format: int = FORMAT


class Checkpoints:
    """The newest two are kept. A run is deterministic, so rounds after the last one are simply played again."""

    def __init__(self, folder: Path, seconds: float | None) -> None:
        self.folder = folder
        self.seconds = seconds
        self.kept: set[str] = set()
        """These are the newest checkpoint's own file, and the client files that it needs."""
        self.round = 0
        self.next_time = self._next_time(0)

    @property
    def due(self) -> bool:
        return time.monotonic() >= self.next_time

    def load(self, warn: Callable[[str], None]) -> tuple[State | None, ClientStates]:
        for path in sorted(self.folder.glob(_PATTERN), reverse=True):
            if saved := self._read(path):
                self.kept = {path.name, *saved.clients.files}
                self.round = saved.state.clock.round
                return saved.state, ClientStates(self.folder, saved.clients)
            warn(f"The checkpoint {path.name} is damaged. Going back to the one before it, or else to the start.")
        return None, ClientStates(self.folder, Index())

    def _read(self, path: Path) -> _Saved | None:
        """Give None if the checkpoint, or a file that it needs, is damaged."""
        if not _is_whole(path):
            return None
        vectors = safetensors.numpy.load_file(path)
        tree = json.loads(vectors["state"].tobytes())
        migrations.checkpoint(tree, vectors)
        saved = _adapter().validate_python(tree, context=vectors)
        logs = {self.folder.parent / name: size for name, size in saved.state.log_sizes.items()}
        logs_are_whole = all(log.exists() and log.stat().st_size >= size for log, size in logs.items())
        return saved if logs_are_whole and all(_is_whole(self.folder / name) for name in saved.clients.files) else None

    def save(self, state: State, clients: ClientStates) -> None:
        if state.clock.round == self.round:
            return
        began = time.monotonic()
        saved = _Saved(state, clients.flush())
        arrays: dict[int, Any] = {}
        text = _adapter().dump_json(saved, context=arrays)
        vectors = {name: np.ascontiguousarray(array) for name, array in arrays.values()}
        content = safetensors.numpy.save({"state": np.frombuffer(text, np.uint8), **vectors})
        name = f"round-{state.clock.round:08}-{xxhash.xxh3_64_hexdigest(content)}.safetensors"
        files.write(self.folder / name, content)
        files.sync(self.folder)
        previous = self.kept
        self.kept = {name, *saved.clients.files}
        self.round = state.clock.round
        for pattern in (_PATTERN, client_states.PATTERN, ".*.partial"):
            for path in self.folder.glob(pattern):
                if path.name not in previous and path.name not in self.kept:
                    path.unlink()
        self.next_time = self._next_time(time.monotonic() - began)

    def _next_time(self, cost: float) -> float:
        wait = max(LEAST_SECONDS, COST_RATIO * cost) if self.seconds is None else self.seconds
        return time.monotonic() + wait


@cache
def _adapter() -> TypeAdapter[_Saved]:
    return TypeAdapter(_Saved)


def _is_whole(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return path.stem.endswith(hashlib.file_digest(file, xxhash.xxh3_64).hexdigest())  # type: ignore[arg-type]
