"""All of a data set's masks together show which of their values are classes. What they leave open is refused."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from fedray.base.errors import InputError
from fedray.data import spelling
from fedray.data.mask_values import MaskValues, brightness, name_of, packed, unpacked, value_named
from fedray.data.readers.masks import Mask
from fedray.data.settings import MaskSetting

MOST_CLASSES = 255
_WHITES = {1, 255, 65535}
_SMALL_NUMBERS = 32
"""Whole numbers below this were given to classes. They are too dark to be the shades of an edge."""
_FEWEST_SHADES = 4
_NOISE = 0.15
"""Compression moves a flat area's level by at most this share of the brightest."""
_JPEG_STEP = 32
"""A JPEG's areas are flat only once their levels are rounded to this."""
_MOST_SURVEYED = 1024


@dataclass
class _Survey:
    """This is what some masks hold."""

    found_in: dict[float, str] = field(default_factory=dict)
    """Each value was first found in the mask of this name."""
    flat: Counter[float] = field(default_factory=Counter)
    """Each value fills this many squares of 3 × 3 pixels, which the shades of an edge never do."""
    mixed: str | None = None
    """This mask has several values beside 0."""
    jpeg: str | None = None

    def add(self, values: np.ndarray, is_jpeg: bool, where: str) -> None:
        distinct = np.unique(values)
        step = -(-len(distinct) // _MOST_SURVEYED)
        if len(self.found_in) < _MOST_SURVEYED:
            self.found_in = dict.fromkeys(distinct[::-step].tolist(), where) | self.found_in
        even = packed((np.rint(unpacked(values) / _JPEG_STEP) * _JPEG_STEP).clip(max=255)) if is_jpeg else values
        flat, squares = np.unique(even[..., 1:-1, 1:-1][_is_flat(even)], return_counts=True)
        self.flat.update(dict(zip(flat.tolist(), squares.tolist())))
        if np.count_nonzero(distinct) > 1:
            self.mixed = self.mixed or where
        if is_jpeg:
            self.jpeg = self.jpeg or where

    @property
    def foreground(self) -> list[float]:
        return sorted(self.found_in.keys() - {0})

    @property
    def shades(self) -> list[float]:
        """These values are found only in thin lines."""
        return [value for value in self.foreground if value not in self.flat]

    @property
    def peak(self) -> float:
        return float(brightness(np.array([*self.found_in, *self.flat])).max())

    @property
    def has_fractions(self) -> bool:
        return any(value % 1 for value in self.found_in)

    @property
    def is_blurred(self) -> bool:
        mostly_shades = len(self.shades) > max(1, len(self.foreground) / 2) and self.peak >= _SMALL_NUMBERS
        return bool(self.jpeg) or self.has_fractions or mostly_shades

    @property
    def fillings(self) -> list[float]:
        """These values fill areas that are brighter than noise, the commonest first."""
        least = _NOISE * self.peak
        return [value for value, _ in self.flat.most_common() if brightness(np.array(value)) > least]

    @property
    def has_one_filling(self) -> bool:
        colours = unpacked(np.array(self.fillings))
        return not len(colours) or bool(np.ptp(colours, axis=0).max() <= _NOISE * self.peak)

    def listed(self) -> str:
        return spelling.listed(map(name_of, sorted(self.found_in)), 8)


def values_of(masks: Iterable[tuple[str, Mask]], setting: MaskSetting | None, source: str) -> MaskValues:
    """Decide how to read some masks, each of which comes with its name."""
    by_value = _Survey()
    by_index = _Survey()
    colours: dict[int, set[int]] = {}
    for where, mask in masks:
        by_value.add(mask.values, mask.is_jpeg, where)
        by_index.add(mask.values if mask.indices is None else mask.indices, mask.is_jpeg, where)
        if mask.indices is not None:
            indices, places = np.unique(mask.indices, return_index=True)
            for index, colour in zip(indices.tolist(), mask.values.ravel()[places].tolist()):
                colours.setdefault(index, set()).add(colour)
    lists_colours = isinstance(setting, tuple) and any(isinstance(name, str) for name in setting)
    palette = None if lists_colours or by_index.is_blurred or by_index.peak > 255 else _shared_palette(colours)
    survey = by_index if palette else by_value
    if not survey.foreground:
        raise InputError(f"{source}: every mask is empty, so there is nothing to learn.")
    if survey.jpeg and setting not in (None, "soft"):
        raise InputError(f"data.masks: {survey.jpeg} is a JPEG, whose values are not exact. Use soft, or PNG masks.")
    if isinstance(setting, tuple):
        return MaskValues(_listed(survey, setting), "listed", palette)
    rule = setting or _rule_of(survey, source)
    if rule == "classes":
        return MaskValues(_each_a_class(survey, source), "exact", palette)
    return MaskValues((0, _full_value(survey, rule)), "soft" if rule == "soft" else "binary", palette)


def _shared_palette(colours: dict[int, set[int]]) -> tuple[int, ...] | None:
    """Give the palette, unless each file has an order of its own, as after a program has shrunk it."""
    if not colours or any(len(own) > 1 for own in colours.values()):
        return None
    palette = np.zeros(256, np.int64)
    palette[list(colours)] = [min(own) for own in colours.values()]
    is_black_elsewhere = palette[0] != 0 and {0} in colours.values()
    return None if is_black_elsewhere else tuple(unpacked(palette).ravel().tolist())


def _rule_of(survey: _Survey, source: str) -> str:
    foreground = survey.foreground
    if survey.is_blurred:
        is_probability = survey.has_fractions and survey.peak <= 1
        has_many_shades = bool(survey.jpeg) or len(survey.shades) >= _FEWEST_SHADES
        if survey.has_one_filling and (is_probability or (has_many_shades and survey.peak >= _SMALL_NUMBERS)):
            return "soft"
        raise InputError(
            f"{source}: masks such as {survey.jpeg or survey.mixed or survey.found_in[foreground[0]]} seem blurred by "
            f"resizing or compression, and have the values {survey.listed()}. Set data.masks=soft if they have one "
            "class. If they have several, list those, as in data.masks=[128,255], or save the masks again as PNG or "
            "NIfTI without smoothing."
        )
    if len(foreground) > 1 and not survey.mixed and set(foreground) <= _WHITES:
        return "binary"
    if len(foreground) > 1 and foreground[-1] == 255 and foreground[-2] < _SMALL_NUMBERS:
        classes = ",".join(map(name_of, foreground[:-1]))
        raise InputError(
            f"{survey.found_in[255]} has 255, and the masks' other values are small, so it may mark unlabelled "
            f"pixels. Set data.masks=[{classes}] to count it as background, data.masks=classes if it is a class, or "
            "data.masks=binary if all are one class."
        )
    return "classes"


def _each_a_class(survey: _Survey, source: str) -> tuple[int, ...]:
    if survey.has_fractions or len(survey.foreground) > MOST_CLASSES:
        raise InputError(
            f"{source}: the masks have the values {survey.listed()}, but classes are at most {MOST_CLASSES} whole "
            "numbers or colours. Set data.masks=binary if all but 0 are one class, or list the classes there."
        )
    if 0 not in survey.found_in:
        raise InputError(
            f"{source}: the masks have the values {survey.listed()}, and no 0 or black for the background. List the "
            "values that are classes, as in data.masks=[2,3] or data.masks=['#ff0000']."
        )
    return (0, *map(int, survey.foreground))


def _listed(survey: _Survey, names: tuple[int | str, ...]) -> tuple[int, ...]:
    classes = [value_named(name) for name in names]
    for value in classes:
        if value not in survey.found_in and value not in survey.flat:
            raise InputError(f"data.masks: no mask has {name_of(value)}. They have {survey.listed()}.")
    others = [value for value in survey.found_in if value not in classes]
    if not others:
        raise InputError("data.masks: it lists every value that the masks have. Leave out the background's.")
    background = 0 if 0 in others else max(others, key=survey.flat.__getitem__)
    return (int(background), *classes)


def _full_value(survey: _Survey, rule: str) -> int:
    """Give the value with which the one class is written."""
    if rule == "binary":
        value = survey.foreground[-1] if set(survey.foreground) <= _WHITES else survey.foreground[0]
    else:
        bright = [value for value in survey.fillings if brightness(np.array(value)) > survey.peak / 2]
        value = bright[0] if bright else survey.peak
    return max(1, round(value))


def _is_flat(values: np.ndarray) -> np.ndarray:
    """Tell for each inner pixel of each slice whether it is not 0, and equals its eight neighbours."""
    middle = values[..., 1:-1]
    in_row = (middle != 0) & (middle == values[..., :-2]) & (middle == values[..., 2:])
    like_next_row = in_row[..., :-1, :] & in_row[..., 1:, :] & (middle[..., :-1, :] == middle[..., 1:, :])
    return like_next_row[..., :-1, :] & like_next_row[..., 1:, :]
