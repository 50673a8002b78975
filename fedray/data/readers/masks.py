"""One mask's file is read or written here. It is a picture, or a scan on its image's grid."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from fedray.base import files
from fedray.base.errors import InputError
from fedray.data.mask_values import MaskValues, packed
from fedray.data.readers import images, scans

_ROUNDING = 1e-3
"""A float that is this near to a whole number was saved as one."""


class Mask(NamedTuple):
    values: np.ndarray
    """Each pixel has a number, or a packed colour."""
    affine: np.ndarray | None = None
    is_jpeg: bool = False
    indices: np.ndarray | None = None
    """In a file with a palette, each pixel has this index into it."""

    def by_palette(self, palette: tuple[int, ...] | None) -> np.ndarray:
        """Give the indices if the data set's masks share a palette, and else the values."""
        return self.indices if palette and self.indices is not None else self.values


def read(path: Path, where: str) -> Mask:
    if scans.is_scan(path):
        scan = scans.read_mask(path, where)
        return Mask(_values(scan.pixels, where), scan.affine)
    values = _values(images.read(path, where, full_depth=True), where)
    with Image.open(path) as image:
        indices = np.asarray(ImageOps.exif_transpose(image)) if image.mode == "P" else None
        return Mask(values, is_jpeg=image.format in ("JPEG", "MPO"), indices=indices)


def numbered(mask: Mask, values: MaskValues, where: str) -> np.ndarray:
    """Give each pixel's class number."""
    try:
        return values.numbered(mask.by_palette(values.palette))
    except ValueError as unknown:
        raise InputError(
            f"{where} has the value {unknown}, which is not among the run's classes ({', '.join(values.classes)})."
        ) from None


def write(numbers: np.ndarray, values: MaskValues, like: Path, stem: Path) -> Path:
    """Write class numbers with the training masks' own values: as a PNG, or in the geometry of the scan `like`."""
    pixels = values.pixels(numbers)
    with files.naming_disk_errors(stem):
        stem.parent.mkdir(parents=True, exist_ok=True)
        if scans.is_scan(like):
            return scans.write_mask(pixels if pixels.shape == numbers.shape else numbers, like, stem)
        image = Image.fromarray(pixels)
        if values.palette:
            image.putpalette(values.palette)
        target = stem.with_name(f"{stem.name}.png")
        image.save(target)
        return target


def _values(pixels: np.ndarray, where: str) -> np.ndarray:
    """Give one value for each pixel of an array that has its channels last."""
    if pixels.dtype.kind == "f":
        if not np.isfinite(pixels).all():
            raise InputError(f"{where} has NaN or infinite pixels. Make them 0.")
        whole = np.rint(pixels)
        pixels = whole.astype(np.int32) if np.abs(pixels - whole).max() < _ROUNDING else pixels
    if (pixels == pixels[..., :1]).all():
        return pixels[..., 0]
    if pixels.shape[2:] != (3,) or pixels.dtype != np.uint8:
        raise InputError(f"{where} has {pixels.shape[-1]} channels. Save it with one, and a value for each class.")
    return packed(pixels)
