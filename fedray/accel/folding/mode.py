"""One unchanged `nn.Module` runs for several clients at once, under a mode that sees each call it makes.

The clients' images lie side by side in the channels, and their weights lie one below another. Pooling, activations and
residual sums then need no change at all. The few functions that mix channels have a folded form, in `layers.py`.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedray.accel.folding import apart
from fedray.accel.folding.guard import CLIENT_AXIS, Guard, name_of
from fedray.accel.folding.leaves import Leaf
from fedray.accel.kernels.convolution import ThinConvolution
from fedray.accel.kernels.fused_layers import FusedLayers
from fedray.accel.kernels.planes import Planes, Recomputed, Stored
from fedray.accel.unsupported import Unsupported
from fedray.training.departures import Departures

RELUS = (functional.relu, torch.relu)
MAX_POOLS = {functional.max_pool2d: 4, functional.max_pool3d: 5}
"""Each takes an input with this many axes."""

_TAKE_LAZY_TENSORS = {*RELUS, *MAX_POOLS, functional.batch_norm, functional.group_norm}
"""The folded forms of these join a lazy input, or else materialise it themselves."""
_PROPERTIES = ("dtype", "device", "ndim", "is_cuda", "is_cpu", "is_nested", "is_sparse", "layout", "requires_grad")
_SAME_FOR_ALL_CLIENTS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.dim, Tensor.is_floating_point, torch.is_floating_point, Tensor.is_complex),
}


def _size(shape: torch.Size | tuple, dim: int | None = None) -> Any:
    return shape if dim is None else shape[dim]


_FROM_THE_SHAPE: dict[Callable, Callable] = {
    Tensor.shape.__get__: lambda shape: shape,  # type: ignore[attr-defined]
    Tensor.size: _size,
    Tensor.__len__: lambda shape: _real(shape)[0],
    Tensor.numel: lambda shape: _real(shape).numel(),
    torch.numel: lambda shape: _real(shape).numel(),
}


def _real(shape: torch.Size | tuple) -> torch.Size:
    if not isinstance(shape, torch.Size):
        raise Unsupported("it reads the size of its batch")
    return shape


def is_frozen(weight: Tensor, input: Tensor) -> bool:
    """A stack puts plain tensors in place of the parameters that train, so those that remain are frozen."""
    return isinstance(weight, torch.nn.Parameter) and not torch.is_autocast_enabled(input.device.type)


@dataclass(frozen=True)
class Binding:
    """This is what a stack has put into the module for its first few clients."""

    clients: int
    leaves: dict[int, Leaf]
    shapes: dict[int, torch.Size]
    """Each leaf and shared buffer has this shape for one client. The keys are the tensors' identities."""
    known: set[int]
    """These are the identities of the shared buffers, and of the unshared tensors that need no gradient."""
    departures: Departures
    memory: set[int]
    """The leaves lie in the storages at these addresses."""
    frozen_taps: dict[tuple, Tensor]
    """The live taps of frozen kernels are cut out once, and kept here."""
    channels_last: bool


class _Lazy(NamedTuple):
    tensor: weakref.ref
    work: FusedLayers | ThinConvolution
    write: Callable[[Tensor], None]


class Folding(TorchFunctionMode):
    """A mode serves one forward pass."""

    def __init__(self, binding: Binding, folded_forms: dict[Callable, Callable], samples: int, counts: Tensor | None):
        super().__init__()
        self.binding = binding
        self.clients = binding.clients
        self.leaves = binding.leaves
        self.departures = binding.departures
        self.frozen_taps = binding.frozen_taps
        self.folded_forms = folded_forms
        self.samples = samples
        self.counts = counts
        """Each client has this many real samples, and padding after them. It is None if all rows are real."""
        self.guard = Guard(binding.leaves, binding.known, reordered=binding.channels_last or binding.clients > 1)
        self.failure: Exception | None = None
        """This is kept, since the model's own code may catch it and go on."""
        self._lazy: dict[int, _Lazy] = {}

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        try:
            return self._call(func, args, kwargs or {})
        except Exception as error:
            self.failure = self.failure or error
            raise

    def _call(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        if func in _SAME_FOR_ALL_CLIENTS:
            return func(*args, **kwargs)
        if func in _FROM_THE_SHAPE:
            return _FROM_THE_SHAPE[func](self._own_shape(args[0]), *args[1:], **kwargs)
        rule = apart.RULES.get(func)
        tensors = self.guard.admit(func, args, kwargs)
        may_misread = self.counts is not None and rule is not apart.RULES[Tensor.view]
        if may_misread and any(tensor is apart.PADDED_BATCH_SIZE for tensor in tensors):
            raise Unsupported("it reads the size of its batch")
        if self._lazy and func not in _TAKE_LAZY_TENSORS and not _counts_a_batch(func, args):
            self.materialise()
        form = self.folded_forms.get(func)
        run = func if form is None else functools.partial(form, self, func)
        if self.clients == 1:
            result = run(*args, **kwargs)
            axis = 0
        elif rule is None:
            raise Unsupported(f"{name_of(func)} is not known to keep clients apart")
        else:
            padded = self.counts is not None
            per_client = self.binding.shapes.keys()
            result, axis = rule(apart.StackedCall(func, run, args, kwargs, tensors, self.clients, padded, per_client))
        self.guard.note(func, args, result, axis)
        return result

    def _own_shape(self, tensor: Tensor) -> torch.Size | tuple:
        if (shape := self.binding.shapes.get(id(tensor))) is not None:
            return shape
        axis = getattr(tensor, CLIENT_AXIS, 0)
        if not axis or self.clients == 1:
            return tensor.shape
        own = apart.own_shape(tensor, axis, self.clients)
        return torch.Size(own) if self.counts is None else (apart.PADDED_BATCH_SIZE, *own[1:])

    def finish(self, output: Tensor) -> None:
        """Check the model's output, once the mode has been left."""
        if self.failure:
            raise self.failure
        self.materialise()
        self.guard.check_end(output)
        if self.clients > 1 and getattr(output, CLIENT_AXIS, 0) != 1:
            raise Unsupported("its output is not known to keep clients apart")

    def apart_from_weights(self, x: Tensor) -> Tensor:
        """Copy a layer's input if it is a parameter, since the optimiser reads that input while it moves them all."""
        return x.clone() if self.clients == 1 and x.untyped_storage().data_ptr() in self.binding.memory else x

    def lazily(self, work: FusedLayers | ThinConvolution, *into: Tensor) -> Tensor:
        """Give a result whose numbers are written only if the model still holds it at a call that cannot join it."""
        out, write = work.lazy_output(*into)
        self._lazy[id(out)] = _Lazy(weakref.ref(out), work, write)
        return out

    def pending(self, tensor: Tensor) -> FusedLayers | ThinConvolution | None:
        """Give the work that a lazy tensor stands for."""
        lazy = self._lazy.get(id(tensor))
        return lazy.work if lazy and lazy.tensor() is tensor else None

    def planes(self, x: Tensor) -> Planes:
        """Give a tensor as fused layers read their input."""
        if isinstance(work := self.pending(x), ThinConvolution) and Recomputed.is_faster(work):
            return Recomputed(work)
        self.materialise()
        return Stored(x)

    def materialise(self) -> None:
        """Write the numbers of every lazy tensor that is still held."""
        while self._lazy:
            _, lazy = self._lazy.popitem()
            if (out := lazy.tensor()) is not None:
                lazy.write(out)


def _counts_a_batch(func: Callable, args: tuple) -> bool:
    """BatchNorm does this between a convolution and its own function. Only floats are ever lazy."""
    return func is Tensor.add_ and args[0].dtype is torch.long and isinstance(args[-1], int)
