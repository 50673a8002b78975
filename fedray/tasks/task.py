"""Training, evaluation and the server know a task only through these two base classes.

The server holds a task too, so a task's file imports PyTorch only inside the methods that workers call.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedray.data.dataset import Split
from fedray.data.store import Roster

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Statistics = dict[str, Any]
"""This holds each metric's statistic, under the metric's name."""


class Metric(ABC):
    """Workers measure their own rows, and the server merges their statistics into one result."""

    @abstractmethod
    def measure(self, outputs: np.ndarray, targets: np.ndarray) -> Any:
        """Give the statistic of some examples."""

    def merge(self, first: Any, second: Any) -> Any:
        """Give the statistic of both sets of examples. Most statistics are sums."""
        return first + second

    @abstractmethod
    def result(self, statistic: Any) -> float | None:
        """Give the metric's value, or None where these examples leave it undefined."""


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor


class Task(ABC):
    @property
    @abstractmethod
    def metrics(self) -> dict[str, Metric]: ...

    @abstractmethod
    def batch(
        self,
        examples: Split,
        values: np.ndarray | Tensor,
        rows: np.ndarray,
        augmentations: np.ndarray | None,
        device: torch.device,
    ) -> Batch:
        """Take some rows of the examples, whose `values` may lie on the device already."""

    @abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Give each example's loss. It must not depend on the batch's other examples, which may be another client's."""

    @abstractmethod
    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        """Turn a model's outputs into what users are given."""

    @abstractmethod
    def baseline(self, statistics: Statistics, roster: Roster) -> dict[str, float]:
        """Give what a model that always gives one answer would score on the measured examples."""

    @abstractmethod
    def details(self, statistics: Statistics, roster: Roster) -> tuple[dict[str, float | None], dict[str, Any]]:
        """Give what the test split's statistics add to `result.json`, and what goes into `details.json`."""

    def measure(self, outputs: np.ndarray, targets: np.ndarray) -> Statistics:
        return {name: metric.measure(outputs, targets) for name, metric in self.metrics.items()}

    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        return {name: metric.merge(first[name], second[name]) for name, metric in self.metrics.items()}

    def results(self, statistics: Statistics) -> dict[str, float | None]:
        return {name: metric.result(statistics[name]) for name, metric in self.metrics.items()}
