"""From a reader's raw arrays to checked splits with numbered classes."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedray.base.errors import InputError
from fedray.data.dataset import BYTE_RANGE, Source, Split

MAX_CLASSES = 25_000
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Raw:
    """One split as it was read."""

    array: np.ndarray | Path
    labels: np.ndarray
    where: Callable[[int], str]
    """Names a row in a message."""
    rows: np.ndarray | None = None
    sites: np.ndarray | None = None
    patients: np.ndarray | None = None


def assemble(
    name: str, raws: dict[str, Raw], classes: Sequence[str] | None = None, notes: Sequence[str] = ()
) -> Source:
    """Check the splits against each other. `classes` names labels that are already numbers from 0."""
    if "train" not in raws:
        raise InputError(f"{name} has no training split; it has {', '.join(raws) or 'no labelled images'}.")
    labels = {split: _flat_labels(raw) for split, raw in raws.items()}
    if len({values.shape[1:] for values in labels.values()}) > 1:
        raise InputError(f"{name}: the splits' labels have different numbers of columns.")
    if labels["train"].ndim == 2 and all((values.sum(axis=1) == 1).all() for values in labels.values()):
        classes = classes or [str(column) for column in range(labels["train"].shape[1])]
        labels = {split: values.argmax(axis=1) for split, values in labels.items()}
    if labels["train"].ndim == 2:
        known = list(range(labels["train"].shape[1]))
    elif classes and labels["train"].dtype.kind == "i":
        known = list(range(len(classes)))
    else:
        known, classes = sorted(np.unique(labels["train"]).tolist(), key=natural), None
    if len(known) > MAX_CLASSES or (classes and len(classes) != len(known)):
        raise InputError(f"{name} has {len(known):,} classes: more than {MAX_CLASSES:,}, or than it has names for.")

    unscaled = {
        split: Split(raw.array, np.arange(len(raw.labels)) if raw.rows is None else raw.rows, labels[split])
        for split, raw in raws.items()
    }
    ranges = {split: value_range(unscaled[split], raw.where) for split, raw in raws.items()}
    splits = {}
    for split, raw in raws.items():
        found, train = unscaled[split], unscaled["train"]
        if found.shape != train.shape:
            raise InputError(f"{name}: {split} images are {found.shape}, but training images are {train.shape}.")
        scale = ranges["train" if found.pixels.dtype.kind == train.pixels.dtype.kind else split]
        splits[split] = Split(raw.array, found.rows, _number(raw, found.labels, known), raw.sites, raw.patients, scale)
    return Source(splits, tuple(map(str, classes or known)), [*notes, *_leaks(splits)])


def natural(value: object) -> list[object]:
    """Sorts `class2` before `class10`."""
    parts = re.split(r"(\d+)", str(value))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def tidy(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name.strip())


def value_range(split: Split, where: Callable[[int], str]) -> tuple[float, float]:
    """The first usual range that holds all the pixels, else their own."""
    pixels = split.pixels
    if pixels.dtype == np.uint8:
        return BYTE_RANGE
    low, high, step = np.inf, -np.inf, max(1, 2**24 // pixels[0].size)
    for start in range(0, len(split), step):
        block = pixels[split.rows[start : start + step]]
        if len(bad := np.flatnonzero(~np.isfinite(block).reshape(len(block), -1).all(axis=1))):
            raise InputError(f"{where(start + bad[0])} has NaN or infinite pixels. Mend or remove the image.")
        low, high = min(low, float(block.min())), max(high, float(block.max()))
    if pixels.dtype.kind == "f" and low < 0 and high < 20 and low > -20:
        return (-1.0, 1.0)  # Already centred by its maker: leave it as it is.
    return next(((0.0, top) for top in (1.0, 255.0, 4095.0, 65535.0) if low >= 0 and high <= top), (low, high))


def _flat_labels(raw: Raw) -> np.ndarray:
    labels = raw.labels[:, 0] if raw.labels.shape[1:] == (1,) else raw.labels
    if labels.dtype.kind in "US" and labels.ndim == 1:
        return labels.astype(str)
    if labels.dtype.kind not in "biuf" or labels.ndim > 2:
        raise InputError(f"{raw.where(0)}: labels must be numbers or text, N or N × classes, not {labels.shape}.")
    fits = (
        np.isfinite(labels) & (labels == np.rint(labels)) if labels.ndim == 1 else np.isin(labels, (0, 1)).all(axis=1)
    )
    if not fits.all():
        row = int(fits.argmin())
        raise InputError(
            f"{raw.where(row)} has the label {labels[row]}. Use whole numbers, or a 0 or 1 for each class."
        )
    return labels.astype(np.int64)


def _number(raw: Raw, labels: np.ndarray, known: list) -> np.ndarray:
    if labels.ndim == 2:
        return labels
    values, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    numbers = {value: number for number, value in enumerate(known)}
    for value, row in zip(values.tolist(), first):
        if value not in numbers:
            raise InputError(f"{raw.where(row)} has the label {value!r}, which the training split lacks. Mend either.")
    return np.array([numbers[value] for value in values.tolist()])[inverse]


def _leaks(splits: dict[str, Split]) -> list[str]:
    trained = splits["train"].patients
    return [
        f"{len(both)} patients, such as {both[0]}, are in both train and {name}: its scores will be too good."
        for name, split in splits.items()
        if name != "train" and trained is not None and split.patients is not None
        if len(both := np.intersect1d(trained, split.patients))
    ]
