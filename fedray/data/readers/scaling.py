"""Choosing a source's scale from its training split, and putting every split on that scale."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedray.base.errors import InputError
from fedray.data import scale, spelling
from fedray.data.image_data import ImageSplit
from fedray.data.intensities import Rule
from fedray.data.readers.found import Images
from fedray.data.scale import Normalisation, Scale
from fedray.data.settings import Data

_MEASURED_BYTE_IMAGES = 256
_ADVICE = "Scale them alike or, if they are, say so with data.scale=[black,white] or data.scale=normalised."


class Scaled(NamedTuple):
    """A source's splits, each with its black and white."""

    splits: dict[str, ImageSplit]
    scale: Scale
    notes: list[str]


def put_on_scale(
    splits: dict[str, ImageSplit], images: dict[str, Images], normalisation: Normalisation | None, data: Data
) -> Scaled:
    scaling = _Scaling(splits, images, normalisation, data)
    return Scaled({name: scaling.apply(name) for name in splits}, scaling.scale, scaling.notes)


def of_scans(splits: dict[str, ImageSplit], rule: Rule) -> Scaled:
    """Scans are stored as a model gets them."""
    scaled = {name: replace(split, value_range=scale.CENTRED_RANGE) for name, split in splits.items()}
    return Scaled(scaled, Scale.of_scans(rule), [])


class _Scaling:
    def __init__(
        self, splits: dict[str, ImageSplit], images: dict[str, Images], normalisation: Normalisation | None, data: Data
    ) -> None:
        self.splits = splits
        self.images = images
        self.data = data
        self.dtypes = {name: split.pixels.dtype for name, split in splits.items()}
        self.is_all_bytes = all(dtype == np.uint8 for dtype in self.dtypes.values())
        self.levels = {name: _levels(split, images[name]) for name, split in splits.items()}
        self.scale = self._choose(normalisation)
        self.notes: list[str] = []

    def apply(self, name: str) -> ImageSplit:
        """Give a split its black and white, or refuse it if it is on another scale."""
        own = self._scale_of(name)
        if own.value_range != self.scale.value_range:
            self.notes.append(f"The {name} images have another depth: there {own.describe()}.")
        elif self.dtypes[name] != np.uint8 and self.data.scale is None:
            self._check_images(name)
        return replace(self.splits[name], value_range=own.value_range, clip=own.clip)

    def _choose(self, normalisation: Normalisation | None) -> Scale:
        """Choose the training split's scale. Where only other splits are deep, `data.scale` speaks of those."""
        levels = self.levels["train"]
        setting = self.data.scale if self.is_all_bytes or self.dtypes["train"] != np.uint8 else None
        if normalisation and not isinstance(setting, tuple):
            return replace(Scale.of_setting("normalised", levels), normalisation=normalisation)
        if setting is not None:
            return Scale.of_setting(setting, levels)
        chosen = Scale.of_images(levels, self.dtypes["train"])
        if shared_range := self.images["train"].value_range:
            return Scale(shared_range, scale.OUTLIER_CLIP, extent=chosen.extent)
        return chosen

    def _scale_of(self, name: str) -> Scale:
        if name == "train" or self.is_all_bytes:
            return self.scale
        is_bytes = self.dtypes[name] == np.uint8
        if self.data.scale is not None:
            return Scale() if is_bytes else Scale.of_setting(self.data.scale, self.levels[name])
        value_range = self.images[name].value_range
        if value_range in (None, self.scale.value_range):
            value_range = self.scale.range_of_split(self.levels[name], self.dtypes[name], self.dtypes["train"])
        if value_range is None:
            raise InputError(
                f"{self.data.name}: the {name} images are on another scale than the training images: their pixels run "
                f"from {_typical(self.levels[name])}, not {_typical(self.levels['train'])}. {_ADVICE}"
            )
        if is_bytes:
            return Scale()
        return self.scale if value_range == self.scale.value_range else Scale(value_range, scale.OUTLIER_CLIP)

    def _check_images(self, name: str) -> None:
        """Refuse training images that are on two scales, and name a few odd ones in any split."""
        split = self.splits[name]
        levels = self.levels[name]
        where = self.images[name].where
        is_dim = self.scale.second_scale(levels)
        is_more_than_a_dark_class = len(np.unique(split.strata[is_dim])) > 1
        if name == "train" and is_more_than_a_dark_class:
            raise InputError(
                f"{self.data.name}: the images are on two scales. {is_dim.sum():,} of them, such as "
                f"{where(int(split.rows[is_dim][0]))}, run from {_typical(levels[is_dim])}, and the others from "
                f"{_typical(levels[~is_dim])}. {_ADVICE}"
            )
        if (is_odd := self.scale.is_odd(levels)).any():
            names = spelling.listed(map(where, split.rows[is_odd].tolist()), 3)
            self.notes.append(f"These {name} images are far brighter or darker, as if on another scale: {names}.")


def _levels(split: ImageSplit, images: Images) -> np.ndarray:
    """Measure a split. An 8-bit one states its own scale, so a sample of its images is enough."""
    if images.levels is not None:
        return images.levels[split.rows]
    pixels = split.pixels
    step = max(1, len(split) // _MEASURED_BYTE_IMAGES) if pixels.dtype == np.uint8 else 1
    return scale.measure(pixels, split.rows[::step], images.where)


def _typical(levels: np.ndarray) -> str:
    low, high = np.median(levels, axis=0)
    return f"about {low:.4g} to {high:.4g}"
