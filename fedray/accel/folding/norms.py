"""Normalisation layers must see each client's channels and real samples alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedray.accel.folding.mode import Folding
from fedray.accel.kernels.fused_layers import FusedLayers, can_fuse
from fedray.accel.kernels.normalisation import Running, Statistics, by_channel, by_sample
from fedray.training.departures import safe_on_one_image


def group_norm(
    folding: Folding,
    func: Callable,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    groups = num_groups * folding.clients
    if can_fuse(input, weight, bias) and input.shape[1] % groups == 0:
        source = folding.planes(input)
        statistics = Statistics(source, None, weight, bias, by_sample(*input.shape[:2], groups), eps, Running())
        return folding.lazily(FusedLayers(source, statistics))
    folding.materialise()
    return func(input, groups, weight, bias, eps)


def layer_norm(
    folding: Folding,
    func: Callable,
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    if folding.clients == 1:
        return func(input, normalized_shape, weight, bias, eps)
    out = func(input.reshape(-1, folding.clients, *normalized_shape), normalized_shape, eps=eps)
    if weight is not None:
        out = out * weight.view(out.shape[1:])
    if bias is not None:
        out = out + bias.view(out.shape[1:])
    return out.reshape(input.shape)


def instance_norm(folding: Folding, func: Callable, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return safe_on_one_image(func, input, *args, **kwargs)


def batch_norm(
    folding: Folding,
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
    """As in the plain trainer, a client with one row uses the running statistics and leaves them alone."""
    departures = folding.departures
    counts = folding.counts if training else None
    momentum = momentum if departures.records_statistics else 0.0
    if counts is not None:
        departures.uncount(running_mean, counts.eq(1).long())
    if can_fuse(input, weight, bias, running_mean, running_var):
        assert weight is not None and bias is not None
        if training and len(input) == 1:
            departures.uncount(running_mean, 1)
        source = folding.planes(input)
        running = Running(running_mean, running_var, momentum, not training)
        statistics = Statistics(source, folding.counts, weight, bias, by_channel(*input.shape[:2]), eps, running)
        return folding.lazily(FusedLayers(source, statistics))
    folding.materialise()
    # An image of one pixel has two sets of strides, and backward is ten times slower if its gradient has the other.
    x = input.flatten(1) if input.is_cpu and input.shape[2:].numel() == 1 else input
    if counts is None:
        out = departures.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    else:
        out = _ragged_batch_norm(x.float(), counts, running_mean, running_var, weight, bias, momentum, eps)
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
    """This BatchNorm sees only each client's real samples."""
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
