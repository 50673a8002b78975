"""A comparison's figures, each of which can stand alone in a paper."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from fedray.reports.criteria import Criterion
from fedray.reports.drawing import COLOURS, COSTS, label_cost_axis, metric_label, short, use_log_scale
from fedray.reports.findings import Findings, cells
from fedray.reports.page import Page
from fedray.reports.statistics import interval
from fedray.reports.wording import capitalised, cell_name, key_name, metric_name
from fedray.storage.folder import RunFolder
from fedray.storage.state import Record

_POINTS_IN_A_CURVE = 200
_PANELS_IN_A_ROW = 3
_MARKERS = "osD^vP*X<>"


def mean_curve(histories: Sequence[Sequence[Record]], cost: str, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Put the curves of several seeds on one axis. Return its points, and the values as seeds × points.

    The axis starts once every seed has been measured, and goes on to the end of the longest. A seed that ended
    earlier keeps its last value.
    """
    curves = [
        np.array([(record[cost], record[metric]) for record in history if record.get(metric) is not None])
        for history in histories
    ]
    curves = [curve for curve in curves if len(curve)]
    if not curves:
        return np.empty(0), np.empty((0, 0))
    points = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    points = points[points >= max(curve[0, 0] for curve in curves)]
    if len(points) > _POINTS_IN_A_CURVE:
        points = points[np.linspace(0, len(points) - 1, _POINTS_IN_A_CURVE).astype(int)]
    return points, np.array([np.interp(points, curve[:, 0], curve[:, 1]) for curve in curves])


def add_curves(page: Page, findings: Findings) -> None:
    """Draw a figure for each cell of the grid."""
    caption = "Lines are means over seeds, and bands their 95% intervals. A seed that ended early keeps its last value."
    metric = findings.curve_metric
    criterion = findings.criterion(metric)
    for number, (cell, runs) in enumerate(cells(findings.runs, findings.grid), 1):
        finished = runs[runs["status"] == "finished"]
        if finished.empty:
            continue
        heading = f"Curves: {cell_name(cell)}" if cell else "Curves"
        height = 2.4 + _legend_inches(findings.methods)
        with page.figure(f"curves-{number}", heading, caption, len(COSTS), height, sharey=True) as axes:
            for method, own in finished.groupby("method", sort=False):
                histories = [RunFolder(findings.folder / folder).history() for folder in own["folder"]]
                for ax, cost in zip(axes, COSTS):
                    _draw_band(ax, *mean_curve(histories, cost, metric), criterion, findings.methods.index(method))
            for ax, cost in zip(axes, COSTS):
                label_cost_axis(ax, cost)
                spent = finished.groupby("method")["rounds" if cost == "round" else cost].mean()
                if spent.max() > 8 * spent.min() > 0:
                    use_log_scale(ax.xaxis, in_bytes=cost == "bytes_up")
            axes[0].set(ylabel=metric_label(metric), ylim=np.clip(axes[0].get_ylim(), *_axis_range(criterion)))
            if cell:
                axes[0].figure.suptitle(short(cell_name(cell), 100))
            _add_legend(axes[0], findings.methods, drawn=set(finished["method"]))


def _draw_band(ax: Any, points: np.ndarray, values: np.ndarray, criterion: Criterion, method: int) -> None:
    if not len(points):
        return
    style = _style(method)
    # Each method has its markers at other places, so that curves which coincide are all seen.
    gap = max(1, len(points) // 4)
    ax.plot(points, values.mean(axis=0), markevery=(method % gap, gap), **style)
    if len(values) > 1:
        ax.fill_between(points, *interval(values, criterion), color=style["color"], alpha=0.13, linewidth=0)


def add_final_scores(page: Page, findings: Findings) -> None:
    """Draw the main metric against the first numeric key of the grid, or as a point for each method if it has none."""
    main = findings.main
    numeric = [key for key in findings.grid if main[key].dtype.kind in "if" and main[key].nunique() > 1]
    across = numeric[0] if numeric else None
    panels = cells(main, [key for key in findings.grid if key != across])
    heading = capitalised(metric_name(findings.metric))
    height = 0.9 + 0.25 * len(findings.methods)
    if across:
        heading += f" against {key_name(across)}"
        height = 2.6 + _legend_inches(findings.methods)

    caption = "Points are means over seeds, and bars their 95% intervals."
    for number, start in enumerate(range(0, len(panels), _PANELS_IN_A_ROW), 1):
        row = panels[start : start + _PANELS_IN_A_ROW]
        with page.figure(f"final-{number}", heading, caption, len(row), height, sharey=across is None) as axes:
            for ax, (cell, rows) in zip(axes, row):
                ax.set_title(textwrap.fill(short(cell_name(cell), 100), 66 // len(row)))
                if across:
                    _draw_against_key(ax, rows, across, findings.methods)
                else:
                    _draw_by_method(ax, rows, findings.methods)
            if across:
                axes[0].set_ylabel(metric_label(findings.metric))
                _add_legend(axes[0], findings.methods, drawn=set(main.loc[main["n"] > 0, "method"]))
            else:
                axes[0].figure.supxlabel(metric_name(findings.metric), fontsize="medium")


def _draw_against_key(ax: Any, rows: pd.DataFrame, key: str, methods: list[str]) -> None:
    values = sorted(rows[key].unique())
    for number, method in enumerate(methods):
        own = rows[rows["method"] == method].sort_values(key)
        shift = 0.025 * (number - (len(methods) - 1) / 2)  # Bars side by side do not hide each other.
        ax.errorbar(np.searchsorted(values, own[key]) + shift, own["mean"], _errors(own), capsize=2, **_style(number))
    ax.set(xticks=range(len(values)), xticklabels=[f"{value:g}" for value in values], xlabel=key_name(key))
    ax.grid(axis="y")


def _draw_by_method(ax: Any, rows: pd.DataFrame, methods: list[str]) -> None:
    for number, method in enumerate(methods):
        own = rows[rows["method"] == method]
        ax.errorbar(own["mean"], [number], xerr=_errors(own), capsize=2, **_style(number))
        if not own["n"].any():
            ax.text(0.02, number, "no result", transform=ax.get_yaxis_transform(), va="center")
    ax.set_yticks(range(len(methods)), [short(method, 32) for method in methods])
    ax.set_ylim(len(methods) - 0.5, -0.5)
    ax.locator_params(axis="x", nbins=4)
    ax.grid(axis="x")


def _errors(rows: pd.DataFrame) -> np.ndarray:
    """Return how far the interval reaches below and above each mean. It is cut at the ends of the metric's range."""
    return np.nan_to_num(np.abs([rows["mean"] - rows["ci_low"], rows["ci_high"] - rows["mean"]]))


def _axis_range(criterion: Criterion) -> tuple[float, float]:
    """A curve at the very end of its metric's range needs a little room to be seen."""
    return criterion.low - 0.005, criterion.high + 0.005


def _style(method: int) -> dict[str, Any]:
    """Each method has a marker as well as a colour, so that a figure can be printed in grey."""
    return {
        "color": COLOURS[method % len(COLOURS)],
        "linestyle": ("-", "--", ":")[method // len(COLOURS) % 3],
        "linewidth": 1.2,
        "marker": _MARKERS[method % len(_MARKERS)],
        "markersize": 4,
    }


def _legend_columns(methods: Sequence[str]) -> int:
    widest = min(32, max(map(len, methods)))
    return min(len(methods), 90 // (widest + 10))


def _legend_inches(methods: Sequence[str]) -> float:
    return 0.2 * np.ceil(len(methods) / _legend_columns(methods))


def _add_legend(ax: Any, methods: list[str], drawn: set[str]) -> None:
    lines = [Line2D([], [], **_style(number)) for number in range(len(methods))]
    names = [short(method, 32) if method in drawn else f"{short(method, 23)} (failed)" for method in methods]
    ax.figure.legend(lines, names, loc="outside lower center", ncols=_legend_columns(methods))
