"""From `data.name` to a reader."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedray.base import references
from fedray.base.errors import InputError, suggest
from fedray.data.dataset import Dataset, Source
from fedray.data.readers import folders, images, named, npz, objects
from fedray.data.settings import Data


def load(data: Data) -> Dataset:
    return Dataset.complete(_resized(read("data.name", data.name, data.root, data.size), data.size), data.name)


def read(key: str, name: str, root: str | None, size: int | None) -> Source:
    path = Path(name)
    if named.is_named(name):
        return named.read(name, root, size)
    if references.is_reference(name) and not path.exists():
        return objects.read(name, references.resolve(name)(), size)
    if path.is_dir():
        return folders.read_folder(path, size)
    if not path.exists():
        advice = "Check the path." if path.suffix else suggest(path.name, named.names())
        raise InputError(f"{key}: {path.name} is not a known data set, and there is no {path}. {advice}")
    if path.suffix.lower() == ".npz":
        return npz.read(path)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return folders.read_table(path, size)
    raise InputError(f"{key}: cannot read {path}. Give an .npz, a CSV, a folder of class folders or module:function.")


def _resized(source: Source, side: int | None) -> Source:
    if side is None or set(source.splits["train"].shape[:-1]) == {side}:
        return source
    splits = {
        name: replace(s, array=images.fit_all(s.pixels, s.rows, (side, side, s.shape[-1])), rows=np.arange(len(s)))
        for name, s in source.splits.items()
    }
    return replace(source, splits=splits)
