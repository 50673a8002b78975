"""Linear layers, and convolutions on tiny images, as batched matrix products.

Backward keeps each weight gradient as its two factors, so the update can multiply them straight into the weights.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedray.models.layout import Window

MAX_PIECES = 10
MIN_WEIGHTS = 2**15


class Piece(NamedTuple):
    """One product: a span of a sample's inputs, a span of each weight row, and the output pixel that they make."""

    inputs: slice
    weights: slice
    pixel: int


class Plan(NamedTuple):
    pieces: tuple[Piece, ...]
    size: tuple[int, ...] = ()
    """The output's height and width; empty for a linear layer."""
    window: Window | None = None


LINEAR = Plan((Piece(slice(None), slice(None), 0),))


@functools.cache
def plan_convolution(image: tuple[int, ...], weight: tuple[int, ...], stride: tuple, padding: tuple) -> Plan | None:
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
        )
        for down, (first, last, y) in enumerate(spans[0])
        for across, (low, high, x) in enumerate(spans[1])
        for row in range(first, last)
    )
    return Plan(pieces, (len(spans[0]), len(spans[1])), (top, bottom, left, right))


@dataclass
class Gradient:
    """One tensor's gradient for a stack of clients: a dense part, and products that are not yet multiplied out."""

    dense: Tensor | None = None
    factors: list[tuple[Plan, Tensor, Tensor]] = field(default_factory=list)

    def add_to(self, target: Tensor, scale: float = 1.0) -> Tensor:
        """`target += scale * gradient`, where `target` is clients × entries."""
        if self.dense is not None:
            target.add_(self.dense, alpha=scale)
        for plan, inputs, errors in self.factors:
            matrices = target.view(len(target), errors.shape[-1], -1)
            for piece in plan.pieces:
                matrices[..., piece.weights].baddbmm_(errors[piece.pixel].mT, inputs[..., piece.inputs], alpha=scale)
        return target

    def value(self, like: Tensor) -> Tensor:
        return self.dense if self.dense is not None and not self.factors else self.add_to(torch.zeros_like(like))


class Product(torch.autograd.Function):
    """Folded images or features, times `clients` weight matrices that lie one below another."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, clients: int, plan: Plan, sink: Any
    ) -> Tensor:
        x, weight, rows = x.detach(), weight.detach(), len(weight) // clients
        matrices = (weight.permute(0, 2, 3, 1) if plan.size else weight).reshape(clients, rows, -1)
        if plan.size:
            inputs = x.unflatten(1, (clients, -1)).permute(1, 0, 3, 4, 2).reshape(clients, len(x), -1)
        else:
            inputs = x.reshape(-1, clients, matrices.shape[2]).transpose(0, 1)
        out = x.new_empty(plan.pieces[-1].pixel + 1, clients, inputs.shape[1], rows)
        if bias is None:
            out.zero_()
        else:
            out.copy_(bias.view(clients, 1, rows))
        for piece in plan.pieces:
            out[piece.pixel].baddbmm_(inputs[..., piece.inputs], matrices[..., piece.weights].mT)
        ctx.state = inputs, matrices, plan, sink, x.shape
        out = out.permute(2, 0, 1, 3)
        if plan.size:
            return out.reshape(len(x), *plan.size, -1).contiguous().permute(0, 3, 1, 2).detach()
        return (out.reshape(-1, rows) if x.dim() == 2 else out.reshape(*x.shape[:-1], -1)).contiguous().detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, matrices, plan, sink, shape = ctx.state
        clients, samples, _ = inputs.shape
        errors = grads[0].permute(0, 2, 3, 1) if plan.size else grads[0]
        errors = errors.contiguous().view(samples, -1, clients, matrices.shape[1])
        bias = errors.sum((0, 1)).view(-1) if ctx.needs_input_grad[2] else None
        errors = errors.permute(1, 2, 0, 3)
        if sink is not None:
            sink.factors.append((plan, inputs, errors))
        if not ctx.needs_input_grad[0]:
            return None, None, bias, None, None, None
        back = inputs.new_zeros(inputs.shape)
        for piece in plan.pieces:
            back[..., piece.inputs].baddbmm_(errors[piece.pixel], matrices[..., piece.weights])
        if plan.size:
            back = back.view(clients, samples, *shape[2:], -1).permute(1, 2, 3, 0, 4).flatten(3).permute(0, 3, 1, 2)
        else:
            back = back.transpose(0, 1).reshape(shape)
        return back, None, bias, None, None, None
