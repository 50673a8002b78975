"""Labelled images, and the splits that a run needs."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from fedray.base.errors import InputError
from fedray.base.randomness import stream

if TYPE_CHECKING:
    from torch import Tensor

BYTE_RANGE = (0.0, 255.0)
TEST_SHARE, VAL_SHARE = 0.2, 0.1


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
    value_range: tuple[float, float] = BYTE_RANGE
    """The pixel values that reach a model as −1 and 1."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def pixels(self) -> np.ndarray:
        return np.asarray(np.load(self.array, mmap_mode="r")) if isinstance(self.array, Path) else self.array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape[1:]

    @property
    def strata(self) -> np.ndarray:
        """One class for each image: under several labels its rarest, or −1 for none."""
        if self.labels.ndim == 1:
            return self.labels
        rarest = np.where(self.labels, self.labels.sum(axis=0), np.inf).argmin(axis=1)
        return np.where(self.labels.any(axis=1), rarest, -1)

    def scaled(self, pixels: "Tensor") -> "Tensor":
        """Some of this split's pixels as the float32 values that a model gets. The argument may be overwritten."""
        low, high = self.value_range
        shifted = pixels.float().sub_(low) if low else pixels.float()
        return shifted.div_((high - low) / 2).sub_(1)

    def take(self, which: np.ndarray) -> "Split":
        columns = {name: getattr(self, name) for name in ("rows", "labels", "sites", "patients")}
        return replace(self, **{name: column[which] for name, column in columns.items() if column is not None})

    def cut(self, share: float, purpose: str) -> tuple["Split", "Split"]:
        """The rest, and a share that is stratified by class and site and keeps each patient on one side."""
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
    """The splits as a reader found them: `train`, and perhaps `val` and `test`."""

    splits: dict[str, Split]
    classes: tuple[str, ...]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Dataset:
    """The splits of a run: `train`, `guide`, `val` (the selection half) and `test`. The seed never changes them."""

    splits: dict[str, Split]
    classes: tuple[str, ...]
    notes: list[str]

    @classmethod
    def complete(cls, source: Source, name: str) -> "Dataset":
        splits, notes = dict(source.splits), list(source.notes)
        if len(source.classes) < 2:
            raise InputError(f"{name} has only the class {source.classes[0]!r}. Classifying needs two or more.")
        for missing, share in (("test", TEST_SHARE), ("val", VAL_SHARE)):
            if missing not in splits:
                splits["train"], splits[missing] = splits["train"].cut(share, missing)
                notes.append(f"No {missing} split was given, so {len(splits[missing]):,} training images became one.")
        splits["guide"], splits["val"] = splits["val"].cut(0.5, "selection")
        if not all(map(len, splits.values())):
            raise InputError(f"{name} has too few images or patients for a test split and two halves of validation.")
        return cls(splits, source.classes, notes)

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
        return False

    def about(self) -> dict[str, Any]:
        """What `model.json` says of the data."""
        return {
            "classes": self.classes,
            "multi_label": self.multi_label,
            "image_shape": self.train.shape,
            "dtype": self.train.pixels.dtype.name,
            "value_range": self.train.value_range,
        }

    def as_in_run(self, about: dict[str, Any]) -> "Dataset":
        """The same data as a run that is resumed saw it, given that run's `model.json`."""
        return self

    def summary(self, name: str) -> dict[str, str]:
        """The lines about the data that are printed before training."""
        counts = ", ".join(f"{len(self.splits[split]):,} {split}" for split in ("train", "guide", "val", "test"))
        return {"Data": f"{name}: {counts}; {len(self.classes)} classes"}

    def portable(self) -> "Dataset":
        """The same data with no file behind it, for nodes that share no disk."""
        stores = {id(s.array): s.pixels for s in self.splits.values()}
        return replace(self, splits={name: replace(s, array=stores[id(s.array)]) for name, s in self.splits.items()})
