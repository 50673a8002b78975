"""A layout says which of a model's tensors travel, and where each lies in the flat vectors."""

import enum
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedray.base.vectors import Vector

Window = tuple[int, int, int, int]
"""These are the top, bottom, left and right bounds of the kernel taps that ever meet a pixel."""


class TensorRole(enum.Enum):
    SHARED = "It is in the vectors, and travels unless a personalisation keeps it with each client."
    LOCAL = "It never travels, and each job finds it as the model was built."
    CONSTANT = "Nothing changes it."


@dataclass(frozen=True)
class Slot:
    """A slot is one shared tensor's part of a vector. By default it is in PyTorch's own order."""

    name: str
    shape: tuple[int, ...]
    block: str = ""
    """The tensor belongs to this top-level stage or transformer block."""
    channels_last: bool = False
    window: Window | None = None
    """On a tiny image, a convolution's taps outside this window only ever see padding. They are called idle."""

    @cached_property
    def live_shape(self) -> tuple[int, ...]:
        """This is the shape of the entries that are not idle, in the order in which they are stored."""
        if self.window:
            top, bottom, left, right = self.window
            return (self.shape[0], bottom - top, right - left, self.shape[1])
        return (self.shape[0], *self.shape[2:], self.shape[1]) if self.channels_last else self.shape

    @property
    def live(self) -> int:
        return math.prod(self.live_shape)

    @property
    def idle(self) -> int:
        """The gradient of this many entries is exactly zero."""
        return math.prod(self.shape) - self.live

    def stored(self, tensor: np.ndarray) -> np.ndarray:
        """View a tensor with its axes in the order in which they are stored."""
        return np.moveaxis(tensor, 1, -1) if self.channels_last else tensor

    def live_part(self, tensor: np.ndarray) -> np.ndarray:
        if self.window is None:
            return self.stored(tensor)
        top, bottom, left, right = self.window
        return self.stored(tensor)[:, top:bottom, left:right]

    @cached_property
    def idle_taps(self) -> np.ndarray:
        """This mask of the kernel's height × width is true outside the window."""
        assert self.window
        top, bottom, left, right = self.window
        mask = np.ones(self.shape[2:], bool)
        mask[top:bottom, left:right] = False
        return mask


@dataclass(frozen=True)
class Adapter:
    """LoRA adds `scale × b a` to the weight `base`. These three are tensors' names."""

    base: str
    a: str
    b: str
    scale: float
    transposed: bool
    """Whether the weight is stored as inputs × outputs, as GPT-2's are."""


@dataclass(frozen=True)
class Anatomy:
    """Some methods treat these tensors in their own way. All are given by name."""

    head: tuple[str, ...] = ()
    head_layer: str = ""
    norms: tuple[str, ...] = ()
    adapters: tuple[Adapter, ...] = ()


@dataclass(frozen=True)
class Layout:
    """The parameter vector holds every tensor's live entries and then, if they can change, its idle ones."""

    parameters: tuple[Slot, ...]
    """These shared tensors are trained."""
    buffers: tuple[Slot, ...]
    """These shared tensors are not trained, but the model may change them, as BatchNorm does its statistics."""
    keeps_idle: bool = False
    """Without weight decay, idle entries never move. The vectors then leave them out, though uploads count them."""
    constants: tuple[str, ...] = ()

    def role(self, name: str) -> TensorRole:
        if name in self.names:
            return TensorRole.SHARED
        return TensorRole.CONSTANT if name in self.constants else TensorRole.LOCAL

    @cached_property
    def names(self) -> frozenset[str]:
        """The vectors hold these tensors."""
        return frozenset(slot.name for slot in self.parameters + self.buffers)

    @property
    def slots_of_segments(self) -> list[Slot]:
        return [*self.parameters, *self._slots_with_idle_segments]

    @cached_property
    def segments(self) -> list[slice]:
        """The parameter vector has one segment for each tensor, followed by those of any idle entries."""
        return _consecutive(self._segment_sizes)

    @cached_property
    def buffer_segments(self) -> list[slice]:
        return _consecutive([slot.live for slot in self.buffers])

    @property
    def size(self) -> int:
        return self.segments[-1].stop

    @cached_property
    def trainable(self) -> int:
        """The model has this many trainable entries, idle ones included."""
        return sum(math.prod(slot.shape) for slot in self.parameters)

    @cached_property
    def buffer_size(self) -> int:
        return sum(slot.live for slot in self.buffers)

    def named(self, vector: Vector, left_out: Mapping[str, np.ndarray] | None = None) -> dict[str, np.ndarray]:
        """Give a parameter vector's tensors by name, each in its own shape.

        Idle entries that the vector does not hold are taken from `left_out`, or else are zero.
        """
        tensors = {}
        for slot, segment in zip(self.parameters, self.segments):
            live = vector[segment].reshape(slot.live_shape)
            if not slot.idle:
                tensors[slot.name] = np.moveaxis(live, -1, 1) if slot.channels_last else live
                continue
            whole = np.zeros(slot.shape, vector.dtype) if left_out is None else left_out[slot.name].copy()
            slot.live_part(whole)[...] = live
            tensors[slot.name] = whole
        for slot, segment in zip(self._slots_with_idle_segments, self.segments[len(self.parameters) :]):
            idle = vector[segment].reshape(slot.shape[0], -1, slot.shape[1])
            slot.stored(tensors[slot.name])[:, slot.idle_taps] = idle
        return tensors

    def flatten(self, tensors: Mapping[str, np.ndarray]) -> Vector:
        """Make a parameter vector of tensors that are given by name. It is the inverse of `named`."""
        parts = [slot.live_part(tensors[slot.name]) for slot in self.parameters]
        parts += [slot.stored(tensors[slot.name])[:, slot.idle_taps] for slot in self._slots_with_idle_segments]
        vector = np.empty(self.size, parts[0].dtype)
        for segment, part in zip(self.segments, parts):
            vector[segment].reshape(part.shape)[...] = part
        return vector

    def spread(self, values: np.ndarray) -> Vector:
        """Make a factor for the parameter vector, from the model's value alone or followed by each tensor's."""
        values = values.astype(np.float32)
        if len(values) == 1:
            return values.reshape(())
        by_tensor = values[1:]
        of_idle = [value for value, slot in zip(by_tensor, self.parameters) if slot.idle and self.keeps_idle]
        return np.repeat(np.array([*by_tensor, *of_idle]), self._segment_sizes)

    @cached_property
    def _slots_with_idle_segments(self) -> list[Slot]:
        return [slot for slot in self.parameters if slot.idle and self.keeps_idle]

    @cached_property
    def _segment_sizes(self) -> list[int]:
        return [slot.live for slot in self.parameters] + [slot.idle for slot in self._slots_with_idle_segments]


def _consecutive(sizes: list[int]) -> list[slice]:
    return [slice(*bounds) for bounds in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
