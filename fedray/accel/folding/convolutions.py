"""A convolution takes the first of several forms that suits it, or else PyTorch's own with a group for each client."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fedray.accel import kernels
from fedray.accel.folding import gpu_forms
from fedray.accel.folding.mode import Folding, is_frozen
from fedray.accel.folding.products import MIN_WEIGHTS, Matrices, Product, ProductPlan, TapProducts, plan_convolution
from fedray.accel.kernels import taps, winograd
from fedray.accel.kernels.convolution import ThinConvolution, geometry
from fedray.accel.unsupported import Unsupported
from fedray.training.departures import each_axis


class Layer(NamedTuple):
    """These are a convolution's arguments, with a number for each axis."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: tuple
    padding: tuple
    dilation: tuple

    @classmethod
    def of(
        cls,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> "Layer | None":
        """Give None for a call that no form takes."""
        if groups != 1 or isinstance(padding, str) or input.dim() != weight.dim():
            return None
        return cls(input, weight, bias, each_axis(stride, input), each_axis(padding, input), each_axis(dilation, input))

    @property
    def usual(self) -> bool:
        return self.x.dim() == 4 and self.dilation == (1, 1)

    def plan(self, weight_shape: tuple) -> ProductPlan | None:
        image = tuple(self.x.shape[2:])
        return plan_convolution(image, tuple(weight_shape), self.stride, self.padding) if self.usual else None


def convolution(
    folding: Folding,
    func: Callable,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    input = folding.apart_from_weights(input)
    layer = Layer.of(input, weight, bias, stride, padding, dilation, groups)
    leaf = folding.leaves.get(id(weight))
    compiled = kernels.can_run(input, weight, bias) and (bias is None or bias.shape == weight.shape[:1])
    if leaf and leaf.deferred:
        raise Unsupported(f"it uses {leaf.slot.name} in more than one way")
    if leaf and leaf.slot.window:  # The leaf holds only the taps that meet a pixel.
        plan = layer and layer.plan(leaf.slot.shape)
        if not layer or not plan or plan.window != leaf.slot.window:
            raise Unsupported(f"{leaf.slot.name} gets images of more than one size")
        out = _by_taps(folding, layer) if compiled else None
        return Product.apply(input, weight, bias, leaf.matrices(), plan) if out is None else out
    for form in (_frozen, _winograd, _by_taps, _thin) if compiled else (_frozen, _on_gpu):
        if layer and (out := form(folding, layer)) is not None:
            return out
    return func(input, weight, bias, stride, padding, dilation, groups * folding.clients)


def _frozen(folding: Folding, layer: Layer) -> Tensor | None:
    x, weight, bias, *_ = layer
    plan = layer.plan(weight.shape) if is_frozen(weight, x) else None
    if plan is None or plan.window is None:
        return None
    key = (id(weight), plan.window)
    if key not in folding.frozen_taps:
        top, bottom, left, right = plan.window
        folding.frozen_taps[key] = weight[..., top:bottom, left:right].movedim(1, -1).reshape(1, len(weight), -1)
    return Product.apply(x, weight, bias, Matrices(folding.frozen_taps[key]), plan)


def _winograd(folding: Folding, layer: Layer) -> Tensor | None:
    x, weight, bias, stride, padding, _ = layer
    if layer.usual and stride == (1, 1) and winograd.is_faster(x.shape, weight.shape, folding.clients, padding):
        return winograd.Winograd.apply(x, weight, bias, folding.clients, padding, folding.counts)
    return None


def _by_taps(folding: Folding, layer: Layer) -> Tensor | None:
    x, weight, bias, stride, padding, _ = layer
    leaf = folding.leaves.get(id(weight))
    if not (leaf and leaf.slot.channels_last and layer.usual and x.shape[1] == folding.clients * leaf.slot.shape[1]):
        return None
    if math.prod(leaf.slot.shape) < MIN_WEIGHTS or x.shape[2:].numel() > taps.MOST_PIXELS:
        return None
    places = taps.taps(x.shape, leaf.slot.shape, leaf.slot.window, stride, padding)
    return TapProducts.apply(x, weight, bias, leaf.matrices(), places) if places.valid else None


def _thin(folding: Folding, layer: Layer) -> Tensor | None:
    x, weight, bias, *steps = layer
    if weight.numel() >= MIN_WEIGHTS * folding.clients:
        return None
    places = geometry(x.shape, weight.shape, bias is not None, folding.clients, *steps)
    return folding.lazily(ThinConvolution(x, weight, bias, places)) if places.valid else None


def _on_gpu(folding: Folding, layer: Layer) -> Tensor | None:
    x, weight, bias, stride, padding, _ = layer
    patches = x.numel() * weight.shape[2:].numel() // math.prod(stride)
    if x.is_cuda and folding.clients > 1 and layer.usual and patches <= gpu_forms.MOST_PATCH_ENTRIES:
        return gpu_forms.convolution(x, weight, bias, folding.clients, stride, padding)
    return None
