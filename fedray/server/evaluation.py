"""The workers measure a model on their parts of a split, and the server merges their statistics."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedray.base.errors import TrainingFailed
from fedray.base.vectors import Weights
from fedray.data.backdoor import PATCHED_TEST
from fedray.data.own_rows import NOBODY
from fedray.federation.experiment import Experiment
from fedray.federation.messages import Evaluate, EvaluateClients, Group, Measurement
from fedray.federation.pool import Pool
from fedray.server import own_models
from fedray.server.own_models import Models
from fedray.tasks.metrics import worst_tenth
from fedray.tasks.task import BY_CLIENT, WORST_TENTH, Statistics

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
        self.personal = experiment.settings.personal
        self.pool = pool

    def scores(self, split: str, models: Models) -> Scores:
        """Give each metric under names such as `val_accuracy` and `val_client_accuracy`."""
        return self._scores(split, models, self._as_used(split, models, in_full=False))

    def test_in_full(self, models: Models) -> tuple[Scores, dict[str, Any], np.ndarray]:
        """Give the test split's part of the result, the details by class, client and site, and each row's outputs.

        The details and the outputs come from the model that each row's client would use.
        """
        roster = self.experiment.roster
        measured = self._as_used("test", models, in_full=True)
        details = self.task.details(measured.whole, roster)
        if measured.sites:
            details["sites"] = {
                site: {"test_images": group.rows, **self._named("test", group.statistics)}
                for site, group in sorted(measured.sites.items())
            }
        details["clients"] = self._by_client({"val": self._as_used("val", models, in_full=True), "test": measured})
        main = self.task.main_metric
        own_scores = [client.get(f"test_{main}") for client in details["clients"]]
        details[BY_CLIENT + main] = own_scores

        scores = self._scores("test", models, measured)
        scores[WORST_TENTH + main] = worst_tenth(own_scores, self.task.directions()[main] == "lower")
        scores |= {f"constant_test_{name}": value for name, value in self.task.baseline(measured.whole, roster).items()}
        if PATCHED_TEST in roster.split_sizes:
            patched = self._as_used(PATCHED_TEST, models, in_full=False)
            scores["test_backdoor"] = self.task.results(patched.whole).get("accuracy")
        rows, outputs = map(np.concatenate, zip(*measured.observed))
        return scores, details, outputs[np.argsort(rows)]

    def _scores(self, split: str, models: Models, as_used: Measurement) -> Scores:
        """Where there is no whole global model, the plain names too are those of the clients' own models."""
        results = self.task.results(as_used.whole)
        own = results
        if self.experiment.roster.unowned(split):
            own = self.task.results(as_used.owned) if as_used.owned else dict.fromkeys(results)
        if self.personal.personalises and not self.personal.splits_model:
            results = self.task.results(self._of_global_model(split, models.weights, in_full=False).whole)
        plain = {f"{split}_{name}": value for name, value in results.items()}
        return plain | {f"{split}_{BY_CLIENT}{name}": value for name, value in own.items()}

    def _by_client(self, by_split: dict[str, Measurement]) -> list[Scores]:
        clients: list[Scores] = [{} for _ in self.experiment.roster.sizes]
        for split, measured in by_split.items():
            for client, group in measured.clients.items():
                clients[client] |= {f"{split}_rows": group.rows, **self._named(split, group.statistics)}
        return clients

    def _as_used(self, split: str, models: Models, in_full: bool) -> Measurement:
        """Measure each row with the model that its client would use."""
        if not self.personal.personalises:
            return self._of_global_model(split, models.weights, in_full)
        roster = self.experiment.roster
        clients = np.flatnonzero(roster.own_sizes[split]).tolist() + ([NOBODY] if roster.unowned(split) else [])
        return self._joined(
            own_models.ask(
                self.experiment, self.pool, models, clients, lambda some: EvaluateClients(split, some, in_full)
            )
        )

    def _of_global_model(self, split: str, weights: Weights, in_full: bool) -> Measurement:
        """The parts follow from the split alone, so the number of workers changes no bit."""
        rows = range(self.experiment.roster.split_sizes[split])
        pairs_of_parts = math.ceil(len(rows) * self.experiment.model.activations / ACTIVATIONS_IN_A_CALL / 2)
        size = math.ceil(len(rows) / (2 * pairs_of_parts))
        model = self.pool.broadcast(weights)
        calls = [
            self.pool.submit(Evaluate(split, rows[start : start + size], in_full), model) for start in rows[::size]
        ]
        return self._joined(map(self.pool.result, calls))

    def _joined(self, parts: Iterable[Measurement]) -> Measurement:
        measured = functools.reduce(self._merged, parts)
        if not measured.finite:
            raise diverged(self.experiment, "the model's outputs are no longer finite")
        return measured

    def _merged(self, first: Measurement, second: Measurement) -> Measurement:
        owned = [part.owned for part in (first, second) if part.owned]
        return Measurement(
            finite=first.finite and second.finite,
            whole=self.task.merge(first.whole, second.whole),
            owned=functools.reduce(self.task.merge, owned) if owned else None,
            sites=self._merged_groups(first.sites, second.sites),
            clients=self._merged_groups(first.clients, second.clients),
            observed=first.observed + second.observed,
        )

    def _merged_groups[K](self, first: dict[K, Group], second: dict[K, Group]) -> dict[K, Group]:
        merged = first | second
        for key in first.keys() & second.keys():
            statistics = self.task.merge(first[key].statistics, second[key].statistics)
            merged[key] = Group(first[key].rows + second[key].rows, statistics)
        return merged

    def _named(self, split: str, statistics: Statistics) -> Scores:
        return {f"{split}_{name}": value for name, value in self.task.results(statistics).items()}
