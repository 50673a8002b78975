"""Labelled images, and the splits that a run needs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from fedray.base.errors import InputError
from fedray.base.randomness import stream
from fedray.data import leaks, scale, spelling
from fedray.data.scale import BYTE_RANGE, Range, Scale
from fedray.data.settings import Data

if TYPE_CHECKING:
    from torch import Tensor

TEST_SHARE = 0.2
VAL_SHARE = 0.1

_PREPARATION = (
    "Turn the image upright, lay it over black, and resize it bilinearly to image_shape, which is (depth,) height, "
    "width, channels. With value_range as black and white, compute 2 * (pixel - black) / (white - black) - 1, keep "
    "that within -clip and clip if clip is set, and put the channels first. An 8-bit image has black 0 and white 255 "
    "unless dtype is uint8. If normalised is true, the model instead takes pixels as the data's own transform gave "
    "them: (pixel / 255 - mean) / std, where normalisation holds those. That transform's steps in "
    "unrepeated_steps come first."
)


def opened(array: np.ndarray | Path) -> np.ndarray:
    """Give an image store as an array, mapping it if it is a file."""
    return np.asarray(np.load(array, mmap_mode="r")) if isinstance(array, Path) else array


@dataclass(frozen=True)
class Split:
    """Some rows of an image store. Splits that were cut from one another share the store."""

    array: np.ndarray | Path
    """Images × (depth ×) height × width × channels, or an `.npy` file of them."""
    rows: np.ndarray
    labels: np.ndarray
    """A class for each image, or a 0 or 1 for each class."""
    sites: np.ndarray | None = None
    patients: np.ndarray | None = None
    value_range: Range = BYTE_RANGE
    """The pixel values that reach a model as −1 and 1."""
    clip: float | None = None
    """The largest size that a scaled value may have."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def pixels(self) -> np.ndarray:
        return opened(self.array)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape[1:]

    @property
    def strata(self) -> np.ndarray:
        """Each image has one class here: under several labels its rarest, or −1 for none."""
        if self.labels.ndim == 1:
            return self.labels
        rarest = np.where(self.labels, self.labels.sum(axis=0), np.inf).argmin(axis=1)
        return np.where(self.labels.any(axis=1), rarest, -1)

    def class_counts(self, classes: int) -> np.ndarray:
        return self.labels.sum(axis=0) if self.labels.ndim == 2 else np.bincount(self.labels, minlength=classes)

    def scaled(self, pixels: "Tensor") -> "Tensor":
        """Give some of this split's pixels as the float32 values that a model gets. They may be overwritten."""
        return scale.scaled(pixels, self.value_range, self.clip)

    def take(self, which: np.ndarray) -> "Split":
        return replace(
            self,
            rows=self.rows[which],
            labels=self.labels[which],
            sites=None if self.sites is None else self.sites[which],
            patients=None if self.patients is None else self.patients[which],
        )

    def cut(self, share: float, purpose: str) -> tuple["Split", "Split"]:
        """Give the rest, and a share that is stratified by class and site and keeps each patient on one side."""
        patients = np.arange(len(self)) if self.patients is None else self.patients
        _, first, group = np.unique(patients, return_index=True, return_inverse=True)
        strata = self.strata[first]
        sites = np.zeros(len(first)) if self.sites is None else self.sites[first]
        order = np.lexsort((stream(0, purpose).permutation(len(first)), sites, strata))
        taken = np.zeros(len(first), bool)
        taken[order] = np.diff(np.floor(np.arange(len(first) + 1) * share + 0.5)) > 0
        if share < 0.5:  # Training must not give up the only example of a class.
            _, stratum, counts = np.unique(strata, return_inverse=True, return_counts=True)
            taken &= counts[stratum] > 1
        return self.take(~taken[group]), self.take(taken[group])

    @cached_property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64(np.ascontiguousarray(self.pixels).data)
        for column in (self.rows, self.labels):
            digest.update(np.ascontiguousarray(column, np.int64).data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Source:
    """The splits that the data came with: `train`, and perhaps `val` and `test`."""

    splits: dict[str, Split]
    classes: tuple[str, ...]
    notes: list[str]
    scale: Scale
    where: dict[str, Callable[[int], str]]
    """For each split, a function that names a row of its image store in a message."""
    unrepeated_steps: tuple[str, ...] = ()


@dataclass(frozen=True)
class Dataset:
    """The splits of a run: `train`, `guide`, `val` (the selection half) and `test`. The seed never changes them."""

    splits: dict[str, Split]
    classes: tuple[str, ...]
    notes: list[str]
    scale: Scale = field(default_factory=Scale)
    settings: Data = field(default_factory=Data)
    unrepeated_steps: tuple[str, ...] = ()
    """These steps of the data's own transform cannot be applied to a further image file."""

    @classmethod
    def complete(cls, source: Source, settings: Data) -> "Dataset":
        """Cut the splits that a source lacks."""
        name = settings.name
        if len(source.classes) < 2:
            raise InputError(f"{name} has only the class {spelling.listed(source.classes)!r}. Classifying needs two.")
        splits = dict(source.splits)
        notes = list(source.notes)
        for missing, share in (("test", TEST_SHARE), ("val", VAL_SHARE)):
            if missing not in splits:
                splits["train"], splits[missing] = splits["train"].cut(share, missing)
                notes.append(f"No {missing} split was given, so {len(splits[missing]):,} training images became one.")
        notes += _leaks(splits, source)
        notes += _absent_classes(source)
        notes += _stray_classes(source)
        splits["guide"], splits["val"] = splits["val"].cut(0.5, "selection")
        if not all(map(len, splits.values())):
            raise InputError(f"{name} has too few images or patients for a test split and two halves of validation.")
        return cls(splits, source.classes, notes, source.scale, settings, source.unrepeated_steps)

    @property
    def train(self) -> Split:
        return self.splits["train"]

    @property
    def multi_label(self) -> bool:
        return self.train.labels.ndim == 2

    @cached_property
    def fingerprint(self) -> str:
        return "".join(self.splits[name].fingerprint for name in sorted(self.splits))

    @property
    def normalised(self) -> bool:
        """Whether its maker has normalised the pixels, so that they must reach any model as they are."""
        return self.scale.normalised

    def about(self) -> dict[str, Any]:
        """Give the data's part of `model.json`, which is enough to prepare an input without fedray."""
        return {
            "classes": self.classes,
            "multi_label": self.multi_label,
            "image_shape": self.train.shape,
            "dtype": self.train.pixels.dtype.name,
            **self.scale.about(),
            "full_depth": self.settings.full_depth,
            "unrepeated_steps": self.unrepeated_steps,
            "preparation": _PREPARATION,
        }

    def as_in_run(self, about: dict[str, Any]) -> "Dataset":
        """Give the same data with the scale and the class names that a run began with, from its `model.json`."""
        facts = (
            ("the number of classes", len(about["classes"]), len(self.classes), "data.labels or data.layout"),
            ("multi-label", about["multi_label"], self.multi_label, "data.labels"),
            ("the type of pixel", about["dtype"], self.train.pixels.dtype.name, "data.legacy"),
            ("the shape", list(about["image_shape"]), list(self.train.shape), "data.shape"),
        )
        for fact, then, now, keys in facts:
            if then != now:
                raise InputError(
                    f"data has changed since the run began: {fact} was {then}, and is now {now}. Put the files back "
                    f"or, if they are the same, set {keys} to read them as the run did."
                )
        began = Scale.of_run(about)

        def rescaled(split: Split) -> Split:
            is_bytes_among_deep = split.pixels.dtype == np.uint8 and self.train.pixels.dtype != np.uint8
            has_own_range = is_bytes_among_deep or split.value_range != self.scale.value_range
            return split if has_own_range else replace(split, value_range=began.value_range, clip=began.clip)

        splits = {name: rescaled(split) for name, split in self.splits.items()}
        return replace(self, splits=splits, classes=tuple(about["classes"]), scale=began)

    def summary(self, name: str) -> dict[str, str]:
        """Give the lines about the data that are printed before training. What was left unused is in the notes."""
        train = self.train
        sizes = ", ".join(f"{len(self.splits[split]):,} {split}" for split in ("train", "guide", "val", "test"))
        if self.multi_label:
            task = f"multi-label: any of {len(self.classes):,} classes an image"
        else:
            task = f"classification: one of {len(self.classes):,} classes an image"
        class_counts = train.class_counts(len(self.classes))
        lines = {"Data": f"{name}: {sizes}", "Task": task, "Classes": _counted(self.classes, class_counts)}
        if train.sites is not None:
            lines["Sites"] = _counted(*np.unique(train.sites, return_counts=True))
        if train.patients is not None:
            lines["Patients"] = f"{len(np.unique(train.patients)):,} in train"
        lines["Shape"] = _describe_shape(train.shape)
        lines["Scale"] = f"{train.pixels.dtype.name} pixels: {self.scale.describe()}"
        return lines

    def portable(self) -> "Dataset":
        """Give the same data with no file behind it, for nodes that share no disk."""
        stores = {id(split.array): split.pixels for split in self.splits.values()}
        splits = {name: replace(split, array=stores[id(split.array)]) for name, split in self.splits.items()}
        return replace(self, splits=splits)


def _leaks(splits: dict[str, Split], source: Source) -> Iterator[str]:
    def namer(name: str) -> Callable[[int], str]:
        where = source.where.get(name, source.where["train"])  # A split that the source lacks was cut from train.
        return lambda place: where(int(splits[name].rows[place]))

    images = {name: leaks.image_hashes(split.pixels, split.rows) for name, split in splits.items()}
    for name in ("val", "test"):
        yield from leaks.repeated_images(images["train"], images[name], name, namer("train"), namer(name))
        yield from leaks.shared_patients(splits["train"].patients, splits[name].patients, name)


def _absent_classes(source: Source) -> Iterator[str]:
    """Name the classes that a split lacks. If it numbered its classes by itself, its numbers are then wrong."""
    for name, split in source.splits.items():
        counts = split.class_counts(len(source.classes))
        if absent := [label for label, count in zip(source.classes, counts) if not count]:
            yield f"The {name} split has no image of these classes: {spelling.listed(absent)}."


def _stray_classes(source: Source) -> Iterator[str]:
    """Name the classes that have one training image, as a mistyped label has."""
    counts = source.splits["train"].class_counts(len(source.classes))
    if strays := [repr(label) for label, count in zip(source.classes, counts) if count == 1]:
        yield f"These classes have only one training image, so check their spelling: {spelling.listed(strays)}."


def _counted(names: tuple[str, ...] | np.ndarray, counts: np.ndarray) -> str:
    return spelling.listed((f"{name} ({count:,})" for name, count in zip(names, counts)), 15) + " in train"


def _describe_shape(shape: tuple[int, ...]) -> str:
    *sides, channels = shape
    size = " × ".join(map(str, sides))
    colours = {1: "grey", 3: "colour"}.get(channels, f"{channels} channels")
    if len(sides) == 2:
        return f"images of {size}, {colours}"
    return f"volumes of {size}, {colours} (if one axis holds channels, set data.shape)"
