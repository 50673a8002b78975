"""A recording is a CUDA graph, or a tape of CPU operations.

A replay gives the same bytes as the step itself, so it does not matter which steps an actor has seen before.
"""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from fedray.accel.replay.side_effects import runs_pure_python
from fedray.accel.replay.tape import Scratch, Tape
from fedray.accel.stack import Stack

STEPS_BEFORE_RECORDING = 5
"""The last of these steps is watched for what a recording would miss."""
_MOST_RECORDINGS = 96
Action = Callable[[], None]


class _Recording(NamedTuple):
    inputs: tuple
    """A replay reads its batch from these tensors."""
    play: Action


class Recordings:
    def __init__(self, stack: Stack, steps_before_recording: int) -> None:
        self.stack = stack
        self.steps_before_recording = steps_before_recording
        self.on_gpu = stack.network.device.type == "cuda"
        self.recordings: dict[Hashable, _Recording] = {}
        self.sightings = Counter[Hashable]()
        self.watched: set[Hashable] = set()
        self.recordings_left = _MOST_RECORDINGS
        """Once a step has proved unfit for recording, no more are tried."""
        self.memory = self._new_memory()
        self.state_walks = stack.network.walks

    def _new_memory(self) -> Scratch | tuple:
        """Steps never overlap, so all recordings share their scratch memory."""
        return torch.cuda.graph_pool_handle() if self.on_gpu else Scratch()

    def begin_run(self) -> None:
        """Each run may make its own recordings, and finds the earlier ones unless there are too many."""
        self.sightings.clear()
        self.watched.clear()
        self.recordings_left = _MOST_RECORDINGS
        if not 0 < len(self.recordings) < _MOST_RECORDINGS:
            self._forget()

    def _forget(self) -> None:
        self.recordings.clear()
        self.watched.clear()
        self.memory = self._new_memory()

    def run(self, key: Hashable, clients: int, step: Callable[..., None], inputs: tuple) -> None:
        """Steps with one key must run the same operations on the same memory."""
        if self.state_walks != self.stack.network.walks:  # Someone has changed what the model's Python reads.
            self.state_walks = self.stack.network.walks
            self._forget()
        if recording := self.recordings.get(key):
            for held, new in zip(recording.inputs, inputs):
                if held is not None:
                    held.copy_(new)
            recording.play()
            return
        action = functools.partial(step, *inputs)
        if self.recordings_left:
            self.sightings[key] += 1
        if not self.recordings_left or self.sightings[key] < self.steps_before_recording:
            action()
            return
        self.stack.bind(clients)
        if key not in self.watched:
            fit = self._watch(action)
            self.watched.add(key)
        elif fit := self._record(key, action, inputs):
            self.recordings_left -= 1
        if not fit:
            self.recordings_left = 0

    def _watch(self, step: Action) -> bool:
        """Take the step, and say whether its Python would do the same again. A graph cannot draw on the CPU."""
        drawn = torch.get_rng_state()
        if not self.stack.network.state.outside.has_own_code:
            step()
        elif not runs_pure_python(step):
            return False
        return not self.on_gpu or drawn.equal(torch.get_rng_state())

    def _record(self, key: Hashable, step: Action, inputs: tuple) -> bool:
        """Take the step, and say whether it could be recorded."""
        if isinstance(self.memory, Scratch):
            with Tape(self.memory) as tape:
                step()
            play = tape.play if tape.replayable else None
        else:
            graph = _capture(step, self.memory)
            self.stack.bind(inputs[0].shape[1])  # Autograd ties a leaf to the stream that first used it.
            play = graph.replay if graph else None
            (play or step)()
        if play:
            self.recordings[key] = _Recording(inputs, play)
        return play is not None


def _capture(step: Action, memory: tuple) -> torch.cuda.CUDAGraph | None:
    """This runs nothing. It gives None if the step waits for the GPU, which raises before it can spoil the capture."""
    graph = torch.cuda.CUDAGraph()
    debug_mode = torch.cuda.get_sync_debug_mode()
    with torch.cuda.stream(_side_stream()), warnings.catch_warnings(action="ignore"):
        graph.capture_begin(memory)  # type: ignore[arg-type]
        try:
            torch.cuda.set_sync_debug_mode("error")
            step()
        except RuntimeError:
            return None
        finally:
            torch.cuda.set_sync_debug_mode(debug_mode)
            graph.capture_end()
    return graph


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
