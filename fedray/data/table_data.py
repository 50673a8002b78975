"""Each example is a row of a table, whose columns become a vector of features."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from fedray.data import spelling
from fedray.data.dataset import Dataset
from fedray.data.split import Split

_PREPARATION = (
    "Join the entries of each of the features, in their order. A number gives (value - mean) / std, or 0 if it is "
    "missing, and then, if marks_missing is true, a 1 if it is missing and else a 0. A column with categories gives a "
    "0 or 1 for each of them, where the empty one stands for a missing value."
)
_GENOTYPE = re.compile(r"([A-Za-z])\1", re.IGNORECASE)
"""`AA`, `Aa` and `aa` are three categories, and not three spellings."""


@dataclass(frozen=True)
class Number:
    """A column of numbers is standardised. Its statistics follow from a count, a sum and a sum of squares."""

    name: str
    mean: float
    std: float
    marks_missing: bool

    @classmethod
    def of(cls, name: str, trained: np.ndarray) -> Self:
        known = trained[~np.isnan(trained)]
        std = float(known.std()) if np.ptp(known) else 0.0  # Rounding gives one repeated value a tiny deviation.
        return cls(name, float(known.mean()), std, len(known) < len(trained))

    def encode(self, values: np.ndarray) -> np.ndarray:
        is_missing = np.isnan(values)
        standard = np.where(is_missing, 0, (values - self.mean) / self.std if self.std else 0)
        return np.stack([standard, is_missing] if self.marks_missing else [standard], axis=1)


@dataclass(frozen=True)
class Category:
    """A column of names is one-hot. Its categories follow from their counts, and any other name is all zeros."""

    name: str
    categories: tuple[str, ...]

    @classmethod
    def of(cls, name: str, trained: Sequence[str]) -> Self:
        counts = Counter("" if spelling.is_missing(cell) else cell for cell in trained)
        spelt = spelling.commonest_spellings(counts)
        return cls(name, tuple(sorted({cell if _GENOTYPE.fullmatch(cell) else usual for cell, usual in spelt.items()})))

    def places(self, cells: Sequence[str]) -> np.ndarray:
        """Give each cell's category, or −1 if training had no such one."""
        known = {spelling.plain_form(name): place for place, name in enumerate(self.categories)}
        found = {
            cell: known.get("" if spelling.is_missing(cell) else spelling.plain_form(cell), -1) for cell in {*cells}
        }
        found |= {name: place for place, name in enumerate(self.categories)}
        return np.fromiter(map(found.get, cells), np.int64, len(cells))

    def encode(self, cells: Sequence[str]) -> np.ndarray:
        return self.places(cells)[:, None] == np.arange(len(self.categories))


Feature = Number | Category


def width(feature: Feature) -> int:
    return len(feature.categories) if isinstance(feature, Category) else 1 + feature.marks_missing


def features_of_run(about: dict[str, Any]) -> tuple[Feature, ...]:
    return tuple((Category if "categories" in saved else Number)(**saved) for saved in about["features"])


@dataclass(frozen=True)
class TableDataset(Dataset[Split]):
    features: tuple[Feature, ...]
    ids: tuple[str, ...]
    """These columns name the rows. They are no features, and `predict` gives them back."""

    inputs = "table"
    noun = "rows"

    def preparation(self) -> dict[str, Any]:
        return {"features": list(map(asdict, self.features)), "ids": self.ids, "preparation": _PREPARATION}

    def describe_inputs(self) -> dict[str, str]:
        numbers = [feature.name for feature in self.features if isinstance(feature, Number)]
        categories = [f"{one.name} ({len(one.categories)})" for one in self.features if isinstance(one, Category)]
        lines = {"Numbers": spelling.listed(numbers, 30), "Categories": spelling.listed(categories, 30)}
        return {name: text for name, text in lines.items() if text}
