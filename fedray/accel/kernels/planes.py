"""The fused layers read their input one plane at a time. A plane holds some channels of all the pixels of one sample.

A plane is either read from a stored image, or recomputed from the convolution before it. A first layer's output is the
largest tensor of a step. Its patches are so small that recomputing it in the cache, each time that it is needed, is
quicker than writing it to memory and reading it back.

A kernel gets either kind of source as three arguments: `x`, `weights` and a `PlaneGeometry`. For a stored image
`weights` is 0.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedray.accel.kernels import images
from fedray.accel.kernels.compiling import inlined, not_inlined
from fedray.accel.kernels.convolution import Geometry, ThinConvolution, producer_of
from fedray.accel.kernels.panels import Matrix, Panels, Sizes, Writing, multiply_panels
from fedray.accel.kernels.simd import FLOAT_BYTES, address_of, allocate, entry, round_up
from fedray.accel.kernels.tables import line

_MOST_PATCH_ENTRIES = 32
_MOST_PLANE_FLOATS = 2**16
_NO_TABLE = line(0, 0)


class PlaneGeometry(NamedTuple):
    """This says how a batch divides into planes. Only a recomputed source has the fields after `sample_step`."""

    samples: int
    planes: int
    """Each sample has so many planes."""
    channels: int
    """Each plane has so many channels."""
    pixel_step: int
    """The pixels of a plane lie so many floats apart."""
    pixels: int
    sample_step: int
    """The samples of `x` lie so many floats apart."""
    client_step: int = 0
    """The clients' padded images in `x` lie so many floats apart."""
    patches: np.ndarray = _NO_TABLE
    """This table leads from a sample of `x` to each pixel's patch."""
    patch_entries: np.ndarray = _NO_TABLE
    """This table leads from a patch to each of its entries, the bias's included."""
    rows: np.ndarray = _NO_TABLE
    """This table leads to each pixel of a plane, and equally to each row of a client's weights."""
    columns: np.ndarray = _NO_TABLE
    """This table leads to each channel in such a row."""


class Stored:
    """This source is an image in memory. All the channels of a sample are one plane."""

    def __init__(self, x: Tensor) -> None:
        samples, channels = x.shape[:2]
        pixels = x.shape[2:].numel()
        self.x = images.channels_last(x)
        self.weights = None
        self.shape = x.shape
        self.geometry = PlaneGeometry(samples, 1, channels, channels, pixels, channels * pixels)
        self.inputs: tuple[Tensor | None, ...] = (self.x,)
        """In autograd's graph, the fused layers depend on these tensors."""

    def producer(self) -> ThinConvolution | None:
        """Return the convolution that made this source, if the backward pass may go straight into it."""
        return producer_of(self.x)

    def new_gradient(self) -> Tensor:
        """Return the tensor that the backward kernel writes to."""
        return images.empty(self.shape)

    def gradients(self, gradient: Tensor) -> Sequence[Tensor | None]:
        """Turn what the backward kernel wrote into a gradient for each of `inputs`."""
        return (gradient,)


class Recomputed:
    """This source is a convolution whose output is never stored. Each client's channels of a sample are one plane.

    The backward pass goes straight on to the convolution's weight and bias. The methods are those of `Stored`.
    """

    def __init__(self, convolution: ThinConvolution) -> None:
        self.convolution = convolution
        self.x = convolution.padded
        self.inputs = convolution.inputs[1:]
        self.shape = torch.Size(convolution.geometry.output_shape)
        self.geometry = geometry = _plane_geometry(convolution.geometry)
        self.weights = convolution.matrix.new_zeros(geometry.planes, len(geometry.patch_entries), geometry.pixel_step)
        """These are clients × patch entries × output channels, with the channels filled up to whole vectors."""
        self._by_output(self.weights).copy_(convolution.matrix.view(geometry.planes, geometry.channels, -1))

    @staticmethod
    def is_faster(convolution: ThinConvolution) -> bool:
        """Return whether a convolution's output can be recomputed, and whether that is quicker than storing it."""
        geometry = _plane_geometry(convolution.geometry)
        return (
            len(geometry.patch_entries) <= _MOST_PATCH_ENTRIES
            and geometry.pixels * geometry.pixel_step <= _MOST_PLANE_FLOATS
            and not convolution.inputs[0].requires_grad
        )

    def producer(self) -> ThinConvolution | None:
        return self.convolution

    def new_gradient(self) -> Tensor:
        return torch.zeros_like(self.weights)

    def gradients(self, gradient: Tensor) -> Sequence[Tensor | None]:
        grad_matrix = self._by_output(gradient).contiguous().flatten(0, 1)
        _, grad_weight, grad_bias = self.convolution.reshape_gradients(None, grad_matrix)
        return grad_weight, grad_bias

    def _by_output(self, weights: Tensor) -> Tensor:
        """Return a view of clients × output channels × patch entries."""
        return weights[..., : self.geometry.channels].mT


Planes = Stored | Recomputed


@functools.lru_cache(512)
def _plane_geometry(convolution: Geometry) -> PlaneGeometry:
    samples, folded_outputs, *out_sides = convolution.output_shape
    channels = folded_outputs // convolution.clients
    pixels = math.prod(out_sides)
    pixel_step = round_up(channels)
    client_step = convolution.padded_size // convolution.clients
    return PlaneGeometry(
        samples=samples,
        planes=convolution.clients,
        channels=channels,
        pixel_step=pixel_step,
        pixels=pixels,
        sample_step=client_step // samples,
        client_step=client_step,
        patches=convolution.patches.rows[:pixels],
        patch_entries=convolution.patches.columns,
        rows=line(max(pixels, convolution.weights_per_output), pixel_step),
        columns=line(pixel_step),
    )


@inlined
def allocate_plane(geometry: PlaneGeometry) -> tuple[np.ndarray, np.intp]:
    """Return memory for one recomputed plane and its address, as `allocate` does."""
    return allocate(len(geometry.rows) * geometry.pixel_step)


@inlined
def is_real(counts: int, client: int, sample: int) -> bool:
    """Return whether a client's sample is real, and not padding.

    `counts` is the address of each client's number of real samples, or 0 if all samples are real.
    """
    return counts == 0 or sample < entry(counts, client)


@inlined
def read_plane(x: int, weights: int, geometry: PlaneGeometry, sample: int, plane: int, scratch: int) -> int:
    """Return the address of a plane. A plane that is not stored is first computed into `scratch`."""
    start = x + FLOAT_BYTES * (sample * geometry.sample_step + plane * geometry.client_step)
    if not weights:
        return start
    depth = len(geometry.patch_entries)
    _product(
        Matrix(scratch, address_of(geometry.rows), address_of(geometry.columns)),
        Matrix(start, address_of(geometry.patches), address_of(geometry.patch_entries)),
        weights + FLOAT_BYTES * plane * depth * geometry.pixel_step,
        Sizes(geometry.pixels, depth, geometry.pixel_step),
        np.bool_(False),
    )
    return scratch


@inlined
def add_weight_gradient(
    x: int, grad_weights: int, geometry: PlaneGeometry, sample: int, plane: int, grad_plane: int
) -> None:
    """Add to the gradient of a convolution's weights, from the gradient of one recomputed plane."""
    start = x + FLOAT_BYTES * (sample * geometry.sample_step + plane * geometry.client_step)
    height = len(geometry.patch_entries)
    target = grad_weights + FLOAT_BYTES * plane * height * geometry.pixel_step
    _product(
        Matrix(target, address_of(geometry.rows), address_of(geometry.columns)),
        Matrix(start, address_of(geometry.patch_entries), address_of(geometry.patches)),
        grad_plane,
        Sizes(height, geometry.pixels, geometry.pixel_step),
        np.bool_(True),
    )


@not_inlined
def _product(out: Matrix, left: Matrix, right: int, sizes: Sizes, adding: bool) -> None:
    multiply_panels(out, left, Panels(right, sizes.width), sizes, Writing(adding, 0, 0))
