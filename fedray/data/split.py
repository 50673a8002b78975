"""A split is some rows of a store of examples, with all that is known of each row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np
import xxhash

from fedray.base.randomness import stream

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_COLUMNS = ("rows", "labels", "sites", "patients", "numbers", "origins", "paths")


def opened(array: np.ndarray | Path) -> np.ndarray:
    """Give a store as an array, mapping it if it is a file."""
    return np.asarray(np.load(array, mmap_mode="r")) if isinstance(array, Path) else array


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor


class Draws(NamedTuple):
    """A training step has drawn these for each of its rows. A pass that only measures has drawn nothing."""

    moves: np.ndarray | None = None
    """Each row has a shift along every axis and, last, whether to mirror it."""
    seeds: np.ndarray | None = None


class _Line(NamedTuple):
    """Patients stand in line by the class and the site of their first rows, and otherwise at random."""

    places: np.ndarray
    """Each row's patient has this place in the line."""
    strata: np.ndarray
    """The patient at each place has this class."""
    sites: np.ndarray


def _evenly_spaced(line: _Line, share: float) -> np.ndarray:
    taken = np.diff(np.floor(np.arange(len(line.strata) + 1) * share + 0.5)) > 0
    if share < 0.5:  # Training must not give up the only example of a class.
        _, stratum, counts = np.unique(line.strata, return_inverse=True, return_counts=True)
        taken &= counts[stratum] > 1
    return taken


def _passes_over_a_site(line: _Line, taken: np.ndarray, share: float) -> bool:
    """Among small sites of one size, the spacing can miss the same site in every class."""
    _, site_of_place, counts = np.unique(line.sites, return_inverse=True, return_counts=True)
    given = np.bincount(site_of_place, taken)
    return bool((((given == 0) | (given == counts)) & (counts * share >= (1 if share == 0.5 else 2))).any())


@dataclass(frozen=True)
class Split:
    """Each example is a vector of features, unless a subclass says otherwise. Splits that were cut share the store."""

    array: np.ndarray | Path
    """This is the store: an array, or an `.npy` file of one."""
    rows: np.ndarray
    labels: np.ndarray
    """Each row has a class, or a 0 or 1 for each class. Every task has them, since cuts and partitions follow them."""
    sites: np.ndarray | None = None
    patients: np.ndarray | None = None
    numbers: np.ndarray | None = None
    """In a regression each row has a number to predict, and its label is that number's decile."""
    origins: np.ndarray | None = None
    """Each row has this place, from 0, in the table, array or list of files that it came from."""
    paths: np.ndarray | None = None

    needs_seeds: ClassVar[bool] = False
    """Whether a training batch depends on `Draws.seeds`, as one of random patches does."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def values(self) -> np.ndarray:
        return opened(self.array)

    @property
    def shape(self) -> tuple[int, ...]:
        """A model's input has this shape, with its channels or features last."""
        return self.values.shape[1:]

    @property
    def axes(self) -> int:
        """An example can be shifted and mirrored along this many axes."""
        return 0

    @property
    def targets(self) -> np.ndarray:
        """Metrics compare each row's outputs with these."""
        return self.labels if self.numbers is None else self.numbers

    @property
    def strata(self) -> np.ndarray:
        """Each row has one class here: under several labels its rarest, or −1 for none."""
        return self.strata_as_in(self)

    def strata_as_in(self, counted: Split) -> np.ndarray:
        """Give the strata that the rows have when a label's rarity is counted in another split."""
        if self.labels.ndim == 1:
            return self.labels
        rarest = np.where(self.labels, counted.labels.sum(axis=0), np.inf).argmin(axis=1)
        return np.where(self.labels.any(axis=1), rarest, -1)

    def class_counts(self, classes: int) -> np.ndarray:
        return self.labels.sum(axis=0) if self.labels.ndim == 2 else np.bincount(self.labels, minlength=classes)

    def on_device(self, device: torch.device) -> np.ndarray | Tensor:
        """Give the store in the form that `batch` takes it in. A worker keeps this for all splits of one store."""
        return self.values

    def batch(self, values: np.ndarray | Tensor, rows: np.ndarray, draws: Draws, device: torch.device) -> Batch:
        from fedray.base.determinism import borrow

        return Batch(borrow(self.values[self.rows[rows]], device), borrow(self.targets[rows], device))

    def take(self, which: np.ndarray) -> Self:
        columns = {name: getattr(self, name) for name in _COLUMNS}
        return replace(self, **{name: column[which] for name, column in columns.items() if column is not None})

    def joined(self, others: Sequence[Self]) -> Self:
        """Give the rows of several splits of one store, in the store's order."""
        names = [name for name in _COLUMNS if getattr(self, name) is not None]
        columns = {name: np.concatenate([getattr(split, name) for split in (self, *others)]) for name in names}
        return replace(self, **columns).take(np.argsort(columns["rows"]))  # type: ignore[arg-type]

    def cut(self, share: float, purpose: str, seed: int = 0, spares_sites: bool = True) -> tuple[Self, Self]:
        """Give the rest, and a share that is stratified by class and site and keeps each patient on one side."""
        line = self._lined_up(stream(seed, purpose))
        taken = _evenly_spaced(line, share)
        if spares_sites and _passes_over_a_site(line, taken, share):
            line = self._lined_up(stream(seed, purpose), by_site=True)
            taken = _evenly_spaced(line, share)
        return self.take(~taken[line.places]), self.take(taken[line.places])

    def folds(self, count: int, seed: int) -> np.ndarray:
        """Give each row its fold. The patients of each class and site are dealt to the folds in turn."""
        return self._lined_up(stream(seed, "folds")).places % count

    def _lined_up(self, rng: np.random.Generator, by_site: bool = False) -> _Line:
        """`by_site` puts each site together, with its classes in an order of its own."""
        patients = np.arange(len(self)) if self.patients is None else self.patients
        _, first, patient_of_row = np.unique(patients, return_index=True, return_inverse=True)
        strata = self.strata[first]
        sites = np.zeros(len(first)) if self.sites is None else self.sites[first]
        order = np.lexsort((rng.permutation(len(first)), sites, strata))
        if by_site:
            site_numbers = np.unique(sites, return_inverse=True)[1]
            pairs, pair_of_patient = np.unique(np.stack([site_numbers, strata]), axis=1, return_inverse=True)
            order = order[np.lexsort((rng.permutation(pairs.shape[1])[pair_of_patient][order], site_numbers[order]))]
        return _Line(np.argsort(order)[patient_of_row], strata[order], sites[order])

    def contents(self) -> list[np.ndarray]:
        """List the arrays that decide a run's numbers."""
        columns = [self.rows.astype(np.int64), self.labels.astype(np.int64)]
        return [self.values, *columns, *([] if self.numbers is None else [self.numbers])]

    @cached_property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64()
        for array in self.contents():
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()
