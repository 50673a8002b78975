"""These kernels compute the statistics of BatchNorm and GroupNorm, and turn them into coefficients for `fused_layers`.

A group is a set of values that share a mean and a variance. An array of samples × channels gives the group of each
channel of each sample, which is all that tells the two layers apart. Samples past their client's count are padding:
their output is zero, and they get no gradient.

The coefficients are an array of samples × 4 × channels, whose four rows are a centre, a slope, a shift and a gain:

    output     = (x - centre) * slope + shift
    grad_input = (x - centre) * slope + shift + grad_output * gain

Each pass has coefficients of its own.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedray.accel.kernels.compiling import inlined, kernel
from fedray.accel.kernels.planes import PlaneGeometry, Planes, allocate_plane, is_real, read_plane
from fedray.accel.kernels.simd import FLOAT_BYTES, LANES, at, fma, keep_alive, load, store, where_above, zeros

CENTRE, SLOPE, SHIFT, GAIN = range(4)
COEFFICIENTS = 4

# The moments have three rows and a column for each group. `_measure` fills them with these:
_SIZE, _SUM, _SUM_OF_SQUARES = range(3)
# `_normalise` then replaces the sums with these:
_MEAN, _INVERSE_STD = _SUM, _SUM_OF_SQUARES

_PIXELS_IN_FLOAT32 = 64
"""So many pixels are summed in float32 before the sum goes on in float64."""


@functools.lru_cache(512)
def by_channel(samples: int, channels: int) -> np.ndarray:
    """Return the groups of BatchNorm, where each channel is one group across all samples."""
    return np.tile(np.arange(channels), (samples, 1))


@functools.lru_cache(512)
def by_sample(samples: int, channels: int, groups: int) -> np.ndarray:
    """Return the groups of GroupNorm, where each sample has its own groups of neighbouring channels."""
    return np.arange(samples * channels).reshape(samples, channels) // (channels // groups)


class Running(NamedTuple):
    """These are BatchNorm's running statistics, with an entry for each group."""

    mean: Tensor | None = None
    variance: Tensor | None = None
    momentum: float = 0.0
    used: bool = False
    """If this is set, they stand in for the batch's statistics. They always do in a batch of one sample."""


class Statistics:
    """This measures one batch, updates the running statistics, and holds the coefficients of the forward pass."""

    def __init__(
        self,
        source: Planes,
        counts: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        groups: np.ndarray,
        eps: float,
        running: Running,
    ) -> None:
        samples, channels = groups.shape
        self.weight = weight
        self.bias = bias
        self.groups = groups
        self.counts = counts
        """Each client has so many real samples. Without counts all are real, and the stack counts as one client."""
        self.client_channels = channels if counts is None else channels // len(counts)
        self.coefficients = weight.new_zeros(samples, COEFFICIENTS, channels)
        self.moments = np.empty((3, groups[-1, -1] + 1))
        if not running.used:
            _measure(source.x, source.weights, source.geometry, counts, self.client_channels, groups, self.moments)
        _normalise(
            weight,
            bias,
            self.coefficients,
            running.mean,
            running.variance,
            float(running.momentum),
            bool(running.used),
            source.geometry.pixels,
            counts,
            self.client_channels,
            groups,
            self.moments,
            float(eps),
        )

    def differentiate(self, x: Tensor, grad_output: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the coefficients of the backward pass, and the gradients of the weight and the bias.

        `x` holds the input for each entry of `grad_output`. An entry counts only where the mask is above zero.
        """
        coefficients = torch.zeros_like(self.coefficients)
        grad_weight = torch.zeros_like(self.weight)
        grad_bias = torch.zeros_like(self.bias)
        pixels = x.numel() // self.groups.size
        _differentiate(
            x,
            grad_output,
            mask,
            self.weight,
            coefficients,
            grad_weight,
            grad_bias,
            pixels,
            self.counts,
            self.client_channels,
            self.groups,
            self.moments,
        )
        return coefficients, grad_weight, grad_bias


@inlined
def _sum_pixels(x: int, centres: int, factors: int, mask: int, pixels: int, pixel_step: int, sums: np.ndarray) -> None:
    """Sum over the pixels of a plane: `factors` into `sums[0]`, and `factors * (x - centres)` into `sums[1]`.

    If `factors` is 0, `x - centres` stands in for it. With a mask, a factor counts only where the mask is above zero.
    """
    zero = zeros(LANES)
    channels = sums.shape[1]
    partial_sums = np.empty((2, channels), np.float32)
    for first_pixel in range(0, pixels, _PIXELS_IN_FLOAT32):
        for channel in range(0, channels, LANES):
            count = channels - channel
            centre = load(zero, at(centres, channel), count)
            factor_sum = product_sum = zero
            for pixel in range(first_pixel, min(first_pixel + _PIXELS_IN_FLOAT32, pixels)):
                offset = pixel * pixel_step + channel
                centred = load(zero, at(x, offset), count) - centre
                factor = load(zero, at(factors, offset), count) if factors else centred
                if mask:
                    factor = where_above(load(zero, at(mask, offset), count), zero, factor, zero)
                factor_sum = factor_sum + factor
                product_sum = fma(factor, centred, product_sum)
            store(at(partial_sums.ctypes.data, channel), factor_sum, count)
            store(at(partial_sums.ctypes.data, channels + channel), product_sum, count)
        for row in range(2):
            for channel in range(channels):
                sums[row, channel] = partial_sums[row, channel] + (sums[row, channel] if first_pixel > 0 else 0.0)


@inlined
def _real_channels(counts: int, client_channels: int, client: int, sample: int) -> range:
    """Return a client's channels, or none if this sample of the client is padding."""
    first = client * client_channels
    return range(first, first + client_channels if is_real(counts, client, sample) else first)


@kernel
def _measure(
    x: int,
    weights: int,
    geometry: PlaneGeometry,
    counts: int,
    client_channels: int,
    groups: np.ndarray,
    moments: np.ndarray,
) -> None:
    """Write each group's size, sum and sum of squares to `moments`."""
    pixels = geometry.pixels
    sums = np.empty((2, geometry.channels))
    memory, scratch = allocate_plane(geometry)
    null = np.intp(0)
    moments.fill(0)
    for sample in range(geometry.samples):
        for plane in range(geometry.planes):
            if weights and not is_real(counts, plane, sample):  # A recomputed plane is one client's.
                continue
            start = read_plane(x, weights, geometry, sample, plane, scratch)
            # The sums are taken about the plane's middle pixel, so that a large mean costs no precision.
            middle = start + FLOAT_BYTES * (pixels // 2) * geometry.pixel_step
            _sum_pixels(start, middle, null, null, pixels, geometry.pixel_step, sums)
            for column in range(geometry.channels):
                channel = plane * geometry.channels + column
                client = np.uint32(channel) // np.uint32(client_channels)  # Dividing in 64 bits is slower.
                if is_real(counts, client, sample):
                    group = groups[sample, channel]
                    centre = np.float64(at(middle, column)[0])
                    centred_sum = sums[0, column]
                    moments[_SIZE, group] += pixels
                    moments[_SUM, group] += centred_sum + pixels * centre
                    moments[_SUM_OF_SQUARES, group] += sums[1, column] + centre * (2 * centred_sum + pixels * centre)
    keep_alive(memory)


@kernel
def _normalise(
    weight: int,
    bias: int,
    coefficients: int,
    running_means: int,
    running_variances: int,
    momentum: float,
    use_running: bool,
    pixels: int,
    counts: int,
    client_channels: int,
    groups: np.ndarray,
    moments: np.ndarray,
    eps: float,
) -> None:
    """Turn the sums into means and inverse deviations, update the running statistics, and write the coefficients."""
    samples, channels = groups.shape
    for group in range(moments.shape[1]):
        size = moments[_SIZE, group]
        running_mean = at(running_means, group)
        running_variance = at(running_variances, group)
        has_one_sample = size == pixels
        if use_running or (running_means != 0 and has_one_sample):
            mean = np.float64(running_mean[0])
            variance = np.float64(running_variance[0])
            moments[_SIZE, group] = np.inf  # As in an endless batch, no gradient flows through the statistics.
        else:
            mean = moments[_SUM, group] / size
            variance = abs(moments[_SUM_OF_SQUARES, group] / size - mean * mean)
            if momentum:
                running_mean[0] += momentum * (mean - running_mean[0])
                running_variance[0] += momentum * (variance * size / (size - 1) - running_variance[0])
        moments[_MEAN, group] = mean
        moments[_INVERSE_STD, group] = 1 / np.sqrt(variance + eps)

    for sample in range(samples):
        for client in range(channels // client_channels):
            for channel in _real_channels(counts, client_channels, client, sample):
                group = groups[sample, channel]
                column = at(coefficients, COEFFICIENTS * sample * channels + channel)
                column[CENTRE * channels] = moments[_MEAN, group]
                column[SLOPE * channels] = moments[_INVERSE_STD, group] * at(weight, channel)[0]
                column[SHIFT * channels] = at(bias, channel)[0]


@kernel
def _differentiate(
    x: int,
    grad_output: int,
    mask: int,
    weight: int,
    coefficients: int,
    grad_weight: int,
    grad_bias: int,
    pixels: int,
    counts: int,
    client_channels: int,
    groups: np.ndarray,
    moments: np.ndarray,
) -> None:
    """Write the coefficients of the backward pass, and add to the gradients of the weight and the bias."""
    samples, channels = groups.shape
    clients = channels // client_channels
    sums = np.empty((2, channels))
    slopes = np.zeros(moments.shape[1])
    shifts = np.zeros(moments.shape[1])
    for sample in range(samples):
        centres = coefficients + FLOAT_BYTES * (COEFFICIENTS * sample + CENTRE) * channels
        for client in range(clients):
            for channel in _real_channels(counts, client_channels, client, sample):
                at(centres, channel)[0] = moments[_MEAN, groups[sample, channel]]
        sample_bytes = FLOAT_BYTES * sample * pixels * channels
        sample_mask = mask + sample_bytes if mask else 0
        _sum_pixels(x + sample_bytes, centres, grad_output + sample_bytes, sample_mask, pixels, channels, sums)
        for client in range(clients):
            for channel in _real_channels(counts, client_channels, client, sample):
                group = groups[sample, channel]
                sample_grad_bias = sums[0, channel]
                sample_grad_weight = sums[1, channel] * moments[_INVERSE_STD, group]
                at(grad_weight, channel)[0] += sample_grad_weight
                at(grad_bias, channel)[0] += sample_grad_bias
                slopes[group] += sample_grad_weight * at(weight, channel)[0]
                shifts[group] += sample_grad_bias * at(weight, channel)[0]

    # The slope carries the gradient that flows through a group's variance, and the shift that through its mean.
    for group in range(moments.shape[1]):
        inverse_std = moments[_INVERSE_STD, group]
        slopes[group] *= -inverse_std * inverse_std / moments[_SIZE, group]
        shifts[group] *= -inverse_std / moments[_SIZE, group]

    for sample in range(samples):
        for client in range(clients):
            for channel in _real_channels(counts, client_channels, client, sample):
                group = groups[sample, channel]
                column = at(coefficients, COEFFICIENTS * sample * channels + channel)
                column[SLOPE * channels] = slopes[group]
                column[SHIFT * channels] = shifts[group]
                column[GAIN * channels] = moments[_INVERSE_STD, group] * at(weight, channel)[0]
