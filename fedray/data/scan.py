"""A scan is a medical image or volume with its geometry. Every volume is turned the same way."""

import math
from dataclasses import dataclass

import numpy as np

from fedray.base.errors import InputError

MAX_VALUES = 500_000_000

_AXES = ("S", "P", "L")
"""Depth runs to the head, height to the back and width to the patient's left, as in a stack of axial slices."""


@dataclass(frozen=True)
class Scan:
    """It holds none of a header's text."""

    pixels: np.ndarray
    """These are (depth ×) height × width × channels, in physical values such as Hounsfield units."""
    modality: str | None = None
    """This is one of DICOM's codes, such as CT or MR. NIfTI has none."""
    spacing: tuple[float, ...] | None = None
    """A pixel measures this many millimetres along each axis of `pixels`."""
    affine: np.ndarray | None = None
    """A volume's matrix takes (depth, height, width, 1) to millimetres to the right, the front and the head."""
    window: tuple[float, float] | None = None
    """A picture, such as an X-ray, states its own black and white. CT and MRI have none here."""


@dataclass(frozen=True)
class Grid:
    """A file's own voxels lie on this grid, whose affine is as NIfTI defines it."""

    shape: tuple[int, ...]
    affine: np.ndarray

    @property
    def turned_shape(self) -> tuple[int, ...]:
        """The pixels of a `Scan` have these sides."""
        sides = [self.shape[axis] for axis in np.argsort(self._turn[:, 0])]
        return tuple(side for axis, side in enumerate(sides) if axis not in self._flat_axes)

    def turned(self, voxels: np.ndarray) -> Scan:
        """Turn voxels, which have their channels last, to the one orientation. A grid of one slice gives an image."""
        from nibabel import affines, orientations

        pixels = np.ascontiguousarray(orientations.apply_orientation(voxels, self._turn).squeeze(self._flat_axes))
        affine = self.affine @ orientations.inv_ornt_aff(self._turn, self.shape)
        spacing = tuple(np.delete(affines.voxel_sizes(affine), self._flat_axes).tolist())
        return Scan(pixels, spacing=spacing, affine=None if self._flat_axes else affine)

    def turned_back(self, mask: np.ndarray) -> np.ndarray:
        """Undo `turned` for an array that has no channels."""
        from nibabel import orientations

        back = orientations.ornt_transform(orientations.axcodes2ornt(_AXES), orientations.io_orientation(self.affine))
        return orientations.apply_orientation(np.expand_dims(mask, self._flat_axes), back)

    @property
    def _turn(self) -> np.ndarray:
        from nibabel import orientations

        return orientations.ornt_transform(orientations.io_orientation(self.affine), orientations.axcodes2ornt(_AXES))

    @property
    def _flat_axes(self) -> tuple[int, ...]:
        return (int(self._turn[2, 0]),) if self.shape[2] == 1 else ()


def checked_grid(shape: tuple[int, ...], affine: np.ndarray, where: str) -> Grid:
    """Refuse an affine that does not say which way each axis runs."""
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError(f"{where} has no usable orientation: its voxels have no size along one axis. Export it again.")
    return Grid(shape, affine)


def check_size(shape: tuple[int, ...], where: str) -> None:
    """Refuse a header's shape before any pixel is unpacked."""
    sides = " × ".join(map(str, shape))
    if min(shape) < 1:
        raise InputError(f"{where} is {sides}, so it holds no image. Replace or remove it.")
    if math.prod(shape) > MAX_VALUES:
        raise InputError(f"{where} is {sides}, past the limit of {MAX_VALUES // 10**6} million values. Crop it first.")
