"""Running one unchanged `nn.Module` for several clients at once.

The clients' images are folded into the channels, and their weights lie one below another. Pooling, activations,
residual sums and BatchNorm then need no change at all, and the few functions that mix channels are redirected here.
`probe` checks on each model that this gives the model's own results.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedray.errors import RunError
from fedray.models.layout import Slot
from fedray.training.products import LINEAR, Deferred, Gradient, Matrices, Plan, Product, plan_convolution

_SMALL_LAYER = 100_000
"""Below this many weights, one client's linear layer is quicker left to PyTorch."""


@dataclass
class Leaf:
    """A trainable tensor as the module sees it, and where its gradient collects."""

    slot: Slot
    tensor: Tensor
    values: Tensor
    """The same numbers as clients × entries."""
    deferred: Deferred | None
    gradient: Gradient = field(default_factory=Gradient)

    def matrices(self) -> Matrices:
        return Matrices(self.values.unflatten(1, (self.slot.shape[0], -1)), self.gradient, self.deferred)


class Folding(TorchFunctionMode):
    def __init__(
        self,
        counts: list[int],
        leaves: dict[int, Leaf],
        rules: dict[Callable, Callable],
        keep_statistics: bool,
        frozen: dict[tuple, Tensor],
    ) -> None:
        super().__init__()
        self.counts = counts
        """Each client's real samples. Rows past its count are padding."""
        self.clients = len(counts)
        self.leaves = leaves
        self.rules = rules
        self.keep_statistics = keep_statistics
        self.frozen = frozen
        """The live taps of frozen kernels, cut out once."""
        self.last_relu: tuple[Tensor, Tensor, int] | None = None

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        rule = self.rules.get(func)
        return func(*args, **(kwargs or {})) if rule is None else rule(self, func, *args, **(kwargs or {}))


def as_products(
    image: Tensor, weight_shape: tuple, stride: Any, padding: Any, dilation: Any, groups: int
) -> Plan | None:
    if image.dim() != 4 or groups != 1 or isinstance(padding, str) or _pair(dilation) != (1, 1):
        return None
    return plan_convolution(tuple(image.shape[2:]), tuple(weight_shape), _pair(stride), _pair(padding))


def _pair(value: Any) -> tuple:
    return (value, value) if isinstance(value, int) else tuple(value)


def _convolution(
    fold: Folding,
    func: Callable,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    leaf = fold.leaves.get(id(weight))
    if leaf is not None and leaf.slot.window:
        plan = as_products(input, leaf.slot.shape, stride, padding, dilation, groups)
        if plan is None or plan.window != leaf.slot.window:
            raise RunError(f"{leaf.slot.name} got an image of another size than in the first batch. Use one size.")
        return Product.apply(input, weight, bias, leaf.matrices(), plan)
    if _is_frozen(weight, input):
        plan = as_products(input, weight.shape, stride, padding, dilation, groups)
        if plan is not None and plan.window:
            key, (top, bottom, left, right) = (id(weight), plan.window), plan.window
            if key not in fold.frozen:
                fold.frozen[key] = weight[..., top:bottom, left:right].movedim(1, -1).reshape(1, len(weight), -1)
            return Product.apply(input, weight, bias, Matrices(fold.frozen[key]), plan)
    return func(input, weight, bias, stride, padding, dilation, groups * fold.clients)


def _linear(fold: Folding, func: Callable, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    leaf = fold.leaves.get(id(weight))
    if weight.dim() != 2 or input.dim() < 2 or not (leaf or _is_frozen(weight, input)):
        return func(input, weight, bias)
    mixed = torch.is_autocast_enabled(input.device.type)
    if fold.clients == 1 and not (leaf and leaf.deferred) and (mixed or weight.numel() < _SMALL_LAYER):
        return func(input, weight, bias)
    matrices = leaf.matrices() if leaf else Matrices(weight[None])
    if not mixed:
        return Product.apply(input, weight, bias, matrices, LINEAR)
    with torch.autocast(input.device.type, enabled=False):
        return Product.apply(input.float(), weight, bias, matrices, LINEAR)


def _is_frozen(weight: Tensor, input: Tensor) -> bool:
    """A stack puts plain tensors in place of the parameters that train, so those that remain are frozen."""
    return isinstance(weight, torch.nn.Parameter) and not torch.is_autocast_enabled(input.device.type)


def _relu(fold: Folding, func: Callable, input: Tensor, inplace: bool = False) -> Tensor:
    out = func(input, inplace=True) if inplace else func(input)
    fold.last_relu = None if inplace else (input, out, input._version)
    return out


def _max_pool(fold: Folding, func: Callable, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Pooling and ReLU commute, and with pooling first the ReLU's backward pass has a fraction of the work."""
    before, after, version = fold.last_relu or (input, None, 0)
    if input is after and before._version == version and not input._version and not kwargs.get("return_indices"):
        return func(before, *args, **kwargs).relu()
    return func(input, *args, **kwargs)


def _group_norm(fold: Folding, func: Callable, input: Tensor, num_groups: int, *args: Any, **kwargs: Any) -> Tensor:
    if input.dim() == 2 and fold.clients > 1:
        return func(input.reshape(max(fold.counts), -1), num_groups * fold.clients, *args, **kwargs).view_as(input)
    return func(input, num_groups * fold.clients, *args, **kwargs)


def _layer_norm(
    fold: Folding,
    func: Callable,
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    if fold.clients == 1:
        return func(input, normalized_shape, weight, bias, eps)
    out = func(input.reshape(-1, fold.clients, *normalized_shape), normalized_shape, eps=eps)
    out = out if weight is None else out * weight.view(out.shape[1:])
    return (out if bias is None else out + bias.view(out.shape[1:])).reshape(input.shape)


def _batch_norm(
    fold: Folding,
    func: Callable,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """In a batch of one sample, the running statistics are used and left alone."""
    longest = max(fold.counts)
    x = input.reshape(longest, -1) if input.dim() == 2 and fold.clients > 1 else input
    momentum = momentum if fold.keep_statistics else 0.0
    if not training or min(fold.counts) == longest:
        out = func(
            x,
            running_mean,
            running_var,
            weight,
            bias,
            training and (longest > 1 or running_mean is None),
            momentum,
            eps,
        )
    else:
        out = _ragged_batch_norm(x.float(), fold.counts, running_mean, running_var, weight, bias, momentum, eps)
    return out if x is input else out.view(input.shape)


def _ragged_batch_norm(
    x: Tensor,
    counts: list[int],
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """BatchNorm that sees only each client's real samples."""
    samples = torch.tensor(counts, device=x.device).repeat_interleave(x.shape[1] // len(counts))
    values = samples * x[0, 0].numel()
    real = (torch.arange(len(x), device=x.device)[:, None] < samples) / values
    per_channel = (-1, *(1,) * (x.dim() - 2))

    def average(tensor: Tensor) -> Tensor:
        return ((tensor.sum(tuple(range(2, x.dim()))) if x.dim() > 2 else tensor) * real).sum(0)

    single = samples == 1
    mean = average(x)
    if running_mean is not None:
        mean = torch.where(single, running_mean, mean)
    centred = x - mean.view(per_channel)
    variance = average(centred.square())
    if running_mean is not None and running_var is not None:
        variance = torch.where(single, running_var, variance)
        with torch.no_grad():
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * torch.where(single, 1, values / (values - 1)), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    out = centred * scale.view(per_channel)
    return out if bias is None else out + bias.view(per_channel)


def _view(fold: Folding, func: Callable, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A model's `x.view(n, -1)` counts on a memory order that channels-last images do not have."""
    try:
        return func(tensor, *args, **kwargs)
    except RuntimeError:
        return tensor.reshape(*args, **kwargs)


PLAIN_RULES: dict[Callable, Callable] = {functional.batch_norm: _batch_norm}
FOLDING_RULES: dict[Callable, Callable] = {
    **PLAIN_RULES,
    functional.conv1d: _convolution,
    functional.conv2d: _convolution,
    functional.conv3d: _convolution,
    functional.linear: _linear,
    functional.group_norm: _group_norm,
    functional.layer_norm: _layer_norm,
    functional.relu: _relu,
    torch.relu: _relu,
    functional.max_pool2d: _max_pool,
    Tensor.view: _view,
}
