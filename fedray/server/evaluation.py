"""The workers measure a model on their parts of a split, and the server merges their statistics."""

import functools
import math
from typing import Any

import numpy as np

from fedray.base.errors import TrainingFailed
from fedray.base.vectors import Weights
from fedray.federation.experiment import Experiment
from fedray.federation.messages import Evaluate, Measurement
from fedray.federation.pool import Pool
from fedray.tasks.task import Statistics

ACTIVATIONS_IN_A_CALL = 2**25
Scores = dict[str, float | None]


def diverged(experiment: Experiment, how: str) -> TrainingFailed:
    settings = experiment.settings
    advice = f"Lower local.lr (now {settings.local.lr:g})"
    if settings.server.kind != "sgd" or settings.server.lr > 1:
        advice += f", or server.lr (now {settings.server.lr:g})"
    return TrainingFailed(f"The run diverged: {how}. {advice}, or set local.clip.")


class Evaluator:
    def __init__(self, experiment: Experiment, pool: Pool) -> None:
        self.experiment = experiment
        self.task = experiment.task
        self.pool = pool

    def scores(self, split: str, weights: Weights) -> Scores:
        """Give each metric under a name such as `val_accuracy`."""
        return self._named(split, self._measure(split, weights).whole)

    def test_in_full(self, weights: Weights) -> tuple[Scores, dict[str, Any], np.ndarray]:
        """Give the test split's part of the result, the details by class, client and site, and each row's outputs."""
        measured = self._measure("test", weights, in_full=True)
        further, details = self.task.details(measured.whole, self.experiment.roster)
        if measured.sites:
            details["sites"] = {
                site: {"test_images": rows, **self._named("test", statistics)}
                for site, (rows, statistics) in sorted(measured.sites.items())
            }
        baseline = self.task.baseline(measured.whole, self.experiment.roster)
        constant = {f"constant_test_{name}": value for name, value in baseline.items()}
        return (
            {**self._named("test", measured.whole), **further, **constant},
            details,
            np.concatenate(measured.observed),
        )

    def _measure(self, split: str, weights: Weights, in_full: bool = False) -> Measurement:
        """The parts follow from the split alone, so the number of workers changes no bit."""
        rows = range(self.experiment.roster.split_sizes[split])
        pairs_of_parts = math.ceil(len(rows) * self.experiment.model.activations / ACTIVATIONS_IN_A_CALL / 2)
        size = math.ceil(len(rows) / (2 * pairs_of_parts))
        model = self.pool.broadcast(weights)
        calls = [
            self.pool.submit(Evaluate(split, rows[start : start + size], in_full), model) for start in rows[::size]
        ]
        measured = functools.reduce(self._merged, map(self.pool.result, calls))
        if not measured.finite:
            raise diverged(self.experiment, "the model's outputs are no longer finite")
        return measured

    def _merged(self, first: Measurement, second: Measurement) -> Measurement:
        sites = dict(first.sites)
        for site, (rows, statistics) in second.sites.items():
            if site in sites:
                earlier_rows, earlier = sites[site]
                sites[site] = (earlier_rows + rows, self.task.merge(earlier, statistics))
            else:
                sites[site] = (rows, statistics)
        whole = self.task.merge(first.whole, second.whole)
        return Measurement(first.finite and second.finite, whole, sites, first.observed + second.observed)

    def _named(self, split: str, statistics: Statistics) -> Scores:
        return {f"{split}_{name}": value for name, value in self.task.results(statistics).items()}
