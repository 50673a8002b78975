"""The page and the tables of a comparison."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedray.base import files
from fedray.base.terminal import byte_size
from fedray.reports import tables
from fedray.reports.page import COLOURS, Page, plain_log, short
from fedray.reports.run import cost_axes
from fedray.reports.statistics import interval
from fedray.storage.folder import RunFolder

_COLUMNS = {
    "rounds_to_target": "rounds to target",
    "sim_seconds_to_target": "sim. s to target",
    "bytes_to_target": "bytes to target",
    "bytes_up": "uploaded",
}


def cells(frame: pd.DataFrame, grid: Sequence[str]) -> list[tuple[dict[str, Any], pd.DataFrame]]:
    """The rows of each cell of the grid, in the plan's order."""
    if not grid:
        return [({}, frame)]
    return [(dict(zip(grid, values)), rows) for values, rows in frame.groupby(list(grid), sort=False, dropna=False)]


def summary_table(summary: pd.DataFrame, grid: Sequence[str], metric: str) -> tuple[list[str], list[list[str]]]:
    """A row for each method and cell: the main metric with its interval and test, then others, then costs."""
    others = [name for name in ("test_accuracy", "test_balanced_accuracy", "test_auc") if name != metric]
    labels = [name.replace("_", " ") for name in (metric, *others)]
    header = [*grid, "method", "n", labels[0], "95% CI", "p (Holm)", *labels[1:], *_COLUMNS.values()]
    rows = []
    for cell, found in cells(summary, grid):
        for method, own in found.groupby("method", sort=False):
            stats = own.set_index("metric")
            main = stats.loc[metric]
            count = f"{main['n']}" + (f" ({main['failed']} failed)" if main["failed"] else "")
            bounds = "" if pd.isna(main["ci_low"]) else f"{main['ci_low']:.3f} to {main['ci_high']:.3f}"
            test = "" if pd.isna(main["p_holm"]) else f"{main['p_holm']:.3f}"
            scores = [_mean_and_spread(stats.loc[name]) for name in (metric, *others)]
            costs = [_cost(name, stats.loc[name]) for name in _COLUMNS]
            rows.append([*map(str, cell.values()), str(method), count, scores[0], bounds, test, *scores[1:], *costs])
    return header, rows


def _mean_and_spread(row: pd.Series) -> str:
    return "n/a" if not row["n"] else f"{row['mean']:.3f}" + ("" if pd.isna(row["std"]) else f" ± {row['std']:.3f}")


def _cost(name: str, row: pd.Series) -> str:
    if not row["n"]:
        return "not reached" if row["missing"] else "n/a"
    text = byte_size(row["mean"]) if "bytes" in name else f"{row['mean']:,.1f}"
    return text + (f" ({row['n']} of {row['n'] + row['missing']})" if row["missing"] else "")


def write_comparison(
    output: Path, runs: pd.DataFrame, summary: pd.DataFrame, grid: list[str], metric: str, baseline: str
) -> None:
    header, rows = summary_table(summary, grid, metric)
    targets = ", ".join(f"{target:.3f}" for target in runs["target"].dropna().unique())
    scores_note = f"Mean ± standard deviation over seeds. p: paired Wilcoxon test against {baseline}, Holm-corrected."
    costs_note = (
        f"The target is a validation accuracy of {targets or 'n/a'}{', cell by cell' * bool(grid)}; "
        "(k of n) marks a mean over only the k runs that reached it."
    )
    files.write(
        output / "summary.md",
        tables.as_markdown(header, rows) + "\n" + tables.markdown_text(f"{scores_note} {costs_note}") + "\n",
    )
    files.write(output / "summary.tex", tables.as_latex(header, rows))
    done, methods = runs[runs["status"] == "finished"], list(runs["method"].unique())
    counts = {
        "methods": len(methods),
        "seeds": runs["seed"].nunique(),
        "runs": len(runs),
        "failed": len(runs) - len(done),
    }
    page = Page(
        output / "report.html", f"Comparison {output.name}", {k: str(v) for k, v in counts.items()}, ("svg", "pdf")
    )
    costs = len(header) - len(_COLUMNS)
    page.table("Results", header[:costs], [row[:costs] for row in rows], scores_note)
    labels = len(grid) + 1
    page.table("Costs", header[:labels] + header[costs:], [row[:labels] + row[costs:] for row in rows], costs_note)
    if len(done) < len(runs):
        failed = runs.loc[runs["status"] != "finished", ["method", *grid, "seed", "error"]]
        page.table("Failed runs", list(failed.columns), failed.map(str).to_numpy().tolist())
    _final(page, summary[summary["metric"] == metric], grid, methods, metric)
    curve = metric.removeprefix("best_").replace("test_", "val_") if "test_" in metric else "val_accuracy"
    for number, (cell, found) in enumerate(cells(done, grid), 1):
        where = ", ".join(f"{key} = {value}" for key, value in cell.items())
        note = "The mean over seeds with its 95% interval, over the span that every seed covers."
        with page.figure(f"curves-{number}", f"Curves{': ' * bool(where)}{where}", note, 3, 3.5, sharey=True) as axes:
            for ax, cost in zip(axes, cost_axes(axes)):
                for method, own in found.groupby("method", sort=False):
                    histories = [RunFolder(output / folder).history() for folder in own["folder"]]
                    _band(ax, histories, cost, curve, _style(methods.index(method)))
            axes[0].set_ylabel(curve.replace("_", " "))
            low, high = axes[0].get_ylim()
            axes[0].set_ylim(max(low, 0), high if "loss" in curve else min(high, 1))
            uploads = found.groupby("method")["bytes_up"].mean()
            if uploads.max() > 8 * uploads.min():
                axes[2].set_xscale("log")
                plain_log(axes[2].xaxis)
                axes[2].xaxis.set_major_formatter(lambda value, _: byte_size(value))
            _legend(axes[0], methods)
    page.write()


def _style(number: int) -> dict[str, str]:
    return {"color": COLOURS[number % len(COLOURS)], "linestyle": ("-", "--", ":")[number // len(COLOURS) % 3]}


def _legend(ax: Any, methods: list[str]) -> None:
    lines = [ax.plot([], [], **_style(number))[0] for number in range(len(methods))]
    ax.figure.legend(
        lines, [" " + short(name, 32) for name in methods], loc="outside upper center", ncols=min(5, len(methods))
    )


def _band(ax: Any, histories: list[list[dict[str, Any]]], cost: str, metric: str, style: dict[str, str]) -> None:
    curves = [np.array([(r[cost], r[metric]) for r in history if r.get(metric) is not None]) for history in histories]
    if not all(map(len, curves)):
        return
    first, last = max(curve[0, 0] for curve in curves), min(curve[-1, 0] for curve in curves)
    if first > last or max(map(len, curves)) == 1:
        ax.plot(*np.mean([curve[-1] for curve in curves], axis=0), "o", **style)
        return
    x = np.linspace(first, last, min(200, max(map(len, curves))))
    values = np.array([np.interp(x, *curve.T) for curve in curves])
    ax.plot(x, values.mean(axis=0), **style)
    if len(values) > 1:
        ax.fill_between(x, *interval(values), color=style["color"], alpha=0.13, linewidth=0)


def _final(page: Page, summary: pd.DataFrame, grid: list[str], methods: list[str], metric: str) -> None:
    """The main metric against the first numeric key of the grid, such as α; without one, a point a method."""
    across = next(
        (key for key in grid if pd.api.types.is_numeric_dtype(summary[key]) and summary[key].nunique() > 1), None
    )
    panels, label = cells(summary, [key for key in grid if key != across]), metric.replace("_", " ")
    heading, height = (
        label.capitalize() + (f" against {across}" if across else ""),
        3.6 if across else 1.2 + 0.3 * len(methods),
    )
    for start in range(0, len(panels), 3):
        row, name = panels[start : start + 3], f"final-{start // 3 + 1}"
        with page.figure(
            name, heading, "Means, with 95% intervals.", len(row), height, sharey=bool(not across)
        ) as axes:
            for ax, (cell, found) in zip(axes, row):
                ax.set_title(", ".join(short(Path(str(value)).name, 30) for value in cell.values()))
                ax.grid(axis="y" if across else "x", alpha=0.3)
                values = sorted(found[across].unique()) if across else []
                for number, method in enumerate(methods):
                    own = found[found["method"] == method].sort_values(across or "method")
                    error, style = (
                        (own["ci_high"] - own["mean"]).fillna(0),
                        {"marker": "o", "capsize": 2, **_style(number)},
                    )
                    if across:
                        places = np.searchsorted(values, own[across]) + 0.025 * (number - (len(methods) - 1) / 2)
                        ax.errorbar(places, own["mean"], error, **style)
                    else:
                        ax.errorbar(own["mean"], [number], xerr=error, **style)
                if across:
                    ax.set(
                        xticks=range(len(values)), xticklabels=[f"{v:g}" for v in values], xlabel=across, ylabel=label
                    )
                else:
                    ax.set(yticks=range(len(methods)), yticklabels=[short(m, 32) for m in methods], xlabel=label)
                    ax.set_ylim(len(methods) - 0.5, -0.5)
            if across:
                _legend(axes[0], methods)
