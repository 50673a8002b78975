"""The one rule for which pixel values are black and white, for training data and for any later input."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fedray.base.errors import InputError
from fedray.data.intensities import Rule

if TYPE_CHECKING:
    from torch import Tensor

Range = tuple[float, float]
"""The pixel values of black and white, which reach a model as −1 and 1."""

BYTE_RANGE = (0.0, 255.0)
UNIT_RANGE = (0.0, 1.0)
WORD_RANGE = (0.0, 65535.0)
CENTRED_RANGE = (-1.0, 1.0)
USUAL_RANGES = (UNIT_RANGE, BYTE_RANGE, (0.0, 4095.0), WORD_RANGE)

OUTLIER_CLIP = 3.0
"""A stray pixel reaches a model as at most this, which is one whole range beyond black or white."""
NORMALISED_CLIP = 20.0

_SAMPLED_PIXELS = 4096
_SAMPLING_PRIME = 2_654_435_761
_PIXELS_IN_A_BLOCK = 2**22
_MANY = 10
_UNLIKE = 3
"""An image this many times brighter or dimmer than all training images is on another scale, as 12 bits are to 10."""
_LOW_PADDING = -999
_BELOW_AIR = -1500
_HIGH_PADDING = 32767


@dataclass(frozen=True)
class Normalisation:
    """The statistics that a Dataset's own transform applied to pixels from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def is_like(self, other: "Normalisation") -> bool:
        """Tell whether two sets of statistics differ by no more than those of two samples of one data set do."""
        shift = np.abs(np.subtract(self.mean, other.mean)) / self.std
        gain = np.divide(self.std, other.std)
        return bool(np.all(shift < 0.1) and np.all(np.abs(gain - 1) < 0.1))

    def of_scaled(self, scaled: "Tensor") -> "Tensor":
        """Apply the statistics to images from −1 to 1 that have their channels last."""
        return ((scaled + 1) / 2 - scaled.new_tensor(self.mean)) / scaled.new_tensor(self.std)


@dataclass(frozen=True)
class Extent:
    """How far the training images' levels reach. An input far outside them is on another scale."""

    lowest: float
    highest: float
    dimmest_peak: float
    highest_low: float

    @property
    def brightest_peak(self) -> float:
        return max(-self.lowest, self.highest)

    @classmethod
    def of(cls, levels: np.ndarray) -> "Extent":
        """Measure the images that are not blank, leaving out the two most extreme at each end."""
        levels = _not_blank(levels)
        skipped = min(2, (len(levels) - 1) // 2)
        lows = np.sort(levels[:, 0])
        return cls(
            lowest=float(lows[skipped]),
            highest=float(np.sort(levels[:, 1])[-1 - skipped]),
            dimmest_peak=float(np.sort(_peaks(levels))[skipped]),
            highest_low=float(lows[-1 - skipped]),
        )


@dataclass(frozen=True)
class Scale:
    """How the training pixels become a model's input. It is stored in `model.json`."""

    value_range: Range = BYTE_RANGE
    clip: float | None = None
    """The largest size that a scaled value may have."""
    normalised: bool = False
    """Whether the data's maker has normalised the pixels, so that they must reach any model as they are."""
    normalisation: Normalisation | None = None
    extent: Extent | None = None
    intensities: Rule | None = None
    """Scans are put between −1 and 1 by this rule, before they are resized."""

    @classmethod
    def of_scans(cls, rule: Rule) -> "Scale":
        return cls(CENTRED_RANGE, normalised=rule.setting == "normalised", intensities=rule)

    @classmethod
    def of_images(cls, levels: np.ndarray, dtype: np.dtype) -> "Scale":
        """Choose the scale that the bulk of some images is on."""
        extent = Extent.of(levels)
        if dtype == np.uint8:
            return cls(extent=extent)
        levels = _not_blank(levels)
        low = -_upper_bulk(-levels[:, 0])
        high = _upper_bulk(levels[:, 1])
        is_around_zero = dtype.kind == "f" and may_be_normalised(low, high)
        for black, white in (UNIT_RANGE,) if is_around_zero else USUAL_RANGES:
            holds = low >= -0.05 * min(white, high) and high <= 1.25 * white
            is_filled = high - low >= white / 16
            if holds and is_filled:
                return cls((black, white), OUTLIER_CLIP, extent=extent)
        if is_around_zero:
            is_centred = 0.75 <= max(-low, high) <= 1.01
            return cls(CENTRED_RANGE, NORMALISED_CLIP, normalised=not is_centred, extent=extent)
        return cls((low, high if high > low else low + 1), OUTLIER_CLIP, extent=extent)

    @classmethod
    def of_setting(cls, setting: Range | str, levels: np.ndarray) -> "Scale":
        """Take the scale from `data.scale`. A range is a window: values beyond it become black or white."""
        if isinstance(setting, tuple):
            return cls(setting, clip=1.0, extent=Extent.of(levels))
        return cls(CENTRED_RANGE, normalised=True, extent=Extent.of(levels))

    @classmethod
    def of_run(cls, about: dict[str, Any]) -> "Scale":
        """Read the scale back from a run's `model.json`, which may hold no more than the range."""
        black, white = about["value_range"]
        statistics = about.get("normalisation")
        return cls(
            value_range=(float(black), float(white)),
            clip=about.get("clip"),
            normalised=about.get("normalised", False),
            normalisation=statistics and Normalisation(tuple(statistics["mean"]), tuple(statistics["std"])),
            extent=Extent(**about["training_levels"]) if about.get("training_levels") else None,
            intensities=Rule.of_run(about),
        )

    def about(self) -> dict[str, Any]:
        """Give the scale's part of `model.json`."""
        return {
            "value_range": self.value_range,
            "clip": self.clip,
            "normalised": self.normalised,
            "normalisation": self.normalisation and asdict(self.normalisation),
            "training_levels": self.extent and asdict(self.extent),
            **(self.intensities.about() if self.intensities else {}),
        }

    def describe(self) -> str:
        if self.intensities:
            return self.intensities.describe()
        if self.normalised:
            return "normalised already, so left as they are"
        black, white = self.value_range
        return f"{black:.5g} is black and {white:.5g} is white"

    def is_foreign(self, levels: np.ndarray) -> np.ndarray:
        """Tell for each image whether its levels are so unlike the training images' that it is on another scale."""
        extent = self.extent or self._assumed_extent()
        lows, highs = levels.T
        peaks = _peaks(levels)
        low = min(self.value_range[0], extent.lowest)
        high = max(self.value_range[1], extent.highest)
        span = high - low
        is_signed = low < -0.1 * span
        is_bounded = self.value_range in (UNIT_RANGE, CENTRED_RANGE) and not self.normalised
        margin = span / 4 if is_bounded else span
        too_high = (highs > high + margin) | (peaks > _UNLIKE * extent.brightest_peak)
        too_low = lows < low - (margin if is_signed else span / 8)
        least_peak = np.clip(max(high, -low) / 10, extent.dimmest_peak / _UNLIKE, extent.dimmest_peak / 2)
        too_dim = (peaks > 0) & (peaks < least_peak)
        lost_its_sign = (extent.highest_low < -0.1 * span) & (lows >= 0) & (highs > lows)
        return too_high | too_low | too_dim | lost_its_sign

    def ranges_of_inputs(self, levels: np.ndarray, dtype: np.dtype, trained_dtype: np.dtype) -> np.ndarray:
        """Give each further image its black and white, from that image alone, or NaN where they cannot be told."""
        if dtype == np.uint8:
            own_range = self.value_range if trained_dtype == np.uint8 else BYTE_RANGE
            is_usable = trained_dtype == np.uint8 or not self.normalised or self.normalisation is not None
            return np.full((len(levels), 2), own_range if is_usable else np.nan)
        candidates = [self.value_range]
        if dtype == np.uint16 and self.value_range in (UNIT_RANGE, BYTE_RANGE):
            candidates.append(WORD_RANGE)
        ranges = np.full((len(levels), 2), np.nan)
        for candidate in reversed(candidates):
            ranges[~self.is_foreign(converted(levels, candidate, self.value_range))] = candidate
        if dtype.kind in "fb" and trained_dtype == np.uint8:
            ranges[(levels[:, 0] >= -0.05) & (levels[:, 1] <= 1.25)] = np.divide(self.value_range, 255)
            ranges[(levels[:, 0] < -0.05) & (levels[:, 1] < NORMALISED_CLIP)] = np.nan
        return ranges

    def range_of_split(self, levels: np.ndarray, dtype: np.dtype, trained_dtype: np.dtype) -> Range | None:
        """Give black and white for a validation or test split, or None where they cannot be told."""
        if dtype == np.uint8:
            return None if self.normalised else BYTE_RANGE
        if trained_dtype == np.uint8:
            own = Scale.of_images(levels, dtype)
            if own.value_range in (*USUAL_RANGES, CENTRED_RANGE) and not own.normalised:
                return self._unless_unlike(_not_blank(levels), own.value_range)
        levels = _not_blank(levels)
        if self._lost_their_sign(levels) or self.lack_normalising(levels):
            return None
        ranges = self.ranges_of_inputs(levels, dtype, trained_dtype)
        distinct, counts = np.unique(ranges[~np.isnan(ranges[:, 0])], axis=0, return_counts=True)
        if not len(counts) or counts.max() <= len(levels) / 2:
            return None
        black, white = distinct[counts.argmax()].tolist()
        return self._unless_unlike(levels, (black, white))

    def _unless_unlike(self, levels: np.ndarray, value_range: Range) -> Range | None:
        """Give a split's range back, unless on it the typical image is twice or half as bright as any that trains."""
        extent = self.extent or self._assumed_extent()
        typical_peak = np.median(_peaks(converted(levels, value_range, self.value_range)))
        return value_range if extent.dimmest_peak / 2 <= typical_peak <= 2 * extent.brightest_peak else None

    def lack_normalising(self, levels: np.ndarray) -> bool:
        """Tell whether many images together show that they missed the training images' last transform."""
        if self.value_range != CENTRED_RANGE or self.extent is None or levels.max() > 1.01:
            return False
        fill_the_centred_range = -1.01 <= levels.min() < -0.8 and levels.max() > 0.8
        reaches_further = min(-self.extent.lowest, self.extent.highest) > 1.3
        return self._lost_their_sign(levels) or (fill_the_centred_range and reaches_further and len(levels) >= _MANY)

    def _lost_their_sign(self, levels: np.ndarray) -> bool:
        extent = self.extent or self._assumed_extent()
        is_signed = extent.lowest < -0.2 * (extent.highest - extent.lowest)
        return is_signed and len(levels) >= _MANY and levels.min() >= 0

    def is_odd(self, levels: np.ndarray) -> np.ndarray:
        """Tell for each of some images whether it is on another scale than the bulk of them."""
        typical = np.median(_not_blank(levels), axis=0)
        low, high = (-NORMALISED_CLIP / 3, NORMALISED_CLIP / 3) if self.normalised else self.value_range
        bulk = Extent(low, high, dimmest_peak=float(np.abs(typical).max()) / 5, highest_low=0)
        return replace(self, extent=bulk).is_foreign(levels)

    def second_scale(self, levels: np.ndarray) -> np.ndarray:
        """Mark the dim images, if the images fall into two large groups as far apart as 12 bits are from 16."""
        peaks = _peaks(levels)
        is_dim = (peaks > 0) & (peaks <= 1.25 * max(map(abs, self.value_range)) / 16)
        is_bright = (peaks > 0) & ~is_dim
        are_large = min(is_dim.sum(), is_bright.sum()) > max(2, len(levels) // 20)
        are_apart = are_large and peaks[is_bright].min() >= 2 * peaks[is_dim].max()
        return is_dim & (are_apart and not self.normalised)

    def _assumed_extent(self) -> Extent:
        """Stand in for the extent of a run that recorded only its range, which one stray pixel may have widened."""
        if self.value_range == CENTRED_RANGE:
            return Extent(-3.0, 3.0, dimmest_peak=0, highest_low=0)
        black, white = self.value_range
        return Extent(black, white, dimmest_peak=0, highest_low=0)


def scaled(pixels: "Tensor", value_range: Range, clip: float | None) -> "Tensor":
    """Give pixels as the float32 values that a model gets. The argument may be overwritten."""
    black, white = value_range
    shifted = pixels.float().sub_(black) if black else pixels.float()
    values = shifted.div_((white - black) / 2).sub_(1)
    return values if clip is None else values.clamp_(-clip, clip)


def converted(values: np.ndarray, source: Range, target: Range) -> np.ndarray:
    """Move pixel values from one range onto another."""
    gain = (target[1] - target[0]) / (source[1] - source[0])
    return (values.astype(np.float64) - source[0]) * gain + target[0]


def measure(pixels: np.ndarray, rows: np.ndarray, where: Callable[[int], str]) -> np.ndarray:
    """Give the levels of some rows of an image store."""
    return np.concatenate([levels_of(block) for block in finite_blocks(pixels, rows, where)])


def finite_blocks(pixels: np.ndarray, rows: np.ndarray, where: Callable[[int], str]) -> Iterator[np.ndarray]:
    """Give some rows of an image store a few at a time, refusing an image that has NaN or infinite pixels."""
    step = max(1, _PIXELS_IN_A_BLOCK // math.prod(pixels.shape[1:]))
    for start in range(0, len(rows), step):
        block_rows = rows[start : start + step]
        block = pixels[block_rows]
        if block.dtype.kind == "f":
            is_finite = np.isfinite(block).reshape(len(block), -1).all(axis=1)
            if not is_finite.all():
                name = where(block_rows[is_finite.argmin()])
                raise InputError(f"{name} has NaN or infinite pixels. Mend or remove the image.")
        yield block


def may_be_normalised(low: float, high: float) -> bool:
    """Tell whether floats between these levels look as if a mean was subtracted from them."""
    return -NORMALISED_CLIP < low < 0 and high < NORMALISED_CLIP


def levels_of(images: np.ndarray) -> np.ndarray:
    """Give each image's levels: its lowest and highest value, not counting stray pixels and padding.

    Stray pixels are the outer half percent at each end. Padding is one extreme value, such as −32768 around a CT
    slice, that lies further from the other pixels than those lie from each other. Below air's −1000, as at
    −2000 or −3024, a quarter of that gap is enough.
    """
    values = images.reshape(len(images), -1)
    if values.shape[1] > _SAMPLED_PIXELS:
        values = values[:, np.arange(_SAMPLED_PIXELS) * _SAMPLING_PRIME % values.shape[1]]
    values = np.sort(values.astype(np.float32), axis=1)
    count = values.shape[1]
    strays = max(3, count // 200) if count >= 32 else 0
    is_flat = values[:, strays] == values[:, -1 - strays]
    low = np.where(is_flat, values[:, 0], values[:, strays])
    high = np.where(is_flat, values[:, -1], values[:, -1 - strays])

    rows = np.arange(len(values))
    if (low <= _LOW_PADDING).any():
        above = values[rows, np.minimum((values <= low[:, None]).sum(axis=1), count - 1)]
        least_gap = (high - above) * np.where(low <= _BELOW_AIR, 0.25, 1)
        low = np.where((low <= _LOW_PADDING) & (above < high) & (above - low > least_gap), above, low)
    if (high >= _HIGH_PADDING).any():
        below = values[rows, np.maximum((values < high[:, None]).sum(axis=1) - 1, 0)]
        high = np.where((high >= _HIGH_PADDING) & (below > low) & (high - below > 7 * (below - low)), below, high)
    return np.stack([low, high], axis=1).astype(np.float64)


def _upper_bulk(values: np.ndarray) -> float:
    """Average the values from the 75th to the 95th percentile, which no single value can move far."""
    ordered = np.sort(values)
    skipped = min(max(2, len(ordered) // 20), (len(ordered) - 1) // 2)
    stop = len(ordered) - skipped
    return float(ordered[min(stop - 1, len(ordered) * 3 // 4) : stop].mean())


def _peaks(levels: np.ndarray) -> np.ndarray:
    return np.abs(levels).max(axis=1)


def _not_blank(levels: np.ndarray) -> np.ndarray:
    """Leave out images that are all zero, which fit any scale, unless there are no others."""
    has_content = _peaks(levels) > 0
    return levels[has_content] if has_content.any() else levels
