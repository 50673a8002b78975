"""Optuna studies on one warm pool."""

from __future__ import annotations

import contextlib
import shutil
import threading
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from fedray.base import files
from fedray.base.errors import InputError, RunError, TrainingFailed
from fedray.base.terminal import console, progress_bar, show_pairs
from fedray.settings import loading, yaml_files
from fedray.settings.schema import Settings
from fedray.studies.campaign import Campaign
from fedray.studies.comparing import SEARCHED_MARK
from fedray.studies.space import MAXIMISED, Range, StudyFile

if TYPE_CHECKING:
    import optuna
    import pandas as pd

    from fedray.runs.driver import Role
    from fedray.runs.results import Run
    from fedray.runtime.backend import Backend
    from fedray.storage.state import Record

STUDY_NAME = "fedray"
# Trials are compared at each tenth of their budget, from the third on, once five have finished.
SHARES, WARM_UP_SHARES, WARM_UP_TRIALS = 10, 3, 5
_END_STATES = {"COMPLETE": "FINISHED", "PRUNED": "KILLED", "FAIL": "FAILED"}


@dataclass(frozen=True)
class Tuning:
    folder: Path
    study: optuna.Study
    trials: pd.DataFrame
    """`trials.csv`: a row a trial."""
    best: dict[str, Any]
    """The winner's searched keys. With several objectives the winner is the front's best on the first."""
    winner: Run
    """The winner's run, the only one that is measured on the test split."""


def tune(study: loading.SettingsSource, overrides: Mapping[str, Any] | None = None, *, quiet: bool = False) -> Tuning:
    """Search settings with Optuna, running trials in parallel.

    Args:
        study: A YAML file or a dictionary, with `space` and optionally `base`, `objectives` and `trials`.
        overrides: Keys of the study, or of its `base`, that win over it.
        quiet: Print nothing but warnings.

    Calling it again, perhaps with more `trials`, finishes what is missing.
    """
    file = StudyFile.load(study, overrides)
    corners = [file.settings("", corner, {"seed": seed}) for corner in file.corners() for seed in _seeds(file)]
    if any(settings.evaluate.test for settings in corners):
        raise InputError("base.evaluate.test: only a study's winner is measured on the test split. Remove the key.")
    from fedray.runs.session import shared_session
    from fedray.storage import manifest

    with shared_session() as session, _quiet_optuna():
        campaign = Campaign(file, session, corners)
        space = {key: spec.model_dump(exclude_defaults=True) for key, spec in file.space.items()}
        identity = {
            "base": {"kind": "study", **manifest.binding(file.base), **campaign.fingerprints[0][1]},
            "the search": {"space": space, "objectives": file.objectives, "seeds": _seeds(file)},
        }
        campaign.check_identity(identity)
        campaign.start_pool(file.trials)
        if all(refusals := list(campaign.refusals(corners))):
            raise refusals[0]  # type: ignore[misc]
        with campaign.opened(identity, {**{f"space.{k}": v for k, v in space.items()}, "objectives": file.objectives}):
            search = _Search(file, campaign, quiet)
            search.run_trials()
            return search.conclude()


def _seeds(file: StudyFile) -> list[int]:
    return file.seeds or [file.base.get("seed", 0)]


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[None]:
    import optuna

    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(before)


class _Search:
    def __init__(self, file: StudyFile, campaign: Campaign, quiet: bool) -> None:
        import optuna
        from sqlalchemy import URL

        self.file, self.campaign, self.quiet, self.lock = file, campaign, quiet, threading.RLock()
        self.pruning = file.pruning and len(file.objectives) == 1 and file.objectives[0].startswith("val_")
        self.study = optuna.create_study(
            storage=URL.create("sqlite", database=str(campaign.output / "study.db")).render_as_string(),
            study_name=STUDY_NAME,
            directions=["maximize" if name in MAXIMISED else "minimize" for name in file.objectives],
            pruner=optuna.pruners.MedianPruner(WARM_UP_TRIALS, WARM_UP_SHARES),
            load_if_exists=True,
        )
        self.study.set_metric_names(file.objectives)
        # The sampler's state is not stored, so with its first seed a continued study would draw the same trials again.
        seed = (file.sampler_seed + 7919 * len(self.study.trials)) % 2**32
        self.study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=len(file.objectives) == 1)

    def run_trials(self) -> None:
        import optuna

        known, campaign = self.study.trials, self.campaign
        for trial in known:
            if trial.state.is_finished():
                started = [seed for seed in _seeds(self.file) if self._folder(trial.number, seed).exists()]
                for seed in started:
                    status = _END_STATES[trial.state.name] if seed == started[-1] else "FINISHED"
                    campaign.settle(self._folder(trial.number, seed), self._role(trial.number, seed), status)
        # A trial that a kill interrupted goes on from its checkpoint, under its own number.
        interrupted = [optuna.Trial(self.study, t._trial_id) for t in known if t.state.name == "RUNNING"]
        queue = deque([*interrupted, *[None] * (self.file.trials - len(known))])
        self._say(f"{len(known) - len(interrupted)} trials done and {len(queue)} to go, into {campaign.output}")
        with progress_bar("Tuning", len(queue), hidden=self.quiet) as advance:

            def work(backend: Backend) -> None:
                for trial in campaign.taking(queue):
                    self._run_trial(trial, backend)
                    advance(1)

            campaign.fill_pool(work)

    def _run_trial(self, interrupted: optuna.Trial | None, backend: Backend) -> None:
        from optuna.trial import TrialState

        from fedray.reports.study import cell_text

        with self.lock:
            trial = interrupted or self.study.ask()
            drawn = self.file.draw(lambda key, spec, whole: _suggest(trial, key, spec, whole))
        results, state, values = list[dict[str, Any]](), TrialState.COMPLETE, None
        try:
            for seed in _seeds(self.file):
                settings = self.file.settings(str(self._folder(trial.number, seed)), drawn, {"seed": seed})
                watch = _Watch(self, trial, settings) if self.pruning and not results else None
                results.append(
                    self.campaign.run(settings, self._role(trial.number, seed), backend, watch).read("result.json")
                )
                if not settings.is_over({**results[-1], "round": results[-1]["rounds"]}):
                    state = TrialState.PRUNED
                    break
                if undefined := [name for name in self.file.objectives if results[-1][name] is None]:
                    raise TrainingFailed(f"{undefined[0]} is undefined: the selection half has only one class.")
            else:
                values = [fmean(result[name] for result in results) for name in self.file.objectives]
            outcome = ", ".join(f"{n} {cell_text(v)}" for n, v in zip(self.file.objectives, values or ())) or "pruned"
        except (TrainingFailed, InputError) as error:
            state, outcome = TrialState.FAIL, f"failed. {error}"
            trial.set_user_attr("error", str(error))
        with self.lock:
            self.study.tell(trial, values, state)
        self._say(f"Trial {trial.number} ({', '.join(f'{k} {cell_text(v)}' for k, v in drawn.items())}): {outcome}")

    def conclude(self) -> Tuning:
        import pandas as pd

        from fedray.reports.study import cell_text, write_study
        from fedray.reports.tables import as_csv
        from fedray.runs.results import Run

        file, output, front = self.file, self.campaign.output, self.study.best_trials
        rows = [
            {"number": t.number, "state": t.state.name, **t.params, **t.user_attrs}
            | dict(zip(file.objectives, t.values if t.state.name == "COMPLETE" else ()))
            for t in self.study.trials
        ]
        trials = pd.DataFrame(
            rows, columns=list(dict.fromkeys(["number", "state", *file.space, *file.objectives, "error"]))
        )
        if len(file.objectives) > 1:
            trials.insert(len(trials.columns) - 1, "pareto", trials["number"].isin([trial.number for trial in front]))
        files.write(output / "trials.csv", as_csv(trials))
        if not front:
            raise RunError(f"No trial finished. The last said: {trials['error'].iloc[-1]}")
        sign = -1 if file.objectives[0] in MAXIMISED else 1
        best = min(front, key=lambda trial: (sign * trial.values[0], trial.number))
        winner = self._test_winner(best.number)
        config: dict[str, Any] = {**yaml_files.read(winner / "config.yaml"), "output": None}
        config["tracking"] |= self.campaign.first.tracking.model_dump(include={"report", "model"})
        header = f"# Trial {best.number}, the winner of its study.\n{SEARCHED_MARK}{', '.join(best.params)}\n"
        files.write(output / "best.yaml", header + yaml_files.dumps(config))
        self.campaign.session.mirror.flush()
        run = Run(winner)
        scores = {**best.params, **dict(zip(file.objectives, best.values)), "test_accuracy": run["test_accuracy"]}
        headlines = {"winner": f"trial {best.number}", **{key: cell_text(value) for key, value in scores.items()}}
        write_study(output, self.study, trials, file.space, headlines)
        if not self.quiet:
            show_pairs({**headlines, "settings": str(output / "best.yaml"), "report": str(output / "report.html")})
        return Tuning(output, self.study, trials, best.params, run)

    def _test_winner(self, number: int) -> Path:
        """A copy of the winning trial's folder, finished as a full run: nothing is trained again."""
        from fedray.runs.driver import Role

        output = self.campaign.output
        path, role = output / f"winner-{number}", Role(f"winner: trial {number}", output, {"trial": number})
        if (path / "report.html").exists():
            self.campaign.settle(path, role, "FINISHED")
            return path
        source, left_out = self._folder(number, _seeds(self.file)[0]), ("mlflow.json", "report.html", ".*")
        shutil.copytree(source, path, ignore=shutil.ignore_patterns(*left_out), dirs_exist_ok=True)
        params = self.study.trials[number].params
        full = {"seed": _seeds(self.file)[0], "tracking.report": True, "tracking.model": True}
        self.campaign.run(self.file.settings(path.name, params, full), role, self.campaign.backends[0])
        return path

    def _folder(self, number: int, seed: int) -> Path:
        return self.campaign.output / "trials" / f"{number:04}-seed{seed}"

    def _role(self, number: int, seed: int) -> Role:
        from fedray.runs.driver import Role

        name = f"trial {number}" + (f", seed {seed}" if len(self.file.seeds) > 1 else "")
        return Role(name, self.campaign.output, {"trial": number}, test=False)

    def _say(self, line: str) -> None:
        if not self.quiet:
            console().print(line)


class _Watch:
    """Tells Optuna how a trial stands at each share of its budget, and whether that ends it."""

    def __init__(self, search: _Search, trial: optuna.Trial, settings: Settings) -> None:
        self.search, self.trial, self.settings = search, trial, settings
        self.reported = search.study.get_trials(deepcopy=False)[trial.number].last_step or 0

    def __call__(self, record: Record) -> bool:
        value, share = record.get(self.search.file.objectives[0]), int(self.settings.spent(record) * SHARES + 1e-9)
        if value is None or share <= self.reported:
            return False
        with self.search.lock:
            for step in range(self.reported + 1, share + 1):
                self.trial.report(value, step)
            self.reported = share
            return self.trial.should_prune()


def _suggest(trial: optuna.Trial, key: str, spec: Range, whole: bool) -> Any:
    if spec.choices is not None:
        return trial.suggest_categorical(key, spec.choices)
    assert spec.low is not None and spec.high is not None
    if whole:
        return trial.suggest_int(key, int(spec.low), int(spec.high), step=int(spec.step or 1), log=spec.log)
    return trial.suggest_float(key, spec.low, spec.high, step=spec.step, log=spec.log)
