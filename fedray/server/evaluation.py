"""Measuring a model on a split, with the work shared among the actors."""

import math
from typing import Any

import numpy as np

from fedray.base.errors import TrainingFailed
from fedray.base.vectors import Weights, finite
from fedray.data.dataset import Dataset
from fedray.federation.experiment import Experiment
from fedray.federation.pool import Pool
from fedray.tasks import metrics

ACTIVATIONS_IN_A_CALL = 2**25


def diverged(experiment: Experiment, how: str) -> TrainingFailed:
    settings = experiment.settings
    server = (
        f", or server.lr (now {settings.server.lr:g})"
        if settings.server.kind != "sgd" or settings.server.lr > 1
        else ""
    )
    return TrainingFailed(
        f"The run diverged: {how}. Lower local.lr (now {settings.local.lr:g}){server}, or set local.clip."
    )


class Evaluator:
    def __init__(self, experiment: Experiment, dataset: Dataset, pool: Pool) -> None:
        self.experiment, self.dataset, self.pool = experiment, dataset, pool

    def logits(self, split: str, weights: Weights) -> np.ndarray:
        assert self.experiment.layout
        rows, model = len(self.dataset.splits[split]), self.pool.share(weights)
        parts = 2 * math.ceil(rows * self.experiment.layout.activations / ACTIVATIONS_IN_A_CALL / 2)
        step = math.ceil(rows / parts)
        calls = [self.pool.submit("logits", split, range(rows)[i : i + step], model) for i in range(0, rows, step)]
        logits = np.concatenate([self.pool.result(call) for call in calls])
        if not finite(logits):
            raise diverged(self.experiment, "the model's outputs are no longer finite")
        return logits

    def measure(self, split: str, weights: Weights, prefix: str = "") -> dict[str, float | None]:
        return _named(f"{prefix}{split}", self.logits(split, weights), self.dataset.splits[split].labels)

    def test_in_full(self, weights: Weights) -> tuple[dict[str, float | None], dict[str, Any]]:
        """The test metrics, and the details by class, client and site."""
        dataset, test, logits = self.dataset, self.dataset.splits["test"], self.logits("test", weights)
        recalls = metrics.recall(logits, test.labels)
        clients = metrics.client_accuracies(
            recalls, self.experiment.client_rows.class_counts(dataset.train, len(recalls))
        )
        details: dict[str, Any] = {
            "test_recall": dict(zip(dataset.classes, _listed(recalls))),
            "client_accuracy": _listed(clients),
        }
        if test.sites is not None:
            sites = {str(site): test.sites == site for site in np.unique(test.sites)}
            details["sites"] = {
                site: {"test_images": int(rows.sum()), **_named("test", logits[rows], test.labels[rows])}
                for site, rows in sites.items()
            }
        return {**_named("test", logits, test.labels), "worst_tenth_accuracy": metrics.worst_tenth(clients)}, details


def _named(prefix: str, logits: np.ndarray, labels: np.ndarray) -> dict[str, float | None]:
    return {f"{prefix}_{name}": value for name, value in metrics.measure(logits, labels).items()}


def _listed(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]
