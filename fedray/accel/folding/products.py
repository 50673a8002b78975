"""Linear layers, and convolutions on tiny images, run as batched matrix products.

The gradient of such a layer's weights is `grad_output.T @ inputs`. The backward pass keeps it as those two factors, so
that the optimiser can multiply them straight into the weights.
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
"""A convolution with fewer weights is quicker in another form."""


class Piece(NamedTuple):
    """This is one product of a plan. A span of each sample's inputs, times a span of the weights, adds to one pixel."""

    inputs: slice
    weights: slice
    pixel: int
    first: bool
    """This is set if no earlier piece adds to that output pixel."""


class ProductPlan(NamedTuple):
    """This lists the products that make up a layer."""

    pieces: tuple[Piece, ...]
    size: tuple[int, ...] = ()
    """This is the output's height and width. It is empty for a linear layer."""
    window: Window | None = None

    def add_gradient(self, target: Tensor, inputs: Tensor, grad_output: Tensor) -> None:
        """Add the weights' gradient to `target`. `grad_output` is pixels × clients × samples × outputs."""
        matrices = target.view(len(target), grad_output.shape[-1], -1)
        grad_pixels = grad_output.mT.unbind()
        for piece in self.pieces:
            accumulate(_columns(matrices, piece.weights), grad_pixels[piece.pixel], _columns(inputs, piece.inputs))


LINEAR = ProductPlan((Piece(inputs=slice(None), weights=slice(None), pixel=0, first=True),))


class _Reach(NamedTuple):
    """Along one axis, the taps of one output position meet the image from `first_tap` up to `end_tap`."""

    first_tap: int
    end_tap: int
    origin: int
    """Tap 0 lies at this position of the image, which is negative in the padding."""


def _reaches(side: int, taps: int, stride: int, padding: int) -> list[_Reach]:
    origins = range(-padding, side + padding - taps + 1, stride)
    return [_Reach(max(0, -origin), min(taps, side - origin), origin) for origin in origins]


@functools.cache
def plan_convolution(
    image: tuple[int, ...], weight: tuple[int, ...], stride: tuple, padding: tuple
) -> ProductPlan | None:
    """Return the products that touch no padding, or None unless they are few and large enough to beat a convolution.

    There is one product for each output pixel and each row of the kernel that meets the image there.
    """
    outputs, channels, *kernel = weight
    rows, columns = map(_reaches, image, kernel, stride, padding)
    if not rows or not columns or any(reach.first_tap >= reach.end_tap for reach in rows + columns):
        return None
    piece_count = sum(row.end_tap - row.first_tap for row in rows) * len(columns)
    if piece_count > MAX_PIECES or outputs * channels * kernel[0] * kernel[1] < MIN_WEIGHTS:
        return None
    top = min(row.first_tap for row in rows)
    bottom = max(row.end_tap for row in rows)
    left = min(column.first_tap for column in columns)
    right = max(column.end_tap for column in columns)

    def all_channels(first: int, count: int) -> slice:
        """Return the span of some neighbouring pixels or taps."""
        return slice(first * channels, (first + count) * channels)

    pieces = []
    for out_row, row in enumerate(rows):
        for out_column, column in enumerate(columns):
            taps = column.end_tap - column.first_tap
            for kernel_row in range(row.first_tap, row.end_tap):
                first_pixel = (row.origin + kernel_row) * image[1] + column.origin + column.first_tap
                first_tap = (kernel_row - top) * (right - left) + column.first_tap - left
                piece = Piece(
                    inputs=all_channels(first_pixel, taps),
                    weights=all_channels(first_tap, taps),
                    pixel=out_row * len(columns) + out_column,
                    first=kernel_row == row.first_tap,
                )
                pieces.append(piece)
    return ProductPlan(tuple(pieces), (len(rows), len(columns)), (top, bottom, left, right))


def accumulate(out: Tensor, left: Tensor, right: Tensor, adding: bool = True) -> None:
    """Add `left @ right` to `out`, or overwrite `out` unless `adding`. Each is a stack of matrices."""
    if kernels.can_run(out, left, right):
        add_product(out, left, right, adding)
    else:
        out.baddbmm_(left, right, beta=1 if adding else 0)


def _product(left: Tensor, right: Tensor) -> Tensor:
    out = left.new_empty(*left.shape[:2], right.shape[2])
    accumulate(out, left, right, adding=False)
    return out


@dataclass
class Gradient:
    """This is one tensor's gradient for a stack of clients: a dense part, plus products that are not yet computed."""

    dense: Tensor | None = None
    factors: list[tuple[ProductPlan | Taps, Tensor, Tensor]] = field(default_factory=list)
    """Each use of the tensor adds its plan, its inputs and the gradient of its output."""

    def add_to(self, target: Tensor, scale: Tensor | None = None, also: Tensor | None = None) -> Tensor:
        """Add `scale * gradient + also` to `target`, which is clients × entries, and return `target`."""
        if self.dense is not None:
            if scale is None:
                target.add_(self.dense)
            else:
                target.addcmul_(self.dense, scale)
        for plan, inputs, grad_output in self.factors:
            scaled = grad_output if scale is None else grad_output * scale
            # The kernel can add `also` in the same pass over the weights, unless all clients share one input.
            if (
                also is not None
                and plan is LINEAR
                and inputs.stride(0)
                and kernels.can_run(target, inputs, scaled, also)
            ):
                shape = (len(target), scaled.shape[-1], -1)
                add_product(target.view(shape), scaled[0].mT, inputs, True, also.view(shape))
                also = None
            else:
                plan.add_gradient(target, inputs, scaled)
        return target if also is None else target.add_(also)

    def value(self, like: Tensor) -> Tensor:
        """Return the gradient as one tensor with the shape of `like`."""
        if self.dense is not None and not self.factors:
            return self.dense
        return self.add_to(like.new_zeros(like.shape))


class Deferred:
    """This keeps the change in a linear layer's weights as the factors of its SGD steps: `grad_outputs.mT @ inputs`.

    The factors have a row for each sample, so for a client with few samples they are smaller than the matrix. Such a
    client never copies or rewrites the matrix that it downloaded.
    """

    def __init__(self, capacity: int, shape: tuple[int, ...]) -> None:
        out_features, in_features = shape
        self.grad_outputs = torch.empty(capacity, self.most_samples(shape), out_features)
        """These are already scaled by their step's learning rate."""
        self.inputs = torch.empty(capacity, self.most_samples(shape), in_features)
        self.used = 0
        """So many rows of the factors are in use."""

    @staticmethod
    def most_samples(shape: tuple[int, ...]) -> int:
        """Return the number of samples up to which the factors are no larger than a matrix of this shape."""
        out_features, in_features = shape
        return out_features * in_features // (out_features + in_features)

    def clear(self, clients: int, samples: int) -> None:
        self.inputs[:clients, :samples] = 0
        self.grad_outputs[:clients, :samples] = 0
        self.used = 0

    def add(self, gradient: Gradient, scale: Tensor) -> None:
        """Write a step's factors after the rows in use. The caller then raises `used`, which a replay would not do."""
        if gradient.dense is not None or len(gradient.factors) > 1:
            raise RunError("The model used a linear layer's weight in another way than in its first batch.")
        for _, inputs, grad_output in gradient.factors:
            clients, samples, _ = inputs.shape
            rows = slice(self.used, self.used + samples)
            self.inputs[:clients, rows] = inputs
            torch.mul(grad_output[0], scale, out=self.grad_outputs[:clients, rows])

    def factors(self, clients: int) -> tuple[Tensor, Tensor]:
        """Return the rows in use of `inputs` and of `grad_outputs`."""
        return self.inputs[:clients, : self.used], self.grad_outputs[:clients, : self.used]

    def multiply_out(self, out: Tensor) -> None:
        """Write each client's change to `out`, which is clients × entries."""
        inputs, grad_outputs = self.factors(len(out))
        accumulate(out.unflatten(1, (grad_outputs.shape[2], -1)), grad_outputs.mT, inputs, adding=False)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Return the weighted sum of the clients' changes, computed as one product."""
        inputs, grad_outputs = self.factors(len(weights))
        weighted = grad_outputs * weights[:, None, None]
        return _product(weighted.flatten(0, 1).mT[None], inputs.flatten(0, 1)[None]).view(-1)


@dataclass
class Matrices:
    """These are a layer's weights, as clients × outputs × inputs."""

    values: Tensor
    gradient: Gradient | None = None
    """The backward pass adds its factors here. It is None for frozen weights."""
    deferred: Deferred | None = None
    """This holds a change to the weights that `values` does not include."""


def _by_pixel(tensor: Tensor, samples: int, clients: int, channels: int) -> Tensor:
    """Return a view of pixels × clients × samples × channels. The memory is samples × pixels × clients × channels."""
    sample_size = tensor.numel() // samples
    pixel_size = clients * channels
    shape = (sample_size // pixel_size, clients, samples, channels)
    return tensor.as_strided(shape, (pixel_size, channels, sample_size, 1))


def _columns(tensor: Tensor, span: slice) -> Tensor:
    """Return a span of the last axis. For the whole axis, this saves making a view."""
    return tensor if span.stop is None else tensor[..., span]


class Product(torch.autograd.Function):
    """This multiplies folded images or features by each client's matrix.

    `weight` only tells autograd whether the layer trains. `matrices` gives the values and takes their gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, matrices: Matrices, plan: ProductPlan
    ) -> Tensor:
        clients, out_features, in_features = matrices.values.shape
        # The inputs become clients × samples × features. An image's features are its pixels' channels, pixel by pixel.
        if plan.size:
            inputs = x.detach().unflatten(1, (clients, -1)).permute(1, 0, 3, 4, 2).reshape(clients, len(x), -1)
            out = images.empty((len(x), clients * out_features, *plan.size), x)
        else:
            inputs = x.detach().reshape(-1, clients, in_features).transpose(0, 1)
            out = x.new_empty((*x.shape[:-1], x.shape[-1] * out_features // in_features))
        pixels = _by_pixel(out, inputs.shape[1], clients, out_features)
        if bias is not None:
            pixels.copy_(bias.view(clients, 1, out_features))
        for piece in plan.pieces:
            left = _columns(inputs, piece.inputs)
            right = _columns(matrices.values, piece.weights).mT
            accumulate(pixels[piece.pixel], left, right, adding=bias is not None or not piece.first)
        if matrices.deferred and matrices.deferred.used:
            past_inputs, past_grad_outputs = matrices.deferred.factors(clients)
            accumulate(pixels[0], _product(inputs, past_inputs.mT), past_grad_outputs)
        ctx.save_for_backward(inputs if matrices.gradient else None)
        ctx.state = matrices, plan, inputs.shape, x.shape
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kernels.refuse_second_derivative()
        matrices, plan, (clients, samples, features), x_shape = ctx.state
        grad_output = images.channels_last(grads[0]) if plan.size else grads[0].contiguous()
        by_pixel = _by_pixel(grad_output, samples, clients, matrices.values.shape[1])
        grad_bias = by_pixel.sum((0, 2)).view(-1) if ctx.needs_input_grad[2] else None
        if matrices.gradient:
            matrices.gradient.factors.append((plan, ctx.saved_tensors[0], by_pixel))
        if not ctx.needs_input_grad[0]:
            return None, None, grad_bias, None, None

        grad_pixels = by_pixel.unbind()
        if plan.size:
            grad_inputs = grad_output.new_zeros(clients, samples, features)
            for piece in plan.pieces:
                weights = matrices.values[..., piece.weights]
                accumulate(grad_inputs[..., piece.inputs], grad_pixels[piece.pixel], weights)
            grad_images = grad_inputs.view(clients, samples, *x_shape[2:], -1)
            grad_x = grad_images.permute(1, 2, 3, 0, 4).flatten(3).permute(0, 3, 1, 2)  # This folds the clients again.
        else:
            grad_x = grad_output.new_empty(x_shape)
            grad_inputs = _by_pixel(grad_x, samples, clients, features)[0]
            accumulate(grad_inputs, grad_pixels[0], matrices.values, adding=False)
            if matrices.deferred and matrices.deferred.used:
                past_inputs, past_grad_outputs = matrices.deferred.factors(clients)
                accumulate(grad_inputs, _product(grad_pixels[0], past_grad_outputs.mT), past_inputs)
        return grad_x, None, grad_bias, None, None


class TapProducts(torch.autograd.Function):
    """This is a convolution that the kernels run tap by tap. It treats `weight` and `matrices` as `Product` does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, matrices: Matrices, taps: Taps) -> Tensor:
        inputs = images.channels_last(x.detach())
        ctx.save_for_backward(inputs)
        ctx.state = matrices, taps
        return taps.convolve(inputs, matrices.values, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kernels.refuse_second_derivative()
        matrices, taps = ctx.state
        grad_output = images.channels_last(grads[0])
        matrices.gradient.factors.append((taps, ctx.saved_tensors[0], grad_output))
        grad_x = taps.input_gradient(grad_output, matrices.values) if ctx.needs_input_grad[0] else None
        grad_bias = grad_output.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return grad_x, None, grad_bias, None, None
