"""Ending a trial early because it trails the others."""

import threading

import optuna

from fedray.settings.schema import Settings
from fedray.storage.state import Record

STEPS = 10
"""Trials are compared at each tenth of their budget."""
WARM_UP_STEPS = 3
WARM_UP_TRIALS = 5


def median_pruner() -> optuna.pruners.BasePruner:
    return optuna.pruners.MedianPruner(WARM_UP_TRIALS, WARM_UP_STEPS)


class Watcher:
    """A watcher is called with each line of a trial's history, tells Optuna, and returns whether the trial ends there.

    It may be shown a line twice, as it is after a kill, and then gives the same answer.
    """

    def __init__(self, trial: optuna.Trial, objective: str, settings: Settings, lock: threading.Condition) -> None:
        self.trial = trial
        self.objective = objective
        self.settings = settings
        self.lock = lock
        self.reported_step = trial.study.get_trials(deepcopy=False)[trial.number].last_step or 0
        self.judged_step = max(0, self.reported_step - 1)  # A kill may have come between a report and its verdict.
        self.pruned_round: int | None = None

    def __call__(self, record: Record) -> bool:
        if self.pruned_round is not None:
            return record["round"] >= self.pruned_round
        value = record.get(self.objective)
        step = int(self.settings.spent(record) * STEPS + 1e-9)
        if value is None or step <= self.judged_step:
            return False
        with self.lock:
            for passed in range(self.reported_step + 1, step + 1):
                self.trial.report(value, passed)
            self.reported_step = step
            self.judged_step = step
            if not self.settings.is_over(record) and self.trial.should_prune():
                self.pruned_round = record["round"]
        return self.pruned_round is not None
