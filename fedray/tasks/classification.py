"""An example is an image with one class or, for multi-label data, with any number of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fedray.data.dataset import Split
from fedray.data.store import Roster
from fedray.tasks import metrics
from fedray.tasks.metrics import Hits, Scored
from fedray.tasks.task import Batch, Metric, Statistics, Task

if TYPE_CHECKING:
    import torch
    from torch import Tensor

MOST_CLASSES_IN_CONFUSION = 100
MOST_ROC_CURVES = 20
_ROC_POINTS = 100
_METRICS = dict(zip(metrics.METRICS, (metrics.Accuracy(), metrics.BalancedAccuracy(), metrics.Auc(), metrics.Loss())))


@dataclass(frozen=True)
class Classification(Task):
    multi_label: bool = False

    @property
    def metrics(self) -> dict[str, Metric]:
        return _METRICS

    def batch(
        self,
        examples: Split,
        values: np.ndarray | Tensor,
        rows: np.ndarray,
        augmentations: np.ndarray | None,
        device: torch.device,
    ) -> Batch:
        from fedray.base.determinism import borrow
        from fedray.tasks.images import take_images

        return Batch(take_images(examples, values, rows, augmentations, device), borrow(examples.labels[rows], device))

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        from fedray.tasks.losses import binary_cross_entropy, cross_entropy

        return binary_cross_entropy(outputs, targets) if self.multi_label else cross_entropy(outputs, targets)

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        return metrics.probabilities(outputs, self.multi_label)

    def baseline(self, statistics: Statistics, roster: Roster) -> dict[str, float]:
        """The one answer is the commonest in training."""
        trained = roster.class_counts.totals
        totals = [Hits(*hits).total for hits in statistics["balanced_accuracy"]]
        if not self.multi_label:
            return {"accuracy": float(totals[0][trained.argmax()] / totals[0].sum())}
        present, absent = totals
        usually_present = 2 * trained > roster.sizes.sum()
        return {"accuracy": float(np.where(usually_present, present, absent).sum() / (present + absent).sum())}

    def details(self, statistics: Statistics, roster: Roster) -> tuple[dict[str, float | None], dict[str, Any]]:
        recalls = Hits(*statistics["balanced_accuracy"][0]).rates
        client_accuracies = roster.class_counts.client_means(recalls)
        scored = Scored.joined(statistics["auc"])
        classes = len(roster.classes)
        details: dict[str, Any] = {
            "test_recall": dict(zip(roster.classes, _listed(recalls))),
            "client_accuracy": _listed(client_accuracies),
        }
        if classes <= MOST_CLASSES_IN_CONFUSION and not self.multi_label:
            cells = np.bincount(scored.targets * classes + scored.scores.argmax(axis=1), minlength=classes**2)
            details["confusion"] = cells.reshape(classes, classes).tolist()
        if classes <= MOST_ROC_CURVES:
            curves = {name: _roc_curve(*scored.of_class(label)) for label, name in enumerate(roster.classes)}
            details["roc"] = {name: curve for name, curve in curves.items() if curve}
        return {"worst_tenth_accuracy": worst_tenth(client_accuracies)}, details


def worst_tenth(accuracies: np.ndarray) -> float | None:
    known = np.sort(accuracies[~np.isnan(accuracies)])
    return metrics.mean_of_known(known[: math.ceil(len(known) / 10)])


def _roc_curve(positives: np.ndarray, negatives: np.ndarray) -> dict[str, list[float]] | None:
    """Half the thresholds are spread over each side's scores, so that a rare class's curve keeps its shape."""
    if not len(positives) or not len(negatives):
        return None
    shares = np.linspace(0, 1, _ROC_POINTS // 2)
    spread = [np.quantile(scores, shares, method="nearest") for scores in (positives, negatives)]
    thresholds = np.append(np.unique(spread), np.inf)[::-1]

    def rates(scores: np.ndarray) -> list[float]:
        return (1 - np.searchsorted(np.sort(scores), thresholds) / len(scores)).round(5).tolist()

    return {"false_positive_rate": rates(negatives), "true_positive_rate": rates(positives)}


def _listed(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]
