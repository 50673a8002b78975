"""Steps that keep recurring are recorded, and then repeated without Python: as a CUDA graph, or from a tape.

Only models that have passed `rehearsal` come here. For them a replay gives the same bytes as the step itself, so it
does not matter which steps an actor has seen before.
"""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Hashable

import torch

from fedray.accel.replay.side_effects import is_steady
from fedray.accel.replay.tape import Scratch, Tape
from fedray.accel.stack import Stack

_SIGHTINGS, _MOST_RECORDINGS = 6, 96
Action = Callable[[], None]


class Replays:
    def __init__(self, stack: Stack) -> None:
        self.stack, self.sightings = stack, Counter[Hashable]()
        self.recordings: dict[Hashable, tuple[tuple, Action]] = {}
        self.room = _MOST_RECORDINGS
        """How many more may be made. None are after one has failed."""
        # Steps never overlap, so all recordings share their scratch memory.
        self.memory = torch.cuda.graph_pool_handle() if stack.network.device.type == "cuda" else Scratch()

    def for_another_run(self) -> "Replays":
        """Each run may make its own recordings, and finds the earlier ones unless there are too many."""
        self.sightings.clear()
        self.room = _MOST_RECORDINGS
        return self if 0 < len(self.recordings) < _MOST_RECORDINGS else Replays(self.stack)

    def run(self, key: Hashable, clients: int, step: Callable[..., None], inputs: tuple) -> None:
        """Steps with one key must run the same operations on the same memory. A recording keeps the inputs."""
        if key in self.recordings:
            held, play = self.recordings[key]
            for old, new in zip(held, inputs):
                if old is not None:
                    old.copy_(new)
            return play()
        if self.room:
            self.sightings[key] += 1
        if not self.room or self.sightings[key] < _SIGHTINGS - 1:
            return step(*inputs)
        self.stack.activate(clients)
        action = functools.partial(step, *inputs)
        if self.sightings[key] < _SIGHTINGS:
            self.room *= self._watch(action)
        elif recorded := self._record(action):
            self.recordings[key], self.room = (inputs, recorded), self.room - 1
        else:
            self.room = 0
        return None

    def _watch(self, step: Action) -> bool:
        """Take the step. A model may do on a real batch what it did not in rehearsal, or draw on the CPU for a GPU."""
        drawn, steady = torch.get_rng_state(), is_steady(self.stack.network.module, step)
        return steady and (isinstance(self.memory, Scratch) or drawn.equal(torch.get_rng_state()))

    def _record(self, step: Action) -> Action | None:
        """Take the step. Returns what takes it again, if anything can."""
        if isinstance(self.memory, Scratch):
            with Tape(self.memory) as tape:
                step()
            return tape.play if tape.whole else None
        graph = _capture(step, self.memory)
        self.stack.activate(self.stack.active)  # Autograd ties a leaf to the stream that first used it.
        (graph.replay if graph else step)()
        return graph.replay if graph else None


def _capture(step: Action, memory: tuple) -> torch.cuda.CUDAGraph | None:
    """Runs nothing. None if the step waits for the GPU, which is made to raise before it can spoil the capture."""
    graph, mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
    with torch.cuda.stream(_side_stream()), warnings.catch_warnings(action="ignore"):
        graph.capture_begin(memory)  # type: ignore[arg-type]
        try:
            torch.cuda.set_sync_debug_mode("error")
            step()
        except RuntimeError:
            return None
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            graph.capture_end()
    return graph


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
