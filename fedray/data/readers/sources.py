"""`data.name` leads to a reader. A new format of table is listed in `tables.FORMATS`, and any other in `READERS`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from fedray.base import references
from fedray.base.errors import InputError, suggest
from fedray.data.case_data import CaseDataset
from fedray.data.dataset import Dataset
from fedray.data.image_data import ImageDataset, Source
from fedray.data.readers import (
    case_folders,
    cases,
    clients,
    feature_tables,
    folders,
    label_tables,
    named,
    npz,
    objects,
    tables,
    text_tables,
)
from fedray.data.readers.assembly import assemble
from fedray.data.readers.found import Found
from fedray.data.readers.labelling import Labelled
from fedray.data.readers.tables import Sheets
from fedray.data.settings import Columns, Data, InputKind, Reading, TaskKind
from fedray.data.table_data import TableDataset
from fedray.data.text_data import TextDataset

READERS: dict[str, Callable[[Path, Data], Found]] = {".npz": npz.read_own}
"""Each suffix of a file of labelled images has this reader."""
_Holding = InputKind | Literal["cases"]
"""Cases are images with masks."""
_TASKS: dict[_Holding, tuple[TaskKind, ...]] = {
    "cases": ("segmentation",),
    "images": ("classification", "regression"),
    "table": ("classification", "regression"),
    "text": ("classification", "regression", "language"),
}
_KEYS: dict[_Holding, tuple[str, ...]] = {
    "cases": ("size", "scale", "layout", "patch", "masks", "columns.path", "columns.mask"),
    "images": ("size", "shape", "scale", "layout", "columns.path"),
    "table": ("columns.features", "columns.categories"),
    "text": ("tokenizer", "max_tokens", "columns.text", "columns.prompt", "columns.response"),
}
"""These keys of `data` apply to some kinds of example only."""


def load(data: Data, reading: Reading = Reading()) -> Dataset:
    """Read a run's data, and cut the splits that it lacks."""
    source = _opened("data.name", data)
    dataset = _read(source, data, reading)
    return dataset if isinstance(source, Path) else replace(dataset, by_client=source.by_client)


def _read(source: Any, data: Data, reading: Reading) -> Dataset:
    inputs: _Holding = "cases" if _has_masks(source, data, reading.task) else _inputs_of(source, data)
    _check_suits(inputs, data, reading.task)
    if inputs == "cases":
        return cases.read(source, data)
    if inputs == "table":
        return feature_tables.read(source, data, reading.task)
    if inputs == "text":
        return text_tables.read(source, data, reading)
    images = _images(source, data, reading.task)
    if _could_have_masks(source, data, reading.task) and case_folders.pairs_in(source):
        images.notes.append("The masks are not used. To segment, with those classes as sites, set task=segmentation.")
    return ImageDataset.complete(images, data)


def read_images(key: str, data: Data, task: TaskKind | None = None) -> Source:
    """Read labelled images with only the splits that they have. `key` is the setting that a message names."""
    return _images(_opened(key, data), data.without_design(), task)


def read_alike(key: str, name: str, dataset: Dataset) -> Labelled:
    """Read another source as a dataset of cases, features or text was read, and prepare its rows in the same way."""
    data = dataset.settings.without_design().model_copy(update={"name": name, "sheet": None})
    source = _opened(key, data)
    if isinstance(dataset, CaseDataset):
        if not _has_masks(source, data, "segmentation"):
            raise InputError(f"{key}: {name} must be a table of paths and masks, or hold images beside masks.")
        return cases.read_alike(source, data, dataset)
    if not isinstance(source, Sheets):
        raise InputError(f"{key}: {name} must be a table with the columns of {dataset.settings.name}.")
    if isinstance(dataset, TableDataset):
        return feature_tables.read_alike(source, data, dataset)
    assert isinstance(dataset, TextDataset)
    return text_tables.read_alike(source, data, dataset)


def _opened(key: str, data: Data) -> Any:
    """Give a table's `Sheets`, the `Path` of another file or a folder, or what was `Found` in any other source."""
    path = Path(data.name)
    if named.is_named(data.name):
        return named.read(data.name, data.root, data.size)
    if references.is_reference(data.name) and not path.exists():
        return _of_objects(references.resolve(data.name)(), data)
    if not path.exists():
        advice = "Check the path." if path.suffix else suggest(path.name, named.names())
        raise InputError(f"{key}: {path.name} is not a known data set, and there is no {path}. {advice}")
    if path.is_dir() or path.suffix.lower() in READERS:
        return path
    if path.suffix.lower() in tables.FORMATS:
        return Sheets.of_file(path)
    suffixes = ", ".join([*READERS, *tables.FORMATS])
    raise InputError(f"{key}: cannot read {path}. Give a folder, module:function, or one of {suffixes}.")


def _of_objects(given: Any, data: Data) -> Sheets | Found:
    if tables.is_frame(given):
        return Sheets.of_frame(given)
    if not clients.is_by_client(given):
        return objects.read(objects.splits_of(given, data.name), data)
    portions = clients.portions_of(given, data)
    if any(map(tables.is_frame, portions.values())):
        return clients.as_one_table(portions, data)
    return replace(objects.read(portions, data), by_client=True)


def _has_masks(source: Any, data: Data, task: TaskKind | None) -> bool:
    """Masks beside labels, or in folders that could be classes, count only if the settings ask for them."""
    if task not in (None, "segmentation"):
        return False
    columns = data.columns or Columns()
    is_asked = bool(task or data.patch or data.masks or columns.mask)
    if isinstance(source, Sheets):
        has_paths = bool(columns.path) or source.has("path")
        return is_asked or (has_paths and source.has("mask") and not (columns.label or source.has("label")))
    if not (isinstance(source, Path) and source.is_dir()):
        return False
    if is_asked or not _could_have_masks(source, data, task):
        return is_asked
    pairs = case_folders.pairs_in(source)
    return bool(pairs) and (data.layout is not None or not case_folders.may_be_classes(source, pairs))


def _could_have_masks(source: Any, data: Data, task: TaskKind | None) -> bool:
    """Tell whether the source is a folder, and no setting says that it holds classes."""
    is_open = task is None and not data.legacy and "class" not in (data.layout or "")
    return is_open and isinstance(source, Path) and source.is_dir()


def _inputs_of(source: Any, data: Data) -> InputKind:
    """A table's columns say what it holds. Those that the settings name come before those with the usual names."""
    columns = data.columns or Columns()
    if not isinstance(source, Sheets) or columns.path:
        return "images"
    if columns.text or columns.prompt or columns.response:
        return "text"
    if columns.features:
        return "table"
    if source.has("path"):
        return "images"
    return "text" if source.has("text") or all(map(source.has, text_tables.PAIR)) else "table"


def _check_suits(inputs: _Holding, data: Data, task: TaskKind | None) -> None:
    holds = {"cases": "images with masks", "images": "labelled images", "table": "columns of features", "text": "text"}[
        inputs
    ]
    if task and task not in _TASKS[inputs]:
        raise InputError(f"task.kind: {data.name} holds {holds}, whose task is {' or '.join(_TASKS[inputs])}.")
    given = {**dict(data), **{f"columns.{key}": value for key, value in data.columns or ()}}
    for key in (key for keys in _KEYS.values() for key in keys if key not in _KEYS[inputs]):
        if given.get(key) is not None:
            raise InputError(f"data.{key}: {data.name} holds {holds}, so this key would be ignored. Remove it.")


def _images(source: Any, data: Data, task: TaskKind | None) -> Source:
    if data.layout and "class" not in data.layout:
        raise InputError("data.layout: it must say which level holds the classes, as in site/class.")
    if isinstance(source, Sheets):
        found = label_tables.read(source, data, task)
    elif isinstance(source, Path):
        found = (folders.read if source.is_dir() else READERS[source.suffix.lower()])(source, data)
    else:
        found = source
    return assemble(found, data, task or "classification")
