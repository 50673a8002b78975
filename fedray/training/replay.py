"""Steps that keep recurring are recorded, and then repeated without Python: as a CUDA graph, or from a tape.

A replay gives the same bytes as the step itself, so it does not matter which steps an actor has seen before.
"""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from fedray.training.tape import Scratch, Tape

_SIGHTINGS, _MOST_RECORDINGS = 6, 96


class Replays:
    def __init__(self, device: torch.device) -> None:
        self.sightings = Counter[Hashable]()
        self.recordings: dict[Hashable, tuple[tuple[Tensor, ...], Callable[[], None]]] = {}
        self.room = _MOST_RECORDINGS
        """How many more may be made. None are after one has failed."""
        # Steps never overlap, so all recordings share their scratch memory.
        self.memory = torch.cuda.graph_pool_handle() if device.type == "cuda" else Scratch()

    def run(
        self, key: Hashable, step: Callable[..., None], inputs: tuple[Tensor, ...], reset: Callable[[], None]
    ) -> None:
        """Steps with one key must run the same operations on the same memory. A recording keeps the inputs.

        `reset` drops whatever autograd holds of earlier steps.
        """
        if key in self.recordings:
            held, play = self.recordings[key]
            for old, new in zip(held, inputs):
                if old is not new:
                    old.copy_(new)
            return play()
        if self.room:
            self.sightings[key] += 1
        if not self.room or self.sightings[key] < _SIGHTINGS:
            return step(*inputs)
        recorded = self._record(functools.partial(step, *inputs), reset)
        if recorded:
            self.recordings[key] = inputs, recorded
        self.room = self.room - 1 if recorded else 0
        return None

    def _record(self, step: Callable[[], None], reset: Callable[[], None]) -> Callable[[], None] | None:
        """Take the step. Returns what takes it again, if anything can."""
        if isinstance(self.memory, Scratch):
            with Tape(self.memory) as tape:
                step()
            return tape.play if tape.whole else None
        reset()
        graph = _capture(step, self.memory)
        reset()
        (graph.replay if graph else step)()
        return graph.replay if graph else None


def _capture(step: Callable[[], None], memory: tuple) -> torch.cuda.CUDAGraph | None:
    """Runs nothing. None if the step draws random numbers on the CPU, or waits for the GPU.

    Waiting is made to raise before it can spoil the capture.
    """
    graph, mode, drawn = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode(), torch.get_rng_state()
    with torch.cuda.stream(_side_stream()), warnings.catch_warnings(action="ignore"):
        graph.capture_begin(memory)  # type: ignore[arg-type]
        try:
            torch.cuda.set_sync_debug_mode("error")
            step()
            return graph if drawn.equal(torch.get_rng_state()) else None
        except RuntimeError:
            return None
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.set_rng_state(drawn)
            graph.capture_end()


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
