"""Where each tensor of a model lies in the flat vectors that travel."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedray.base.vectors import Vector

Window = tuple[int, int, int, int]
"""The top, bottom, left and right bounds of the kernel taps that ever meet a pixel."""


@dataclass(frozen=True)
class Slot:
    name: str
    shape: tuple[int, ...]
    block: str = ""
    channels_last: bool = False
    window: Window | None = None
    """Set for convolutions on images so small that they are run as matrix products."""
    plain_linear: bool = False
    """A linear layer's weight that is used once, on one row a sample, and in no other way."""

    @cached_property
    def live_shape(self) -> tuple[int, ...]:
        """The part that takes part in the arithmetic, in the order in which it is stored."""
        if self.window:
            top, bottom, left, right = self.window
            return (self.shape[0], bottom - top, right - left, self.shape[1])
        return (self.shape[0], *self.shape[2:], self.shape[1]) if self.channels_last else self.shape

    @property
    def live(self) -> int:
        return math.prod(self.live_shape)

    @property
    def idle(self) -> int:
        """Entries that only ever see padding. Their gradient is exactly zero."""
        return math.prod(self.shape) - self.live


@dataclass(frozen=True)
class Layout:
    """The parameter vector holds every tensor's live entries and then, if they can change, its idle ones."""

    parameters: tuple[Slot, ...]
    buffers: tuple[Slot, ...]
    keeps_idle: bool = False
    """Only weight decay moves an idle entry. Without it they stay at home, though uploads still count them."""
    rewritten: bool = False
    """The faster forms of convolution and linear layers were seen to give this model's own results."""
    stackable: bool = False
    compiled: bool = False
    """So were the compiled kernels."""
    replayable: bool = False
    """The model's Python code was seen to run the same operations on any batch of one size, and to keep no state."""
    activations: int = 1
    """The entries of the largest tensor that one image becomes."""

    @cached_property
    def _owned_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        pairs = [(index, slot.live) for index, slot in enumerate(self.parameters)]
        pairs += [(index, slot.idle) for index, slot in enumerate(self.parameters) if slot.idle and self.keeps_idle]
        owners, sizes = np.array(pairs).T
        return owners, sizes

    @cached_property
    def segments(self) -> list[slice]:
        return _consecutive(self._owned_sizes[1].tolist())

    @cached_property
    def buffer_segments(self) -> list[slice]:
        return _consecutive([slot.live for slot in self.buffers])

    @property
    def size(self) -> int:
        return self.segments[-1].stop

    @cached_property
    def trainable(self) -> int:
        return sum(math.prod(slot.shape) for slot in self.parameters)

    @cached_property
    def buffer_size(self) -> int:
        return sum(slot.live for slot in self.buffers)

    def spread(self, values: np.ndarray) -> Vector:
        """A factor for the parameter vector, from the model's value alone or followed by each tensor's."""
        values = values.astype(np.float32)
        if len(values) == 1:
            return values.reshape(())
        owners, sizes = self._owned_sizes
        return np.repeat(values[1:][owners], sizes)


def _consecutive(sizes: list[int]) -> list[slice]:
    return [slice(*bounds) for bounds in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
