"""Data that a user's function returns: PyTorch datasets, or pairs of arrays."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from fedray.base.errors import InputError
from fedray.base.terminal import progress_bar
from fedray.data import spelling
from fedray.data.labels import as_text
from fedray.data.readers import clients, images, joining, stacking, torch_datasets
from fedray.data.readers.arrays import as_array, channels_last
from fedray.data.readers.clients import Portion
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


def splits_of(given: Any, name: str) -> dict[Portion, Any]:
    """Name one dataset, or those of a tuple (train, test) or (train, val, test), or of a dictionary with those keys."""
    if not isinstance(given, Mapping):
        given = _as_items(given)
        is_several = isinstance(given, tuple | list) and len(given) in _IN_ORDER and not _is_pair(given)
        given = dict(zip(_IN_ORDER[len(given)], given)) if is_several else {"train": given}
    if unknown := [key for key in given if str(key).lower() not in SPLIT_NAMES]:
        raise InputError(
            f"{name} returned a split named {unknown[0]!r}. Use train, val and test. One dataset a client goes under "
            "the key clients."
        )
    return {Portion(SPLIT_NAMES[str(key).lower()]): one for key, one in given.items() if one is not None}


def read(portions: Mapping[Portion, Any], data: Data) -> Found:
    """Read each dataset or pair, and match their classes."""
    datasets = {portion: _as_items(one) for portion, one in portions.items()}
    names = {portion: f"{data.name}, {portion}" for portion in datasets}
    readers = {portion: _Items(names[portion], one, data) for portion, one in datasets.items() if not _is_pair(one)}
    stacks = _stacks(readers, data)
    raws = {
        portion: readers[portion].raw(stacks[portion]) if portion in readers else _from_pair(names[portion], one, data)
        for portion, one in datasets.items()
    }
    unused = dict.fromkeys(key for reader in readers.values() for key in reader.unused_keys)
    notes = [f"These parts of the items are not used: {spelling.listed(unused)}. See data.columns."] if unused else []
    trained = _training(readers)
    if not trained:
        titles = {portion: _titles(one[1]) for portion, one in datasets.items() if portion not in readers}
        classes = _all_titles(_training(titles).values())
        raws = {portion: _in_order_of(classes, raw, titles.get(portion)) for portion, raw in raws.items()}
        return Found(_by_split(raws, data), classes, notes)

    every_step = (step for reader in trained.values() for step in torch_datasets.unrepeated_steps(reader.dataset))
    steps = () if data.legacy else tuple(dict.fromkeys(every_step))
    if steps:
        notes.append(f"predict will take no image files, since it cannot repeat {spelling.listed(steps)} on them.")
    if all(raws[portion].labels.dtype.kind == "U" for portion in trained):
        classes = None
    elif data.labels == "numbers" or (data.legacy and data.labels is None):
        classes = next(iter(trained.values())).own_names
    else:
        raws, classes = _matched_by_name(raws, readers)
    return Found(_by_split(raws, data), classes, notes, _shared_normalisation(readers, data), steps)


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


def _training[T](by_portion: Mapping[Portion, T]) -> dict[Portion, T]:
    return {portion: value for portion, value in by_portion.items() if portion.split == "train"}


def _shared_normalisation(readers: dict[Portion, "_Items"], data: Data) -> Normalisation | None:
    """Give the statistics of the training images' transform, and refuse a dataset whose transform has others."""
    statistics = {portion: torch_datasets.normalisation(reader.dataset) for portion, reader in readers.items()}
    first, trained = next(iter(_training(statistics).items()))
    if trained is None:
        return None
    unlike = {portion: own for portion, own in statistics.items() if own and not trained.is_like(own)}
    if unlike and data.scale is None and not data.legacy:
        portion, own = next(iter(unlike.items()))
        raise InputError(
            f"{data.name}: the {portion} images are normalised with mean {own.mean} and std {own.std}, but the "
            f"{'training' if first.client is None else first} images with {trained.mean} and {trained.std}. Normalise "
            "them alike, or set data.scale=normalised to use both as they are."
        )
    return None if _training(unlike) else trained


def _matched_by_name(
    raws: dict[Portion, Raw], readers: dict[Portion, "_Items"]
) -> tuple[dict[Portion, Raw], Names | None]:
    """Give the datasets with names for labels, where they have names, and the order of the classes."""
    trained = {portion: names for portion, reader in _training(readers).items() if (names := reader.names_of_items())}
    if not trained:
        return raws, None
    train_names = [names for own in trained.values() for names in own]
    classes = train_names[0]
    has_a_column_a_class = any(raws[portion].labels.size > len(names) for portion, names in trained.items())
    has_repeated_names = len(set(classes)) < len(classes)
    clients_agree = len(trained) == 1 or _are_alike(train_names)
    if has_a_column_a_class or has_repeated_names:
        if not clients_agree:
            raise InputError(
                f"{readers[next(iter(trained))].name} and another client list different classes. Give all the same "
                "list, or set data.labels=numbers if their labels mean the same."
            )
        return raws, classes

    named = {}
    for portion, raw in raws.items():
        own = trained.get(portion) or (readers[portion].names_of_items() if portion in readers else None)
        if own is None or (portion not in trained and not _all_have_names(raw, own)):
            if not clients_agree and raw.labels.dtype.kind != "U":
                raise InputError(
                    f"{raw.images.where(0)} has a class number with no name, and the clients number their classes "
                    "differently. Label it by name, or set data.labels=numbers if the numbers mean the same."
                )
            own = [classes] * len(raw.rows)
        named[portion] = _named(raw, own)
    if clients_agree and not any(readers[portion].is_part_or_join for portion in trained):
        return named, classes
    occurring = {label for raw in _training(named).values() for label in raw.labels.ravel().tolist()}
    return named, tuple(name for name in classes if name in occurring) if _are_alike(train_names) else ()


def _by_split(raws: dict[Portion, Raw], data: Data) -> dict[str, Raw]:
    """Join the clients' portions of each split."""
    splits = {}
    by_client: dict[str, dict[str, Raw]] = {}
    for portion, raw in raws.items():
        if portion.client is None:
            splits[portion.split] = raw
        else:
            clients.check_one_site(() if raw.sites is None else np.unique(raw.sites), portion, data)
            by_client.setdefault(portion.split, {})[portion.client] = raw
    splits |= {split: joining.as_sites(own, data) for split, own in by_client.items()}
    if by_client and "val" in splits and (sites := splits["val"].sites) is not None:
        clients.check_validating_sites(np.unique(sites), raws, data)
    return splits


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


def _all_titles(trained: Iterable[Names | None]) -> Names | None:
    """Give the first training set's titles, and then any that only later clients have."""
    first, *later = [titles for titles in trained if titles] or [()]
    return (*first, *dict.fromkeys(title for titles in later for title in titles if title not in first)) or None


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

    @property
    def is_part_or_join(self) -> bool:
        """Whether the names of its classes are those of other datasets, some of which may not occur in it."""
        return self.own_names is None and not torch_datasets.class_names(self.dataset, self.label_key)

    def where(self, row: int) -> str:
        return f"{self.name} item {row}"

    def stack(self, form: Form | None = None) -> Stack:
        """Read every item into an array of this form, or of one that suits the first few items."""
        count = len(self.dataset)
        first = [self._read(row) for row in range(min(count, _ITEMS_READ_FIRST))]
        form = form or _common_form([Form(pixels.shape, pixels.dtype) for pixels in first], self.data)
        stack = Stack(joining.allocate(self.name, (count, *form.shape), form.dtype), self.where)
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


def _stacks(readers: dict[Portion, _Items], data: Data) -> dict[Portion, Stack]:
    """Read each dataset, and read it again only if later items or other datasets call for another form."""
    stacks = {portion: reader.stack() for portion, reader in readers.items()}
    if not stacks:
        return stacks
    shape = _common_form([form for stack in stacks.values() for form in stack.forms], data).shape
    for portion, stack in stacks.items():
        wanted = Form(shape, _common_form(stack.forms, data).dtype)
        if stack.form != wanted:
            stacks[portion] = readers[portion].stack(wanted)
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


def _are_alike(names: list[Names]) -> bool:
    return all(own is names[0] or own == names[0] for own in names)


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
