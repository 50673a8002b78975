"""Data that a user's function returns: PyTorch datasets, or pairs of arrays."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from fedray.base.errors import InputError
from fedray.base.terminal import progress_bar
from fedray.data import cache, spelling
from fedray.data.labels import as_text
from fedray.data.readers import images, npz, stacking, torch_datasets
from fedray.data.readers.arrays import as_array, channels_last
from fedray.data.readers.found import SPLIT_NAMES, Found, Images, Raw
from fedray.data.readers.images import Form
from fedray.data.readers.stacking import Stack
from fedray.data.readers.torch_datasets import Names
from fedray.data.scale import Normalisation
from fedray.data.settings import Columns, Data

_IN_ORDER = {1: ("train",), 2: ("train", "test"), 3: ("train", "val", "test")}
_IMAGE_KEYS = ("image", "img", "pixel_values", "x")
_LABEL_KEYS = ("label", "labels", "target", "y")
_ITEMS_READ_FIRST = 16


def read(given: Any, data: Data) -> Found:
    """Read one dataset, a tuple (train, test) or (train, val, test), or a dictionary with those keys."""
    datasets = _splits(given, data.name)
    names = {split: f"{data.name}, {split}" for split in datasets}
    readers = {split: _Items(names[split], one, data) for split, one in datasets.items() if not _is_pair(one)}
    stacks = _stacks(readers, data)
    raws = {
        split: readers[split].raw(stacks[split]) if split in readers else _from_pair(names[split], dataset, data)
        for split, dataset in datasets.items()
    }
    unused = dict.fromkeys(key for reader in readers.values() for key in reader.unused_keys)
    notes = [f"These parts of the items are not used: {spelling.listed(unused)}. See data.columns."] if unused else []
    if "train" not in readers:
        titles = {split: _titles(one[1]) for split, one in datasets.items() if split not in readers}
        classes = titles.get("train")
        raws = {split: _in_order_of(classes, raw, titles.get(split)) for split, raw in raws.items()}
        return Found(raws, classes, notes)

    train = readers["train"]
    steps = () if data.legacy else torch_datasets.unrepeated_steps(train.dataset)
    if steps:
        notes.append(f"predict will take no image files, since it cannot repeat {spelling.listed(steps)} on them.")
    if raws["train"].labels.dtype.kind == "U":
        classes = None
    elif data.labels == "numbers" or (data.legacy and data.labels is None):
        classes = train.own_names
    else:
        raws, classes = _matched_by_name(raws, readers)
    return Found(raws, classes, notes, _shared_normalisation(readers, data), steps)


def item_image(item: Any, where: str, data: Data) -> np.ndarray:
    """Give the pixels of an image by itself, or of a dataset's item, which needs no label."""
    if isinstance(item, Mapping):
        item = item[_checked_key(item, _image_key(item, data), where)]
    elif isinstance(item, tuple):
        item = item[0]
    if isinstance(item, Image.Image):
        return images.to_array(item, data.full_depth)
    return channels_last(as_array(item)[None], where, data.shape)[0]


def _image_key(item: Mapping[str, Any], data: Data) -> str:
    return (data.columns and data.columns.path) or next((key for key in _IMAGE_KEYS if key in item), "image")


def _checked_key(item: Mapping[str, Any], key: str, where: str) -> str:
    if key not in item:
        raise InputError(
            f"{where} has no key {key!r}; it has {spelling.listed(map(str, item))}. Name the image's key as path, and "
            "the label's as label, in data.columns."
        )
    return key


def _shared_normalisation(readers: dict[str, "_Items"], data: Data) -> Normalisation | None:
    """Give the statistics of the training split's transform, and refuse a split whose transform has others."""
    trained = torch_datasets.normalisation(readers["train"].dataset)
    for split, reader in readers.items():
        own = torch_datasets.normalisation(reader.dataset)
        if trained and own and not trained.is_like(own) and data.scale is None and not data.legacy:
            raise InputError(
                f"{data.name}: the {split} images are normalised with mean {own.mean} and std {own.std}, but the "
                f"training images with {trained.mean} and {trained.std}. Normalise them alike, or set "
                "data.scale=normalised to use both as they are."
            )
    return trained


def _matched_by_name(raws: dict[str, Raw], readers: dict[str, "_Items"]) -> tuple[dict[str, Raw], Names | None]:
    """Give the splits with names for labels, where their datasets have names, and the order of the classes."""
    train = readers["train"]
    train_names = train.names_of_items()
    if train_names is None:
        return raws, None
    classes = train_names[0]
    has_a_column_a_class = raws["train"].labels.size > len(train_names)
    has_repeated_names = len(set(classes)) < len(classes)
    if has_a_column_a_class or has_repeated_names:
        return raws, classes

    named = {"train": _named(raws["train"], train_names)}
    for split in (split for split in raws if split != "train"):
        names = readers[split].names_of_items() if split in readers else None
        if names is None or not _all_have_names(raws[split], names):
            names = [classes] * len(raws[split].rows)
        named[split] = _named(raws[split], names)
    is_part_or_join = train.own_names is None and not torch_datasets.class_names(train.dataset, train.label_key)
    return named, _occurring(named["train"].labels, train_names) if is_part_or_join else classes


def _splits(given: Any, name: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        given = _as_items(given)
        is_several = isinstance(given, tuple | list) and len(given) in _IN_ORDER and not _is_pair(given)
        given = dict(zip(_IN_ORDER[len(given)], given)) if is_several else {"train": given}
    if unknown := [key for key in given if str(key).lower() not in SPLIT_NAMES]:
        raise InputError(f"{name} returned a split named {unknown[0]!r}. Use train, val and test.")
    return {SPLIT_NAMES[str(key).lower()]: _as_items(one) for key, one in given.items() if one is not None}


def _is_pair(given: Any) -> bool:
    return isinstance(given, tuple | list) and len(given) == 2 and hasattr(given[0], "ndim")


def _as_items(given: Any) -> Any:
    """Join a list of images, which may differ in size, with its labels. Anything else is given back as it is."""
    if not (isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], list) and given[0]):
        return given
    pictures, labels = given
    if not (isinstance(pictures[0], Image.Image) or hasattr(pictures[0], "ndim")):
        return given
    if len(pictures) != len(labels):
        raise InputError(f"data has {len(pictures)} images and {len(labels)} labels.")
    return list(zip(pictures, _column(labels)))


def _titles(labels: Any) -> Names | None:
    """Give the titles of a data frame that has a column for each class."""
    columns = tuple(map(str, getattr(labels, "columns", ())))
    return columns if len(columns) > 1 else None


def _in_order_of(classes: Names | None, raw: Raw, titles: Names | None) -> Raw:
    """Give a split's columns of labels in the training split's order, with 0 for a class that it has no column for."""
    if classes is None or titles is None or raw.labels.ndim != 2 or titles == classes:
        return raw
    if unknown := [title for title in titles if title not in classes]:
        raise InputError(f"{raw.images.where(0)} has the label column {unknown[0]!r}, which the training split lacks.")
    labels = np.zeros((len(raw.labels), len(classes)), raw.labels.dtype)
    labels[:, [classes.index(title) for title in titles]] = raw.labels
    return replace(raw, labels=labels)


def _from_pair(name: str, pair: Any, data: Data) -> Raw:
    pixels = np.ascontiguousarray(channels_last(as_array(pair[0]), name, data.shape))
    labels = _column(pair[1])
    if len(pixels) != len(labels) or not len(labels):
        raise InputError(f"{name} has {len(pixels)} images and {len(labels)} labels.")
    return Raw(Images(pixels, lambda row: f"{name} item {row}"), np.arange(len(labels)), labels)


class _Items:
    """Reads a dataset item by item, and keeps all but the images."""

    def __init__(self, name: str, dataset: Any, data: Data) -> None:
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
            raise InputError(f"{name} must be a dataset of (image, label) with a length, not {type(dataset).__name__}.")
        self.name = name
        self.dataset = dataset
        self.data = data
        self.labels: list[Any] = [None] * len(dataset)
        self.own_names = torch_datasets.class_names(dataset, None)
        self.sites: dict[int, Any] = {}
        self.patients: dict[int, Any] = {}
        self.unused_keys: dict[str, None] = {}
        self.label_keys: tuple[str, ...] = ()

    @property
    def label_key(self) -> str | None:
        return self.label_keys[0] if self.label_keys else None

    def where(self, row: int) -> str:
        return f"{self.name} item {row}"

    def stack(self, form: Form | None = None) -> Stack:
        """Read every item into an array of this form, or of one that suits the first few items."""
        count = len(self.dataset)
        first = [self._read(row) for row in range(min(count, _ITEMS_READ_FIRST))]
        form = form or _common_form([Form(pixels.shape, pixels.dtype) for pixels in first], self.data)
        stack = Stack(_allocate(self.name, (count, *form.shape), form.dtype), self.where)
        with progress_bar(f"Reading {self.name}", count) as advance:
            for row in range(count):
                stack.put(row, first[row] if row < len(first) else self._read(row))
                advance(1)
        return stack

    def raw(self, stack: Stack) -> Raw:
        rows = range(len(self.labels))
        sites = _column([self.sites.get(row) for row in rows]) if self.sites else None
        patients = _column([self.patients.get(row) for row in rows]) if self.patients else None
        return Raw(stack.finish(self.data), np.array(rows), _column(self.labels), sites, patients)

    def names_of_items(self) -> list[Names] | None:
        """Give for each item the names of its class numbers or columns, if every item has such names."""
        if len(self.label_keys) > 1:
            return [self.label_keys] * len(self.labels)
        by_maker: dict[int, Names | None] = {}
        found = []
        for row, label in enumerate(self.labels):
            maker, makers_row = torch_datasets.unwrapped(self.dataset, row, label)
            if id(maker) not in by_maker:
                by_maker[id(maker)] = self.own_names or torch_datasets.class_names(maker, self.label_key)
            names = by_maker[id(maker)]
            if names is None or torch_datasets.is_renumbered(maker, makers_row, label):
                return None
            found.append(names)
        return found

    def _read(self, row: int) -> np.ndarray:
        item = self.dataset[row]
        if isinstance(item, Mapping):
            label = self._from_dictionary(item, row)
        elif isinstance(item, tuple | list) and len(item) >= 2:
            label = item[1]
            self.unused_keys.update((f"item[{place}]", None) for place in range(2, len(item)))
            item = item[0]
        else:
            raise InputError(f"{self.where(row)} must be a pair (image, label), or a dictionary with those keys.")
        self.labels[row] = _plain(label)
        return item_image(item, self.where(row), self.data)

    def _from_dictionary(self, item: Mapping[str, Any], row: int) -> Any:
        """Give an item's label, and keep its site and patient."""
        columns = self.data.columns or Columns()
        image_key = _image_key(item, self.data)
        label = columns.label or next((key for key in _LABEL_KEYS if key in item), "label")
        label_keys = label if isinstance(label, tuple) else (label,)
        for key in filter(None, (image_key, *label_keys, columns.site, columns.patient)):
            _checked_key(item, key, self.where(row))
        site_key = "site" if columns.site is None else columns.site
        patient_key = "patient" if columns.patient is None else columns.patient
        for key, column in ((site_key, self.sites), (patient_key, self.patients)):
            if key in item:
                column[row] = _plain(item[key])
        used = (image_key, *label_keys, site_key, patient_key)
        self.unused_keys.update((str(key), None) for key in item if key not in used)
        self.label_keys = label_keys
        labels = [_plain(item[key]) for key in label_keys]
        return labels if len(labels) > 1 else labels[0]


def _stacks(readers: dict[str, _Items], data: Data) -> dict[str, Stack]:
    """Read each dataset, and read it again only if later items or other splits call for another form."""
    stacks = {split: reader.stack() for split, reader in readers.items()}
    every_form = [form for stack in stacks.values() for form in stack.forms]
    for split, stack in stacks.items():
        wanted = Form(_common_form(every_form, data).shape, _common_form(stack.forms, data).dtype)
        if stack.form != wanted:
            stacks[split] = readers[split].stack(wanted)
    return stacks


def _common_form(forms: list[Form], data: Data) -> Form:
    """Keep a size that all items share, however large, since the dataset's maker chose it."""
    return stacking.common_form(forms[:1] if data.legacy else forms, data, largest_kept_side=math.inf)


def _all_have_names(raw: Raw, names: list[Names]) -> bool:
    """Tell whether a split's class numbers all have names. If not, they must be the training split's numbers."""
    return raw.labels.dtype.kind != "U" and not any(np.max(label) >= len(own) for label, own in zip(raw.labels, names))


def _named(raw: Raw, names: list[Names]) -> Raw:
    """Put names in the place of class numbers, since two datasets may number the same classes differently."""
    if raw.labels.dtype.kind not in "biuf" or raw.labels.size != len(raw.labels):
        return raw
    texts = []
    for row, (number, own) in enumerate(zip(raw.labels.ravel().tolist(), names)):
        is_missing = math.isnan(number) or number < 0
        if not is_missing and number not in range(len(own)):
            raise InputError(f"{raw.images.where(row)} has the label {number}, for which its dataset has no class.")
        texts.append("" if is_missing else own[int(number)])
    return replace(raw, labels=np.array(texts))


def _occurring(labels: np.ndarray, names: list[Names]) -> Names:
    """Give the classes of a part, or of a join, of datasets: those that occur, in the order that the datasets share."""
    occurring = set(labels.tolist())
    if any(own is not names[0] and own != names[0] for own in names):
        return ()
    return tuple(name for name in names[0] if name in occurring)


def _plain(value: Any) -> Any:
    """Give a tensor or a NumPy value as Python's own numbers, text and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_number(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "biuf"


def _column(given: Any) -> np.ndarray:
    """Give labels or names as numbers where they all are, and else as the text that a table would hold."""
    if hasattr(given, "ndim") and np.asarray(given).dtype != object:
        return np.atleast_1d(np.asarray(given))
    values = [_plain(value) for value in (np.asarray(given) if hasattr(given, "ndim") else given)]
    if len({np.shape(value) for value in values}) == 1 and all(map(_is_number, values)):
        return np.array(values)
    return np.array([_cell(value) for value in values])


def _cell(value: Any) -> str:
    if isinstance(value, list | tuple | set):
        return "|".join(_cell(_plain(part)) for part in value)
    if isinstance(value, bool | int | float | bytes):
        return str(as_text(np.array([value]))[0])
    return "" if value is None else str(value)


def _allocate(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    cache.check_room(name, size)
    if size <= npz.IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
