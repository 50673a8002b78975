"""Cases' images and masks are checked against each other, and decoded once into the cache."""

import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from fedray.base.errors import InputError
from fedray.base.terminal import progress_bar
from fedray.data import cache, scale
from fedray.data.case_data import Block, Case, CaseDataset, Kind, sides_text
from fedray.data.intensities import Evidence, Rule
from fedray.data.mask_values import MaskValues
from fedray.data.readers import arrays, images, mask_rules, masks, scans
from fedray.data.readers.masks import Mask
from fedray.data.settings import Data

_ANCHORS_IN_A_CLASS = 32
_ALIGNMENT = 8
_GRID_TOLERANCE = 0.25
"""A mask's voxels may lie this share of a voxel away from its image's."""


class CaseImage(NamedTuple):
    pixels: np.ndarray
    """These are in the size that the model sees."""
    own_size: tuple[int, ...]
    kind: Kind
    affine: np.ndarray | None = None


@dataclass(frozen=True)
class CaseFiles:
    images: list[Path]
    masks: list[Path]
    lines: list[str] | None = None
    """If a table lists the files, each case has a line there."""

    def where(self, row: int, path: Path) -> str:
        return str(path) if self.lines is None else f"{self.lines[row]}: {path}"

    def image_name(self, row: int) -> str:
        return self.where(row, self.images[row])

    def mask_name(self, row: int) -> str:
        return self.where(row, self.masks[row])


class Decoded(NamedTuple):
    store: Path
    cases: tuple[Case, ...]
    masks: MaskValues
    rule: Rule | None
    labels: np.ndarray
    """Each case has a 0 or a 1 for each foreground class."""


def read_image(path: Path, where: str, data: Data, rule: Rule | None) -> CaseImage:
    """A run that has no rule for scans was trained on pictures, so it takes only scans such as X-rays."""
    rule = rule or Rule("displayed")
    if scans.is_scan(path):
        scan = scans.read(path, where)
        return of_pixels(rule.apply(scan, where), True, where, data)._replace(affine=scan.affine)
    if rule.kind != "displayed":
        raise InputError(f"{where} is a picture, and cannot be scaled as the run's scans are. Give DICOM or NIfTI.")
    return of_pixels(images.read(path, where, full_depth=True), False, where, data)


def of_pixels(pixels: np.ndarray, is_scan: bool, where: str, data: Data) -> CaseImage:
    """Take a picture's own pixels, or those of a scan that has been scaled."""
    own_size = pixels.shape[:-1]
    if data.size and len(own_size) > 2:
        raise InputError(f"data.size: {where} is a volume, and those are not resized. Set data.patch instead.")
    [[low, high]] = scale.measure(pixels[None], np.arange(1), lambda _: where).tolist()
    kind = Kind(pixels.dtype.name, (low, high), is_scan)
    if data.size:
        pixels = arrays.fit(pixels, (data.size, data.size, pixels.shape[-1]))
    return CaseImage(pixels if pixels.dtype in (np.uint8, np.uint16) else pixels.astype(np.float32), own_size, kind)


def read_mask(path: Path, where: str, image: CaseImage, values: MaskValues) -> np.ndarray:
    """Give the class numbers of a mask that lies on its image's grid."""
    mask = masks.read(path, where)
    if mask.values.shape != image.own_size:
        raise InputError(
            f"{where} is {sides_text(mask.values.shape)}, but its image is {sides_text(image.own_size)}. Save the "
            "mask on its image's grid."
        )
    if not _is_same_grid(mask.affine, image.affine, image.own_size):
        raise InputError(
            f"{where} lies elsewhere in space than its image: their origins, spacings or directions differ. Save the "
            "mask with its image's geometry."
        )
    return masks.numbered(mask, values, where)


def decode(files: CaseFiles, data: Data, like: CaseDataset | None = None) -> Decoded:
    """The files decide their own classes and intensities, unless they are to be read `like` a dataset's.

    What is known of the cases follows their bytes, as JSON in the same file.
    """

    def make(target: Path) -> None:
        with warnings.catch_warnings(action="ignore"), progress_bar("Reading cases", 2 * len(files.masks)) as advance:
            values = like.masks if like else mask_rules.values_of(_each_mask(files, advance), data.masks, data.name)
            _write_store(target, files, data, values, like.intensities if like else _rule_of(files, data), advance)

    inputs = [
        file for path in (*files.images, *files.masks) for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    ]
    decided = (like.masks, like.intensities) if like else None
    store = cache.cached(f"{data.name} as cases {data.size, data.scale, data.masks, decided}", inputs, make)
    mapped = np.load(store, mmap_mode="r")
    with store.open("rb") as file:
        file.seek(mapped.offset + mapped.nbytes)
        about = json.load(file)
    cases = tuple(map(_case_of, about["cases"]))
    return Decoded(store, cases, MaskValues.of(about["masks"]), Rule.of_run(about), np.array(about["labels"], np.int64))


def _case_of(stored: list[Any]) -> Case:
    *blocks, (dtype, levels, is_scan) = stored
    placed = [Block(start, tuple(shape), name) for start, shape, name in blocks]
    return Case._make([*placed, Kind(dtype, tuple(levels), is_scan)])


def _rule_of(files: CaseFiles, data: Data) -> Rule | None:
    rows = [row for row, path in enumerate(files.images) if scans.is_scan(path)]
    evidence = [Evidence.of(scans.read(files.images[row], files.image_name(row))) for row in rows]
    return Rule.choose(evidence, data.scale, lambda place: files.image_name(rows[place])) if rows else None


def _each_mask(files: CaseFiles, advance: Callable[[int], None]) -> Iterator[tuple[str, Mask]]:
    for row, path in enumerate(files.masks):
        yield files.mask_name(row), masks.read(path, files.mask_name(row))
        advance(1)


def _write_store(
    target: Path, files: CaseFiles, data: Data, values: MaskValues, rule: Rule | None, advance: Callable[[int], None]
) -> None:
    cases = []
    labels = []
    with target.open("wb") as file:
        store = _Store(file)
        for row, (image_path, mask_path) in enumerate(zip(files.images, files.masks)):
            image = read_image(image_path, files.image_name(row), data, rule)
            mask = read_mask(mask_path, files.mask_name(row), image, values)
            own = fitted = store.add(mask)
            labels.append([int(number in mask) for number in range(1, len(values.values))])
            if mask.shape != image.pixels.shape[:-1]:
                mask = np.asarray(Image.fromarray(mask).resize(image.pixels.shape[1::-1], Image.Resampling.NEAREST))
                fitted = store.add(mask)
            cases.append(Case(store.add(image.pixels), fitted, own, store.add(_anchors(mask)), image.kind))
            cache.check_room(data.name, store.size)
            advance(1)
        about = {"cases": cases, "labels": labels, "masks": values.about(), **(rule.about() if rule else {})}
        file.write(json.dumps(about).encode())
        store.write_header()


class _Store:
    """This writes arrays one after another, as one `.npy` of bytes."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.size = 0
        self.write_header()

    def write_header(self) -> None:
        """NumPy leaves room in a header for the array to grow."""
        self.file.seek(0)
        np.lib.format.write_array_header_1_0(self.file, {"descr": "|u1", "fortran_order": False, "shape": (self.size,)})

    def add(self, array: np.ndarray) -> Block:
        block = Block(self.size, array.shape, array.dtype.name)
        self.size += self.file.write(array.tobytes())
        self.size += self.file.write(bytes(-self.size % _ALIGNMENT))
        return block


def _anchors(mask: np.ndarray) -> np.ndarray:
    """Each class gets as many, so that patches are centred on a small class as often as on a large one."""
    places = np.flatnonzero(mask)
    numbers = mask.ravel()[places]
    rng = np.random.default_rng(0)
    chosen = [rng.choice(places[numbers == number], _ANCHORS_IN_A_CLASS) for number in np.unique(numbers)]
    return np.stack(np.unravel_index(np.sort(np.array(chosen, np.int64).ravel()), mask.shape), axis=1).astype(np.int32)


def _is_same_grid(mask: np.ndarray | None, image: np.ndarray | None, sides: tuple[int, ...]) -> bool:
    """A file that does not say where it lies is taken to lie on the other's grid."""
    if mask is None or image is None:
        return True
    difference = np.abs(mask - image)[:3]
    furthest = difference[:, 3] + difference[:, :3].sum(axis=1) * max(sides)
    return bool(furthest.max() <= _GRID_TOLERANCE * np.linalg.norm(image[:3, :3], axis=0).min())
