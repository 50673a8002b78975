"""Memory that the server shares with the client actors on its own machine.

Ray's store takes milliseconds for each large object, and cannot keep one client's state without the whole reply that
it came in. Here each large array has a slot of its own and travels as that slot's place. Only the server hands slots
out, and one is free again when the last array in it is gone.
"""

import contextlib
import functools
import math
import mmap
import os
import pickle
import secrets
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

SMALLEST_BYTES = 2**13
"""A smaller array stays in its pickle."""
_TOUCHED_AT_A_TIME = 2**17


class Block(NamedTuple):
    """A file that lies in memory and has no path but one under /proc. It goes with the last process that holds it."""

    path: str
    name: str

    def reachable(self) -> bool:
        with contextlib.suppress(OSError), self.open():
            return True
        return False

    def open(self) -> mmap.mmap:
        """Elsewhere, or once the server is gone, the path leads to nothing or to something else."""
        if self.name not in os.path.realpath(self.path):
            raise FileNotFoundError(f"The server's memory, {self.path}, is not on this machine.")
        with Path(self.path).open("r+b") as file:
            return mmap.mmap(file.fileno(), 0)


def _new_block(length: int) -> tuple[Block, int]:
    descriptor = os.memfd_create(name := f"fedray-{secrets.token_hex(16)}")
    os.ftruncate(descriptor, length)
    return Block(f"/proc/{os.getpid()}/fd/{descriptor}", name), descriptor


@functools.cache
def beacon() -> Block | None:
    """An actor that can reach this can reach all of this process's blocks. Only Linux has them."""
    return _new_block(1)[0] if hasattr(os, "memfd_create") else None


class Place(NamedTuple):
    block: Block
    offset: int
    length: int


_slots = weakref.WeakValueDictionary[Place, np.ndarray]()
"""Those that this process has handed out."""
mapped = functools.cache(Block.open)
"""For an actor, which clears it between runs."""


def _slot(place: Place) -> np.ndarray:
    own = _slots.get(place)
    return np.frombuffer(mapped(place.block), np.uint8, place.length, place.offset) if own is None else own


@dataclass(frozen=True)
class Parcel:
    """A pickle whose large arrays lie apart. Ray delivers it as the value itself, with those read-only."""

    pickled: bytes
    parts: list[Place | np.ndarray]

    @classmethod
    def of(cls, value: Any, stow: Callable[[np.ndarray], Place | np.ndarray]) -> "Parcel":
        parts = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if large := len(raw := buffer.raw()) >= SMALLEST_BYTES:
                parts.append(stow(np.frombuffer(raw, np.uint8)))
            return not large

        return cls(pickle.dumps(value, 5, buffer_callback=stays_inside), parts)

    def __reduce__(self) -> tuple:
        return _unpacked, (self.pickled, self.parts)


def _unpacked(pickled: bytes, parts: list[Place | np.ndarray]) -> Any:
    arrays = (_slot(part) if isinstance(part, Place) else part for part in parts)
    return pickle.loads(pickled, buffers=[array.data.toreadonly() for array in arrays])


class Rooms:
    """An actor's side: the slots that it was given for one result. An array that finds none goes through Ray."""

    def __init__(self, places: list[Place]) -> None:
        self.free = defaultdict[int, list[Place]](list)
        for place in reversed(places):
            self.free[place.length].append(place)
        self.used: dict[tuple[int, int], Place] = {}
        """By address and length."""

    def empty(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        """As NumPy's, for an array of the result that then need not be copied."""
        if not (free := self.free[math.prod(shape) * np.dtype(dtype).itemsize]):
            return np.empty(shape, dtype)
        slot = _slot(place := free.pop())
        self.used[slot.ctypes.data, len(slot)] = place
        return slot.view(dtype).reshape(shape)

    def reply(self, value: Any) -> Parcel:
        def stow(content: np.ndarray) -> Place | np.ndarray:
            place = self.used.get((content.ctypes.data, len(content)))
            if place is None and (free := self.free[len(content)]):
                _slot(place := free.pop())[:] = content
            return place or content

        return Parcel.of(value, stow)


class Arena:
    """The server's side, for one run. It grows by a quarter when it is full, and never shrinks."""

    def __init__(self) -> None:
        self.maps: dict[Block, mmap.mmap] = {}
        self.free, self.counts = defaultdict[int, list[Place]](list), Counter[int]()
        self.taken: dict[int, Place] = {}
        """By address."""
        self.untouched: dict[int, np.ndarray] = {}
        """For each length, the rest of its newest block."""

    def holds(self, array: np.ndarray) -> bool:
        return array.ctypes.data in self.taken

    def take(self, length: int, held: list[np.ndarray]) -> Place:
        """A slot that stays taken for as long as `held` lives."""
        if not (free := self.free[length]):
            count, stride = 1 + self.counts[length] // 4, -(-length // 64) * 64
            block = self._block(count * stride)
            self.untouched[length] = np.frombuffer(self.maps[block], np.uint8)
            free += [Place(block, index * stride, length) for index in reversed(range(count))]
            self.counts[length] += count
        place = free.pop()
        _slots[place] = slot = np.frombuffer(self.maps[place.block], np.uint8, length, place.offset)
        self.taken[address := slot.ctypes.data] = place
        weakref.finalize(slot, lambda: free.append(self.taken.pop(address))).atexit = False
        held.append(slot)
        return place

    def send(self, value: Any, held: list[np.ndarray]) -> Parcel:
        """Arrays that are not yet in the arena are copied in."""

        def stow(content: np.ndarray) -> Place:
            if (place := self.taken.get(content.ctypes.data)) and place.length == len(content):
                held.append(content)
            else:
                _slots[place := self.take(len(content), held)][:] = content
            return place

        return Parcel.of(value, stow)

    def copy(self, value: Any) -> Any:
        """An equal value that can be sent any number of times without another copy."""
        held: list[np.ndarray] = []
        return _unpacked(**vars(self.send(value, held)))

    def touch_ahead(self) -> bool:
        """Have a few pages made that will soon be needed, if any are left. In a virtual machine that can be slow."""
        for length, rest in self.untouched.items():
            if len(rest):
                rest[-_TOUCHED_AT_A_TIME :: mmap.PAGESIZE].max()
                self.untouched[length] = rest[:-_TOUCHED_AT_A_TIME]
                return True
        return False

    def _block(self, length: int) -> Block:
        block, descriptor = _new_block(length)
        weakref.finalize(self, os.close, descriptor)
        self.maps[block] = mmap.mmap(descriptor, length)
        return block
