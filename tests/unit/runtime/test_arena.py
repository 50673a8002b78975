"""These test the memory that the server shares with its actors, without Ray."""

import gc
import multiprocessing
import pickle
import random
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from fedray.runtime.arena import SMALLEST_BYTES, Arena, ReplySlots, beacon

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the arena")
ENTRIES = SMALLEST_BYTES // 4


def delivered(parcel):
    """Return what the receiver of a parcel gets."""
    return pickle.loads(pickle.dumps(parcel))


def doubled(places, arrays):
    """Reply as an actor does. The first two results ask for slots, and the rest are ordinary arrays."""
    assert not any(array.flags.writeable for array in arrays[:3])
    rooms = ReplySlots(places)
    first, second = (np.multiply(array, 2, out=rooms.empty(array.shape, np.float32)) for array in arrays[:2])
    return rooms.reply([first, second, *(2 * array for array in arrays[2:])])


def test_another_process_reads_and_writes_in_place_and_sends_what_has_no_room():
    arena = Arena()
    held = []
    arrays = [np.arange(size, dtype=np.float32) for size in (ENTRIES, ENTRIES, ENTRIES + 1, 3, 0)]
    parcel = arena.send(arrays, held)
    places = [arena.take(4 * size, held) for size in (ENTRIES, ENTRIES + 1)]
    assert len(pickle.dumps(parcel)) < 1000
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        assert other.submit(beacon().reachable).result()
        found = other.submit(doubled, places, parcel).result()
    assert [array.tolist() for array in found] == [(2 * array).tolist() for array in arrays]
    assert list(map(arena.holds, found)) == [True, False, True, False, False]
    assert arena.send(found[0], held).buffers == places[:1]


def test_a_slot_is_used_again_only_when_no_view_of_it_is_left():
    arena = Arena()
    rng = random.Random(0)
    kept = {}
    for number in range(300):
        held = []
        array = delivered(arena.send(np.full((2, ENTRIES), number, np.float32), held))
        kept[number] = rng.choice([array, array[1], array.T[5:], delivered(arena.send(array, held))])
        if len(kept) > 6:
            del kept[rng.choice(list(kept))]
        assert all((view == value).all() for value, view in kept.items())
    assert arena.slot_counts[8 * ENTRIES] <= 16


def test_touching_ahead_ends_and_changes_nothing():
    arena = Arena()
    copies = [arena.copy(np.full(40 * ENTRIES, number, np.float32)) for number in range(9)]
    assert arena.touch_ahead()
    assert not all(arena.touch_ahead() for _ in range(100))
    assert [np.unique(copy).tolist() for copy in copies] == [[number] for number in range(9)]


def test_memory_that_is_gone_is_not_taken_for_whatever_now_has_its_path():
    held = []
    parcel = Arena().send(np.ones(ENTRIES, np.float32), held)
    block = parcel.buffers[0].block
    assert block.reachable()
    held.clear()
    gc.collect()
    assert not block.reachable()
    assert not beacon()._replace(name=block.name).reachable()
    with pytest.raises(FileNotFoundError, match="not on this machine"):
        delivered(parcel)
