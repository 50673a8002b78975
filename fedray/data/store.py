"""Only workers open a store of examples. The server holds a roster, which has none."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedray.data.backdoor import PATCHED_TEST, Backdoor
from fedray.data.class_counts import ClassCounts
from fedray.data.dataset import Dataset
from fedray.data.own_rows import NOBODY
from fedray.data.partitions import ClientRows
from fedray.data.scanners import Scanners, Scanning
from fedray.data.split import Split


@dataclass(frozen=True)
class Roster:
    """This is all that the server knows of the data."""

    sizes: np.ndarray
    """Each client has this many training examples."""
    client_names: list[str] | None
    classes: tuple[str, ...]
    multi_label: bool
    class_counts: ClassCounts
    split_sizes: dict[str, int]
    own_sizes: dict[str, np.ndarray]
    """Each client has this many rows of `val` and of `test`."""

    def unowned(self, split: str) -> int:
        """So many rows come from sites that do not train."""
        return self.split_sizes[split] - int(self.own_sizes[split].sum())

    def name_of(self, client: int) -> str:
        return self.client_names[client] if self.client_names else str(client)


class Store(ABC):
    @abstractmethod
    def describe(self) -> Roster: ...

    @abstractmethod
    def examples(self, split: str) -> Split:
        """Give the examples of one of `SPLITS`, or of `PATCHED_TEST`. Training labels are as the clients have them."""

    @abstractmethod
    def rows(self, client: int) -> np.ndarray:
        """Give a client's rows of `examples("train")`. A stack of clients then takes its batch in one look-up."""

    @abstractmethod
    def owners(self, split: str) -> np.ndarray:
        """Give each row's client, or `NOBODY`."""

    @abstractmethod
    def scanning(self, split: str) -> Scanning | None:
        """Give the simulated scanners through which a split's rows are seen, if there are any."""

    @abstractmethod
    def patched(self, split: str) -> np.ndarray | None:
        """Say for each row whether its image carries a backdoor's patch, if any does."""


@dataclass(frozen=True)
class Division:
    """This is what one run makes of a dataset that many runs share."""

    client_rows: ClientRows
    labels: np.ndarray
    """These are the training labels, after any label noise."""
    guide: Split | None
    """A guide set that is not the dataset's own takes its place."""
    owners: dict[str, np.ndarray]
    """Each row of `val` and of `test` belongs to this client."""
    scanners: Scanners | None = None
    backdoor: Backdoor | None = None


@dataclass(frozen=True)
class DividedStore(Store):
    """One dataset is divided among simulated clients, and every worker can read all of it."""

    dataset: Dataset
    division: Division

    def describe(self) -> Roster:
        client_rows = self.division.client_rows
        return Roster(
            sizes=client_rows.sizes,
            client_names=client_rows.names,
            classes=self.dataset.classes,
            multi_label=self.dataset.multi_label,
            class_counts=client_rows.class_counts(self.dataset.train, len(self.dataset.classes)),
            split_sizes={split: len(examples) for split, examples in self._splits.items()},
            own_sizes={
                split: np.bincount(owners[owners != NOBODY], minlength=len(client_rows))
                for split, owners in self.division.owners.items()
            },
        )

    def examples(self, split: str) -> Split:
        return self._splits[split]

    def rows(self, client: int) -> np.ndarray:
        return self.division.client_rows[client]

    def owners(self, split: str) -> np.ndarray:
        if split == "guide":
            return np.full(len(self.examples(split)), NOBODY)
        return self.division.client_rows.owners if split == "train" else self.division.owners[split]

    def scanning(self, split: str) -> Scanning | None:
        scanners = self.division.scanners
        return None if scanners is None or split == "guide" else Scanning(scanners, self.owners(split))

    def patched(self, split: str) -> np.ndarray | None:
        backdoor = self.division.backdoor
        if backdoor and split == "train":
            return backdoor.patched
        return np.ones(len(self.examples(split)), bool) if split == PATCHED_TEST else None

    @cached_property
    def _splits(self) -> dict[str, Split]:
        splits = {**self.dataset.splits, "train": replace(self.dataset.train, labels=self.division.labels)}
        if self.division.guide is not None:
            splits["guide"] = self.division.guide
        if backdoor := self.division.backdoor:
            splits[PATCHED_TEST] = backdoor.tested(splits["test"])
        return splits
