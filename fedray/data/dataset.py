"""A dataset is the four splits that a run needs. Each kind of example has its own subclass."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from fedray.base.errors import InputError
from fedray.data import spelling
from fedray.data.settings import Data, InputKind, TaskKind
from fedray.data.split import Split

SPLITS = ("train", "guide", "val", "test")


@dataclass(frozen=True)
class Dataset[S: Split](ABC):
    splits: dict[str, S]
    """These are `train`, `guide`, `val` (which selects) and `test`. The run's seed never changes them.

    Under `data.validation=whole`, `guide` has no rows.
    """
    classes: tuple[str, ...]
    notes: list[str]
    settings: Data
    task: TaskKind
    """The labels were read for this task."""
    given: tuple[str, ...]
    """The source had these splits. Any other was cut from its training split."""
    by_client: bool = field(default=False, kw_only=True)
    """Whether the source gave one dataset a client. Those are then its sites."""

    inputs: ClassVar[InputKind]
    noun: ClassVar[str]
    """Messages call the examples this, in the plural."""

    @property
    def train(self) -> S:
        return self.splits["train"]

    @property
    def multi_label(self) -> bool:
        return self.task == "classification" and self.train.labels.ndim == 2

    @cached_property
    def fingerprint(self) -> str:
        return "".join(self.splits[name].fingerprint for name in sorted(self.splits))

    @abstractmethod
    def preparation(self) -> dict[str, Any]:
        """Give what `model.json` needs to prepare an input without fedray."""

    @abstractmethod
    def describe_inputs(self) -> dict[str, str]:
        """Give the summary's lines about what a model is given."""

    def about(self) -> dict[str, Any]:
        """Give the data's part of `model.json`."""
        about = {
            "task": self.task,
            "inputs": self.inputs,
            "noun": self.noun,
            "classes": self.classes,
            "multi_label": self.multi_label,
        }
        if self.train.numbers is not None:
            about["target_mean"] = float(self.train.numbers.mean())
            about["target_std"] = float(self.train.numbers.std()) or 1.0
        return about | self.preparation()

    def as_in_run(self, about: dict[str, Any]) -> Self:
        """Give the data as a resumed run needs it, from its `model.json`. Its fingerprint is checked afterwards."""
        return self

    def summary(self, name: str) -> dict[str, str]:
        """Give the lines about the data that are printed before training. What was left unused is in the notes."""
        train = self.train
        sizes = ", ".join(f"{len(self.splits[split]):,} {split}" for split in SPLITS if len(self.splits[split]))
        lines = {"Data": f"{name}: {sizes}", **self.describe_task()}
        if train.sites is not None:
            lines["Sites"] = counted(*np.unique(train.sites, return_counts=True))
        if train.patients is not None:
            lines["Patients"] = f"{len(np.unique(train.patients)):,} in train"
        return lines | self.describe_inputs()

    def describe_task(self) -> dict[str, str]:
        numbers = self.train.numbers
        if numbers is not None:
            spread = f"from {numbers.min():.4g} to {numbers.max():.4g}, with a mean of {numbers.mean():.4g} in train"
            return {"Task": f"regression: a number {spread}"}
        each = f"{'an' if self.noun[0] in 'aeiou' else 'a'} {self.noun[:-1]}"
        task = "multi-label: any" if self.multi_label else "classification: one"
        return {
            "Task": f"{task} of {len(self.classes):,} classes {each}",
            "Classes": counted(self.classes, self.train.class_counts(len(self.classes))),
        }

    def portable(self) -> Self:
        """Give the same data with no file behind it, for nodes that share no disk."""
        stores = {id(split.array): split.values for split in self.splits.values()}
        splits = {name: replace(split, array=stores[id(split.array)]) for name, split in self.splits.items()}
        return replace(self, splits=splits)


def class_notes(given: Mapping[str, Split], classes: tuple[str, ...], source: str, noun: str) -> Iterator[str]:
    """Refuse data of one class. Name classes that a split lacks, and those that look like a mistyped label."""
    if given["train"].numbers is not None:
        return
    if len(classes) < 2:
        raise InputError(f"{source} has only the class {spelling.listed(classes)!r}. Classifying needs two.")
    for name, split in given.items():
        # If a split numbered its classes by itself, its numbers are then wrong.
        if absent := [label for label, count in zip(classes, split.class_counts(len(classes))) if not count]:
            yield f"The {name} split has no {noun[:-1]} of these classes: {spelling.listed(absent)}."
    counts = given["train"].class_counts(len(classes))
    if strays := [repr(label) for label, count in zip(classes, counts) if count == 1]:
        yield f"These classes have only one training {noun[:-1]}, so check their spelling: {spelling.listed(strays)}."


def counted(names: tuple[str, ...] | np.ndarray, counts: np.ndarray) -> str:
    return spelling.listed((f"{name} ({count:,})" for name, count in zip(names, counts)), 15) + " in train"
