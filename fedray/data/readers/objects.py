"""Data that a user's function returns: PyTorch datasets, or pairs of arrays."""

import math
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from fedray.base.errors import InputError
from fedray.base.terminal import progress_bar
from fedray.data import cache
from fedray.data.dataset import Source
from fedray.data.readers import images
from fedray.data.readers.assembly import SPLIT_NAMES, Raw, assemble
from fedray.data.readers.npz import IN_MEMORY_BYTES, channels_last

_IN_ORDER = {1: ("train",), 2: ("train", "test"), 3: ("train", "val", "test")}


def read(name: str, given: Any, side: int | None) -> Source:
    """Takes one dataset, a tuple (train, test) or (train, val, test), or a dictionary with those keys."""
    if not isinstance(given, Mapping):
        several = isinstance(given, tuple | list) and len(given) in _IN_ORDER and not _is_pair(given)
        given = dict(zip(_IN_ORDER[len(given)], given)) if several else {"train": given}
    if unknown := [key for key in given if str(key).lower() not in SPLIT_NAMES]:
        raise InputError(f"{name} returned a split named {unknown[0]!r}. Use train, val and test.")
    splits = {SPLIT_NAMES[key.lower()]: dataset for key, dataset in given.items() if dataset is not None}
    raws = {split: _raw(f"{name}, {split}", dataset, side) for split, dataset in splits.items()}
    classes = getattr(splits.get("train"), "classes", None)
    return assemble(name, raws, None if classes is None else list(map(str, classes)))


def _is_pair(given: Any) -> bool:
    return isinstance(given, tuple | list) and len(given) == 2 and hasattr(given[0], "ndim")


def _raw(name: str, dataset: Any, side: int | None) -> Raw:
    def where(row: int) -> str:
        return f"{name} item {row}"

    if _is_pair(dataset):
        pixels, given = channels_last(np.asarray(dataset[0]), name), np.asarray(dataset[1])
        if len(pixels) != len(given) or not len(given):
            raise InputError(f"{name} has {len(pixels)} images and {len(given)} labels.")
        return Raw(np.ascontiguousarray(pixels), given, where)
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise InputError(f"{name} must be a dataset of (image, label) with a length, not {type(dataset).__name__}.")
    array, labels = None, []
    with progress_bar(f"Reading {name}", len(dataset)) as advance:
        for row in range(len(dataset)):
            item = dataset[row]
            if not isinstance(item, tuple | list) or len(item) < 2:
                raise InputError(f"{where(row)} must be a pair (image, label).")
            image = images.to_array(item[0]) if isinstance(item[0], Image.Image) else np.asarray(item[0])
            image = channels_last(image[None], where(row))[0]
            if array is None:
                shape = (side, side, image.shape[-1]) if side else image.shape
                array = _allocate(name, (len(dataset), *shape), np.uint8 if image.dtype == np.uint8 else np.float32)
            array[row] = images.fit(image, array.shape[1:])
            labels.append(np.asarray(item[1]))
            advance(1)
    assert array is not None
    return Raw(array, np.stack(labels), where)


def _allocate(name: str, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    cache.check_room(name, size)
    if size <= IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
