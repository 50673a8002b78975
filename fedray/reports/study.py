"""The page of a study."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import optuna
import pandas as pd
from matplotlib.ticker import EngFormatter, MaxNLocator

from fedray.reports.page import COLOURS, Page, plain_log, short


def cell_text(value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return "" if pd.isna(value) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def write_study(
    output: Path, study: optuna.Study, trials: pd.DataFrame, space: dict[str, Any], headlines: dict[str, str]
) -> None:
    objectives = study.metric_names or []
    main, complete = objectives[0], trials[trials["state"] == "COMPLETE"]
    rising = study.directions[0] == optuna.study.StudyDirection.MAXIMIZE
    states = {f"{state.lower()} trials": str(count) for state, count in trials["state"].value_counts().items()}
    page = Page(output / "report.html", f"Study {output.name}", headlines | states, ("svg", "pdf"))

    with page.figure("history", "History and importances", columns=2, width_ratios=(2, 1)) as (ax, bars):
        ax.plot(complete["number"], complete[main], "o", label="complete")
        pruned = [
            (t.number, t.intermediate_values[t.last_step])
            for t in study.trials
            if t.state.name == "PRUNED" and t.last_step
        ]
        if pruned:
            ax.plot(*zip(*pruned), "x", color=COLOURS[-1], label="pruned, at its last value")
        best = complete[main].cummax() if rising else complete[main].cummin()
        ax.step(complete["number"], best, where="post", color=COLOURS[1], label="best so far")
        ax.set(xlabel="trial", ylabel=main)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.legend()
        shares = _importances(study, rising)
        bars.barh([short(key) for key in shares], list(shares.values()))
        bars.set(xlabel=f"importance for {main}" if shares else "too few trials for importances", xlim=(0, 1))
        bars.invert_yaxis()

    keys = list(space)[:6]
    with page.figure("settings", f"{main} against each searched key", columns=len(keys), sharey=True) as axes:
        for ax, key in zip(axes, keys):
            tried = complete.dropna(subset=key)
            ax.plot(
                tried[key].map(lambda value: short(str(value), 14)) if space[key].choices else tried[key],
                tried[main],
                "o",
            )
            ax.set_xlabel(key)
            if space[key].log:
                ax.set_xscale("log")
                plain_log(ax.xaxis)
        axes[0].set_ylabel(main)

    if len(objectives) > 1:
        caption = f"No other trial beats a numbered one on all of {', '.join(objectives)}."
        with page.figure("pareto", "Pareto front", caption, len(objectives) - 1, 3.8, sharey=True) as axes:
            front = complete[complete["pareto"]]
            for ax, other in zip(axes, objectives[1:]):
                ax.plot(complete[other], complete[main], "o", color="#C4C9D1")
                ax.plot(front[other], front[main], "o", color=COLOURS[1])
                for number, x, y in zip(front["number"], front[other], front[main]):
                    ax.annotate(str(number), (x, y), xytext=(4, 4), textcoords="offset points", fontsize=8)
                ax.set_xlabel(other)
                if complete[other].max() > 10 * complete[other].min() > 0:
                    ax.set_xscale("log")
                    plain_log(ax.xaxis)
                if other.startswith("bytes"):
                    ax.xaxis.set_major_formatter(EngFormatter("B"))
            axes[0].set_ylabel(main)

    ranked = trials.sort_values(main, ascending=not rising, kind="stable").head(100)
    page.table("Trials, best first", list(ranked.columns), ranked.astype(object).map(cell_text).to_numpy().tolist())
    page.write()


def _importances(study: optuna.Study, rising: bool) -> dict[str, float]:
    if len(study.get_trials(states=[optuna.trial.TrialState.COMPLETE])) < 4:
        return {}
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
        return optuna.importance.get_param_importances(
            study, evaluator=evaluator, target=lambda trial: trial.values[0] * (-1 if rising else 1)
        )
