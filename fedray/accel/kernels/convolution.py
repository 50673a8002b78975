"""A thin convolution, which is one with few weights, runs as matrix products that read the image's patches in place.

Each client convolves its own channels of a folded image with its own weights.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedray.accel.kernels import images, refuse_second_derivative
from fedray.accel.kernels.matrices import copy_rows, multiply
from fedray.accel.kernels.pooled_backward import backward_through_argmax, chunks_of_patch
from fedray.accel.kernels.tables import Grid, Rows, line, offsets

_ZERO_AND_ONE = torch.tensor([[0.0], [1.0]], device="cpu")


class Geometry:
    """This holds the sizes and tables of a convolution of one shape. If `valid` is false, it has no tables.

    The input is copied into one zero-padded image for each client. A bias counts as the weight of one more entry of
    each patch. That entry is read from a block of ones, which lies behind the padded images and is as large as they.
    """

    def __init__(
        self, shape: tuple, weight: tuple, biased: bool, clients: int, stride: tuple, padding: tuple, dilation: tuple
    ) -> None:
        samples, folded_channels, *sides = shape
        folded_outputs, channels, *kernel = weight
        outputs = folded_outputs // clients
        padded_sides = [side + 2 * pad for side, pad in zip(sides, padding)]
        padded_shape = (samples, channels, *padded_sides)
        out_sides = [
            (side - (taps - 1) * spacing - 1) // step + 1
            for side, taps, spacing, step in zip(padded_sides, kernel, dilation, stride)
        ]
        self.clients = clients
        self.channels = channels
        """Each client has so many input channels."""
        self.biased = biased
        self.input_shape = shape
        self.output_shape = (samples, folded_outputs, *out_sides)
        self.padded_size = clients * math.prod(padded_shape)
        self.patch_size = math.prod(weight[1:])
        self.weights_per_output = self.patch_size + 1 if biased else self.patch_size
        self.has_contiguous_patch_rows = dilation[-1] == 1
        self.valid = (
            min(out_sides) > 0
            and min(padding) >= 0
            and folded_channels == clients * channels
            and folded_outputs % clients == 0
        )
        if not self.valid:
            return

        def pixels(sides: Sequence[int], sample_step: int, steps: Sequence[int]) -> np.ndarray:
            """Return the offset of each pixel of each sample. Batches of nearly one size share a cached table."""
            rounded_samples = 1 << (samples - 1).bit_length()
            return offsets((rounded_samples, *sides), (sample_step, *steps))[: samples * math.prod(sides)]

        input_sample_step, _, *input_steps = images.strides(shape)
        padded_sample_step, _, *padded_steps = images.strides(padded_shape)
        out_sample_step, _, *out_steps = images.strides(self.output_shape)
        self.patch_steps = [step * factor for step, factor in zip(padded_steps, stride)]
        """Neighbouring patches lie so far apart in a padded image, along each spatial axis."""
        tap_steps = [step * factor for step, factor in zip(padded_steps, dilation)]
        padded_images = line(clients, math.prod(padded_shape))
        patch = offsets((*kernel, channels), (*tap_steps, 1))

        # Padding copies `input` to `interior`. Both are clients × pixels × channels.
        first_real_pixel = sum(pad * step for pad, step in zip(padding, padded_steps))
        self.input = Rows(line(clients, channels), pixels(sides, input_sample_step, input_steps))
        self.interior = Rows(padded_images + first_real_pixel, pixels(sides, padded_sample_step, padded_steps))

        # The forward pass is `output = patches @ weights`, with a matrix for each client and a row for each pixel.
        self.patches = Grid(
            padded_images,
            pixels(out_sides, padded_sample_step, self.patch_steps),
            np.append(patch, self.padded_size) if biased else patch,
        )
        self.weights = Grid(
            line(clients, outputs * self.weights_per_output),
            line(self.weights_per_output),
            line(outputs, self.weights_per_output),
        )
        self.output = Grid(line(clients, outputs), pixels(out_sides, out_sample_step, out_steps), line(outputs))

        # The weights' gradient is `patches_transposed @ grad_output`.
        self.patches_transposed = self.patches.transposed()

        # The input's gradient is `patch_rows += grad_output @ weight_rows`, with a matrix for each row of the kernel.
        # The pixels are taken down the image and not across it, so that one store does not overlap the last.
        self.patch_row_size = row_size = kernel[-1] * channels
        kernel_rows = self.patch_size // row_size
        self.patch_rows = Grid(
            np.add.outer(padded_images, patch[::row_size]).ravel(),
            pixels(out_sides[::-1], padded_sample_step, self.patch_steps[::-1]),
            patch[:row_size],
        )
        self.grad_output = Grid(
            self.output.stack.repeat(kernel_rows),
            pixels(out_sides[::-1], out_sample_step, out_steps[::-1]),
            line(outputs),
        )
        self.weight_rows = Grid(
            offsets((clients, kernel_rows), (outputs * self.weights_per_output, row_size)),
            self.weights.columns,
            line(row_size),
        )


geometry = functools.lru_cache(512)(Geometry)


def fold(stack: Tensor) -> Tensor:
    """Turn images of samples × clients × channels × … into one folded, channels-last image for each sample."""
    samples, clients, channels, *sides = stack.shape
    pixels = math.prod(sides)
    image_size = channels * pixels
    source = images.channels_last(stack.flatten(0, 1))
    out = images.empty((samples, clients * channels, *sides))
    copy_rows(
        out,
        offsets((samples, clients), (clients * image_size, channels)),
        offsets((pixels,), (clients * channels,)),
        source,
        offsets((samples * clients,), (image_size,)),
        offsets((pixels,), (channels,)),
        channels,
    )
    return out


class ThinConvolution:
    """This is one call of a convolution. It holds copies of the inputs in the order in which the kernels read them."""

    @torch.no_grad()
    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
        self.inputs = (x, weight, bias)
        self.input_version = x._version
        self.geometry = geometry
        rows = weight.detach().movedim(1, -1).flatten(1)
        self.matrix = rows.contiguous() if bias is None else torch.cat([rows, bias[:, None]], dim=1)
        """Each row holds the weights of one output channel, and then its bias."""
        if bias is None:
            self.padded = x.new_zeros(geometry.padded_size)
        else:
            self.padded = x.new_empty(2, geometry.padded_size).copy_(_ZERO_AND_ONE)
        copy_rows(self.padded, *geometry.interior, images.channels_last(x), *geometry.input, geometry.channels)

    def lazy_output(self) -> tuple[Tensor, Callable[[Tensor], None]]:
        """Return the output, which is in autograd's graph but holds no values yet, and a function that fills it."""
        return _Convolution.apply(*self.inputs, self), self._fill

    def _fill(self, out: Tensor) -> None:
        grids = self.geometry
        multiply(out, *grids.output, self.padded, *grids.patches, self.matrix, *grids.weights, False, 0, 0)

    def gradients(self, grad_output: Tensor, needs_grad: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
        """Return the gradients of the input, the weight and the bias."""
        grids = self.geometry
        grad_padded = grad_matrix = None
        if needs_grad[0]:
            grad_padded = self.padded.new_zeros(grids.padded_size)
            left = (grad_output, *grids.grad_output)
            multiply(grad_padded, *grids.patch_rows, *left, self.matrix, *grids.weight_rows, True, 0, 0)
        if any(needs_grad[1:]):
            grad_matrix = torch.empty_like(self.matrix)
            left = (self.padded, *grids.patches_transposed)
            multiply(grad_matrix, *grids.weights, *left, grad_output, *grids.output, False, 0, 0)
        return self.reshape_gradients(grad_padded, grad_matrix)

    def pooled_gradients(
        self, grad_pooled: Tensor, argmax: Tensor, window: tuple[int, ...], needs_grad: tuple[bool, ...]
    ) -> tuple[Tensor | None, ...]:
        """Return the gradients of the input, the weight and the bias, from the gradient of the max-pooled output."""
        grad_padded = self.padded.new_zeros(self.geometry.padded_size) if needs_grad[0] else None
        grad_matrix = torch.zeros_like(self.matrix)
        tables = _pooled_backward_tables(self.geometry, window)
        backward_through_argmax(self.padded, grad_padded, self.matrix, grad_matrix, grad_pooled, argmax, *tables)
        return self.reshape_gradients(grad_padded, grad_matrix)

    def reshape_gradients(self, grad_padded: Tensor | None, grad_matrix: Tensor | None) -> tuple[Tensor | None, ...]:
        """Turn the gradients of `padded` and `matrix` into those of the input, the weight and the bias."""
        _, weight, bias = self.inputs
        geometry = self.geometry
        grad_input = None
        if grad_padded is not None:
            grad_input = images.empty(geometry.input_shape)
            copy_rows(grad_input, *geometry.input, grad_padded, *geometry.interior, geometry.channels)
        if grad_matrix is None:
            return grad_input, None, None
        strides = (geometry.weights_per_output, *images.strides(weight.shape)[1:])
        grad_weight = grad_matrix.as_strided(weight.shape, strides)
        grad_bias = None if bias is None else grad_matrix[:, -1]
        return grad_input, grad_weight, grad_bias


def producer_of(tensor: Tensor) -> ThinConvolution | None:
    """Return the convolution whose output a tensor is, if the backward pass may skip the tensor's own gradient.

    It may not if the model wants to see that gradient, or has changed the output or the input in place.
    """
    if tensor._backward_hooks or tensor.retains_grad:
        return None
    convolution = getattr(tensor.grad_fn, "convolution", None)
    if convolution is None or tensor._version != 0 or convolution.inputs[0]._version != convolution.input_version:
        return None
    return convolution


class _Convolution(torch.autograd.Function):
    """This puts a thin convolution into autograd's graph. Its forward pass only allocates the output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, convolution: ThinConvolution) -> Tensor:
        ctx.convolution = convolution
        return images.empty(convolution.geometry.output_shape)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        convolution = ctx.convolution
        ctx.convolution = None  # The graph may outlive its backward pass, and must not keep the copies alive.
        return *convolution.gradients(images.channels_last(grads[0]), ctx.needs_input_grad), None


@functools.lru_cache(512)
def _pooled_backward_tables(geometry: Geometry, window: tuple[int, ...]) -> tuple:
    """Return the arguments of `backward_through_argmax` that follow from the shapes alone."""
    samples, folded_outputs, *out_sides = geometry.output_shape
    outputs = folded_outputs // geometry.clients
    sample_size = geometry.padded_size // geometry.clients // samples
    sizes = (samples, geometry.clients, outputs, sample_size, geometry.weights_per_output)
    windows = images.windows(out_sides, geometry.patch_steps, window)
    argmax_offsets = np.append(0, windows.taps)  # An argmax counts the taps from 1.
    chunks = chunks_of_patch(geometry.patches.columns[: geometry.patch_size], geometry.patch_row_size)
    return sizes, windows.corners, argmax_offsets, chunks, geometry.biased
