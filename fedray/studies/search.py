"""Running a study's trials side by side, from wherever an earlier call left off."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import optuna
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import URL
from sqlalchemy.exc import DBAPIError

from fedray.base.errors import InputError, RunError, TrainingFailed, system_error
from fedray.base.terminal import console, progress_bar
from fedray.federation.fitting import fitted
from fedray.reports.wording import value_text
from fedray.runs.driver import Role
from fedray.storage.folder import RunFolder
from fedray.studies import sampling
from fedray.studies.campaign import Campaign
from fedray.studies.pruning import Watcher, median_pruner
from fedray.studies.space import StudyFile
from fedray.tracking.mirror import Status

if TYPE_CHECKING:
    from fedray.runtime.backend import Backend

STUDY_NAME = "fedray"
_DATABASE = "study.db"
_END_STATES: dict[TrialState, Status] = {
    TrialState.COMPLETE: "FINISHED",
    TrialState.PRUNED: "PRUNED",
    TrialState.FAIL: "FAILED",
}


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(before)


@contextlib.contextmanager
def naming_database_errors(output: Path) -> Iterator[None]:
    """Turn a full disk, or a damaged database, into a message that names the file."""
    try:
        yield
    except (DBAPIError, optuna.exceptions.StorageInternalError) as error:
        raise RunError(
            f"Cannot use {output / _DATABASE}: {system_error(error) or error}. "
            "Make room or put back a copy of it, and run the same command again."
        ) from error


class Search:
    def __init__(self, file: StudyFile, campaign: Campaign, quiet: bool) -> None:
        self.file = file
        self.campaign = campaign
        self.quiet = quiet
        self.lock = threading.Condition()
        criteria = campaign.criteria.objectives
        self.study = optuna.create_study(
            storage=URL.create("sqlite", database=str(campaign.output / _DATABASE)).render_as_string(),
            study_name=STUDY_NAME,
            directions=["minimize" if criteria[name].lower_is_better else "maximize" for name in file.objectives],
            pruner=median_pruner(),
            load_if_exists=True,
        )
        self.study.set_metric_names(file.objectives)
        if self.folder(len(self.study.trials), file.all_seeds[0]).exists():
            raise InputError(
                f"output: {campaign.output} has trials that its {_DATABASE} has lost. "
                "Put back a copy of that file, or choose another output."
            )

    def folder(self, number: int, seed: int) -> Path:
        return self.campaign.output / "trials" / f"{number:04}-seed{seed}"

    def run_trials(self) -> None:
        known = self.study.trials
        for trial in known:
            if trial.state.is_finished():
                self._settle(trial)
        # A trial that a kill interrupted goes on from its checkpoint, under its own number. None is a new trial.
        interrupted = [
            optuna.Trial(self.study, trial._trial_id) for trial in known if trial.state == TrialState.RUNNING
        ]
        queue = deque([*interrupted, *[None] * (self.file.trials - len(known))])
        admission = sampling.Admission(self.study, self.lock)
        self._say(f"{len(known) - len(interrupted)} trials done and {len(queue)} to go, into {self.campaign.output}")
        with progress_bar("Tuning", len(queue), hidden=self.quiet) as advance:

            def work(backend: Backend) -> None:
                for trial in self.campaign.taking(queue):
                    with admission.turn() as may_run:
                        if not may_run:
                            return
                        self._run_trial(trial, backend)
                    advance(1)

            self.campaign.fill_pool(work)

    def _settle(self, trial: FrozenTrial) -> None:
        """Give the runs of a trial that has ended their end states in MLflow. Only its last can have been cut short."""
        started = [seed for seed in self.file.all_seeds if self.folder(trial.number, seed).exists()]
        for seed in started:
            status = _END_STATES[trial.state] if seed == started[-1] else "FINISHED"
            self.campaign.settle(self.folder(trial.number, seed), self._role(trial.number, seed), status)

    def _run_trial(self, interrupted: optuna.Trial | None, backend: Backend) -> None:
        with self.lock:
            trial = interrupted or self.study.ask()
            drawn = sampling.draw(trial, self.file)
        values = None
        try:
            values = self._measure(trial, drawn, backend)
        except optuna.TrialPruned:
            state = TrialState.PRUNED
            outcome = "pruned"
        except (TrainingFailed, InputError) as error:
            state = TrialState.FAIL
            outcome = f"failed. {error}"
            trial.set_user_attr("error", str(error))
        else:
            state = TrialState.COMPLETE
            outcome = _pairs(dict(zip(self.file.objectives, values)))
        with self.lock:
            ended = self.study.tell(trial, values, state)
        if interrupted:
            self._settle(ended)
        self._say(f"Trial {trial.number} ({_pairs(drawn)}): {outcome}")

    def _measure(self, trial: optuna.Trial, drawn: dict[str, Any], backend: Backend) -> list[float]:
        """Return each objective's mean over the seeds."""
        results = []
        for seed in self.file.all_seeds:
            result = self._run_seed(trial, drawn, seed, backend)
            if undefined := [name for name in self.file.objectives if result[name] is None]:
                raise TrainingFailed(
                    f"{undefined[0]} is undefined on the selection half, which may have only one class."
                )
            results.append(result)
        return [fmean(result[name] for result in results) for name in self.file.objectives]

    def _run_seed(self, trial: optuna.Trial, drawn: dict[str, Any], seed: int, backend: Backend) -> dict[str, Any]:
        """Return the run's result. Only the first seed's run can be pruned."""
        folder = RunFolder(self.folder(trial.number, seed))
        settings = self.file.settings(str(folder.path), drawn, {"seed": seed})
        role = self._role(trial.number, seed)
        if not self.file.prunes or seed != self.file.all_seeds[0]:
            return self.campaign.run(settings, role, backend).read("result.json")

        with_task = fitted(settings, self.campaign.dataset(settings))  # Only the task knows which way a target lies.
        watcher = Watcher(trial, self.file.objectives[0], with_task, self.lock)
        for record in folder.history():  # A kill may have come between a round and its report.
            watcher(record)
        if watcher.pruned_round is None or not folder.result.exists():
            self.campaign.run(settings, role, backend, watcher)
        if watcher.pruned_round is not None:
            raise optuna.TrialPruned
        return folder.read("result.json")

    def _role(self, number: int, seed: int) -> Role:
        name = f"trial {number}, seed {seed}" if len(self.file.seeds) > 1 else f"trial {number}"
        return Role(name, self.campaign.output, {"trial": number}, test=False)

    def _say(self, line: str) -> None:
        if not self.quiet:
            console().print(line)


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value_text(value)}" for name, value in values.items())
