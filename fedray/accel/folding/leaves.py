"""While a stack runs, leaves stand in the module for its trainable parameters."""

import functools
from dataclasses import dataclass, field

from torch import Tensor

from fedray.accel.folding.products import Deferred, Gradient, Matrices
from fedray.base.layout import Slot


@dataclass
class Leaf:
    slot: Slot
    tensor: Tensor
    """The module sees this. Its first axis has one client's entries after another's."""
    values: Tensor
    """These are the same numbers as clients × entries."""
    deferred: Deferred | None
    gradient: Gradient = field(default_factory=Gradient)

    @property
    def is_incomplete(self) -> bool:
        """Whether the tensor lacks its idle taps or its deferred steps, so that only its layer's rule can read it."""
        return self.deferred is not None or self.slot.window is not None

    @functools.cached_property
    def _rows(self) -> Tensor:
        return self.values.unflatten(1, (self.slot.shape[0], -1))

    def matrices(self) -> Matrices:
        return Matrices(self._rows, self.gradient, self.deferred)


def folded(values: Tensor, slot: Slot) -> Tensor:
    """View clients × entries in the shape of the module's tensor, with one client's below another's."""
    if not slot.shape:
        return values.view(()) if len(values) == 1 else values.view(-1)
    stored = values.view(len(values) * slot.shape[0], *slot.live_shape[1:])
    return stored.movedim(-1, 1) if slot.channels_last else stored
