"""A portion is the part of a model's vectors in which some of its tensors lie."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedray.base.layout import Layout
from fedray.base.vectors import Vector, Weights


@dataclass(frozen=True)
class Entries:
    """These are some slices of a vector, in their order."""

    slices: tuple[slice, ...]

    @classmethod
    def of(cls, slices: Iterable[slice]) -> Self:
        """Slices that touch become one."""
        joined: list[slice] = []
        for part in slices:
            if joined and joined[-1].stop == part.start:
                joined[-1] = slice(joined[-1].start, part.stop)
            else:
                joined.append(part)
        return cls(tuple(joined))

    @property
    def size(self) -> int:
        return sum(part.stop - part.start for part in self.slices)

    def take(self, vector: Vector, out: Vector | None = None) -> Vector:
        return np.concatenate([vector[:0], *(vector[part] for part in self.slices)], out=out)

    def replaced(self, vector: Vector, values: Vector | float) -> Vector:
        """Give a vector with these entries set to `values`. The one that is given stays as it is."""
        if not self.slices:
            return vector
        result = np.array(vector, np.float32)
        start = 0
        for part in self.slices:
            stop = start + part.stop - part.start
            result[part] = values[start:stop] if isinstance(values, np.ndarray) else values
            start = stop
        return result


@dataclass(frozen=True)
class Portion:
    parameters: Entries
    buffers: Entries
    trainable: int
    """The tensors have this many trainable entries, with any idle ones that the vectors leave out."""

    @classmethod
    def of(cls, layout: Layout, names: Collection[str]) -> Self:
        parameters = zip(layout.slots_of_segments, layout.segments)
        buffers = zip(layout.buffers, layout.buffer_segments)
        return cls(
            Entries.of(segment for slot, segment in parameters if slot.name in names),
            Entries.of(segment for slot, segment in buffers if slot.name in names),
            sum(math.prod(slot.shape) for slot in layout.parameters if slot.name in names),
        )

    @property
    def size(self) -> int:
        return self.parameters.size + self.buffers.size

    def take(self, weights: Weights, out: Vector | None = None) -> Vector:
        """Give the tensors' values as one vector."""
        out = np.empty(self.size, np.float32) if out is None else out
        self.parameters.take(weights.parameters, out[: self.parameters.size])
        self.buffers.take(weights.buffers, out[self.parameters.size :])
        return out

    def put_into(self, weights: Weights, values: Vector) -> Weights:
        """Give a model in which the tensors have the values that `take` gave."""
        parameters, buffers = np.split(values, [self.parameters.size])
        return Weights(
            self.parameters.replaced(weights.parameters, parameters), self.buffers.replaced(weights.buffers, buffers)
        )
