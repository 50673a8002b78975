"""A NIfTI file is read from its header's numbers and its voxels. Its text and its extensions are never looked at."""

import contextlib
import math
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedray.base.errors import InputError
from fedray.data.scale import BYTE_RANGE
from fedray.data.scan import Grid, Scan, check_size, checked_grid

SUFFIXES = (".nii.gz", ".nii")
MAX_CHANNELS = 8
MAX_HEADER_BYTES = 2**26

_BEST_GZIP_RATIO = 1032
_MILLIMETRES = {1: 1000.0, 3: 0.001}
"""A header's codes for metres and microns stand for these lengths."""


class File:
    """Opening one reads and checks its header alone."""

    series_key = None

    def __init__(self, path: Path, where: str) -> None:
        self.path = path
        self.where = where
        with self._reading():
            self.header = self._read_header()
            sides = (*map(int, self.header.get_data_shape()), 1, 1, 1)
            self.is_colour = self.header.get_data_dtype().names is not None
            self.channels = math.prod(sides[3:])
            self._check(sides[:3])
            affine = self.header.get_best_affine()
            affine[:3] *= _MILLIMETRES.get(int(self.header["xyzt_units"]) % 8, 1.0)
            self.grid = checked_grid(sides[:3], affine, where)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.grid.turned_shape, 3 if self.is_colour else self.channels)

    def read(self) -> Scan:
        scan = self.read_stored()
        return replace(scan, pixels=scan.pixels.astype(np.float32), window=BYTE_RANGE if self.is_colour else None)

    def read_stored(self) -> Scan:
        """The header's slope and intercept are applied even here, since they are only a way to store values."""
        from nibabel.arrayproxy import ArrayProxy

        with self._reading():
            voxels = np.asarray(ArrayProxy(str(self.path), self.header, mmap=False))
        if self.is_colour:
            voxels = np.stack([voxels[name] for name in "RGB"], axis=-1)
        return self.grid.turned(voxels.reshape(*self.grid.shape, -1))

    def write_mask(self, mask: np.ndarray, target_stem: Path) -> Path:
        """The new header takes this file's geometry, field by field, and nothing else."""
        import nibabel

        voxels = self.grid.turned_back(mask).reshape(self.header.get_data_shape()[:3])
        image = (nibabel.Nifti2Image if self.header["sizeof_hdr"] == 540 else nibabel.Nifti1Image)(voxels, None)
        quaternion = ("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z")
        for field in ("pixdim", "xyzt_units", "qform_code", *quaternion, "sform_code", "srow_x", "srow_y", "srow_z"):
            image.header[field] = self.header[field]
        return _saved(image, target_stem)

    def _read_header(self) -> Any:
        import nibabel

        with nibabel.openers.ImageOpener(str(self.path)) as file:
            start = file.read(nibabel.Nifti2Header.sizeof_hdr)
        for version in (nibabel.Nifti1Header, nibabel.Nifti2Header):
            if version.may_contain_header(start):
                return version(start[: version.sizeof_hdr])
        raise InputError(f"{self.where} is not a NIfTI file. Replace or remove it.")

    def _check(self, sides: tuple[int, ...]) -> None:
        dtype = self.header.get_data_dtype()
        offset = self.header.get_data_offset()
        if self.channels > (1 if self.is_colour else MAX_CHANNELS):
            raise InputError(
                f"{self.where} has {self.channels:,} frames. Up to {MAX_CHANNELS} are read as channels, so save only "
                "those that are needed."
            )
        check_size((*sides, self.channels), self.where)
        if dtype.kind == "c":
            raise InputError(f"{self.where} holds complex numbers. Save their magnitude.")
        if offset > MAX_HEADER_BYTES:
            raise InputError(f"{self.where} has a header past the limit of {MAX_HEADER_BYTES // 2**20} MiB.")
        room = self.path.stat().st_size * (_BEST_GZIP_RATIO if self.path.suffix.lower() == ".gz" else 1)
        if offset + math.prod(sides) * self.channels * dtype.itemsize > room:
            raise InputError(f"{self.where} is cut short: it holds fewer voxels than its header says. Copy it again.")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """nibabel's own words are left out of the message, since they may quote the header."""
        from nibabel.spatialimages import HeaderDataError

        try:
            yield
        except InputError:
            raise
        except (OSError, EOFError, ValueError, OverflowError, KeyError, zlib.error, HeaderDataError) as error:
            cause = getattr(error, "strerror", None) or "it is damaged or cut short"
            raise InputError(f"{self.where} is not a readable NIfTI file ({cause}). Replace or remove it.") from None


def write_on_grid(mask: np.ndarray, grid: Grid, target_stem: Path) -> Path:
    """Write a mask for a volume that came in another format."""
    import nibabel

    image = nibabel.Nifti1Image(grid.turned_back(mask), grid.affine)
    image.set_sform(grid.affine, "scanner")
    image.set_qform(grid.affine, "scanner")
    image.header.set_xyzt_units("mm")
    return _saved(image, target_stem)


def _saved(image: Any, target_stem: Path) -> Path:
    target = Path(f"{target_stem}.nii.gz")
    image.to_filename(target)
    return target
