"""What stands in for each PyTorch function while clients are folded."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedray import kernels
from fedray.errors import RunError
from fedray.kernels import images
from fedray.kernels.convolution import Convolution, geometry
from fedray.kernels.tails import Tail
from fedray.kernels.taps import MOST_PIXELS, taps
from fedray.training import gpu_forms, norms
from fedray.training.folding import POOLS, RELUS, Folding, Leaf
from fedray.training.products import LINEAR, MIN_WEIGHTS, Matrices, Plan, Product, TapProducts, plan_convolution

_SMALL_LAYER, _SMALL_PRODUCT = 100_000, 2_000_000
"""Below this many weights and multiplications, one client's linear layer is quicker left to PyTorch."""


def as_products(
    image: Tensor, weight_shape: tuple, stride: Any, padding: Any, dilation: Any, groups: int
) -> Plan | None:
    if not _is_usual(image, padding, dilation, groups):
        return None
    return plan_convolution(
        tuple(image.shape[2:]), tuple(weight_shape), _each_axis(stride, image), _each_axis(padding, image)
    )


def _is_usual(image: Tensor, padding: Any, dilation: Any, groups: int) -> bool:
    return image.dim() == 4 and groups == 1 and not isinstance(padding, str) and _each_axis(dilation, image) == (1, 1)


def _each_axis(value: Any, image: Tensor) -> tuple:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * (image.dim() - 2) if len(values) == 1 else values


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
    if leaf is not None and leaf.slot.channels_last:
        slot, plan = leaf.slot, as_products(input, leaf.slot.shape, stride, padding, dilation, groups)
        if slot.window and (plan is None or plan.window != slot.window):
            raise RunError(f"{slot.name} got an image of another size than in the first batch. Use one size.")
        if fold.compiled and _is_usual(input, padding, dilation, groups) and _suits_taps(input, leaf, bias):
            by_tap = taps(input.shape, slot.shape, slot.window, _each_axis(stride, input), _each_axis(padding, input))
            if by_tap.valid:
                return TapProducts.apply(input, weight, bias, leaf.matrices(), by_tap)
        if slot.window:
            return Product.apply(input, weight, bias, leaf.matrices(), plan)
    if _is_frozen(weight, input):
        plan = as_products(input, weight.shape, stride, padding, dilation, groups)
        if plan is not None and plan.window:
            key, (top, bottom, left, right) = (id(weight), plan.window), plan.window
            if key not in fold.frozen:
                fold.frozen[key] = weight[..., top:bottom, left:right].movedim(1, -1).reshape(1, len(weight), -1)
            return Product.apply(input, weight, bias, Matrices(fold.frozen[key]), plan)
    thin = weight.numel() < MIN_WEIGHTS * fold.clients and groups == 1 and not isinstance(padding, str)
    if fold.compiled and thin and input.dim() == weight.dim() and kernels.suit(input, weight, bias):
        steps = (_each_axis(value, input) for value in (stride, padding, dilation))
        places = geometry(input.shape, weight.shape, bias is not None, fold.clients, *steps)
        if places.valid and (bias is None or bias.shape == weight.shape[:1]):
            return Convolution.apply(input, weight, bias, places)
    if input.is_cuda and fold.clients > 1 and _is_usual(input, padding, dilation, groups):
        strides = _each_axis(stride, input)
        if input.numel() * weight.shape[2:].numel() <= gpu_forms.MOST_PATCH_ENTRIES * strides[0] * strides[1]:
            return gpu_forms.convolution(input, weight, bias, fold.clients, strides, _each_axis(padding, input))
    return func(input, weight, bias, stride, padding, dilation, groups * fold.clients)


def _suits_taps(image: Tensor, leaf: Leaf, bias: Tensor | None) -> bool:
    fits = image.shape[1] == len(leaf.values) * leaf.slot.shape[1] and len(leaf.slot.shape) == 4
    wide = math.prod(leaf.slot.shape) >= MIN_WEIGHTS and image.shape[2:].numel() <= MOST_PIXELS
    return fits and wide and kernels.suit(image, leaf.values, bias)


def _linear(fold: Folding, func: Callable, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    leaf = fold.leaves.get(id(weight))
    if weight.dim() != 2 or input.dim() < 2 or not (leaf or _is_frozen(weight, input)):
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


def _is_frozen(weight: Tensor, input: Tensor) -> bool:
    """A stack puts plain tensors in place of the parameters that train, so those that remain are frozen."""
    return isinstance(weight, torch.nn.Parameter) and not torch.is_autocast_enabled(input.device.type)


def _relu(fold: Folding, func: Callable, input: Tensor, inplace: bool = False) -> Tensor:
    tail = fold.owed(input)
    if tail is None and (inplace or not fold.takes_tail(input)):
        fold.pay()
        return func(input, inplace=True) if inplace else func(input)
    return fold.promise(replace(tail or Tail(images.packed(input)), relu=True), input if inplace else None)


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
    tail, window = fold.owed(input), _each_axis(kernel_size, input)
    tiles = _each_axis(stride or kernel_size, input) == window and (padding, dilation, ceil_mode) == (0, 1, False)
    fits = input.dim() == POOLS[func] == len(window) + 2 and all(0 < a <= b for a, b in zip(window, input.shape[2:]))
    if tiles and fits and (tail or fold.takes_tail(input)):
        return (tail or Tail(images.packed(input))).pool(window)
    fold.pay()
    if input.is_cuda and input.dim() == POOLS[func] == 5:
        sizes = [_each_axis(value, input) for value in (kernel_size, stride or kernel_size, padding, dilation)]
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
    **dict.fromkeys((functional.conv1d, functional.conv2d, functional.conv3d), _convolution),
    **dict.fromkeys(RELUS, _relu),
    functional.linear: _linear,
    functional.group_norm: norms.group_norm,
    functional.layer_norm: norms.layer_norm,
    Tensor.view: _view,
}
