"""Running one unchanged `nn.Module` for several clients at once.

The clients' images are folded into the channels, and their weights lie one below another. Pooling, activations,
residual sums and BatchNorm then need no change at all, and the few functions that mix channels are redirected: see
`rules`. `probe` checks on each model that this gives the model's own results.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedray.accel.folding.products import Deferred, Gradient, Matrices
from fedray.accel.kernels.convolution import ThinConvolution
from fedray.accel.kernels.fused_layers import FusedLayers, can_fuse
from fedray.accel.kernels.planes import Planes, Recomputed, Stored
from fedray.base.layout import Slot

RELUS = (functional.relu, torch.relu)
POOLS = {functional.max_pool2d: 4, functional.max_pool3d: 5}
"""With the dimensions of their inputs."""
_PATIENT = {*RELUS, *POOLS, functional.batch_norm, functional.group_norm, Tensor.dim}
"""These read no promised numbers, or their rules first pay what they read."""


def each_axis(value: Any, image: Tensor) -> tuple:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * (image.dim() - 2) if len(values) == 1 else values


def is_frozen(weight: Tensor, input: Tensor) -> bool:
    """A stack puts plain tensors in place of the parameters that train, so those that remain are frozen."""
    return isinstance(weight, torch.nn.Parameter) and not torch.is_autocast_enabled(input.device.type)


def _counts_a_batch(func: Callable, args: tuple) -> bool:
    """As BatchNorm does between a convolution and its own function. Only floats are ever promised."""
    return func is Tensor.add_ and args[0].dtype is torch.long and isinstance(args[-1], int)


@dataclass
class Leaf:
    """A trainable tensor as the module sees it, and where its gradient collects."""

    slot: Slot
    tensor: Tensor
    values: Tensor
    """The same numbers as clients × entries."""
    deferred: Deferred | None
    gradient: Gradient = field(default_factory=Gradient)

    @functools.cached_property
    def _rows(self) -> Tensor:
        return self.values.unflatten(1, (self.slot.shape[0], -1))

    def matrices(self) -> Matrices:
        return Matrices(self._rows, self.gradient, self.deferred)


class Folding(TorchFunctionMode):
    def __init__(
        self,
        shape: tuple[int, ...],
        counts: Tensor | None,
        leaves: dict[int, Leaf],
        rules: dict[Callable, Callable],
        compiled: bool,
        keep_statistics: bool,
        frozen: dict[tuple, Tensor],
    ) -> None:
        super().__init__()
        self.samples, self.clients = shape
        self.counts = counts
        """Each client's real samples, past which its rows are padding. None if all rows are real."""
        self.leaves = leaves
        self.rules, self.compiled = rules, compiled
        self.keep_statistics = keep_statistics
        self.frozen = frozen
        """The live taps of frozen kernels, cut out once."""
        self.promises: dict[int, tuple[weakref.ref, FusedLayers | ThinConvolution, Callable[[Tensor], None]]] = {}

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        rule = self.rules.get(func)
        if self.promises and func not in _PATIENT and not _counts_a_batch(func, args):
            self.pay()
        return func(*args, **(kwargs or {})) if rule is None else rule(self, func, *args, **(kwargs or {}))

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self.pay()

    def can_fuse(self, x: Tensor, *per_channel: Tensor | None) -> bool:
        return self.compiled and can_fuse(x, *per_channel)

    def counts_of(self, x: Tensor) -> Tensor | None:
        return self.counts if len(x) == self.samples else None

    def lazy_output(self, work: FusedLayers | ThinConvolution, *into: Tensor) -> Tensor:
        """A result that is worked out only if the model still holds it at a call that cannot be joined to it."""
        out, write = work.lazy_output(*into)
        self.promises[id(out)] = weakref.ref(out), work, write
        return out

    def owed(self, tensor: Tensor) -> FusedLayers | ThinConvolution | None:
        promised, work, _ = self.promises.get(id(tensor), (None, None, None))
        return work if promised and promised() is tensor else None

    def planes(self, x: Tensor) -> Planes:
        """The input of a tail."""
        if isinstance(call := self.owed(x), ThinConvolution) and Recomputed.pays(call):
            return Recomputed(call)
        self.pay()
        return Stored(x)

    def pay(self) -> None:
        while self.promises:
            promised, _, write = self.promises.popitem()[1]
            if (out := promised()) is not None:
                write(out)
