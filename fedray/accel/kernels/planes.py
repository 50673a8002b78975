"""A tail's input, one sample's pixels at a time: read from a packed image, or worked out afresh from a convolution.

A first layer's output is the largest tensor of a step. It has so few taps that working it out in the cache, each time
that it is needed, is quicker than writing it to memory and reading it back.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedray.accel.kernels import images
from fedray.accel.kernels.convolution import Geometry, ThinConvolution, made
from fedray.accel.kernels.matrices import band, offsets
from fedray.accel.kernels.simd import aligned, entry, helper, routine, whole

_MOST_TAPS, _MOST_FLOATS = 32, 2**16
_NOTHING = offsets((0,), (0,))


class Form(NamedTuple):
    """A sample's channels come in `parts` of `width` each. In a plane, a part's pixels lie `step` floats apart."""

    samples: int
    parts: int
    width: int
    step: int
    pixels: int
    sample_size: int
    part_size: int = 0
    patches: np.ndarray = _NOTHING
    taps: np.ndarray = _NOTHING
    rows: np.ndarray = _NOTHING
    columns: np.ndarray = _NOTHING
    """Offsets of a convolution's patches and of their taps, and of the plane's pixels and channels."""


class Stored:
    """All channels are one part."""

    def __init__(self, x: Tensor) -> None:
        self.x, self.shape, self.weights = images.packed(x), x.shape, None
        (samples, channels), pixels = x.shape[:2], x.shape[2:].numel()
        self.form = Form(samples, 1, channels, channels, pixels, channels * pixels)
        self.inputs: tuple[Tensor | None, ...] = (self.x,)
        """What autograd takes a tail to depend on."""

    def maker(self) -> ThinConvolution | None:
        return made(self.x)

    def new_gradient(self) -> Tensor:
        return images.empty(self.shape)

    def gradients(self, gradient: Tensor) -> Sequence[Tensor | None]:
        return (gradient,)


class Recomputed:
    """Each client is a part. Errors go straight on to the convolution's weights, as clients × taps × outputs."""

    def __init__(self, call: ThinConvolution) -> None:
        self.call, self.x, self.inputs = call, call.padded, call.inputs[1:]
        self.shape, self.form = torch.Size(call.places.out), _form(call.places)
        self.weights = call.matrix.new_zeros(self.form.parts, call.places.length, self.form.step)
        self._by_output(self.weights).copy_(call.matrix.view(self.form.parts, self.form.width, -1))

    @staticmethod
    def pays(call: ThinConvolution) -> bool:
        form = _form(call.places)
        return (
            len(form.taps) <= _MOST_TAPS
            and form.pixels * form.step <= _MOST_FLOATS
            and not call.inputs[0].requires_grad
        )

    def maker(self) -> ThinConvolution | None:
        return self.call

    def new_gradient(self) -> Tensor:
        return torch.zeros_like(self.weights)

    def gradients(self, gradient: Tensor) -> Sequence[Tensor | None]:
        return self.call.shaped(None, self._by_output(gradient).contiguous().flatten(0, 1))[1:]

    def _by_output(self, weights: Tensor) -> Tensor:
        return weights[..., : self.form.width].mT


Planes = Stored | Recomputed


@functools.lru_cache(512)
def _form(places: Geometry) -> Form:
    (samples, rows, *ends), (own, patches, taps) = places.out, places.patches
    width, pixels, size = rows // len(own), math.prod(ends), places.size // len(own)
    step = whole(width)
    tables = patches[:pixels], taps, offsets((max(pixels, len(taps)),), (step,)), offsets((step,), (1,))
    return Form(samples, len(own), width, step, pixels, size // samples, size, *tables)


@helper
def new_room(form: Form) -> tuple[np.ndarray, np.intp]:
    """Memory for a plane that is worked out, and its address."""
    return aligned(len(form.rows) * form.step)


@helper
def is_real(counts: int, client: int, sample: int) -> bool:
    """`counts` is the address of each client's number of real samples, or null if there is no padding."""
    return counts == 0 or sample < entry(counts, client)


@helper
def plane(x: int, weights: int, form: Form, sample: int, part: int, room: int) -> int:
    """The address of one part of a sample."""
    start, taps = x + 4 * (sample * form.sample_size + part * form.part_size), len(form.taps)
    if not weights:
        return start
    reads, writes = (start, _at(form.patches), _at(form.taps)), (room, _at(form.rows), _at(form.columns))
    _product(reads, writes, weights + 4 * part * taps * form.step, (form.pixels, taps, form.step), np.bool_(False))
    return room


@helper
def add_gradient(x: int, gradient: int, form: Form, sample: int, part: int, errors: int) -> None:
    """Of a convolution's weights, from the errors of one plane that was worked out."""
    start, taps = x + 4 * (sample * form.sample_size + part * form.part_size), len(form.taps)
    writes = gradient + 4 * part * taps * form.step, _at(form.rows), _at(form.columns)
    _product((start, _at(form.taps), _at(form.patches)), writes, errors, (taps, form.pixels, form.step), np.bool_(True))


@helper
def _at(table: np.ndarray) -> np.intp:
    return np.intp(table.ctypes.data)


@routine
def _product(left: tuple, out: tuple, right: int, sizes: tuple, adding: bool) -> None:
    band(left, out, (right, sizes[2]), sizes, (adding, 0, 0))
