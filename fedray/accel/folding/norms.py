"""The rules for normalisation layers, which must see each client's channels and real samples alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedray.accel.folding.mode import Folding
from fedray.accel.kernels.fused_layers import FusedLayers
from fedray.accel.kernels.normalisation import Running, Statistics, by_channel, by_sample


def group_norm(
    fold: Folding,
    func: Callable,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    groups = num_groups * fold.clients
    if fold.can_fuse(input, weight, bias) and input.shape[1] % groups == 0:
        source, table = fold.planes(input), by_sample(*input.shape[:2], groups)
        return fold.lazy_output(FusedLayers(source, Statistics(source, None, weight, bias, table, eps, Running())))
    fold.pay()
    if input.dim() == 2 and fold.clients > 1:
        return func(input.reshape(fold.samples, -1), groups, weight, bias, eps).view_as(input)
    return func(input, groups, weight, bias, eps)


def layer_norm(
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


def batch_norm(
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
    longest, momentum = fold.samples, momentum if fold.keep_statistics else 0.0
    if len(input) == longest and fold.can_fuse(input, weight, bias, running_mean, running_var):
        assert weight is not None and bias is not None
        source, table = fold.planes(input), by_channel(*input.shape[:2])
        running = Running(running_mean, running_var, momentum, not training)
        return fold.lazy_output(FusedLayers(source, Statistics(source, fold.counts, weight, bias, table, eps, running)))
    fold.pay()
    x = input.reshape(longest, -1) if input.dim() == 2 and fold.clients > 1 else input
    if x.is_cpu and x.shape[2:].numel() == 1:
        # An image of one pixel has two sets of strides, and backward is ten times slower if its errors have the other.
        x = x.flatten(1)
    if not training or fold.counts is None:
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
    counts: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """BatchNorm that sees only each client's real samples."""
    samples = counts[:, None].expand(-1, x.shape[1] // len(counts)).flatten()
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
