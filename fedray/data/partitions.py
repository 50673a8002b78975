"""A partition divides the training split among the clients."""

import json
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fedray.base.errors import InputError
from fedray.base.files import read_text
from fedray.base.parts import BadKey, Choice, Part, Probability, Share
from fedray.data.class_counts import ClassCounts
from fedray.data.split import Split

DEFAULT_CLIENTS = 20
MAX_FILE_BYTES = 256 * 1024 * 1024


@dataclass(frozen=True)
class ClientRows:
    """Each client's rows of the training split, held as one array however many clients there are."""

    order: np.ndarray
    bounds: np.ndarray
    notes: list[str] = field(default_factory=list)
    names: list[str] | None = None
    """Clients that are sites have their sites' names."""

    @classmethod
    def from_owners(cls, owners: np.ndarray, clients: int, *notes: str) -> "ClientRows":
        bounds = np.concatenate([[0], np.bincount(owners, minlength=clients).cumsum()])
        return cls(np.argsort(owners, kind="stable"), bounds, list(notes))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, client: int) -> np.ndarray:
        return self.order[self.bounds[client] : self.bounds[client + 1]]

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.bounds)

    @property
    def owners(self) -> np.ndarray:
        """This is each row's client."""
        owners = np.empty(len(self.order), np.int64)
        owners[self.order] = np.repeat(np.arange(len(self)), self.sizes)
        return owners

    def class_counts(self, train: Split, classes: int) -> ClassCounts:
        owners = np.repeat(np.arange(len(self)), self.sizes)
        labels = train.labels[self.order]
        if labels.ndim == 2:
            rows, labels = np.nonzero(labels)
            owners = owners[rows]
        pairs, counts = np.unique(owners * classes + labels, return_counts=True)
        return ClassCounts((len(self), classes), pairs // classes, pairs % classes, counts)


class Partition(Part):
    label_noise: Probability = Field(0.0, description="The chance that a noisy client's label is a wrong class.")
    noisy_clients: Share = Field(1.0, description="The share of clients that are noisy: the first ones.")
    shift: Share | None = Field(None, description="Give each client's images a blur, contrast and tint of its own.")

    @model_validator(mode="after")
    def _noise_applies(self) -> Self:
        if self.noisy_clients < 1 and not self.label_noise:
            raise BadKey("noisy_clients", "without label_noise this key would be ignored. Set both.")
        return self

    @abstractmethod
    def divide(self, train: Split, clients: int | None, rng: np.random.Generator) -> ClientRows: ...

    def labels(self, train: Split, client_rows: ClientRows, classes: int, rng: np.random.Generator) -> np.ndarray:
        """The training labels as the clients have them."""
        if not self.label_noise:
            return train.labels
        labels = train.labels.copy()
        rows = client_rows.order[: client_rows.bounds[max(1, round(self.noisy_clients * len(client_rows)))]]
        rows = rows[rng.random(len(rows)) < self.label_noise]
        if labels.ndim == 1:
            labels[rows] = (labels[rows] + rng.integers(1, classes, len(rows))) % classes
        else:
            labels[rows, rng.integers(classes, size=len(rows))] ^= 1
        return labels


class Drawn(Partition):
    """A partition that is drawn at random for any number of clients."""

    @abstractmethod
    def owners(self, strata: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
        """The client of each row."""

    def least(self, rows: int, clients: int) -> int:
        return 1

    def divide(self, train: Split, clients: int | None, rng: np.random.Generator) -> ClientRows:
        clients = clients or DEFAULT_CLIENTS
        if clients > len(train):
            raise InputError(f"clients: {clients} is more than the {len(train)} training samples. Lower it.")
        owners = self.owners(train.strata, clients, rng)
        least = self.least(len(train), clients)
        moved = _top_up(owners, clients, least, rng)
        notes = [f"{moved:,} rows moved from the largest clients so that each has {least} or more."] if moved else []
        return ClientRows.from_owners(owners, clients, *notes)


class Skewed(Drawn):
    alpha: PositiveFloat = Field(0.5, description="Smaller is more skewed; try 0.05 to 100.")
    min_size: PositiveInt | None = Field(None, description="Top clients up to this: 10, or half the mean size if less.")

    def least(self, rows: int, clients: int) -> int:
        if self.min_size and self.min_size * clients > rows:
            raise InputError(f"partition.min_size: {rows} samples give {clients} clients {rows // clients} at most.")
        return self.min_size or max(1, min(10, rows // clients // 2))

    def deal(self, rows: int, clients: int, rng: np.random.Generator) -> np.ndarray:
        edges = rng.dirichlet(np.full(clients, self.alpha)).cumsum()[:-1] * rows
        return rng.permutation(np.searchsorted(edges, np.arange(rows) + 0.5))


class Dirichlet(Skewed):
    """Divide every class among the clients by one Dirichlet draw."""

    kind: str = "dirichlet"

    def owners(self, strata: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
        owners = np.empty(len(strata), np.int64)
        for label, count in zip(*np.unique(strata, return_counts=True)):
            owners[strata == label] = self.deal(count, clients, rng)
        return owners


class Quantity(Skewed):
    """Skew only the clients' sizes."""

    kind: str = "quantity"

    def owners(self, strata: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
        return self.deal(len(strata), clients, rng)


class Iid(Drawn):
    """Deal the rows evenly at random."""

    kind: str = "iid"

    def owners(self, strata: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(len(strata)) % clients


class Shards(Drawn):
    """Sort by label, and deal each client a few shards (McMahan et al., 2017)."""

    kind: str = "shards"
    per_client: PositiveInt = Field(2, description="Shards for each client.")

    def owners(self, strata: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
        rows = len(strata)
        shards = clients * self.per_client
        if shards > rows:
            raise InputError(f"partition.per_client: {shards} shards are more than the {rows} samples. Lower it.")
        owners = np.empty(rows, np.int64)
        by_label = np.lexsort((rng.permutation(rows), strata))
        owners[by_label] = (rng.permutation(shards) % clients)[np.arange(rows) * shards // rows]
        return owners


class Sites(Partition):
    """Make each site of the data a client, in alphabetical order."""

    kind: str = "site"

    def divide(self, train: Split, clients: int | None, rng: np.random.Generator) -> ClientRows:
        if train.sites is None:
            raise InputError("partition.kind: site needs data with a site column. Add one, or choose dirichlet.")
        names, owners = np.unique(train.sites, return_inverse=True)
        _check_count(clients, len(names), "the data has that many sites")
        listed = ", ".join(f"{number} {name}" for number, name in enumerate(names[:20]))
        note = f"Clients are the sites {listed}{'…' if len(names) > 20 else ''}."
        return replace(ClientRows.from_owners(owners, len(names), note), names=list(map(str, names)))


class PartitionFile(Partition):
    """Take the rows from a file, such as another run's."""

    kind: str = "file"
    path: str = Field(description="A `partition.json`: for each client, a list of its training rows.")

    def divide(self, train: Split, clients: int | None, rng: np.random.Generator) -> ClientRows:
        try:
            lists = json.loads(read_text(Path(self.path), MAX_FILE_BYTES))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{self.path} is not a JSON list of lists: {error}.") from None
        if not isinstance(lists, list):
            raise InputError(f"{self.path} must hold a list with a list of rows for each client.")
        for client, rows in enumerate(lists):
            if not (isinstance(rows, list) and rows and all(type(r) is int and 0 <= r < len(train) for r in rows)):
                raise InputError(f"{self.path}: client {client} needs a list of rows from 0 to {len(train) - 1}.")
        order = np.array([row for rows in lists for row in rows], np.int64)
        uses = np.bincount(order, minlength=len(train))
        if len(wrong := np.flatnonzero(uses != 1)):
            raise InputError(f"{self.path}: row {wrong[0]} is used {uses[wrong[0]]} times. Use each exactly once.")
        _check_count(clients, len(lists), f"{self.path} has that many")
        return ClientRows(order, np.cumsum([0, *map(len, lists)]))


def _check_count(given: int | None, found: int, reason: str) -> None:
    if given not in (None, found):
        raise InputError(f"clients: it must be {found}, since {reason}. Remove the key.")


def _top_up(owners: np.ndarray, clients: int, least: int, rng: np.random.Generator) -> int:
    """Move rows from the largest clients, levelling them down, to those with fewer than `least`."""
    sizes = np.bincount(owners, minlength=clients)
    takers = np.repeat(np.arange(clients), np.maximum(least - sizes, 0))
    if len(takers):
        by_owner = np.lexsort((rng.permutation(len(owners)), owners))
        place_in_client = np.arange(len(owners)) - np.repeat(sizes.cumsum() - sizes, sizes)
        owners[by_owner[np.argsort(-place_in_client, kind="stable")[: len(takers)]]] = rng.permutation(takers)
    return len(takers)


PARTITIONS = Choice(Partition, (Dirichlet, Iid, Shards, Quantity, Sites, PartitionFile))
