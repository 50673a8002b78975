"""Linear layers, and convolutions on tiny images, as batched matrix products.

Backward keeps each weight gradient as its two factors, so the update can multiply them straight into the weights.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedray.errors import RunError
from fedray.models.layout import Window

MAX_PIECES = 10
MIN_WEIGHTS = 2**15
# PyTorch's own products go through MKL, which leaves AVX-512 unused on AMD processors; oneDNN uses it on all.
_HAS_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN_MULTIPLICATIONS = 3_000_000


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


def accumulate(out: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> None:
    """`out += scale * left @ right`, for a stack of each."""
    if len(right) > 1 and right.stride(0) == 0:  # The clients share one matrix, so one large product serves all.
        out.add_(_multiply(left.flatten(0, 1), right[0]).view(out.shape), alpha=scale)
    elif _suits_onednn(left, right):
        for client in range(len(out)):
            out[client].add_(_multiply(left[client], right[client]), alpha=scale)
    else:
        out.baddbmm_(left, right, alpha=scale)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return _HAS_AVX512 and left.is_cpu and left.shape[-2] * left.shape[-1] * right.shape[-1] >= _ONEDNN_MULTIPLICATIONS


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    if not _suits_onednn(left, right):
        return left @ right
    # Given a slice of a matrix, oneDNN falls back to a kernel that is a thousand times slower.
    dense = right.contiguous().T if right.stride(1) == 1 else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), dense, None, "none", [], "")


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
                accumulate(matrices[..., piece.weights], errors[piece.pixel].mT, inputs[..., piece.inputs], scale)
        return target

    def value(self, like: Tensor) -> Tensor:
        return self.dense if self.dense is not None and not self.factors else self.add_to(torch.zeros_like(like))


class Deferred:
    """The change in a linear layer, kept as the factors of its steps for as long as they are the smaller form.

    A client with few samples then never copies or rewrites the matrix that it downloaded.
    """

    def __init__(self, start: Tensor, shape: tuple[int, ...], samples: int) -> None:
        self.inputs = start.new_zeros(len(start), samples, shape[1])
        self.errors = start.new_zeros(len(start), samples, shape[0])
        self.used = 0

    @staticmethod
    def pays(shape: tuple[int, ...], samples: int) -> bool:
        return samples * (shape[0] + shape[1]) <= shape[0] * shape[1]

    def add(self, gradient: Gradient, scale: float) -> None:
        if gradient.dense is not None or len(gradient.factors) > 1:
            raise RunError("The model used a linear layer's weight in another way than in its first batch.")
        for _, inputs, errors in gradient.factors:
            clients, samples, _ = inputs.shape
            self.inputs[:clients, self.used : self.used + samples] = inputs
            self.errors[:clients, self.used : self.used + samples] = scale * errors[0]
            self.used += samples

    def factors(self, clients: int) -> tuple[Tensor, Tensor]:
        """The change so far is `errors.mT @ inputs`."""
        return self.inputs[:clients, : self.used], self.errors[:clients, : self.used]

    def multiply_out(self, out: Tensor) -> None:
        for change, inputs, errors in zip(out, *self.factors(len(out))):
            change.copy_(_multiply(errors.T, inputs).view(-1))


@dataclass
class Matrices:
    """A layer's weights as clients × outputs × inputs, with where their gradient goes, if they train."""

    values: Tensor
    gradient: Gradient | None = None
    deferred: Deferred | None = None


class Product(torch.autograd.Function):
    """Folded images or features, times each client's matrix. `weight` only tells autograd whether the layer trains."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, matrices: Matrices, plan: Plan) -> Tensor:
        x, (clients, rows, columns) = x.detach(), matrices.values.shape
        if plan.size:
            inputs = x.unflatten(1, (clients, -1)).permute(1, 0, 3, 4, 2).reshape(clients, len(x), -1)
        else:
            inputs = x.reshape(-1, clients, columns).transpose(0, 1)
        out = x.new_empty(plan.pieces[-1].pixel + 1, clients, inputs.shape[1], rows)
        if bias is None:
            out.zero_()
        else:
            out.copy_(bias.view(clients, 1, rows))
        for piece in plan.pieces:
            accumulate(out[piece.pixel], inputs[..., piece.inputs], matrices.values[..., piece.weights].mT)
        if matrices.deferred and matrices.deferred.used:
            past_inputs, past_errors = matrices.deferred.factors(clients)
            out[0].baddbmm_(inputs @ past_inputs.mT, past_errors)
        ctx.save_for_backward(inputs if matrices.gradient else None)
        ctx.state = matrices, plan, inputs.shape, x.shape
        out = out.permute(2, 0, 1, 3)
        if plan.size:
            return out.reshape(len(x), *plan.size, -1).contiguous().permute(0, 3, 1, 2).detach()
        return (out.reshape(-1, rows) if x.dim() == 2 else out.reshape(*x.shape[:-1], -1)).contiguous().detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        matrices, plan, (clients, samples, columns), shape = ctx.state
        errors = grads[0].permute(0, 2, 3, 1) if plan.size else grads[0]
        errors = errors.contiguous().view(samples, -1, clients, matrices.values.shape[1])
        bias = errors.sum((0, 1)).view(-1) if ctx.needs_input_grad[2] else None
        errors = errors.permute(1, 2, 0, 3)
        if matrices.gradient:
            matrices.gradient.factors.append((plan, ctx.saved_tensors[0], errors))
        if not ctx.needs_input_grad[0]:
            return None, None, bias, None, None
        back = errors.new_zeros(clients, samples, columns)
        for piece in plan.pieces:
            accumulate(back[..., piece.inputs], errors[piece.pixel], matrices.values[..., piece.weights])
        if matrices.deferred and matrices.deferred.used:
            past_inputs, past_errors = matrices.deferred.factors(clients)
            back.baddbmm_(errors[0] @ past_errors.mT, past_inputs)
        if plan.size:
            back = back.view(clients, samples, *shape[2:], -1).permute(1, 2, 3, 0, 4).flatten(3).permute(0, 3, 1, 2)
        else:
            back = back.transpose(0, 1).reshape(shape)
        return back, None, bias, None, None
