"""The images that any reader found become checked splits, with one shape and one scale."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fedray.base.errors import InputError
from fedray.data.design import designed
from fedray.data.image_data import ImageSplit, Source
from fedray.data.readers import arrays, joining, legacy_scaling, scaling, series_groups
from fedray.data.readers.found import Found
from fedray.data.readers.labelling import label
from fedray.data.settings import Data, TaskKind


def assemble(found: Found, data: Data, task: TaskKind = "classification") -> Source:
    """Apply the rules for labels, names, scale and shape to a source, and check its splits against each other.

    A study's design is cut first, so that the scale follows only the rows that train.
    """
    found = series_groups.kept_together(joining.in_one_store(found, data) if data.moves_rows else found)
    labelled = label(found, data, task, "images")
    given = tuple(labelled.splits)
    cut, about_design = designed(labelled.splits, data, "images")
    splits = {name: ImageSplit(**vars(split)) for name, split in cut.items()}
    images = {name: found.splits[name if name in given else "train"].images for name in splits}
    if rule := images["train"].intensities:
        scaled = scaling.of_scans(splits, rule)
    elif data.legacy and data.scale is None:
        scaled = legacy_scaling.put_on_scale(splits, images)
    else:
        scaled = scaling.put_on_scale(splits, images, found.normalisation, data)
    notes = [*labelled.notes, *about_design, *scaled.notes]
    where = {name: store.where for name, store in images.items()}
    source = Source(scaled.splits, given, labelled.classes, notes, scaled.scale, where, found.unrepeated_steps)
    return _in_one_shape(source, data)


def _in_one_shape(source: Source, data: Data) -> Source:
    shape = source.splits["train"].shape
    for name, split in source.splits.items():
        if split.shape != shape and not (data.size or data.shape):
            raise InputError(
                f"{data.name}: {name} images are {split.shape}, but training images are {shape}. Set data.shape."
            )
    wanted = data.shape or shape
    if data.size and set(shape[:-1]) != {data.size}:
        wanted = (data.size, data.size, shape[-1])

    splits = dict(source.splits)
    where = dict(source.where)
    for name, split in source.splits.items():
        if split.shape != wanted:
            array = arrays.fit_all(split.pixels, split.rows, wanted)
            splits[name] = replace(split, array=array, rows=np.arange(len(split)))
            where[name] = _renumbered(source.where[name], split.rows)
    return replace(source, splits=splits, where=where)


def _renumbered(where: Callable[[int], str], rows: np.ndarray) -> Callable[[int], str]:
    return lambda row: where(int(rows[row]))
