"""The page of a study."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.ticker import EngFormatter, MaxNLocator
from optuna import Study
from optuna.distributions import CategoricalDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from fedray.reports import verdicts
from fedray.reports.drawing import BLUE, GREY, PALE_GREY, RED, metric_label, short, use_log_scale
from fedray.reports.importance import Importance, final_value, importance
from fedray.reports.page import PAPER_INCHES, Page
from fedray.reports.wording import capitalised, counted, listing, metric_name, score_text, value_text

_KEYS_IN_A_ROW = 3
_TRIALS_LISTED = 100
_STATE_NAMES = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


@dataclass(frozen=True)
class StudyFindings:
    study: Study
    table: pd.DataFrame
    """These are the rows of `trials.csv`."""
    winner: FrozenTrial
    outcome: verdicts.Outcome
    """This is how the winner's run ended."""
    conditions: str
    """This names the data set and the budget."""

    @cached_property
    def objectives(self) -> list[str]:
        return self.study.metric_names or []

    @cached_property
    def trials(self) -> dict[TrialState, list[FrozenTrial]]:
        return {state: self.study.get_trials(states=[state]) for state in _STATE_NAMES}

    @cached_property
    def keys(self) -> list[str]:
        """These are the searched keys that some trial has."""
        drawn = {key for trials in self.trials.values() for trial in trials for key in trial.params}
        return [key for key in self.table.columns if key in drawn]

    @cached_property
    def importances(self) -> dict[str, Importance]:
        return {
            name: importance(self.study, number, is_cost=not name.startswith("val_"))
            for number, name in enumerate(self.objectives)
        }

    @property
    def maximises(self) -> bool:
        return self.study.directions[0] == StudyDirection.MAXIMIZE


def answer(findings: StudyFindings) -> list[str]:
    """Say which trial wins, which key matters, and on how many trials that rests."""
    winner = findings.winner
    settings = listing([f"{key} = {value_text(value)}" for key, value in winner.params.items()])
    scores = [f"{metric_name(name)} {value_text(value)}" for name, value in zip(findings.objectives, winner.values)]
    scores += [f"{name} {text}" for name, text in _test_scores(findings).items()]
    texts = [f"Trial {winner.number} wins, with {settings or 'the base settings'}. It reaches {listing(scores)}."]
    equals = [trial for trial in findings.trials[TrialState.COMPLETE] if trial.values == winner.values]
    if tied := [str(trial.number) for trial in equals if trial.number != winner.number]:
        texts[0] += f" It ties with {'trial' if len(tied) == 1 else 'trials'} {listing(tied)}, and wins as the first."
    if len(findings.objectives) > 1:
        front = counted(len(findings.study.best_trials), "trial")
        texts[0] += f" The Pareto front has {front}, and this is its best in {metric_name(findings.objectives[0])}."
    texts += [_which_key_matters(findings, objective) for objective in findings.objectives]
    return texts


def _test_scores(findings: StudyFindings) -> dict[str, str]:
    """Give the winner's test score for each objective that was measured on validation, and for the main metric."""
    keys = [name.replace("val_", "test_", 1) for name in findings.objectives if name.startswith("val_")]
    outcome = findings.outcome
    return {metric_name(key): score_text(outcome.result[key]) for key in [*keys, f"test_{outcome.main}"]}


def _which_key_matters(findings: StudyFindings, objective: str) -> str:
    found = findings.importances[objective]
    name = metric_name(objective)
    states = [f"{len(trials):,} {_STATE_NAMES[state]}" for state, trials in findings.trials.items() if trials]
    basis = counted(len(findings.table), "trial")
    if found.trials < len(findings.table):
        basis = f"{found.trials:,} of the {basis}"
    if len(states) > 1:
        basis += f" ({listing(states)})"
    if not found.shares:
        return f"There are too few trials to say which key matters for {name}: in {basis}, none clearly does."
    first, *others = found.shares
    text = f"{first} matters most for {name}: it explains {found.shares[first]:.0%} of the differences between trials."
    if others:
        text += f" After it: {listing([f'{key} ({found.shares[key]:.0%})' for key in others])}."
    if rest := [key for key in findings.keys if key not in found.shares]:
        text += f" No clear effect shows for {listing(rest, 'or')}."
    return f"{text} This rests on {basis}."


def write_study(folder: Path, findings: StudyFindings) -> None:
    headlines = {"winner": f"trial {findings.winner.number}"}
    for name, value in zip(findings.objectives, findings.winner.values):
        headlines[metric_name(name)] = value_text(value)
    headlines |= _test_scores(findings)
    for state, trials in findings.trials.items():
        if trials:
            headlines[f"{_STATE_NAMES[state]} trials"] = f"{len(trials):,}"
    title = f"Study {folder.name}"
    page = Page(folder / "report.html", title, findings.conditions, headlines, ("svg", "pdf"), PAPER_INCHES)
    for text in answer(findings):
        page.say(text)
    for text in verdicts.warnings(findings.outcome):
        page.warn(f"In the winner's run, winner-{findings.winner.number}: {text}")

    _add_history(page, findings)
    _add_importances(page, findings)
    _add_effects(page, findings)
    if len(findings.objectives) > 1:
        _add_pareto_front(page, findings)
    ranked = findings.table.sort_values(findings.objectives[0], ascending=not findings.maximises, kind="stable")
    shown = ranked.head(_TRIALS_LISTED).dropna(axis="columns", how="all")
    rows = shown.astype(object).map(value_text).to_numpy().tolist()
    caption = f"trials.csv has all {len(ranked):,}." if len(shown) < len(ranked) else ""
    page.table("Trials, best first", list(shown.columns), rows, caption)
    page.write()


def _add_history(page: Page, findings: StudyFindings) -> None:
    complete = findings.trials[TrialState.COMPLETE]
    pruned = [trial for trial in findings.trials[TrialState.PRUNED] if trial.last_step is not None]
    numbers = [trial.number for trial in complete]
    values = pd.Series([trial.values[0] for trial in complete])
    with page.figure("history", "History", height=2.6) as (ax,):
        ax.plot(numbers, values, "o", markersize=4, label="complete")
        if pruned:
            points = [(trial.number, trial.intermediate_values[trial.last_step or 0]) for trial in pruned]
            ax.plot(*zip(*points), "x", color=GREY, label="pruned, at its last value")
        best = values.cummax() if findings.maximises else values.cummin()
        last_number = findings.table["number"].max()
        ax.step([*numbers, last_number], [*best, best.iloc[-1]], where="post", color=RED, label="best so far")
        ax.set(xlabel="trial", ylabel=metric_label(findings.objectives[0]))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        ax.figure.legend(loc="outside upper right", ncols=3)


def _add_importances(page: Page, findings: StudyFindings) -> None:
    """An objective for which the trials are too few gets no bars, since their order would be chance."""
    known = {objective: found for objective, found in findings.importances.items() if found.shares}
    if not known:
        return
    caption = "A bar is the share of the differences between trials that can be predicted only with that key."
    height = 0.8 + 0.25 * len(findings.keys)
    # The rows are in the order of the first objective that has an answer.
    keys = list(dict.fromkeys([*next(iter(known.values())).shares, *findings.keys]))
    with page.figure("importance", "Which keys matter", caption, len(known), height, sharey=True) as axes:
        for ax, (objective, found) in zip(axes, known.items()):
            shares = [found.shares.get(key, 0) for key in keys]
            bars = ax.barh(range(len(keys)), shares, tick_label=[short(key) for key in keys])
            ax.bar_label(bars, [f"{share:.0%}" if share else "no clear effect" for share in shares], padding=3)
            ax.set(title=f"{metric_name(objective)}\n{found.trials} trials", xlim=(0, 1.25), xticks=[])
            ax.spines["bottom"].set_visible(False)
        axes[0].invert_yaxis()


def _add_effects(page: Page, findings: StudyFindings) -> None:
    name = metric_name(findings.objectives[0])
    caption = ""
    if findings.trials[TrialState.PRUNED]:
        caption = "A cross is a pruned trial, at the place that it had among the complete ones when it was pruned."
    for number, start in enumerate(range(0, len(findings.keys), _KEYS_IN_A_ROW), 1):
        keys = findings.keys[start : start + _KEYS_IN_A_ROW]
        file_name = "settings" if number == 1 else f"settings-{number}"
        heading = f"{capitalised(name)} against {listing(keys)}"
        with page.figure(file_name, heading, caption, len(keys), 2.4, sharey=True) as axes:
            for ax, key in zip(axes, keys):
                _draw_effect(ax, findings, key)
            axes[0].set_ylabel(metric_label(findings.objectives[0]))


def _draw_effect(ax: Any, findings: StudyFindings, key: str) -> None:
    complete = findings.trials[TrialState.COMPLETE]
    having = {state: [trial for trial in trials if key in trial.params] for state, trials in findings.trials.items()}
    distribution = next(trial for trials in having.values() for trial in trials).distributions[key]
    for state, marker, colour in ((TrialState.COMPLETE, "o", BLUE), (TrialState.PRUNED, "x", GREY)):
        places = [distribution.to_internal_repr(trial.params[key]) for trial in having[state]]
        ax.plot(places, [final_value(trial, complete) for trial in having[state]], marker, color=colour, markersize=4)
    ax.set_xlabel(short(key, 30))
    if isinstance(distribution, CategoricalDistribution):
        _label_choices(ax, distribution.choices)
    elif getattr(distribution, "log", False):
        use_log_scale(ax.xaxis)
    else:
        is_whole = isinstance(getattr(distribution, "step", None), int)
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=is_whole, min_n_ticks=1))


def _label_choices(ax: Any, choices: Sequence[Any]) -> None:
    labels = [short(Path(value_text(choice) or "none").name, 14) for choice in choices]
    ax.set_xticks(range(len(labels)), labels, rotation=45 if sum(map(len, labels)) > 20 else 0)
    ax.set_xlim(-0.5, len(labels) - 0.5)


def _add_pareto_front(page: Page, findings: StudyFindings) -> None:
    main, *others = findings.objectives
    complete = findings.table[findings.table["state"] == "COMPLETE"]
    front = complete[complete["pareto"]]
    caption = f"No other trial beats a numbered one on all of {listing(list(map(metric_name, findings.objectives)))}."
    with page.figure("pareto", "Pareto front", caption, len(others), 3.0, sharey=True) as axes:
        for ax, other in zip(axes, others):
            ax.plot(complete[other], complete[main], "o", color=PALE_GREY, markersize=4)
            ax.plot(front[other], front[main], "o", color=RED, markersize=4)
            for number, x, y in zip(front["number"], front[other], front[main]):
                ax.annotate(str(number), (x, y), xytext=(4, 4), textcoords="offset points", fontsize="small")
            ax.set_xlabel(metric_name(other))
            ax.locator_params(axis="x", nbins=4)
            if complete[other].max() > 10 * complete[other].min() > 0:
                use_log_scale(ax.xaxis)
            if other.startswith("bytes"):
                ax.xaxis.set_major_formatter(EngFormatter("B"))
        axes[0].set_ylabel(metric_label(main))
