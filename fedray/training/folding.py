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

from fedray.kernels.tails import Tail, suits_tail
from fedray.models.layout import Slot
from fedray.training.products import Deferred, Gradient, Matrices

RELUS = (functional.relu, torch.relu)
POOLS = {functional.max_pool2d: 4, functional.max_pool3d: 5}
"""With the dimensions of their inputs. The rules of these and of ReLUs settle promises themselves."""


def each_axis(value: Any, image: Tensor) -> tuple:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * (image.dim() - 2) if len(values) == 1 else values


def is_frozen(weight: Tensor, input: Tensor) -> bool:
    """A stack puts plain tensors in place of the parameters that train, so those that remain are frozen."""
    return isinstance(weight, torch.nn.Parameter) and not torch.is_autocast_enabled(input.device.type)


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
        counts: list[int],
        leaves: dict[int, Leaf],
        rules: dict[Callable, Callable],
        compiled: bool,
        keep_statistics: bool,
        frozen: dict[tuple, Tensor],
    ) -> None:
        super().__init__()
        self.counts = counts
        """Each client's real samples. Rows past its count are padding."""
        self.clients = len(counts)
        self.leaves = leaves
        self.rules, self.compiled = rules, compiled
        self.keep_statistics = keep_statistics
        self.frozen = frozen
        """The live taps of frozen kernels, cut out once."""
        self.promises: dict[int, tuple[weakref.ref, Tail]] = {}

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        rule = self.rules.get(func)
        if self.promises and func not in RELUS and func not in POOLS:
            self.pay()
        return func(*args, **(kwargs or {})) if rule is None else rule(self, func, *args, **(kwargs or {}))

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self.pay()

    def takes_tail(self, x: Tensor, *per_channel: Tensor | None) -> bool:
        return self.compiled and suits_tail(x, *per_channel)

    def promise(self, tail: Tail, into: Tensor | None = None) -> Tensor:
        """A result that is worked out only if the model still holds it at a call that cannot be added to the tail."""
        out = tail.promise(into)
        self.promises[id(out)] = weakref.ref(out), tail
        return out

    def owed(self, tensor: Tensor) -> Tail | None:
        promised, tail = self.promises.get(id(tensor), (None, None))
        return tail if promised and promised() is tensor else None

    def pay(self) -> None:
        while self.promises:
            promised, tail = self.promises.popitem()[1]
            if (out := promised()) is not None:
                tail.write(out)
