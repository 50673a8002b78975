"""These folded forms stand in for PyTorch's functions. Each takes the mode and the function before its arguments."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedray.accel.folding import norms
from fedray.accel.folding.convolutions import convolution
from fedray.accel.folding.guard import CONVOLUTIONS
from fedray.accel.folding.mode import MAX_POOLS, RELUS, Folding, is_frozen
from fedray.accel.folding.products import LINEAR, Matrices, Product
from fedray.accel.kernels.fused_layers import FusedLayers, can_fuse
from fedray.accel.unsupported import Unsupported
from fedray.training.departures import each_axis, repeatable_max_pool3d

# With fewer weights and multiplications than these, one client's linear layer is quicker left to PyTorch.
_SMALL_LAYER = 100_000
_SMALL_PRODUCT = 2_000_000


def _linear(folding: Folding, func: Callable, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    leaf = folding.leaves.get(id(weight))
    deferred = leaf is not None and leaf.deferred is not None
    usual = weight.dim() == 2 and input.dim() >= 2 and (bias is None or bias.dim() == 1)
    if leaf and leaf.is_incomplete and not (usual and deferred and input.shape[:-1] == (folding.samples,)):
        raise Unsupported(f"it uses {leaf.slot.name} in more than one way")
    if not usual or not (leaf or is_frozen(weight, input)):
        return func(input, weight, bias)
    mixed = torch.is_autocast_enabled(input.device.type)
    small = weight.numel() < _SMALL_LAYER and len(weight) * input.numel() < _SMALL_PRODUCT
    if folding.clients == 1 and not deferred and (mixed or small):
        return func(input, weight, bias)
    if input.shape[-1] != folding.clients * weight.shape[1]:
        raise Unsupported("a linear layer gets an input of the wrong size")
    matrices = leaf.matrices() if leaf else Matrices(weight[None])
    input = folding.apart_from_weights(input)
    if not mixed:
        return Product.apply(input, weight, bias, matrices, LINEAR)
    with torch.autocast(input.device.type, enabled=False):
        return Product.apply(input.float(), weight, bias, matrices, LINEAR)


def _relu(folding: Folding, func: Callable, input: Tensor, inplace: bool = False) -> Tensor:
    if isinstance(layers := folding.pending(input), FusedLayers):
        layers = replace(layers, relu=True)
        return folding.lazily(layers, input) if inplace else folding.lazily(layers)
    if not inplace and can_fuse(input):
        return folding.lazily(FusedLayers(folding.planes(input), relu=True))
    folding.materialise()
    return func(input, inplace=True) if inplace else func(input)


def _max_pool(
    folding: Folding,
    func: Callable,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    layers = folding.pending(input)
    window = each_axis(kernel_size, input)
    side_by_side = each_axis(stride or kernel_size, input) == window and (padding, dilation, ceil_mode) == (0, 1, False)
    batched = input.dim() == MAX_POOLS[func] == len(window) + 2
    if side_by_side and batched and all(0 < size <= side for size, side in zip(window, input.shape[2:])):
        if isinstance(layers, FusedLayers) and not layers.window:
            return folding.lazily(replace(layers, window=window))
        if can_fuse(input):
            return folding.lazily(FusedLayers(folding.planes(input), window=window))
    folding.materialise()
    pool = repeatable_max_pool3d if input.is_cuda and input.dim() == MAX_POOLS[func] == 5 else func
    return pool(input, kernel_size, stride, padding, dilation, ceil_mode)


def _view(folding: Folding, func: Callable, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A model's `x.view(n, -1)` counts on a memory order that channels-last images do not have."""
    try:
        return func(tensor, *args, **kwargs)
    except RuntimeError:
        return tensor.reshape(*args, **kwargs)


FOLDED_FORMS: dict[Callable, Callable] = {
    **dict.fromkeys(CONVOLUTIONS, convolution),
    **dict.fromkeys(MAX_POOLS, _max_pool),
    **dict.fromkeys(RELUS, _relu),
    functional.linear: _linear,
    functional.batch_norm: norms.batch_norm,
    functional.group_norm: norms.group_norm,
    functional.instance_norm: norms.instance_norm,
    functional.layer_norm: norms.layer_norm,
    Tensor.view: _view,
}
