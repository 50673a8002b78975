"""An example has one class or, for multi-label data, any number of them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from fedray.base.errors import InputError
from fedray.base.parts import BadKey
from fedray.data.store import Roster
from fedray.tasks import class_metrics
from fedray.tasks.class_metrics import Hits, Scored
from fedray.tasks.metrics import Metric
from fedray.tasks.own_code import Probe
from fedray.tasks.task import Column, Labels, Statistics, Task

if TYPE_CHECKING:
    from torch import Tensor

MOST_CLASSES_IN_CONFUSION = 100
MOST_ROC_CURVES = 20
_ROC_POINTS = 100
_MOST_PROBED_SCORES = 2**22

Gamma = Annotated[PositiveFloat | None, Field(description="The `focal` loss's exponent, 2.")]
Tau = Annotated[PositiveFloat | None, Field(description="The strength of the `calibrated` loss, 1.")]


class Classification(Task):
    """Predict a class, or for multi-label data each class's presence."""

    kind: str = "classification"
    loss: str = Field(
        "cross_entropy", description="Or `balanced`, `focal`, `calibrated`, or `module:function(outputs, labels)`."
    )
    gamma: Gamma = None
    tau: Tau = None

    reads = "classification"
    loss_names = ("cross_entropy", "balanced", "focal", "calibrated")
    gives_class_scores = True

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        for key, loss in (("gamma", "focal"), ("tau", "calibrated")):
            if getattr(self, key) is not None and self.loss != loss:
                raise BadKey(key, f"only the loss {loss} reads this key. Remove it, or choose that loss.")
        return self

    def bound(self, labels: Labels) -> Self:
        if labels.multi_label and self.reads_class_counts:
            raise InputError(f"task.loss: {self.loss} needs one class an example. For multi-label data, use focal.")
        if self.reads_class_counts and type(self).losses is not Classification.losses:
            raise InputError(f"task.loss: {self.loss} would take the place of the losses of {self.kind}. Remove it.")
        return super().bound(labels)

    @property
    def reads_class_counts(self) -> bool:
        return self.loss in ("balanced", "calibrated")

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        from fedray.tasks.losses import cross_entropy

        return cross_entropy(outputs, targets, gamma=(self.gamma or 2) if self.loss == "focal" else 0)

    def training_losses(self, outputs: Tensor, targets: Tensor, class_counts: Tensor | None = None) -> Tensor:
        from fedray.tasks.losses import balanced, calibrated

        if class_counts is None:
            # PyTorch's binary losses take only floats as labels.
            return super().training_losses(outputs, targets.float() if self.labels.multi_label else targets)
        if self.loss == "balanced":
            return balanced(outputs, targets, class_counts)
        return calibrated(outputs, targets, class_counts, self.tau or 1)

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        return class_metrics.probabilities(outputs, self.labels.multi_label)

    def measures(self) -> dict[str, Metric]:
        return {
            "accuracy": class_metrics.Accuracy(),
            "balanced_accuracy": class_metrics.BalancedAccuracy(),
            "auc": class_metrics.Auc(),
            "f1": class_metrics.F1(),
            "auprc": class_metrics.Auprc(),
            "loss": class_metrics.Loss(),
        }

    def columns(self, predictions: np.ndarray) -> list[Column]:
        classes = np.array(self.labels.classes, object)
        if self.labels.multi_label:
            predicted = ["; ".join(classes[row > 0.5]) for row in predictions]
        else:
            predicted = classes[predictions.argmax(axis=1)].tolist()
        return [("prediction", predicted), *zip(classes, predictions.T)]

    def probe(self) -> Probe:
        classes = len(self.labels.classes)
        if self.labels.multi_label:
            targets, good, poor = Probe.of_classes((200, classes), classes=2)
            return Probe(targets, good[..., 1], poor[..., 1])
        return Probe.of_classes((max(200, min(10 * classes, _MOST_PROBED_SCORES // classes)),), classes)

    def baseline(self, statistics: Statistics, roster: Roster) -> dict[str, float]:
        """The one answer is the commonest in training."""
        if not {"accuracy", "balanced_accuracy"} <= statistics.keys():  # A subclass may measure other things.
            return {}
        trained = roster.class_counts.totals
        totals = [Hits(*hits).total for hits in statistics["balanced_accuracy"]]
        if not self.labels.multi_label:
            return {"accuracy": float(totals[0][trained.argmax()] / totals[0].sum())}
        present, absent = totals
        usually_present = 2 * trained > roster.sizes.sum()
        return {"accuracy": float(np.where(usually_present, present, absent).sum() / (present + absent).sum())}

    def details(self, statistics: Statistics, roster: Roster) -> dict[str, Any]:
        if not {"auc", "balanced_accuracy"} <= statistics.keys():
            return {}
        recalls = Hits(*statistics["balanced_accuracy"][0]).rates
        scored = Scored.joined(statistics["auc"])
        classes = len(roster.classes)
        details: dict[str, Any] = {"test_recall": dict(zip(roster.classes, _listed(recalls)))}
        if classes <= MOST_CLASSES_IN_CONFUSION and not self.labels.multi_label:
            cells = np.bincount(scored.targets * classes + scored.scores.argmax(axis=1), minlength=classes**2)
            details["confusion"] = cells.reshape(classes, classes).tolist()
        if classes <= MOST_ROC_CURVES:
            curves = {name: _roc_curve(*scored.of_class(label)) for label, name in enumerate(roster.classes)}
            details["roc"] = {name: curve for name, curve in curves.items() if curve}
        return details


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
