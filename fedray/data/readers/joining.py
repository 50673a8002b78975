"""Images that were read apart, as a source's splits or as clients, are brought into one store."""

import bisect
import itertools
import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedray.data import cache
from fedray.data.labels import as_text
from fedray.data.readers import npz, stacking
from fedray.data.readers.found import Found, Raw
from fedray.data.readers.images import Form
from fedray.data.readers.labelling import joined_labels
from fedray.data.readers.stacking import Stack
from fedray.data.settings import Data
from fedray.data.split import opened


def in_one_store(found: Found, data: Data) -> Found:
    """Let rows move between a source's splits. They are then numbered through train, val and test."""
    names = [name for name in ("train", "val", "test") if name in found.splits]
    if len({id(found.splits[name].images.array) for name in names}) < 2:
        return found
    raws = _in_one_store([found.splits[name] for name in names], data)
    return replace(found, splits=dict(zip(names, raws)))


def as_sites(clients: Mapping[str, Raw], data: Data) -> Raw:
    """Make one split of the clients' images, with each client as a site."""
    raws = _in_one_store(list(clients.values()), data)
    has_patients = any(raw.patients is not None for raw in raws)
    return Raw(
        images=raws[0].images,
        rows=np.concatenate([raw.rows for raw in raws]),
        labels=joined_labels(raws, f"{data.name}: the clients'"),
        sites=np.repeat(list(clients), [len(raw.rows) for raw in raws]),
        patients=np.concatenate(list(map(_patients, raws))) if has_patients else None,
    )


def allocate(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Give an empty store, which lies in a temporary file if it is large."""
    size = math.prod(shape) * dtype.itemsize
    cache.check_room(name, size)
    if size <= npz.IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def _in_one_store(raws: Sequence[Raw], data: Data) -> list[Raw]:
    """Images of several sizes or depths are treated as the items of one Dataset are."""
    stores = [opened(raw.images.array) for raw in raws]
    starts = [0, *itertools.accumulate(map(len, stores))]

    def where(row: int) -> str:
        place = bisect.bisect_right(starts, row) - 1
        return raws[place].images.where(row - starts[place])

    forms = [form for store in stores for form in [Form(store.shape[1:], store.dtype)] * len(store)]
    form = stacking.common_form(forms, data, largest_kept_side=math.inf)
    stack = Stack(allocate(data.name, (len(forms), *form.shape), form.dtype), where)
    for row, pixels in enumerate(itertools.chain.from_iterable(stores)):
        stack.put(row, pixels)
    images = stack.finish(data)
    return [replace(raw, images=images, rows=raw.rows + start) for raw, start in zip(raws, starts)]


def _patients(raw: Raw) -> np.ndarray:
    """Where a client names no patients, each of its images stands for one."""
    return np.array([f"(row {row})" for row in raw.rows.tolist()]) if raw.patients is None else as_text(raw.patients)
