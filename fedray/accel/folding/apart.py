"""This is the allow-list: the functions that are known to keep a stack's clients apart, each with its conditions.

A tensor that one client would have as samples × … × n × … is held as samples × … × (clients · n) × ….
That axis is its client axis. The model itself is only ever told one client's shape.
Each rule checks a call, makes it, and gives the result with its client axis.
"""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedray.accel.folding.guard import CLIENT_AXIS, CONVOLUTIONS, name_of
from fedray.accel.unsupported import Unsupported


class _UnknownSize(Tensor):
    """A mode sees all that is done with a tensor, but for a look-up in a set or a dictionary."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __hash__(self) -> int:
        return int(self)  # The mode sees this call, and refuses it.


PADDED_BATCH_SIZE = torch.tensor(-1).as_subclass(_UnknownSize)
"""Where clients' batches differ in size, the model gets this for the size. It may only pass it on to a reshaping."""

_POINT = torch.zeros(())
"""Expanded to any shape, it shows what a function does to that shape without touching memory."""


@dataclass(frozen=True)
class StackedCall:
    func: Callable
    run: Callable
    """This makes the call in its folded form."""
    args: tuple
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    clients: int
    padded: bool
    per_client: Container[int]
    """These are the identities of the parameters and buffers, in whose first axis each client has its own part."""

    def require(self, condition: bool) -> None:
        if not condition:
            raise Unsupported(f"its use of {name_of(self.func)} is not known to keep clients apart")

    def input(self) -> tuple[Tensor, int]:
        """Give the first argument, which must be a batch, and its client axis."""
        x = self.args[0] if self.args else None
        self.require(self.is_batch(x))
        return x, getattr(x, CLIENT_AXIS)  # type: ignore[return-value]

    def is_batch(self, value: Any) -> bool:
        return getattr(value, CLIENT_AXIS, 0) > 0

    def argument(self, place: int, name: str) -> Any:
        return self.args[place] if len(self.args) > place else self.kwargs.get(name)

    def result(self) -> Any:
        return self.run(*self.args, **self.kwargs)


Rule = Callable[[StackedCall], tuple[Any, int]]


def own_shape(tensor: Tensor, axis: int, clients: int) -> list[int]:
    shape = list(tensor.shape)
    shape[axis] //= clients
    return shape


def _pointwise(call: StackedCall) -> tuple[Any, int]:
    """Broadcasting must pair each entry with entries of the same client and sample, or with constants."""
    batches = list(filter(call.is_batch, call.tensors))
    call.require(bool(batches))
    x = batches[0]
    axis = getattr(x, CLIENT_AXIS)
    for other in call.tensors:
        own_axis = axis - (x.dim() - other.dim())
        if call.is_batch(other):
            aligned = other.dim() == x.dim() and getattr(other, CLIENT_AXIS) == axis
            call.require(aligned and other.shape[axis] == x.shape[axis])
        elif id(other) in call.per_client:
            call.require(own_axis == 0 and other.shape[0] == x.shape[axis])
        else:
            spans_samples = other.dim() > x.dim() or (other.dim() == x.dim() and other.shape[0] > 1)
            call.require(not spans_samples and (own_axis < 0 or other.shape[own_axis] == 1))
    result = call.result()
    call.require(isinstance(result, Tensor) and result.dim() == x.dim() and result.shape[axis] == x.shape[axis])
    return result, axis


def _add_in_place(call: StackedCall) -> tuple[Any, int]:
    """BatchNorm counts its batches in a buffer."""
    if len(call.tensors) == 1 and id(call.args[0]) in call.per_client:
        return call.result(), 0
    return _pointwise(call)


def _layer(client_axis: Callable[[StackedCall, Tensor], int]) -> Rule:
    """A layer takes a batch with the clients on one certain axis, and each client's own parameters and buffers."""

    def rule(call: StackedCall) -> tuple[Any, int]:
        x, axis = call.input()
        call.require(axis == client_axis(call, x) and all(id(other) in call.per_client for other in call.tensors[1:]))
        return call.result(), axis

    return rule


def _channels(call: StackedCall, x: Tensor) -> int:
    return 1


def _image_channels(axes: int) -> Rule:
    """With one axis fewer, PyTorch would take the batch for one image, and its samples for channels."""
    return _layer(lambda call, x: 1 if x.dim() == axes + 2 else -1)


def _features(call: StackedCall, x: Tensor) -> int:
    weight = call.argument(1, "weight")
    bias = call.argument(2, "bias")
    return x.dim() - 1 if weight.dim() == 2 and (bias is None or bias.dim() == 1) else -1


def _normalised_axes(call: StackedCall, x: Tensor) -> int:
    return x.dim() - len(call.argument(1, "normalized_shape"))


def _slope_of_each_channel(call: StackedCall, x: Tensor) -> int:
    return 1 if call.argument(1, "weight").shape == x.shape[1:2] else -1


def _instances(call: StackedCall, x: Tensor) -> int:
    """Running statistics would be a mean over samples, and so over padding."""
    return 1 if call.argument(1, "running_mean") is None else -1


def _pad(call: StackedCall) -> tuple[Any, int]:
    x, axis = call.input()
    padded_axes = len(call.argument(1, "pad")) // 2
    call.require(len(call.tensors) == 1 and x.dim() - padded_axes > axis)
    return call.result(), axis


def _axes(call: StackedCall, x: Tensor) -> list[int]:
    """Give the axes that a function works along. It must name them, and never the samples'."""
    given = call.argument(1, "dim")
    axes = list(given) if isinstance(given, tuple | list) else [given]
    call.require(len(call.tensors) == 1 and bool(axes) and all(type(axis) is int and axis % x.dim() for axis in axes))
    return [axis % x.dim() for axis in axes]


def _reduction(call: StackedCall) -> tuple[Any, int]:
    x, axis = call.input()
    reduced = _axes(call, x)
    call.require(axis not in reduced)
    result = call.result()
    return result, axis if result.dim() == x.dim() else axis - sum(other < axis for other in reduced)


def _along_one_axis(call: StackedCall) -> tuple[Any, int]:
    """Softmax and its like keep the shape. Along the client axis, each client gets an axis of its own."""
    x, axis = call.input()
    [along] = _axes(call, x)
    if along != axis:
        return call.result(), axis
    apart = x.unflatten(axis, (call.clients, -1))
    return call.run(apart, *call.args[2:], **{**call.kwargs, "dim": axis + 1}).flatten(axis, axis + 1), axis


def _permutation(call: StackedCall) -> tuple[Any, int]:
    """Each axis is given a length of its own, to see where it goes."""
    x, axis = call.input()
    moved = call.func(_POINT.expand(list(range(2, 2 + x.dim()))), *call.args[1:], **call.kwargs).shape
    call.require(len(call.tensors) == 1 and moved[0] == 2)
    return call.result(), moved.index(2 + axis)


def _reshaping(call: StackedCall) -> tuple[Any, int]:
    """The samples must stay first, and some axis of the new shape must begin where the client axis began."""
    x, axis = call.input()
    old = own_shape(x, axis, call.clients)
    arguments = list(call.args[1:])
    if name_of(call.func) in ("view", "reshape"):
        sizes = list(arguments[0] if isinstance(arguments[0], tuple | list) else arguments)
        follows_batch = sizes[0] is PADDED_BATCH_SIZE or sizes[0] == -1
        call.require(all(type(size) is int for size in sizes[1:]) and (follows_batch or not call.padded))
        arguments = [[len(x) if sizes[0] is PADDED_BATCH_SIZE else sizes[0], *sizes[1:]]]
    else:
        call.require(len(call.tensors) == 1)
    if name_of(call.func) == "squeeze":
        _axes(call, x)
    new = list(call.func(_POINT.expand(old), *arguments, **call.kwargs).shape)
    starts = [place for place in range(1, len(new)) if math.prod(new[:place]) == math.prod(old[:axis])]
    call.require(bool(starts) and new[0] == len(x))
    new[starts[0]] *= call.clients
    return x.reshape(new), starts[0]


def _indexing(call: StackedCall) -> tuple[Any, int]:
    """Slices, numbers and None may act on the axes behind the client axis."""
    x, axis = call.input()
    index = list(call.args[1]) if isinstance(call.args[1], tuple) else [call.args[1]]
    bounds = [bound for part in index if isinstance(part, slice) for bound in (part.start, part.stop, part.step)]
    simple = [part for part in index if not isinstance(part, slice) and part is not ...]
    call.require(all(value is None or type(value) is int for value in bounds + simple))
    if ... in index:
        place = index.index(...)
        indexed = sum(part is not None for part in index) - 1
        index[place : place + 1] = [slice(None)] * (x.dim() - indexed)
    call.require(all(part == slice(None) for part in index[: axis + 1]))
    return call.result(), axis


def _every_spelling(names: str) -> list[Callable]:
    """Give the functions, methods and operators of these names, with their forms that work in place."""
    spellings = [form.format(name) for name in names.split() for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")]
    return [getattr(home, name) for home in (torch, Tensor, functional) for name in spellings if hasattr(home, name)]


_POINTWISE = (
    "add sub mul div truediv neg pow abs sqrt rsqrt square exp expm1 log log1p sin cos erf sign "
    "clamp clip clamp_min clamp_max maximum minimum gt ge lt le where "
    "relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid logsigmoid tanh softplus softsign threshold "
    "hardtanh hardswish hardsigmoid hardshrink softshrink tanhshrink dropout alpha_dropout "
    "zeros_like ones_like rand_like randn_like clone contiguous detach"
)
_POOLS = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "dropout")

RULES: dict[Callable, Rule] = {
    **dict.fromkeys([*_every_spelling(_POINTWISE), Tensor.float, Tensor.to], _pointwise),
    Tensor.add_: _add_in_place,
    **{func: _image_channels(axes) for axes, func in enumerate(CONVOLUTIONS, 1)},
    **{getattr(functional, f"{name}{axes}d"): _image_channels(axes) for name in _POOLS for axes in (1, 2, 3)},
    functional.linear: _layer(_features),
    functional.layer_norm: _layer(_normalised_axes),
    functional.batch_norm: _layer(_channels),
    functional.group_norm: _layer(_channels),
    functional.instance_norm: _layer(_instances),
    functional.prelu: _layer(_slope_of_each_channel),
    functional.interpolate: _layer(_channels),
    functional.pad: _pad,
    **dict.fromkeys(_every_spelling("mean sum amax amin var std logsumexp"), _reduction),
    **dict.fromkeys([*_every_spelling("softmax log_softmax"), functional.normalize], _along_one_axis),
    **dict.fromkeys([*_every_spelling("permute transpose movedim"), Tensor.mT.__get__], _permutation),  # type: ignore[attr-defined]
    **dict.fromkeys(_every_spelling("view reshape flatten unflatten squeeze unsqueeze"), _reshaping),
    Tensor.__getitem__: _indexing,
}
