"""What stands in for each PyTorch function while clients are folded."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedray.accel.folding import gpu_forms, norms
from fedray.accel.folding.convolutions import convolution
from fedray.accel.folding.mode import POOLS, RELUS, Folding, each_axis, is_frozen
from fedray.accel.folding.products import LINEAR, Matrices, Product
from fedray.accel.kernels.fused_layers import FusedLayers

_SMALL_LAYER, _SMALL_PRODUCT = 100_000, 2_000_000
"""Below this many weights and multiplications, one client's linear layer is quicker left to PyTorch."""


def _linear(fold: Folding, func: Callable, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    leaf = fold.leaves.get(id(weight))
    if weight.dim() != 2 or input.dim() < 2 or not (leaf or is_frozen(weight, input)):
        return func(input, weight, bias)
    mixed = torch.is_autocast_enabled(input.device.type)
    small = weight.numel() < _SMALL_LAYER and len(weight) * input.numel() < _SMALL_PRODUCT
    if fold.clients == 1 and not (leaf and leaf.deferred) and (mixed or small):
        return func(input, weight, bias)
    matrices = leaf.matrices() if leaf else Matrices(weight[None])
    if not mixed:
        return Product.apply(input, weight, bias, matrices, LINEAR)
    with torch.autocast(input.device.type, enabled=False):
        return Product.apply(input.float(), weight, bias, matrices, LINEAR)


def _relu(fold: Folding, func: Callable, input: Tensor, inplace: bool = False) -> Tensor:
    if isinstance(layers := fold.owed(input), FusedLayers):
        layers = replace(layers, relu=True)
        return fold.lazy_output(layers, input) if inplace else fold.lazy_output(layers)
    if not inplace and fold.can_fuse(input):
        return fold.lazy_output(FusedLayers(fold.planes(input), relu=True))
    fold.pay()
    return func(input, inplace=True) if inplace else func(input)


def _max_pool(
    fold: Folding,
    func: Callable,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    layers, window = fold.owed(input), each_axis(kernel_size, input)
    tiles = each_axis(stride or kernel_size, input) == window and (padding, dilation, ceil_mode) == (0, 1, False)
    fits = input.dim() == POOLS[func] == len(window) + 2 and all(0 < a <= b for a, b in zip(window, input.shape[2:]))
    if tiles and fits and isinstance(layers, FusedLayers) and not layers.window:
        return fold.lazy_output(replace(layers, window=window))
    if tiles and fits and fold.can_fuse(input):
        return fold.lazy_output(FusedLayers(fold.planes(input), window=window))
    fold.pay()
    if input.is_cuda and input.dim() == POOLS[func] == 5:
        sizes = [each_axis(value, input) for value in (kernel_size, stride or kernel_size, padding, dilation)]
        return gpu_forms.max_pool3d(input, sizes, ceil_mode)
    return func(input, kernel_size, stride, padding, dilation, ceil_mode)


def _view(fold: Folding, func: Callable, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A model's `x.view(n, -1)` counts on a memory order that channels-last images do not have."""
    try:
        return func(tensor, *args, **kwargs)
    except RuntimeError:
        return tensor.reshape(*args, **kwargs)


PLAIN_RULES: dict[Callable, Callable] = dict.fromkeys(POOLS, _max_pool)
PLAIN_RULES[functional.batch_norm] = norms.batch_norm
FOLDING_RULES: dict[Callable, Callable] = {
    **PLAIN_RULES,
    **dict.fromkeys((functional.conv1d, functional.conv2d, functional.conv3d), convolution),
    **dict.fromkeys(RELUS, _relu),
    functional.linear: _linear,
    functional.group_norm: norms.group_norm,
    functional.layer_norm: norms.layer_norm,
    Tensor.view: _view,
}
