"""A criterion is a number that runs are ranked by: a metric on some split, or a cost."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fedray.methods.attacks import Backdoor
from fedray.methods.privacy import Private
from fedray.settings.schema import Settings
from fedray.tasks.task import BY_CLIENT, WORST_TENTH, Task, with_client_forms

COSTS = ("rounds", "sim_seconds", "bytes_up", "bytes_down")


class Criterion(NamedTuple):
    """It says which way a number points, and between which values it lies."""

    lower_is_better: bool
    low: float = -math.inf
    high: float = math.inf

    def meets(self, value: float, target: float) -> bool:
        return value <= target if self.lower_is_better else value >= target


COST = Criterion(lower_is_better=True, low=0)


class Criteria(NamedTuple):
    """These are the criteria of some runs of one task."""

    metrics: Mapping[str, Criterion]
    """All the runs measure these. The main one is first."""
    personalised: bool = False
    """Whether in any of the runs a client has a model of its own, and is tested with it."""
    private: bool = False
    """Whether all the runs are."""
    backdoored: bool = False
    """Whether any has a backdoor to measure."""

    @classmethod
    def shared_by(cls, tasks: Sequence[Task], runs: Sequence[Settings] = ()) -> "Criteria":
        """The tasks are of one kind, but each may have further metrics of a user's own."""
        first, *others = (
            {name: Criterion(metric.lower_is_better, *metric.bounds) for name, metric in task.all_metrics().items()}
            for task in tasks
        )
        shared = {name: own for name, own in first.items() if all(other.get(name) == own for other in others)}
        return cls(
            metrics=shared,
            personalised=any(run.personal.personalises for run in runs)
            and not any(run.data.test_sites for run in runs),
            private=bool(runs) and all(isinstance(run.privacy, Private) for run in runs),
            backdoored=any(isinstance(run.attack, Backdoor) for run in runs),
        )

    @property
    def main(self) -> str:
        return next(iter(self.metrics))

    @property
    def leading(self) -> str:
        """Runs are ranked by this unless the user says otherwise."""
        return BY_CLIENT + self.main if self.personalised else self.main

    @property
    def directions(self) -> dict[str, str]:
        """These are in the form that `model.json` has them in."""
        return {name: "lower" if criterion.lower_is_better else "higher" for name, criterion in self.metrics.items()}

    @property
    def scores(self) -> dict[str, Criterion]:
        """Each score is under its key in `result.json`."""
        scores = self._on("test") | self._on("val") | self._on("best_test")
        if self.backdoored:
            scores["test_backdoor"] = Criterion(lower_is_better=True, low=0, high=1)
        return scores | {WORST_TENTH + self.main: self.metrics[self.main]}

    @property
    def costs(self) -> tuple[str, ...]:
        return (*COSTS, "epsilon") if self.private else COSTS

    @property
    def objectives(self) -> dict[str, Criterion]:
        """A study may search for these, since none of them sees the test split."""
        return self._on("val") | dict.fromkeys(self.costs, COST)

    def _on(self, split: str) -> dict[str, Criterion]:
        return {f"{split}_{name}": criterion for name, criterion in with_client_forms(self.metrics).items()}
