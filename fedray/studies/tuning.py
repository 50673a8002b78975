"""A study searches settings with Optuna on one warm pool, and then measures its winner on the test split."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedray.base import files
from fedray.base.errors import InputError, RunError
from fedray.base.terminal import console, show_pairs, warn
from fedray.reports import verdicts
from fedray.reports.wording import conditions, counted, without_folders
from fedray.runs.results import Run
from fedray.settings import loading, trees, yaml_files
from fedray.studies.campaign import Campaign
from fedray.studies.comparison_file import SEARCHED_MARK
from fedray.studies.headlines import write_headlines
from fedray.studies.space import StudyFile

if TYPE_CHECKING:
    import optuna
    import pandas as pd

    from fedray.reports.study import StudyFindings
    from fedray.studies.search import Search


@dataclass(frozen=True)
class Tuning:
    folder: Path
    study: optuna.Study
    trials: pd.DataFrame
    """This is `trials.csv`, with a row for each trial."""
    best: dict[str, Any]
    """These are the winner's searched keys. With several objectives, the winner is the front's best on the first."""
    winner: Run
    """The winner's run is the only one that is measured on the test split."""


def tune(study: loading.SettingsSource, overrides: Mapping[str, Any] | None = None, *, quiet: bool = False) -> Tuning:
    """Search settings with Optuna, running trials in parallel.

    Args:
        study: A YAML file or a dictionary, with `space` and optionally `base`, `objectives` and `trials`.
        overrides: Keys of the study, or of its `base`, that win over it.
        quiet: Print nothing but warnings.

    Calling it again, perhaps with more `trials`, finishes what is missing.
    """
    file = StudyFile.load(study, overrides)
    draws = [(corner, seed) for corner in file.corners() for seed in file.all_seeds]
    corners = [file.settings("", corner, {"seed": seed}) for corner, seed in draws]
    names = [f"a trial with {without_folders(corner)}" for corner, _ in draws]
    if any(settings.evaluate.test for settings in corners):
        raise InputError("base.evaluate.test: only a study's winner is measured on the test split. Remove the key.")
    from fedray.reports.study import answer
    from fedray.runs.session import shared_session
    from fedray.storage import manifest
    from fedray.studies.search import Search, naming_database_errors, quiet_optuna

    with shared_session() as session, quiet_optuna():
        campaign = Campaign(file.model_copy(update={"parallel": file.trials_at_once}), session, corners, names)
        file = file.fitted(campaign.criteria)
        space = {key: spec.model_dump(exclude_defaults=True) for key, spec in file.space.items()}
        _, fingerprints = campaign.fingerprints[0]
        identity = {
            "base": {"kind": "study", **manifest.binding(file.base), **fingerprints},
            "the search": {"space": space, "objectives": file.objectives, "seeds": file.all_seeds},
        }
        campaign.check_identity(identity)
        campaign.start_pool(file.trials)
        refusals = [refusal for refusal in campaign.refusals(corners) if refusal]
        if len(refusals) == len(corners):
            raise refusals[0]

        params = {**{f"space.{key}": spec for key, spec in space.items()}, "objectives": file.objectives}
        with campaign.opened(identity, params) as description, naming_database_errors(campaign.output):
            search = Search(file, campaign, quiet)
            search.run_trials()
            findings = _conclude(search)
            description += answer(findings)
    if not quiet:
        _show(findings, campaign.output)
    winner = Run(_winner_folder(search, findings.winner))
    return Tuning(campaign.output, search.study, findings.table, findings.winner.params, winner)


def _conclude(search: Search) -> StudyFindings:
    """Measure the winner on the test split, and write every table, figure and page."""
    from fedray.reports.study import StudyFindings, write_study
    from fedray.reports.tables import as_csv

    output = search.campaign.output
    front = search.study.best_trials
    table = _trials_table(search, front)
    files.write(output / "trials.csv", as_csv(table))
    if not front:
        raise RunError(f"No trial finished. The last said: {table['error'].iloc[-1]}")
    sign = 1 if search.campaign.criteria.objectives[search.file.objectives[0]].lower_is_better else -1
    best = min(front, key=lambda trial: (sign * trial.values[0], trial.number))

    path = _test_winner(search, best)
    _write_best_settings(search, best, path)
    search.campaign.session.mirror.flush()
    findings = StudyFindings(search.study, table, best, _outcome(search, path), _conditions(search))
    write_headlines(output, _headlines(findings))
    write_study(output, findings)
    return findings


def _trials_table(search: Search, front: list[optuna.trial.FrozenTrial]) -> pd.DataFrame:
    import pandas as pd
    from optuna.trial import TrialState

    objectives = search.file.objectives
    on_front = {trial.number for trial in front}
    rows = []
    for trial in search.study.trials:
        row = {"number": trial.number, "state": trial.state.name, "pareto": trial.number in on_front}
        if trial.state == TrialState.COMPLETE:
            row |= zip(objectives, trial.values)
        rows.append({**trial.params, **trial.user_attrs, **row})
    columns = ["number", "state", *search.file.space, *objectives]
    if len(objectives) > 1:
        columns.append("pareto")
    return pd.DataFrame(rows, columns=list(dict.fromkeys([*columns, "error"])))


def _winner_folder(search: Search, best: optuna.trial.FrozenTrial) -> Path:
    return search.campaign.output / f"winner-{best.number}"


def _test_winner(search: Search, best: optuna.trial.FrozenTrial) -> Path:
    """Copy the winning trial's folder, and finish the copy as a full run. Nothing is trained again."""
    from fedray.runs.driver import Role

    campaign = search.campaign
    path = _winner_folder(search, best)
    role = Role(f"winner: trial {best.number}", campaign.output, {"trial": best.number})
    if (path / "report.html").exists() and (path / "result.json").exists():
        campaign.settle(path, role, "FINISHED")
        return path
    seed = search.file.all_seeds[0]
    left_out = shutil.ignore_patterns("mlflow.json", "report.html", ".*")
    shutil.copytree(search.folder(best.number, seed), path, ignore=left_out, dirs_exist_ok=True)
    in_full = {"seed": seed, "tracking.report": True, "tracking.model": True}
    campaign.run(search.file.settings(path.name, best.params, in_full), role, campaign.backends[0])
    return path


def _write_best_settings(search: Search, best: optuna.trial.FrozenTrial, winner: Path) -> None:
    config: dict[str, Any] = {**yaml_files.read(winner / "config.yaml"), "output": None}
    config["tracking"] |= search.campaign.first.tracking.model_dump(include={"report", "model"})
    header = f"# Trial {best.number}, the winner of its study.\n{SEARCHED_MARK}{', '.join(best.params)}\n"
    files.write(search.campaign.output / "best.yaml", header + yaml_files.dumps(config))


def _outcome(search: Search, winner: Path) -> verdicts.Outcome:
    criteria = search.campaign.criteria
    metrics = [name.removeprefix("val_") for name in search.file.objectives if name.startswith("val_")]
    return verdicts.Outcome(Run(winner), criteria.directions, chosen=metrics[0] if metrics else criteria.main)


def _conditions(search: Search) -> str:
    """Describe the trials by their own `config.yaml`, since the data or the budget may be among the searched keys."""
    seeds = search.file.all_seeds
    paths = [search.folder(trial.number, seeds[0]) / "config.yaml" for trial in search.study.trials]
    configs = [trees.flatten(yaml_files.read(path)) for path in paths if path.exists()]
    return f"{conditions(configs)} Search: {counted(len(paths), 'trial')}, of {counted(len(seeds), 'seed')} each."


def _headlines(findings: StudyFindings) -> list[tuple[str, float | None]]:
    numbers: list[tuple[str, float | None]] = [("winner_trial", findings.winner.number)]
    numbers += zip(findings.objectives, findings.winner.values)
    numbers += [(name, value) for name, value in findings.outcome.result.items() if name.startswith("test_")]
    numbers += [(f"trials_{state.name.lower()}", len(trials)) for state, trials in findings.trials.items()]
    return numbers


def _show(findings: StudyFindings, output: Path) -> None:
    from fedray.reports.study import answer

    for text in answer(findings):
        console().print(text)
    for text in verdicts.warnings(findings.outcome):
        warn(text)
    show_pairs({"settings": str(output / "best.yaml"), "report": str(output / "report.html")})
