"""A scan on disk is a NIfTI file, a DICOM file or a folder that holds a DICOM series."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedray.base.errors import InputError
from fedray.data.intensities import intensities
from fedray.data.readers import dicom, nifti, series
from fedray.data.scan import Scan

__all__ = ["SUFFIXES", "Scan", "intensities", "is_scan", "read", "read_mask", "stem", "write_mask"]

SUFFIXES = (*nifti.SUFFIXES, *dicom.SUFFIXES)

Opened = nifti.File | dicom.File | series.Series

_ROUNDING = 0.01
"""A mask that was saved with a slope may miss its whole numbers by this much."""


def is_scan(path: Path) -> bool:
    return is_scan_file(path) or (path.is_dir() and series.is_one(path))


def is_scan_file(path: Path) -> bool:
    return path.name.lower().endswith(nifti.SUFFIXES) or dicom.is_dicom(path)


def stem(path: Path) -> str:
    """Give a name without its extension. A folder, and a file that is named by a UID, keep their dots."""
    for suffix in SUFFIXES:
        if path.name.lower().endswith(suffix):
            return path.name[: -len(suffix)]
    return path.name if path.suffix[1:].isdigit() or path.is_dir() else path.stem


def opened(path: Path, where: str) -> Opened:
    """Read and check a scan's headers, which give its `shape`. A folder with one DICOM file is that image."""
    if not path.is_dir():
        return nifti.File(path, where) if path.name.lower().endswith(nifti.SUFFIXES) else dicom.File(path, where)
    paths = series.files_in(path)
    if not paths:
        raise InputError(f"{where} is a folder with no DICOM files. Name a file, or the folder that holds the slices.")
    return series.Series(paths, where) if len(paths) > 1 else dicom.File(paths[0], f"{where}: {paths[0].name}")


def read(path: Path, where: str) -> Scan:
    """Give a scan's physical values as float32. A message names it as `where`."""
    return finite(opened(path, where).read(), where)


def read_mask(path: Path, where: str) -> Scan:
    """Give a mask's whole numbers, turned as `read` turns an image, and with their channels last."""
    scan = finite(opened(path, where).read_stored(), where)
    if scan.pixels.dtype.kind != "f":
        return replace(scan, pixels=scan.pixels.astype(scan.pixels.dtype.newbyteorder("="), copy=False))
    whole = np.rint(scan.pixels)
    if (is_fraction := np.abs(scan.pixels - whole) > _ROUNDING).any():
        raise InputError(
            f"{where} holds {scan.pixels[is_fraction][0]:.4g}, but a mask holds whole numbers. If it was resampled, "
            "do that again with the nearest neighbour."
        )
    return replace(scan, pixels=whole.astype(np.int32))


def write_mask(mask: np.ndarray, like: Path, target_stem: Path) -> Path:
    """Write a mask that lies on the grid of `read(like).pixels` in that input's own orientation and geometry.

    It becomes a `.nii.gz` for NIfTI and for a series, and a `.png` for one DICOM image. It may have one channel.
    """
    source = opened(like, str(like))
    sides = source.shape[:-1]
    if mask.shape not in (sides, (*sides, 1)):
        raise ValueError(f"A mask of {mask.shape} does not lie on the grid of {like}, which is {sides}.")
    return source.write_mask(mask.reshape(sides).astype(np.uint8 if mask.max() < 256 else np.uint16), target_stem)


def finite(scan: Scan, where: str) -> Scan:
    if not np.isfinite(scan.pixels).all():
        raise InputError(f"{where} has NaN or infinite pixels. Mend or remove the image.")
    return scan
