"""The arena is memory that the server shares with the client actors on its own machine.

Ray's object store takes milliseconds for each large object, and it cannot keep one client's state without the whole
reply that the state came in. In the arena each large array has a slot of its own, and only the slot's place is sent.
Only the server hands out slots. A slot is free again when the last array that views it is gone.
"""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import pickle
import secrets
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

SMALLEST_BYTES = 2**13
"""A smaller array stays inside its pickle."""
_BYTES_TOUCHED_AT_A_TIME = 2**17
_CACHE_LINE_BYTES = 64
_CLOSE_ON_EXEC = 1


class Block(NamedTuple):
    """A block is a file in memory, whose only path is under /proc. It is freed with the last process that holds it."""

    path: str
    name: str
    """This random name tells the block from any other file that has the same path."""

    def reachable(self) -> bool:
        with contextlib.suppress(OSError), self.open():
            return True
        return False

    def open(self) -> mmap.mmap:
        # On another machine, or once the server is gone, the path leads to nothing or to another file.
        if self.name not in os.path.realpath(self.path):
            raise FileNotFoundError(f"The server's memory, {self.path}, is not on this machine.")
        with Path(self.path).open("r+b") as file:
            return mmap.mmap(file.fileno(), 0)


def _create_block(length: int) -> tuple[Block, int]:
    """Return a new block, and the file descriptor that keeps it."""
    name = f"fedray-{secrets.token_hex(16)}"
    # Pythons that are built for old systems, as conda's and uv's are, lack `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(descriptor, length)
    return Block(f"/proc/{os.getpid()}/fd/{descriptor}", name), descriptor


@functools.cache
def beacon() -> Block | None:
    """Return a tiny block. An actor that can reach it can reach all of this process's blocks. Only Linux has blocks."""
    if sys.platform != "linux":
        return None
    block, _ = _create_block(1)
    return block


class Place(NamedTuple):
    """This says where a slot lies, in bytes."""

    block: Block
    offset: int
    length: int


_own_slots = weakref.WeakValueDictionary[Place, np.ndarray]()
"""This process has handed out these slots. A view of one must be made from the array here, which keeps it taken."""
mapped = functools.cache(Block.open)
"""An actor maps each block once, and clears this cache between runs."""


def _slot_at(place: Place) -> np.ndarray:
    """Return the bytes of a slot."""
    own = _own_slots.get(place)
    if own is not None:
        return own
    return np.frombuffer(mapped(place.block), np.uint8, place.length, place.offset)


@dataclass(frozen=True)
class Parcel:
    """A parcel is a pickled value whose large arrays are kept outside the pickle.

    When Ray unpickles a parcel, the receiver gets the value itself, in which those arrays are read-only.
    """

    pickled: bytes
    buffers: list[Place | np.ndarray]

    @classmethod
    def of(cls, value: Any, store: Callable[[np.ndarray], Place | np.ndarray]) -> "Parcel":
        """Pickle a value. `store` gets the bytes of each large array, and returns their place or the bytes again."""
        buffers = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if len(raw) < SMALLEST_BYTES:
                return True
            buffers.append(store(np.frombuffer(raw, np.uint8)))
            return False

        return cls(pickle.dumps(value, protocol=5, buffer_callback=stays_inside), buffers)

    def __reduce__(self) -> tuple:
        return _unpack, (self.pickled, self.buffers)


def _unpack(pickled: bytes, buffers: list[Place | np.ndarray]) -> Any:
    arrays = (_slot_at(buffer) if isinstance(buffer, Place) else buffer for buffer in buffers)
    return pickle.loads(pickled, buffers=[array.data.toreadonly() for array in arrays])


class ReplySlots:
    """These are the slots that an actor was given for one reply. An array that finds no slot goes through Ray."""

    def __init__(self, places: list[Place]) -> None:
        self._free_by_length = defaultdict[int, list[Place]](list)
        for place in reversed(places):
            self._free_by_length[place.length].append(place)
        self._used_by_address_and_length: dict[tuple[int, int], Place] = {}

    def empty(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        """Return an array as `np.empty` does, but in a slot if one fits, so that the reply need not copy it."""
        free = self._free_by_length[math.prod(shape) * np.dtype(dtype).itemsize]
        if not free:
            return np.empty(shape, dtype)
        place = free.pop()
        slot = _slot_at(place)
        self._used_by_address_and_length[slot.ctypes.data, len(slot)] = place
        return slot.view(dtype).reshape(shape)

    def reply(self, value: Any) -> Parcel:
        """Pack a value for the server. Its large arrays are copied into the free slots, unless they are in one."""

        def store(content: np.ndarray) -> Place | np.ndarray:
            if place := self._used_by_address_and_length.get((content.ctypes.data, len(content))):
                return place
            free = self._free_by_length[len(content)]
            if not free:
                return content
            place = free.pop()
            _slot_at(place)[:] = content
            return place

        return Parcel.of(value, store)


class Arena:
    """The server has an arena for each run. When the slots of one length run out, a quarter more are made.

    The arena never shrinks. Its methods append each slot that they use to a list, `held`. The slot stays taken for as
    long as that list, or any other view of the slot, holds it.
    """

    def __init__(self) -> None:
        self.slot_counts = Counter[int]()
        """So many slots of each length have been made."""
        self._maps: dict[Block, mmap.mmap] = {}
        self._free_by_length = defaultdict[int, list[Place]](list)
        self._taken_by_address: dict[int, Place] = {}
        self._untouched_by_length: dict[int, np.ndarray] = {}
        """`touch_ahead` has yet to visit this part of the newest block for each length."""

    def holds(self, array: np.ndarray) -> bool:
        """Return whether an array begins a slot."""
        return array.ctypes.data in self._taken_by_address

    def take(self, length: int, held: list[np.ndarray]) -> Place:
        """Take a free slot of `length` bytes."""
        free = self._free_by_length[length]
        if not free:
            free += reversed(self._create_slots(length))
        place = free.pop()
        slot = np.frombuffer(self._maps[place.block], np.uint8, length, place.offset)
        address = slot.ctypes.data
        _own_slots[place] = slot
        self._taken_by_address[address] = place
        weakref.finalize(slot, lambda: free.append(self._taken_by_address.pop(address))).atexit = False
        held.append(slot)
        return place

    def send(self, value: Any, held: list[np.ndarray]) -> Parcel:
        """Pack a value for an actor. Its large arrays are copied into the arena, unless they are there already."""

        def store(content: np.ndarray) -> Place:
            place = self._taken_by_address.get(content.ctypes.data)
            if place and place.length == len(content):
                held.append(content)
                return place
            place = self.take(len(content), held)
            _own_slots[place][:] = content
            return place

        return Parcel.of(value, store)

    def copy(self, value: Any) -> Any:
        """Return an equal value whose large arrays lie in the arena, so that sending it copies none of them."""
        held: list[np.ndarray] = []
        parcel = self.send(value, held)
        return _unpack(parcel.pickled, parcel.buffers)

    def touch_ahead(self) -> bool:
        """Read a few pages that no slot has used yet, and return whether there were any.

        The system allocates a page at its first use, which can be slow in a virtual machine.
        """
        for length, untouched in self._untouched_by_length.items():
            if len(untouched) > 0:
                untouched[-_BYTES_TOUCHED_AT_A_TIME :: mmap.PAGESIZE].max()
                self._untouched_by_length[length] = untouched[:-_BYTES_TOUCHED_AT_A_TIME]
                return True
        return False

    def _create_slots(self, length: int) -> list[Place]:
        count = 1 + self.slot_counts[length] // 4
        stride = -(-length // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
        block, descriptor = _create_block(count * stride)
        weakref.finalize(self, os.close, descriptor)
        self._maps[block] = mmap.mmap(descriptor, count * stride)
        self._untouched_by_length[length] = np.frombuffer(self._maps[block], np.uint8)
        self.slot_counts[length] += count
        return [Place(block, index * stride, length) for index in range(count)]
