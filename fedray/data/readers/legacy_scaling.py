"""Under `data.legacy`, black and white follow the training split's extreme pixels, as in the first release."""

from dataclasses import replace

import numpy as np

from fedray.data import scale
from fedray.data.image_data import ImageSplit
from fedray.data.readers.found import Images
from fedray.data.readers.scaling import Scaled
from fedray.data.scale import Range, Scale


def put_on_scale(splits: dict[str, ImageSplit], images: dict[str, Images]) -> Scaled:
    """Give every split the training split's range, unless its pixels are another kind of number."""
    ranges = {name: _range_of(split, images[name]) for name, split in splits.items()}
    trained_kind = splits["train"].pixels.dtype.kind
    scaled = {
        name: replace(split, value_range=ranges["train" if split.pixels.dtype.kind == trained_kind else name])
        for name, split in splits.items()
    }
    return Scaled(scaled, Scale(ranges["train"]), [])


def _range_of(split: ImageSplit, images: Images) -> Range:
    """Give the first usual range that holds every pixel, or else the pixels' own."""
    pixels = split.pixels
    if pixels.dtype == np.uint8:
        return scale.BYTE_RANGE
    extremes = [(block.min(), block.max()) for block in scale.finite_blocks(pixels, split.rows, images.where)]
    low = float(np.min(extremes))
    high = float(np.max(extremes))
    if pixels.dtype.kind == "f" and scale.may_be_normalised(low, high):
        return scale.CENTRED_RANGE
    return next((usual for usual in scale.USUAL_RANGES if low >= 0 and high <= usual[1]), (low, high))
