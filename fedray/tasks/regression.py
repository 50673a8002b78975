"""An example has one number, which the model predicts in units of the training labels' deviation."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pydantic import Field

from fedray.data.store import Roster
from fedray.tasks.metrics import NOT_NEGATIVE, Bounds, Metric
from fedray.tasks.own_code import Probe
from fedray.tasks.task import Labels, Statistics, Task

if TYPE_CHECKING:
    from torch import Tensor


class Sums(NamedTuple):
    """These are sums over examples, in units of the training labels' deviation and from their mean."""

    examples: float
    errors: float
    squared_errors: float
    targets: float
    squared_targets: float


@dataclass(frozen=True)
class _Errors(Metric):
    labels: Labels
    lower_is_better: bool = True
    bounds: Bounds = NOT_NEGATIVE

    def measure(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        standard = (targets - self.labels.mean) / self.labels.std
        errors = np.abs(outputs[:, 0] - standard)
        return np.array(Sums(len(errors), errors.sum(), errors @ errors, standard.sum(), standard @ standard))


class MeanSquare(_Errors):
    def result(self, statistic: np.ndarray) -> float:
        sums = Sums(*statistic.tolist())
        return sums.squared_errors / sums.examples


class Rmse(MeanSquare):
    def result(self, statistic: np.ndarray) -> float:
        return self.labels.std * math.sqrt(super().result(statistic))


class Mae(_Errors):
    def result(self, statistic: np.ndarray) -> float:
        sums = Sums(*statistic.tolist())
        return self.labels.std * sums.errors / sums.examples


class RSquared(_Errors):
    def result(self, statistic: np.ndarray) -> float | None:
        sums = Sums(*statistic.tolist())
        spread = sums.squared_targets - sums.targets**2 / sums.examples
        return 1 - sums.squared_errors / spread if spread > 1e-12 * sums.squared_targets else None


class Regression(Task):
    """Predict a number. The loss sees outputs and labels standardised; metrics are in the labels' own units."""

    kind: str = "regression"
    loss: str = Field("mse", description="`mse`, or `module:function(outputs, labels)`.")

    reads = "regression"
    loss_names = ("mse",)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square()

    def training_losses(self, outputs: Tensor, targets: Tensor, class_counts: Tensor | None = None) -> Tensor:
        standard = (targets - self.labels.mean) / self.labels.std
        return super().training_losses(outputs.squeeze(1), standard.float())

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0].astype(np.float64) * self.labels.std + self.labels.mean

    def measures(self) -> dict[str, Metric]:
        labels = self.labels
        r_squared = RSquared(labels, lower_is_better=False, bounds=(-math.inf, 1))
        return {"rmse": Rmse(labels), "mae": Mae(labels), "r2": r_squared, "loss": MeanSquare(labels)}

    def baseline(self, statistics: Statistics, roster: Roster) -> dict[str, float]:
        """The one answer is the training labels' mean."""
        if "rmse" not in statistics:  # A subclass may measure other things.
            return {}
        sums = Sums(*statistics["rmse"].tolist())
        return {"rmse": self.labels.std * math.sqrt(sums.squared_targets / sums.examples)}

    def probe(self) -> Probe:
        """All the numbers lie above the mean, so that a metric of positive labels gets only positive ones."""
        targets, noise = np.random.default_rng(0).uniform(0, 1, (2, 200))
        return Probe(*(self.predictions(values[:, None]) for values in (targets, targets + noise / 10, noise)))
