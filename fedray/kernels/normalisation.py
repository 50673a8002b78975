"""The statistics of BatchNorm and GroupNorm, and the terms that they give each plane.

A plane is one sample's pixels in one channel. A table of samples × channels names the group of planes whose statistics
each one shares, or holds −1 for padding, which gives zeros and gets no gradient.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from fedray.kernels.simd import LANES, at, fused, helper, kernel, load, store, where_above, zeros

_RUN = 64
"""Pixels that are summed in float32 before the sum goes on in float64."""


@functools.lru_cache(512)
def by_channel(counts: tuple[int, ...], channels: int) -> np.ndarray:
    """A group for each channel, of its own client's real samples."""
    real = np.arange(max(counts))[:, None] < np.repeat(counts, channels // len(counts))
    return np.where(real, np.arange(channels), -1)


@functools.lru_cache(512)
def by_sample(samples: int, channels: int, groups: int) -> np.ndarray:
    return np.arange(samples * channels).reshape(samples, channels) // (channels // groups)


class Statistics:
    """Of a packed image. A plane's normalised pixels are `(x - terms[0]) * terms[1] + terms[2]`."""

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor, groups: np.ndarray, eps: float, running: tuple = (None, None, 0)
    ) -> None:
        """`running` holds a mean and a variance for each group, to be moved by a momentum, which is its last."""
        self.weight, self.bias, self.groups = weight, bias, groups
        self.terms = x.new_zeros(len(groups), 4, groups.shape[1])
        self.moments = np.empty((3, max(groups[0, -1], groups[-1, -1]) + 1))
        """Each group's size, mean and inverse deviation."""
        tensors = x, self.weight, self.bias, self.terms, *running[:2]
        _measure(*tensors, x.numel() // groups.size, groups, self.moments, float(eps), float(running[2]))

    def differentiate(self, x: Tensor, errors: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The input's gradient as terms, of which the last multiplies the errors; and the weight's and the bias's.

        `x` need hold only the pixels that have an error. Errors count only where the mask is above zero.
        """
        results = torch.zeros_like(self.terms), torch.zeros_like(self.weight), torch.zeros_like(self.bias)
        _differentiate(x, errors, mask, self.weight, *results, x.numel() // self.groups.size, self.groups, self.moments)
        return results


@helper
def _sum_planes(x: int, centre: int, errors: int, mask: int, pixels: int, sums: np.ndarray) -> None:
    """Sum one sample's errors, and those times `x - centre`, into two rows. With no errors, `x - centre` stands in."""
    zero, channels, part = zeros(LANES), sums.shape[1], np.empty((2, sums.shape[1]), np.float32)
    for first in range(0, pixels, _RUN):
        for lane in range(0, channels, LANES):
            count, plain, products = channels - lane, zero, zero
            middle = load(zero, at(centre, lane), count)
            for pixel in range(first, min(first + _RUN, pixels)):
                place = pixel * channels + lane
                value = load(zero, at(x, place), count) - middle
                error = load(zero, at(errors, place), count) if errors else value
                error = where_above(load(zero, at(mask, place), count), zero, error, zero) if mask else error
                plain, products = plain + error, fused(error, value, products)
            store(at(part.ctypes.data, lane), plain, count)
            store(at(part.ctypes.data, channels + lane), products, count)
        for row in range(2):
            for channel in range(channels):
                sums[row, channel] = part[row, channel] + (sums[row, channel] if first else 0.0)


@kernel
def _measure(
    x: int,
    weight: int,
    bias: int,
    terms: int,
    running_mean: int,
    running_variance: int,
    pixels: int,
    groups: np.ndarray,
    moments: np.ndarray,
    eps: float,
    momentum: float,
) -> None:
    (samples, channels), sums = groups.shape, np.empty((2, groups.shape[1]))
    moments.fill(0)
    for sample in range(samples):
        # Sums are taken about a pixel of the plane, so that a large mean costs no precision.
        start = x + 4 * sample * pixels * channels
        middle = start + 4 * (pixels // 2) * channels
        _sum_planes(start, middle, np.intp(0), np.intp(0), pixels, sums)
        for channel in range(channels):
            group, centre, plain = groups[sample, channel], np.float64(at(middle, channel)[0]), sums[0, channel]
            if group >= 0:
                moments[0, group] += pixels
                moments[1, group] += plain + pixels * centre
                moments[2, group] += sums[1, channel] + centre * (2 * plain + pixels * centre)
    for group in range(moments.shape[1]):
        size = moments[0, group]
        mean = moments[1, group] / size
        variance = abs(moments[2, group] / size - mean * mean)
        alone = running_mean != 0 and size == pixels
        if alone:  # A batch of one uses the running statistics. As a batch of endless size, no pixel moves them.
            mean, variance, moments[0, group] = at(running_mean, group)[0], at(running_variance, group)[0], np.inf
        moments[1, group], moments[2, group] = mean, 1 / np.sqrt(variance + eps)
        if momentum and not alone:
            old_mean, old_variance = at(running_mean, group), at(running_variance, group)
            old_mean[0] += momentum * (mean - old_mean[0])
            old_variance[0] += momentum * (variance * size / (size - 1) - old_variance[0])
    for sample in range(samples):
        for channel in range(channels):
            group, term = groups[sample, channel], at(terms, 4 * sample * channels + channel)
            if group >= 0:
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
    groups: np.ndarray,
    moments: np.ndarray,
) -> None:
    (samples, channels), sums, totals = groups.shape, np.empty((2, groups.shape[1])), np.zeros((2, moments.shape[1]))
    for sample in range(samples):
        start, centres = 4 * sample * pixels * channels, terms + 16 * sample * channels
        for channel in range(channels):
            at(centres, channel)[0] = moments[1, groups[sample, channel]]
        _sum_planes(x + start, centres, errors + start, mask + start if mask else 0, pixels, sums)
        for channel in range(channels):
            group = groups[sample, channel]
            if group >= 0:
                plain, scaled = sums[0, channel], sums[1, channel] * moments[2, group]
                at(weight_change, channel)[0] += scaled
                at(bias_change, channel)[0] += plain
                totals[0, group] += scaled * at(weight, channel)[0]
                totals[1, group] += plain * at(weight, channel)[0]
    for group in range(moments.shape[1]):
        totals[0, group] *= -moments[2, group] * moments[2, group] / moments[0, group]
        totals[1, group] *= -moments[2, group] / moments[0, group]
    for sample in range(samples):
        for channel in range(channels):
            group, term = groups[sample, channel], at(terms, 4 * sample * channels + channel)
            if group >= 0:
                term[channels], term[2 * channels] = totals[0, group], totals[1, group]
                term[3 * channels] = moments[2, group] * at(weight, channel)[0]
