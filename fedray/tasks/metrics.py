"""A metric is measured on the workers, in statistics that merge. These are the base and the forms that tasks share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)
NOT_NEGATIVE: Bounds = (0, math.inf)
SHARE: Bounds = (0, 1)


class Metric(ABC):
    """Workers measure their own rows, and the server merges their statistics into one result."""

    lower_is_better: bool = False
    bounds: Bounds = UNBOUNDED
    """A comparison cuts its intervals to these values, and refuses a target outside them."""

    @abstractmethod
    def measure(self, outputs: np.ndarray, targets: np.ndarray) -> Any:
        """Give the statistic of some examples."""

    def merge(self, first: Any, second: Any) -> Any:
        """Give the statistic of both sets of examples. Most statistics are sums."""
        return first + second

    @abstractmethod
    def result(self, statistic: Any) -> float | None:
        """Give the metric's value, or None where these examples leave it undefined."""


class Mean(Metric):
    """The statistic is a sum and a count."""

    def result(self, statistic: np.ndarray) -> float | None:
        total, count = statistic
        return float(total / count) if count else None


@dataclass(frozen=True)
class ColumnMean(Mean):
    """A task whose outputs are large has reduced each row to a few numbers. This is the mean of one, without NaN."""

    column: int
    lower_is_better: bool = False
    weight_column: int | None = None
    bounds: Bounds = UNBOUNDED

    def measure(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        known = outputs[~np.isnan(outputs[:, self.column])].astype(np.float64)
        weights = np.ones(len(known)) if self.weight_column is None else known[:, self.weight_column]
        return np.array([known[:, self.column] @ weights, weights.sum()])


@dataclass(frozen=True)
class FunctionMetric(Metric):
    """A function of all the targets and predictions needs them together, so the statistic is a list of them."""

    function: Callable[[np.ndarray, np.ndarray], float]
    predictions: Callable[[np.ndarray], np.ndarray]
    lower_is_better: bool = False

    def measure(self, outputs: np.ndarray, targets: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(targets, self.predictions(outputs))]

    def result(self, statistic: list[tuple[np.ndarray, np.ndarray]]) -> float | None:
        value = value_of(self.function, *map(np.concatenate, zip(*statistic)))
        return value if math.isfinite(value) else None


def value_of(function: Callable[..., float], targets: np.ndarray, predictions: np.ndarray) -> float:
    """Call a user's metric. It gives NaN where the rows leave it undefined, as those of a site with one class may."""
    try:
        return float(function(targets, predictions))
    except (ValueError, IndexError, ZeroDivisionError):
        return math.nan


def mean_of_known(values: np.ndarray) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))


def worst_tenth(scores: Iterable[float | None], lower_is_better: bool = False) -> float | None:
    """Give the mean of the worst tenth of the clients' scores. A client that has no score does not count."""
    known = sorted((score for score in scores if score is not None), reverse=lower_is_better)
    return mean_of_known(np.array(known[: math.ceil(len(known) / 10)], float))
