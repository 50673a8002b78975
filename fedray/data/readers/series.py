"""The slices of one DICOM series, in one folder, make a volume."""

import statistics
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedray.base.errors import InputError
from fedray.data.readers import dicom, nifti
from fedray.data.scan import Grid, Scan, check_size, checked_grid

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_SAME_PLACE = 0.001
_UNEVEN = 0.4
"""A gap between slices may differ from the usual one by this share, since positions are rounded."""
_TOLERANCE = 0.01


def files_in(folder: Path) -> list[Path]:
    """List the DICOM files in this very folder."""
    try:
        return sorted(path for path in folder.iterdir() if path.name[0] != "." and dicom.is_dicom(path))
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None


def holds_slices(folder: Path) -> bool:
    """Tell whether two files in a folder are slices of one series. X-rays have no position, so they never are."""
    seen = set()
    for path in files_in(folder):
        file = dicom.File(path, str(path))
        if file.position and file.directions:
            if file.series_key in seen:
                return True
            seen.add(file.series_key)
    return False


def is_one(folder: Path) -> bool:
    """Tell whether all the DICOM files in a folder are of one series of slices."""
    return holds_slices(folder) and len({dicom.File(path, str(path)).series_key for path in files_in(folder)}) == 1


class Series:
    """Opening one reads and checks its headers alone."""

    def __init__(self, paths: list[Path], where: str) -> None:
        self.where = where
        self.slices = [dicom.File(path, f"{where}: {path.name}") for path in paths]
        self.series_key = self.slices[0].series_key
        self._check_alike()
        self.grid = self._sort_into_grid()
        self.shape = (*self.grid.turned_shape, self.slices[0].shape[-1])
        check_size(self.shape, where)

    def read(self) -> Scan:
        return self._stacked([file.read() for file in self.slices])

    def read_stored(self) -> Scan:
        return self._stacked([file.read_stored() for file in self.slices])

    def write_mask(self, mask: np.ndarray, target_stem: Path) -> Path:
        return nifti.write_on_grid(mask, self.grid, target_stem)

    def _stacked(self, slices: list[Scan]) -> Scan:
        voxels = np.stack([scan.pixels for scan in slices]).transpose(2, 1, 0, 3)
        middle = slices[len(slices) // 2]
        return replace(self.grid.turned(voxels), modality=middle.modality, window=middle.window)

    def _check_alike(self) -> None:
        self._check_same("belongs to another series", lambda file: file.series_key)
        self._check_same("has another size", lambda file: file.shape)
        for file in self.slices:
            if not (file.position and file.directions):
                raise InputError(
                    f"{file.where} has no position, so it is not a slice of a volume. List the files one by one."
                )
        first = self.slices[0]
        self._check_same("lies in another plane", lambda file: _are_close(file.directions, first.directions))
        self._check_same("has another pixel spacing", lambda file: _are_close(file.spacing, first.spacing))

    def _check_same(self, fault: str, fact: Callable[[dicom.File], Hashable]) -> None:
        facts = [fact(file) for file in self.slices]
        usual = Counter(facts).most_common(1)[0][0]
        for file, own in zip(self.slices, facts):
            if own != usual:
                raise InputError(
                    f"{file.where} {fault} than {self.slices[facts.index(usual)].path.name}. Keep the slices of one "
                    "volume in a folder of their own."
                )

    def _sort_into_grid(self) -> Grid:
        """Sort the slices along their normal. The grid's axes are columns, rows and slices, as converters have them."""
        along_row, along_column = np.array(self.slices[0].directions).reshape(2, 3)
        normal = np.cross(along_row, along_column)
        self.slices.sort(key=lambda file: float(normal @ np.array(file.position)))
        positions = np.array([file.position for file in self.slices])
        self._check_gaps(np.diff(positions @ normal).tolist())

        rows, columns, _ = self.slices[0].shape
        row_spacing, column_spacing = self.slices[0].spacing or (1.0, 1.0)
        step = (positions[-1] - positions[0]) / (len(positions) - 1)
        affine = np.eye(4)
        affine[:3] = np.column_stack([along_row * column_spacing, along_column * row_spacing, step, positions[0]])
        return checked_grid((columns, rows, len(positions)), _LPS_TO_RAS @ affine, self.where)

    def _check_gaps(self, gaps: list[float]) -> None:
        def pair(place: int) -> str:
            return f"{self.slices[place].where} and {self.slices[place + 1].path.name}"

        if min(gaps) < _SAME_PLACE:
            raise InputError(f"{pair(gaps.index(min(gaps)))} lie at one position, so a slice is repeated. Keep one.")
        usual = statistics.median_low(gaps)
        for place, gap in enumerate(gaps):
            if abs(gap - usual) > _UNEVEN * usual:
                raise InputError(
                    f"{pair(place)} lie {gap:.4g} mm apart, and other slices {usual:.4g} mm, so slices are missing or "
                    "uneven. Export the series again, or list its files in a table to use each as an image."
                )


def _are_close(own: tuple[float, ...] | None, other: tuple[float, ...] | None) -> bool:
    return np.allclose(own, other, atol=_TOLERANCE) if own and other else own == other
