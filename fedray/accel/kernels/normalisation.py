"""The statistics of BatchNorm and GroupNorm, and the terms that they give each plane.

A table of samples × channels names the group whose statistics each of those planes shares. Samples past their client's
count are padding, which gives zeros and gets no gradient.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedray.accel.kernels.planes import Form, Planes, is_real, new_room, plane
from fedray.accel.kernels.simd import LANES, at, fused, helper, kernel, load, store, where_above, zeros

_RUN = 64
"""Pixels that are summed in float32 before the sum goes on in float64."""


@functools.lru_cache(512)
def by_channel(samples: int, channels: int) -> np.ndarray:
    return np.tile(np.arange(channels), (samples, 1))


@functools.lru_cache(512)
def by_sample(samples: int, channels: int, groups: int) -> np.ndarray:
    return np.arange(samples * channels).reshape(samples, channels) // (channels // groups)


class Running(NamedTuple):
    """A mean and a variance for each group."""

    mean: Tensor | None = None
    variance: Tensor | None = None
    momentum: float = 0.0
    used: bool = False
    """Whether they stand in for the batch's own, as they always do in a batch of one."""


class Statistics:
    """A plane's normalised pixels are `(x - terms[0]) * terms[1] + terms[2]`."""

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
        self.weight, self.bias, self.groups, self.counts = weight, bias, groups, counts
        self.terms = weight.new_zeros(len(groups), 4, groups.shape[1])
        self.moments = np.empty((3, groups[-1, -1] + 1))
        """Each group's size, mean and inverse deviation."""
        self.padding = counts, groups.shape[1] // (1 if counts is None else len(counts))
        """The counts, and each client's number of channels."""
        if not running.used:
            _measure(source.x, source.weights, source.form, *self.padding, groups, self.moments)
        moving = *running[:2], float(running.momentum), bool(running.used), source.form.pixels
        _settle(weight, bias, self.terms, *moving, *self.padding, groups, self.moments, float(eps))

    def differentiate(self, x: Tensor, errors: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The input's gradient as terms, of which the last multiplies the errors; and the weight's and the bias's.

        `x` need hold only the pixels that have an error. Errors count only where the mask is above zero.
        """
        results = torch.zeros_like(self.terms), torch.zeros_like(self.weight), torch.zeros_like(self.bias)
        pixels = x.numel() // self.groups.size
        _differentiate(x, errors, mask, self.weight, *results, pixels, *self.padding, self.groups, self.moments)
        return results


@helper
def _sum_planes(x: int, centre: int, errors: int, mask: int, pixels: int, step: int, sums: np.ndarray) -> None:
    """Sum one sample's errors, and those times `x - centre`, into two rows. With no errors, `x - centre` stands in."""
    zero, channels, part = zeros(LANES), sums.shape[1], np.empty((2, sums.shape[1]), np.float32)
    for first in range(0, pixels, _RUN):
        for lane in range(0, channels, LANES):
            count, plain, products = channels - lane, zero, zero
            middle = load(zero, at(centre, lane), count)
            for pixel in range(first, min(first + _RUN, pixels)):
                place = pixel * step + lane
                value = load(zero, at(x, place), count) - middle
                error = load(zero, at(errors, place), count) if errors else value
                error = where_above(load(zero, at(mask, place), count), zero, error, zero) if mask else error
                plain, products = plain + error, fused(error, value, products)
            store(at(part.ctypes.data, lane), plain, count)
            store(at(part.ctypes.data, channels + lane), products, count)
        for row in range(2):
            for channel in range(channels):
                sums[row, channel] = part[row, channel] + (sums[row, channel] if first else 0.0)


@helper
def _real_channels(counts: int, own: int, client: int, sample: int) -> range:
    """A client's channels, or none if this sample of it is padding."""
    return range(client * own, (client + is_real(counts, client, sample)) * own)


@kernel
def _measure(x: int, weights: int, form: Form, counts: int, own: int, groups: np.ndarray, moments: np.ndarray) -> None:
    """Leaves each group's size, sum and sum of squares in `moments`."""
    sums, (memory, room), width, pixels = np.empty((2, form.width)), new_room(form), form.width, form.pixels
    moments.fill(0)
    for sample in range(form.samples):
        for part in range(form.parts):
            if weights and not is_real(counts, part, sample):
                continue
            # Sums are taken about a pixel of the plane, so that a large mean costs no precision.
            start = plane(x, weights, form, sample, part, room)
            middle = start + 4 * (pixels // 2) * form.step
            _sum_planes(start, middle, np.intp(0), np.intp(0), pixels, form.step, sums)
            for column in range(width):
                channel, centre, plain = part * width + column, np.float64(at(middle, column)[0]), sums[0, column]
                if is_real(counts, np.uint32(channel) // np.uint32(own), sample):
                    group = groups[sample, channel]
                    moments[0, group] += pixels
                    moments[1, group] += plain + pixels * centre
                    moments[2, group] += sums[1, column] + centre * (2 * plain + pixels * centre)
    memory[0] = 0  # Numba frees an array after its last use by name.


@kernel
def _settle(
    weight: int,
    bias: int,
    terms: int,
    running_mean: int,
    running_variance: int,
    momentum: float,
    used: bool,
    pixels: int,
    counts: int,
    own: int,
    groups: np.ndarray,
    moments: np.ndarray,
    eps: float,
) -> None:
    """From the sums to the moments and the terms."""
    samples, channels = groups.shape
    for group in range(moments.shape[1]):
        size, old_mean, old_variance = moments[0, group], at(running_mean, group), at(running_variance, group)
        if used or (running_mean != 0 and size == pixels):
            # As in a batch of endless size, no pixel moves the statistics.
            mean, variance, moments[0, group] = np.float64(old_mean[0]), np.float64(old_variance[0]), np.inf
        else:
            mean = moments[1, group] / size
            variance = abs(moments[2, group] / size - mean * mean)
            if momentum:
                old_mean[0] += momentum * (mean - old_mean[0])
                old_variance[0] += momentum * (variance * size / (size - 1) - old_variance[0])
        moments[1, group], moments[2, group] = mean, 1 / np.sqrt(variance + eps)
    for sample in range(samples):
        for client in range(channels // own):
            for channel in _real_channels(counts, own, client, sample):
                group, term = groups[sample, channel], at(terms, 4 * sample * channels + channel)
                term[0], term[channels] = moments[1, group], moments[2, group] * at(weight, channel)[0]
                term[2 * channels] = at(bias, channel)[0]


@kernel
def _differentiate(
    x: int,
    errors: int,
    mask: int,
    weight: int,
    terms: int,
    weight_change: int,
    bias_change: int,
    pixels: int,
    counts: int,
    own: int,
    groups: np.ndarray,
    moments: np.ndarray,
) -> None:
    (samples, channels), sums, totals = groups.shape, np.empty((2, groups.shape[1])), np.zeros((2, moments.shape[1]))
    for sample in range(samples):
        start, centres = 4 * sample * pixels * channels, terms + 16 * sample * channels
        for client in range(channels // own):
            for channel in _real_channels(counts, own, client, sample):
                at(centres, channel)[0] = moments[1, groups[sample, channel]]
        _sum_planes(x + start, centres, errors + start, mask + start if mask else 0, pixels, channels, sums)
        for client in range(channels // own):
            for channel in _real_channels(counts, own, client, sample):
                group = groups[sample, channel]
                plain, scaled = sums[0, channel], sums[1, channel] * moments[2, group]
                at(weight_change, channel)[0] += scaled
                at(bias_change, channel)[0] += plain
                totals[0, group] += scaled * at(weight, channel)[0]
                totals[1, group] += plain * at(weight, channel)[0]
    for group in range(moments.shape[1]):
        totals[0, group] *= -moments[2, group] * moments[2, group] / moments[0, group]
        totals[1, group] *= -moments[2, group] / moments[0, group]
    for sample in range(samples):
        for client in range(channels // own):
            for channel in _real_channels(counts, own, client, sample):
                group, term = groups[sample, channel], at(terms, 4 * sample * channels + channel)
                term[channels], term[2 * channels] = totals[0, group], totals[1, group]
                term[3 * channels] = moments[2, group] * at(weight, channel)[0]
