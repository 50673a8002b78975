"""From what any reader found to checked splits, with numbered classes, one shape and one scale."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fedray.base.errors import InputError
from fedray.data import scale, spelling
from fedray.data.dataset import Source, Split, opened
from fedray.data.labels import LabelReader, Labels, as_text
from fedray.data.readers import arrays
from fedray.data.scale import Normalisation, Range, Scale
from fedray.data.settings import Data

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

_MEASURED_BYTE_IMAGES = 256


@dataclass(frozen=True)
class Images:
    """An image store as a reader made it."""

    array: np.ndarray | Path
    where: Callable[[int], str]
    """This function names a row in a message."""
    levels: np.ndarray | None = None
    """Each row's levels, where the reader measured them before it resized the images."""
    value_range: Range | None = None
    """The range that images of several depths were brought onto."""


@dataclass(frozen=True)
class Raw:
    """One split as it was read."""

    images: Images
    rows: np.ndarray
    labels: np.ndarray
    sites: np.ndarray | None = None
    patients: np.ndarray | None = None


@dataclass(frozen=True)
class Found:
    """All that a reader found in a source."""

    splits: dict[str, Raw]
    classes: Sequence[str] | None = None
    """The names of the label columns or of the numbers from 0, or else the order of labels that are text."""
    notes: list[str] = field(default_factory=list)
    normalisation: Normalisation | None = None


def assemble(found: Found, data: Data) -> Source:
    """Apply the rules for labels, names, scale and shape to a source, and check its splits against each other."""
    if "train" not in found.splits:
        raise InputError(f"{data.name} has no training split; it has {', '.join(found.splits) or 'no images'}.")
    raws = {"train": found.splits["train"], **found.splits}
    labels = _labels(raws, found.classes, data)
    for raw in raws.values():
        _check_sites(raw, data)
    sites, site_notes = _spelt_once({name: raw.sites for name, raw in raws.items()}, "site", data)
    patients, patient_notes = _spelt_once({name: raw.patients for name, raw in raws.items()}, "patient", data)

    splits = {}
    start = 0
    for name, raw in raws.items():
        part = slice(start, start + len(raw.rows))
        start = part.stop
        split = Split(raw.images.array, raw.rows, labels.numbers[part], sites[name], patients[name])
        if labels.is_labelled[part].any():
            splits[name] = split.take(labels.is_labelled[part])
    if "train" not in splits:
        raise InputError(f"{data.name} has no training image with a label.")

    images = {name: raws[name].images for name in splits}
    chosen, splits, scale_notes = _scaled(splits, images, found.normalisation, data)
    notes = [*found.notes, *labels.notes, *site_notes, *patient_notes, *scale_notes]
    source = Source(splits, labels.classes, notes, chosen, {name: store.where for name, store in images.items()})
    return _in_one_shape(source, data)


def _labels(raws: dict[str, Raw], names: Sequence[str] | None, data: Data) -> Labels:
    columns = [_flat_labels(raw) for raw in raws.values()]
    if len({column.shape[1:] for column in columns}) > 1:
        raise InputError(f"{data.name}: the splits' labels have different numbers of columns.")
    if any(column.dtype.kind in "US" for column in columns):
        columns = [as_text(column) for column in columns]
    values = np.concatenate(columns)

    def where(place: int) -> str:
        for raw in raws.values():
            if place < len(raw.rows):
                return raw.images.where(int(raw.rows[place]))
            place -= len(raw.rows)
        raise IndexError(place)

    in_train = np.arange(len(values)) < len(raws["train"].rows)
    return LabelReader(data, in_train, where).read(values, names)


def _flat_labels(raw: Raw) -> np.ndarray:
    labels = raw.labels[:, 0] if raw.labels.shape[1:] == (1,) else raw.labels
    is_text = labels.dtype.kind in "US" and labels.ndim == 1
    if not is_text and (labels.dtype.kind not in "biuf" or labels.ndim > 2):
        name = raw.images.where(int(raw.rows[0]))
        raise InputError(f"{name}: labels must be numbers or text, N or N × classes, not {labels.shape}.")
    return labels


def _check_sites(raw: Raw, data: Data) -> None:
    if raw.sites is None or data.labels == "verbatim":
        return
    sites = as_text(raw.sites)
    for site in filter(spelling.is_missing, np.unique(sites).tolist()):
        raise InputError(
            f"{raw.images.where(int(raw.rows[(sites == site).argmax()]))} has the site {site!r}, which usually means "
            "that it is missing. Fill it in, or set data.labels=verbatim if it is a site's name."
        )


def _spelt_once(
    columns: dict[str, np.ndarray | None], role: str, data: Data
) -> tuple[dict[str, np.ndarray | None], list[str]]:
    """Spell each site, or each patient, one way in all splits. Gives the columns, and notes."""
    if data.labels == "verbatim":
        return columns, []
    texts = {name: column for name, column in columns.items() if column is not None and column.dtype.kind == "U"}
    counts: Counter[str] = Counter()
    for column in texts.values():
        counts.update(column.tolist())
    spelt = spelling.commonest_spellings(counts)
    changes = [f"{name!r} as {usual!r}" for name, usual in spelt.items() if name != usual]
    if not changes:
        return columns, []
    respelt = {name: np.array([spelt[value] for value in column.tolist()]) for name, column in texts.items()}
    return columns | respelt, [f"Names with several spellings are one {role}: {spelling.listed(changes, 5)}."]


def _scaled(
    splits: dict[str, Split], images: dict[str, Images], normalisation: Normalisation | None, data: Data
) -> tuple[Scale, dict[str, Split], list[str]]:
    """Choose the scale from the training split, and put every split on it. Gives the scale, the splits and notes."""
    dtypes = {name: split.pixels.dtype for name, split in splits.items()}
    levels = {name: _levels(split, images[name]) for name, split in splits.items()}
    is_all_bytes = all(dtype == np.uint8 for dtype in dtypes.values())
    if data.scale is not None and (is_all_bytes or dtypes["train"] != np.uint8):
        chosen = Scale.of_setting(data.scale, levels["train"])
    else:
        chosen = Scale.of_images(levels["train"], dtypes["train"])
        if images["train"].value_range:
            chosen = Scale(images["train"].value_range, scale.OUTLIER_CLIP, extent=chosen.extent)
    if normalisation and not isinstance(data.scale, tuple):
        chosen = Scale(scale.CENTRED_RANGE, normalised=True, normalisation=normalisation, extent=chosen.extent)

    def on_scale(name: str) -> Split:
        split = splits[name]
        is_bytes = dtypes[name] == np.uint8
        if name == "train" or is_all_bytes:
            return replace(split, value_range=chosen.value_range, clip=chosen.clip)
        if data.scale is not None:
            given = Scale() if is_bytes else Scale.of_setting(data.scale, levels[name])
            return replace(split, value_range=given.value_range, clip=given.clip)
        value_range = images[name].value_range
        if value_range in (None, chosen.value_range):
            value_range = chosen.range_of_split(levels[name], dtypes[name], dtypes["train"])
        if value_range is None:
            raise InputError(
                f"{data.name}: the {name} images are on another scale than the training images: their pixels run from "
                f"{_typical(levels[name])}, not {_typical(levels['train'])}. Scale them alike or, if they are, say "
                "so with data.scale=[black,white] or data.scale=normalised."
            )
        return replace(split, value_range=value_range, clip=None if is_bytes else chosen.clip or scale.OUTLIER_CLIP)

    notes = []
    splits = {name: on_scale(name) for name in splits}
    for name, split in splits.items():
        if split.value_range != chosen.value_range:
            black, white = split.value_range
            notes.append(f"The {name} images have another depth: there {black:.5g} is black and {white:.5g} is white.")
        elif dtypes[name] != np.uint8 and data.scale is None and (is_odd := chosen.is_odd(levels[name])).any():
            names = spelling.listed(map(images[name].where, split.rows[is_odd].tolist()), 3)
            notes.append(f"{name} images that are far brighter or darker than the rest, as on another scale: {names}.")
    return chosen, splits, notes


def _levels(split: Split, images: Images) -> np.ndarray:
    """Measure a split. An 8-bit one states its own scale, so a sample of its images is enough."""
    if images.levels is not None:
        return images.levels[split.rows]
    pixels = opened(images.array)
    step = max(1, len(split) // _MEASURED_BYTE_IMAGES) if pixels.dtype == np.uint8 else 1
    return scale.measure(pixels, split.rows[::step], images.where)


def _typical(levels: np.ndarray) -> str:
    low, high = np.median(levels, axis=0)
    return f"about {low:.4g} to {high:.4g}"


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
