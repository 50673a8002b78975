"""Scans of any sizes are brought into one array, scaled by the rule that they share."""

import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from fedray.base.errors import InputError
from fedray.base.terminal import progress_bar
from fedray.data import cache
from fedray.data.intensities import Evidence, Rule
from fedray.data.readers import arrays, images, scans, series, stacking
from fedray.data.readers.arrays import Shape
from fedray.data.readers.found import Images
from fedray.data.readers.images import Form
from fedray.data.scale import BYTE_RANGE
from fedray.data.scan import Scan
from fedray.data.settings import Data

LARGEST_KEPT_VOLUME = 64**3

_THREADS = 4
"""Each thread holds a whole volume at its full size."""
_FLOAT = np.dtype(np.float32)


def decode_files(source: Path, paths: list[Path], where: Callable[[int], str], data: Data) -> Images:
    """Decode image files, scans or both once, into the cache."""
    if not any(map(is_read_as_scan, paths)):
        return stacking.decode_files(source, paths, where, data)

    def make(target: Path) -> None:
        with warnings.catch_warnings(action="ignore"):
            files = [_opened(path, where(row)) for row, path in enumerate(paths)]
            shape = _common_shape([file.shape for file in files], data, where)
            cache.check_room(str(source), len(paths) * math.prod(shape) * _FLOAT.itemsize, target)
            rule = _fill(np.lib.format.open_memmap(target, "w+", _FLOAT, (len(paths), *shape)), files, data, where)
        first_rows: dict[int | None, int] = {}
        firsts = [
            first_rows.setdefault(file.series_key, row) if file.series_key else row for row, file in enumerate(files)
        ]
        with target.open("ab") as file:
            np.save(file, np.array(rule.kind))
            np.save(file, np.array(firsts))

    inputs = [file for path in paths for file in (series.files_in(path) if path.is_dir() else [path])]
    path = cache.cached(f"{source} as scans {data.size, data.shape, data.scale, len(paths)}", [*paths, *inputs], make)
    pixels = np.load(path, mmap_mode="r")
    with path.open("rb") as file:
        file.seek(pixels.offset + pixels.nbytes)
        return Images(path, where, intensities=Rule(np.load(file).item(), data.scale), series=np.load(file))


def is_read_as_scan(path: Path) -> bool:
    """Any folder counts, so that one with a faulty series is refused for its fault."""
    return path.suffix.lower() not in images.SUFFIXES and (scans.is_scan_file(path) or path.is_dir())


def picture(pixels: np.ndarray) -> Scan:
    """Give an ordinary image as a scan. Only 8 bits show where its black and white are."""
    return Scan(pixels, window=BYTE_RANGE if pixels.dtype == np.uint8 else None)


def fit(pixels: np.ndarray, shape: Shape, where: str) -> np.ndarray:
    """Resize a scaled image or volume linearly along each axis. Shrinking averages, so thin things are not lost."""
    _check_fits(pixels.shape, shape, where)
    if len(shape) == 3:
        return arrays.fit(pixels, shape)
    for axis, side in enumerate(shape[:-1]):
        if pixels.shape[axis] != side:
            moved = np.moveaxis(pixels, axis, -1)
            lines = Image.fromarray(np.ascontiguousarray(moved).reshape(-1, moved.shape[-1]))
            resized = np.asarray(lines.resize((side, lines.height), Image.Resampling.BILINEAR))
            pixels = np.moveaxis(resized.reshape(*moved.shape[:-1], side), -1, axis)
    return pixels


class _Picture:
    """An ordinary image file lies among the scans."""

    series_key = None

    def __init__(self, path: Path, where: str) -> None:
        self.path = path
        self.where = where
        self.shape = images.read_form(path, where, full_depth=True).shape

    def read(self) -> Scan:
        return picture(images.read(self.path, self.where, full_depth=True))


def _opened(path: Path, where: str) -> scans.Opened | _Picture:
    return scans.opened(path, where) if is_read_as_scan(path) else _Picture(path, where)


def _fill(array: np.ndarray, files: Sequence[scans.Opened | _Picture], data: Data, where: Callable[[int], str]) -> Rule:
    """Scale each scan as its own kind asks, and then again the few whose kind only the others show."""

    def put(row: int, kind_of_all: Rule | None = None) -> Evidence:
        scan = scans.finite(files[row].read(), where(row))
        evidence = Evidence.of(scan)
        rule = kind_of_all or Rule(evidence.kind, data.scale)
        array[row] = fit(rule.scaled(scan), array.shape[1:], where(row))
        return evidence

    found = []
    with ThreadPoolExecutor(_THREADS) as threads, progress_bar("Decoding scans", len(files)) as advance:
        for evidence in threads.map(put, range(len(files))):
            found.append(evidence)
            advance(1)
    rule = Rule.choose(found, data.scale, where)
    for row, evidence in enumerate(found):
        if evidence.kind != rule.kind and not data.scale:
            put(row, rule)
    return rule


def _common_shape(shapes: list[Shape], data: Data, where: Callable[[int], str]) -> Shape:
    """Volumes take the median of each side, shrunk evenly if that is large. Images follow the rule for any file."""
    usual = statistics.mode((len(shape), shape[-1]) for shape in shapes)
    alike = [shape for shape in shapes if len(shape) == usual[0]]
    if data.shape or usual[0] == 3:
        common = stacking.common_form([Form(shape, _FLOAT) for shape in alike], data).shape
    else:
        sides = [statistics.median_low(shape[axis] for shape in alike) for axis in range(3)]
        shrinking = min(1.0, math.cbrt(LARGEST_KEPT_VOLUME / math.prod(sides)))
        common = (*(data.size or max(1, round(side * shrinking)) for side in sides), usual[1])
    for row, shape in enumerate(shapes):
        _check_fits(shape, common, where(row))
    return common


def _check_fits(own: Shape, wanted: Shape, where: str) -> None:
    if len(own) != len(wanted):
        kind, kinds = ("a volume", "single images") if len(own) > len(wanted) else ("a single image", "volumes")
        raise InputError(f"{where} is {kind}, but the model takes {kinds}. Give it one kind only.")
    is_grey_or_colour = len(own) == 3 and {own[-1], wanted[-1]} == {1, 3}
    if own[-1] != wanted[-1] and not is_grey_or_colour:
        raise InputError(f"{where} has another number of channels, {own[-1]}, than the {wanted[-1]} of the model.")
