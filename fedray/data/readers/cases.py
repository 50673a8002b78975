"""A table or a folder of images with masks becomes a dataset of cases."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedray.base.errors import InputError
from fedray.data import leaks, spelling
from fedray.data.case_data import Case, CaseDataset, CaseSplit, Preparation, sides_text
from fedray.data.design import completed, designed
from fedray.data.readers import case_files, case_folders, listed_files, row_columns
from fedray.data.readers.case_files import CaseFiles, Decoded
from fedray.data.readers.found import Images
from fedray.data.readers.labelling import Labelled, label
from fedray.data.readers.tables import Row, Sheets, Table
from fedray.data.scale import Scale
from fedray.data.settings import Data
from fedray.data.split import Split, opened

LARGEST_PATCH = {2: 256**2, 3: 96**3}
"""A patch that is not given has at most this many pixels."""
_SIDE_STEP = 8
_SHORTEST_SIDE = 16


def read(source: Sheets | Path, data: Data) -> CaseDataset:
    listed, files = _listed(source, data)
    decoded = case_files.decode(files, data)
    given = {name: _labelled(split, decoded) for name, split in listed.splits.items()}
    splits, about_design = designed(given, data, CaseDataset.noun)
    splits, about_splits = completed(splits, data, CaseDataset.noun)
    trained = [decoded.cases[row] for row in splits["train"].rows]
    channels = max(case.image.shape[-1] for case in trained)
    preparation = Preparation((*_patch(trained, data), channels), *_scale(trained, data))
    _check_shapes(decoded.cases, files, preparation, files.image_name(splits["train"].rows[0]))
    about_cases = [
        *_odd_scales(decoded.cases, files, preparation, data),
        *_repeated(splits, decoded, files),
        *_absent_classes(splits, decoded.masks.classes),
    ]
    return CaseDataset(
        splits={name: _of_cases(split, decoded, preparation) for name, split in splits.items()},
        classes=decoded.masks.classes,
        notes=[*listed.notes, *about_design, *about_splits, *about_cases],
        settings=data,
        task="segmentation",
        given=tuple(given),
        masks=decoded.masks,
        intensities=decoded.rule,
    )


def read_alike(source: Sheets | Path, data: Data, dataset: CaseDataset) -> Labelled:
    """Read further cases with a dataset's own classes, scale and patches."""
    listed, files = _listed(source, data)
    decoded = case_files.decode(files, data, dataset)
    preparation = dataset.train.preparation
    _check_shapes(decoded.cases, files, preparation, "the training data")
    splits = {name: _of_cases(_labelled(split, decoded), decoded, preparation) for name, split in listed.splits.items()}
    return Labelled(dict(splits), dataset.classes, listed.notes)


def files_of(table: Table) -> CaseFiles:
    """Find the image and the mask of each of a table's rows."""
    images = listed_files.find(table.rows)
    masks = listed_files.find([Row(row.path, row.line, {"path": row.cells["mask"]}) for row in table.rows])
    lines: dict[Path, int] = {}
    for row, image, mask in zip(table.rows, images, masks):
        if image == mask:
            raise row.error(f"the image and its mask are the same file, {image}. Write the mask's whole path.")
        if lines.setdefault(image, row.line) != row.line:
            raise row.error(f"{row.cells['path']} is listed on line {lines[image]} too. Keep one row, with one mask.")
    return CaseFiles(images, masks, list(map(table.where, range(len(images)))))


def _listed(source: Sheets | Path, data: Data) -> tuple[Labelled, CaseFiles]:
    """Give each case its split, site and patient. Its labels come from its mask, later."""
    if isinstance(source, Path):
        found, images, masks = case_folders.read(source, data)
        files = CaseFiles(images, masks)
    else:
        table = row_columns.open_table(source, data, ("path", "mask"), labelled=False)
        files = files_of(table)
        store = Images(np.empty(0), table.where)
        found = row_columns.found_in(table, data, store, np.zeros(len(table.rows), np.int64), table.cells("path"))
    return label(found, data, "segmentation", CaseDataset.noun), files


def _labelled(split: Split, decoded: Decoded) -> Split:
    return replace(split, array=decoded.store, labels=decoded.labels[split.rows])


def _of_cases(split: Split, decoded: Decoded, preparation: Preparation) -> CaseSplit:
    return CaseSplit(**vars(split), cases=decoded.cases, preparation=preparation)


def _patch(trained: list[Case], data: Data) -> tuple[int, ...]:
    """By default a patch holds the median case. If that is too large, its longest sides are shortened."""
    rank = len(trained[0].mask.shape)
    if data.patch:
        patch = (data.patch,) * rank if isinstance(data.patch, int) else data.patch
        if len(patch) != rank:
            raise InputError(f"data.patch: it has {len(patch)} sides, and the cases have {rank}.")
        return patch
    median = np.median([case.fitted_mask.shape for case in trained if len(case.mask.shape) == rank], axis=0)
    sides = [max(_SHORTEST_SIDE, _SIDE_STEP * math.ceil(side / _SIDE_STEP)) for side in median]
    while not data.size and math.prod(sides) > LARGEST_PATCH[rank]:
        sides[sides.index(max(sides))] -= _SIDE_STEP
    return tuple(sides)


def _scale(trained: list[Case], data: Data) -> tuple[Scale, str]:
    """Give the training pictures' scale and type. Among deep pictures, 8-bit ones state their own."""
    pictures = [case.kind for case in trained if not case.kind.is_scan]
    deep = [kind for kind in pictures if kind.dtype != "uint8"]
    if not pictures:
        return Scale(), "uint8"
    levels = np.array([kind.levels for kind in deep or pictures])
    dtype = np.result_type(*{kind.dtype for kind in deep or pictures})
    scale = Scale.of_images(levels, dtype) if data.scale is None else Scale.of_setting(data.scale, levels)
    return scale, dtype.name


def _check_shapes(cases: tuple[Case, ...], files: CaseFiles, preparation: Preparation, other: str) -> None:
    for row, case in enumerate(cases):
        if not preparation.takes(case.image.shape):
            raise InputError(
                f"{files.image_name(row)} is {sides_text(case.image.shape)} with its channels, and so is not of a kind "
                f"with {other}. Cases must be all images or all volumes, with the same channels."
            )


def _odd_scales(cases: tuple[Case, ...], files: CaseFiles, preparation: Preparation, data: Data) -> Iterator[str]:
    """Refuse deep pictures that are on two scales, and name a few odd ones."""
    deep = np.flatnonzero([not case.kind.is_scan and case.kind.dtype != "uint8" for case in cases])
    if data.scale is not None or not len(deep):
        return
    is_dim = preparation.scale.second_scale(np.array([cases[row].kind.levels for row in deep]))
    if is_dim.any() and len({cases[row].kind.dtype for row in deep}) == 1:
        raise InputError(
            f"{data.name}: the images are on two scales. {is_dim.sum():,} of them, such as "
            f"{files.image_name(deep[is_dim][0])}, are far darker than the others. Scale them alike or, if they are, "
            "say so with data.scale=[black,white]."
        )
    if odd := [files.image_name(row) for row in deep.tolist() if preparation.range_of(cases[row].kind) is None]:
        yield f"These images are far brighter or darker, as if on another scale: {spelling.listed(odd, 3)}."


def _repeated(splits: dict[str, Split], decoded: Decoded, files: CaseFiles) -> Iterator[str]:
    store = opened(decoded.store)
    hashes = np.concatenate([leaks.image_hashes(case.image.of(store)[None], np.arange(1)) for case in decoded.cases])
    trained = splits["train"].rows

    def repeats(name: str, rows: np.ndarray) -> Iterator[str]:
        return leaks.repeated_images(
            hashes[trained],
            hashes[rows],
            name,
            lambda place: files.image_name(trained[place]),
            lambda place: files.image_name(rows[place]),
        )

    yield from repeats("val", np.sort(np.concatenate([splits["guide"].rows, splits["val"].rows])))
    yield from repeats("test", splits["test"].rows)


def _absent_classes(splits: dict[str, Split], classes: tuple[str, ...]) -> Iterator[str]:
    for name in ("train", "val", "test"):
        if absent := [title for title, count in zip(classes, splits[name].class_counts(len(classes))) if not count]:
            yield f"The {name} split has no mask with these classes: {spelling.listed(absent)}."
