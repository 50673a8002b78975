"""Linear layers, and convolutions on tiny images, as batched matrix products.

Backward keeps each weight gradient as its two factors, so the update can multiply them straight into the weights.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedray.accel import kernels
from fedray.accel.kernels import images
from fedray.accel.kernels.matrices import add_product
from fedray.accel.kernels.taps import Taps
from fedray.base.errors import RunError
from fedray.base.layout import Window

MAX_PIECES = 10
MIN_WEIGHTS = 2**15


class Piece(NamedTuple):
    """One product: a span of a sample's inputs, a span of each weight row, and the output pixel that they make."""

    inputs: slice
    weights: slice
    pixel: int
    first: bool
    """Whether no earlier piece adds to that pixel."""


class ProductPlan(NamedTuple):
    pieces: tuple[Piece, ...]
    size: tuple[int, ...] = ()
    """The output's height and width; empty for a linear layer."""
    window: Window | None = None

    def add_gradient(self, target: Tensor, inputs: Tensor, errors: Tensor) -> None:
        """`errors` are pixels × clients × samples × outputs."""
        matrices, pixels = target.view(len(target), errors.shape[-1], -1), errors.mT.unbind()
        for piece in self.pieces:
            accumulate(_part(matrices, piece.weights), pixels[piece.pixel], _part(inputs, piece.inputs))


LINEAR = ProductPlan((Piece(slice(None), slice(None), 0, True),))


@functools.cache
def plan_convolution(
    image: tuple[int, ...], weight: tuple[int, ...], stride: tuple, padding: tuple
) -> ProductPlan | None:
    """The products that touch no padding, if they are few and large enough to beat a convolution."""
    outputs, channels, *kernel = weight
    spans = [
        [(max(0, -start), min(taps, side - start), start) for start in range(-pad, side + pad - taps + 1, step)]
        for side, taps, step, pad in zip(image, kernel, stride, padding)
    ]
    if not all(spans) or any(low >= high for axis in spans for low, high, _ in axis):
        return None
    count = sum(high - low for low, high, _ in spans[0]) * len(spans[1])
    if count > MAX_PIECES or outputs * channels * kernel[0] * kernel[1] < MIN_WEIGHTS:
        return None
    (top, bottom), (left, right) = ((min(s[0] for s in axis), max(s[1] for s in axis)) for axis in spans)

    def span(first: int, taps: int) -> slice:
        return slice(first * channels, (first + taps) * channels)

    pieces = tuple(
        Piece(
            span((y + row) * image[1] + x + low, high - low),
            span((row - top) * (right - left) + low - left, high - low),
            down * len(spans[1]) + across,
            row == first,
        )
        for down, (first, last, y) in enumerate(spans[0])
        for across, (low, high, x) in enumerate(spans[1])
        for row in range(first, last)
    )
    return ProductPlan(pieces, (len(spans[0]), len(spans[1])), (top, bottom, left, right))


def accumulate(out: Tensor, left: Tensor, right: Tensor, adding: bool = True) -> None:
    """`out += left @ right`, or `=`, for a stack of each."""
    if kernels.suit(out, left, right):
        add_product(out, left, right, adding)
    else:
        out.baddbmm_(left, right, beta=adding)


def _product(left: Tensor, right: Tensor) -> Tensor:
    accumulate(out := left.new_empty(*left.shape[:2], right.shape[2]), left, right, adding=False)
    return out


@dataclass
class Gradient:
    """One tensor's gradient for a stack of clients: a dense part, and products that are not yet multiplied out."""

    dense: Tensor | None = None
    factors: list[tuple[ProductPlan | Taps, Tensor, Tensor]] = field(default_factory=list)
    """Each product's plan, its inputs and its errors."""

    def add_to(self, target: Tensor, scale: Tensor | None = None, also: Tensor | None = None) -> Tensor:
        """`target += scale * gradient + also`, where `target` is clients × entries."""
        if self.dense is not None:
            target.add_(self.dense) if scale is None else target.addcmul_(self.dense, scale)
        for plan, inputs, errors in self.factors:
            scaled = errors if scale is None else errors * scale
            if also is not None and plan is LINEAR and inputs.stride(0) and kernels.suit(target, inputs, scaled, also):
                shape = (len(target), scaled.shape[-1], -1)
                add_product(target.view(shape), scaled[0].mT, inputs, True, also.view(shape))  # In the same pass.
                also = None
            else:
                plan.add_gradient(target, inputs, scaled)
        return target if also is None else target.add_(also)

    def value(self, like: Tensor) -> Tensor:
        return self.dense if self.dense is not None and not self.factors else self.add_to(like.new_zeros(like.shape))


class Deferred:
    """The change in a linear layer, kept as the factors of its steps for as long as they are the smaller form.

    A client with few samples then never copies or rewrites the matrix that it downloaded.
    """

    def __init__(self, capacity: int, shape: tuple[int, ...]) -> None:
        self.errors, self.inputs = (torch.empty(capacity, self.most_samples(shape), side) for side in shape)
        self.used = 0

    @staticmethod
    def most_samples(shape: tuple[int, ...]) -> int:
        return shape[0] * shape[1] // (shape[0] + shape[1])

    def clear(self, clients: int, samples: int) -> None:
        self.inputs[:clients, :samples] = self.errors[:clients, :samples] = self.used = 0

    def add(self, gradient: Gradient, scale: Tensor) -> None:
        """Write a step's factors behind those in use. The stack then counts them in."""
        if gradient.dense is not None or len(gradient.factors) > 1:
            raise RunError("The model used a linear layer's weight in another way than in its first batch.")
        for _, inputs, errors in gradient.factors:
            clients, samples, _ = inputs.shape
            self.inputs[:clients, self.used : self.used + samples] = inputs
            torch.mul(errors[0], scale, out=self.errors[:clients, self.used : self.used + samples])

    def factors(self, clients: int) -> tuple[Tensor, Tensor]:
        """The change so far is `errors.mT @ inputs`."""
        return self.inputs[:clients, : self.used], self.errors[:clients, : self.used]

    def multiply_out(self, out: Tensor) -> None:
        inputs, errors = self.factors(len(out))
        accumulate(out.unflatten(1, (errors.shape[2], -1)), errors.mT, inputs, adding=False)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Of the clients' changes, as one product."""
        inputs, errors = self.factors(len(weights))
        return _product((errors * weights[:, None, None]).flatten(0, 1).mT[None], inputs.flatten(0, 1)[None]).view(-1)


@dataclass
class Matrices:
    """A layer's weights as clients × outputs × inputs, with where their gradient goes, if they train."""

    values: Tensor
    gradient: Gradient | None = None
    deferred: Deferred | None = None


def _pixels(tensor: Tensor, samples: int, clients: int, rows: int) -> Tensor:
    """Pixels × clients × samples × rows, of a tensor that lies in memory as samples × pixels × clients × rows."""
    sample = tensor.numel() // samples
    return tensor.as_strided((sample // (clients * rows), clients, samples, rows), (clients * rows, rows, sample, 1))


def _part(tensor: Tensor, span: slice) -> Tensor:
    return tensor if span.stop is None else tensor[..., span]


class Product(torch.autograd.Function):
    """Folded images or features, times each client's matrix. `weight` only tells autograd whether the layer trains."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, matrices: Matrices, plan: ProductPlan
    ) -> Tensor:
        clients, rows, columns = matrices.values.shape
        if plan.size:
            inputs = x.detach().unflatten(1, (clients, -1)).permute(1, 0, 3, 4, 2).reshape(clients, len(x), -1)
            out = images.empty((len(x), clients * rows, *plan.size), x)
        else:
            inputs = x.detach().reshape(-1, clients, columns).transpose(0, 1)
            out = x.new_empty((*x.shape[:-1], x.shape[-1] * rows // columns))
        pixels = _pixels(out, inputs.shape[1], clients, rows)
        if bias is not None:
            pixels.copy_(bias.view(clients, 1, rows))
        for piece in plan.pieces:
            factors = _part(inputs, piece.inputs), _part(matrices.values, piece.weights).mT
            accumulate(pixels[piece.pixel], *factors, adding=bias is not None or not piece.first)
        if matrices.deferred and matrices.deferred.used:
            past_inputs, past_errors = matrices.deferred.factors(clients)
            accumulate(pixels[0], _product(inputs, past_inputs.mT), past_errors)
        ctx.save_for_backward(inputs if matrices.gradient else None)
        ctx.state = matrices, plan, inputs.shape, x.shape
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kernels.first_order()
        matrices, plan, (clients, samples, columns), shape = ctx.state
        dense = images.packed(grads[0]) if plan.size else grads[0].contiguous()
        pixels = _pixels(dense, samples, clients, matrices.values.shape[1])
        bias, errors = pixels.sum((0, 2)).view(-1) if ctx.needs_input_grad[2] else None, pixels.unbind()
        if matrices.gradient:
            matrices.gradient.factors.append((plan, ctx.saved_tensors[0], pixels))
        if not ctx.needs_input_grad[0]:
            return None, None, bias, None, None
        if plan.size:
            back = dense.new_zeros(clients, samples, columns)
            for piece in plan.pieces:
                accumulate(back[..., piece.inputs], errors[piece.pixel], matrices.values[..., piece.weights])
            back = back.view(clients, samples, *shape[2:], -1).permute(1, 2, 3, 0, 4).flatten(3).permute(0, 3, 1, 2)
            return back, None, bias, None, None
        back = dense.new_empty(shape)
        by_client = _pixels(back, samples, clients, columns)[0]
        accumulate(by_client, errors[0], matrices.values, adding=False)
        if matrices.deferred and matrices.deferred.used:
            past_inputs, past_errors = matrices.deferred.factors(clients)
            accumulate(by_client, _product(errors[0], past_errors.mT), past_inputs)
        return back, None, bias, None, None


class TapProducts(torch.autograd.Function):
    """The same for a convolution that the kernels run tap by tap."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, matrices: Matrices, taps: Taps) -> Tensor:
        ctx.save_for_backward(inputs := images.packed(x.detach()))
        ctx.state = matrices, taps
        return taps.convolve(inputs, matrices.values, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kernels.first_order()
        (matrices, taps), errors = ctx.state, images.packed(grads[0])
        matrices.gradient.factors.append((taps, ctx.saved_tensors[0], errors))
        back = taps.spread(errors, matrices.values) if ctx.needs_input_grad[0] else None
        return back, None, errors.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None, None, None
