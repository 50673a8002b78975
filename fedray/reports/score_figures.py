"""Figures of how well a run's model does: over time, and on the test split by class, client and site."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedray.reports.clients import ROWS_SHOWN
from fedray.reports.drawing import BLACK, BLUE, COLOURS, COSTS, GREY, label_cost_axis, short, use_log_scale
from fedray.reports.page import Page
from fedray.reports.tables import SITE_SIZE, largest_sites
from fedray.reports.wording import capitalised, listing, metric_name, score_text
from fedray.storage.state import Record
from fedray.tasks.task import BY_CLIENT

CLASSES_SHOWN = 20
BARS_SHOWN = 20
_COUNTS_WRITTEN = 12
"""The cells of a confusion matrix show their counts for up to this many classes."""
_POINTS_MARKED = 12
_CURVES_IN_A_ROW = 5
_SPLITS = {"val": "validation", "train": "training", "test": "test"}


def add_curves(page: Page, history: Sequence[Record], result: Mapping[str, Any], metrics: Sequence[str]) -> None:
    """Draw the main metric against each cost, and the others against rounds. An unfinished run's result is empty."""
    main = metrics[0]
    if _values(history, main):
        _add_main_curves(page, history, result, main)
    others = sorted((name for name in metrics[1:] if _values(history, name)), key=lambda name: name != "loss")
    for start in range(0, len(others), _CURVES_IN_A_ROW):
        row = others[start : start + _CURVES_IN_A_ROW]
        heading = capitalised(listing(list(map(metric_name, row))))
        with page.figure(_file_name(row[0]), heading, columns=len(row), height=2.5) as axes:
            for ax, metric in zip(axes, row):
                _draw_lines(ax, history, "round", metric)
                ax.set_title(short(metric_name(metric)))
            _add_legend(axes[0])


def _add_main_curves(page: Page, history: Sequence[Record], result: Mapping[str, Any], metric: str) -> None:
    heading = capitalised(metric_name(metric))
    with page.figure(_file_name(metric), heading, columns=len(COSTS), height=2.7, sharey=True) as axes:
        for ax, cost in zip(axes, COSTS):
            _draw_lines(ax, history, cost, metric)
            if (constant := result.get(f"constant_test_{metric}")) is not None:
                ax.axhline(constant, color=GREY, linestyle="--", linewidth=1, label="a constant, on test")
            if result and result["best_round"] <= len(history):
                best = history[result["best_round"] - 1]
                ax.axvline(best[cost], color=BLACK, linestyle=":", linewidth=1, label="best round")
        axes[0].set_ylabel(short(metric_name(metric)))
        if metric.removeprefix(BY_CLIENT) == "accuracy":
            axes[0].yaxis.set_major_formatter(PercentFormatter(1))
        _add_legend(axes[0])


def _file_name(metric: str) -> str:
    return re.sub(r"\W", "_", metric)[:50]


def _values(history: Sequence[Record], metric: str) -> list[float]:
    return [value for record in history for split in _SPLITS if (value := record.get(f"{split}_{metric}")) is not None]


def _draw_lines(ax: Any, history: Sequence[Record], cost: str, metric: str) -> None:
    for (split, label), colour in zip(_SPLITS.items(), COLOURS):
        key = f"{split}_{metric}"
        points = [(record[cost], record[key]) for record in history if record.get(key) is not None]
        if points:
            ax.plot(*zip(*points), label=label, color=colour, marker="o" if len(points) < _POINTS_MARKED else "")
    values = _values(history, metric)
    if max(values) > max(1, 100 * min(values)) and min(values) > 0:
        use_log_scale(ax.yaxis)
    else:
        ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    label_cost_axis(ax, cost)


def _add_legend(ax: Any) -> None:
    ax.figure.legend(*ax.get_legend_handles_labels(), loc="outside upper right", ncols=5)


def add_class_results(
    page: Page, details: Mapping[str, Any], about: Mapping[str, Any], site_names: Sequence[str] | None
) -> None:
    """Draw a classification's `details.json`. It has no ROC curves or confusion matrix if the classes are very many."""
    classes = about["classes"]
    recalls = _known(details["test_recall"])
    height = _height_of_bars(max(len(recalls), len(site_names or ())))
    caption = "A client's accuracy is measured on its own test rows, with the model that it would use."
    if "clients" not in details:  # Format 1 estimated it.
        caption = "A client's accuracy is the test recall of each class, weighted by that client's own mix of classes."
    accuracies = details.get("client_accuracy", [])
    with page.figure("recall", "Test results by class and client", caption, columns=2, height=height) as axes:
        _draw_shares(axes[0], recalls, "Recall", "classes")
        if site_names:
            by_site = _known(dict(zip(site_names, accuracies)))
            _draw_shares(axes[1], by_site, "Each site's accuracy", "sites")
        else:
            _draw_client_accuracies(axes[1], accuracies)

    confusion = details.get("confusion")
    curves = details.get("roc")
    panels = [name for name, content in (("confusion matrix", confusion), ("ROC curves", curves)) if content]
    if panels:
        height = 3.2 + 0.1 * min(len(classes), CLASSES_SHOWN)
        with page.figure("confusion", f"Test {' and '.join(panels)}", columns=len(panels), height=height) as axes:
            if confusion:
                _draw_confusion(axes[0], np.array(confusion), classes, about["noun"])
            if curves:
                _draw_roc(axes[-1], curves)


def add_scores_by_class(page: Page, details: Mapping[str, Any], metrics: Sequence[str]) -> None:
    """Draw each metric that `details.json` has a share of for every class, such as a segmentation's Dice."""
    by_metric = {name: _known(details[f"test_{name}"]) for name in metrics if f"test_{name}" in details}
    if not by_metric:
        return
    height = _height_of_bars(max(map(len, by_metric.values())))
    with page.figure("by-class", "Test results by class", columns=len(by_metric), height=height) as axes:
        for ax, (name, shares) in zip(axes, by_metric.items()):
            _draw_shares(ax, shares, capitalised(metric_name(name)), "classes")


def add_predicted_against_true(page: Page, predictions: Path, noun: str) -> None:
    """Draw a regression's `predictions.csv`. The page may be shared, so it holds counts and no row's own label."""
    rows = pd.read_csv(predictions, usecols=lambda title: title in ("label", "prediction"))
    if "prediction" not in rows:  # A user's own task need not predict the label itself.
        return
    true, predicted = rows["label"], rows["prediction"]
    caption = "Perfect predictions lie on the line."
    with page.figure("predicted", "Predicted against true", caption, columns=2, height=3.6) as (pairs, errors):
        edges = np.histogram_bin_edges(rows, 40)
        counts, _, _ = np.histogram2d(predicted, true, edges)
        shown = np.ma.masked_equal(counts, 0)
        extent = (edges[0], edges[-1]) * 2
        image = pairs.imshow(
            shown, origin="lower", extent=extent, aspect="auto", cmap="viridis_r", vmin=0, interpolation="none"
        )
        pairs.figure.colorbar(image, ticks=MaxNLocator(4, integer=True), label=f"test {noun}")
        pairs.axline((edges[0], edges[0]), slope=1, color=GREY, linewidth=0.8)
        pairs.set(xlabel="true", ylabel="predicted")
        errors.stairs(*np.histogram(predicted - true, 30), fill=True, color=BLUE)
        errors.axvline(0, color=GREY, linewidth=0.8)
        errors.set(xlabel="predicted − true", ylabel=f"test {noun}")
        errors.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def add_site_table(page: Page, sites: Mapping[str, Mapping[str, Any]], noun: str) -> None:
    shown = largest_sites(sites, ROWS_SHOWN)
    keys = [key for key in next(iter(sites.values())) if key != SITE_SIZE]
    rows = [[site, f"{own[SITE_SIZE]:,}", *(score_text(own[key]) for key in keys)] for site, own in shown.items()]
    caption = f"These are the {len(shown)} largest. details.json has all {len(sites):,}." if shown != sites else ""
    page.table("Test results by site", ["site", f"test {noun}", *map(metric_name, keys)], rows, caption)


def _known(shares: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in shares.items() if value is not None}


def _height_of_bars(count: int) -> float:
    return max(2.4, 0.9 + 0.2 * min(count, BARS_SHOWN))


def _draw_shares(ax: Any, shares: Mapping[str, float], title: str, things: str) -> None:
    """Draw a bar with its value for each name, or for the worst ones if they are many."""
    names = list(shares)
    if len(names) > BARS_SHOWN:
        names = sorted(names, key=lambda name: shares[name])[:BARS_SHOWN]
        title += f": the {BARS_SHOWN} worst {things}"
    bars = ax.barh(range(len(names)), [shares[name] for name in names], tick_label=[short(name) for name in names])
    ax.bar_label(bars, fmt="{:.1%}", padding=3)
    ax.set(title=title, xlim=(0, 1.15), xticks=[])
    ax.spines["bottom"].set_visible(False)
    ax.invert_yaxis()


def _draw_client_accuracies(ax: Any, accuracies: Sequence[float | None]) -> None:
    scores = sorted(value for value in accuracies if value is not None)
    ax.plot(range(1, len(scores) + 1), scores, marker="o" if len(scores) <= 40 else "")
    ax.set(title="Each client's accuracy", xlabel="clients, worst first", ylim=(0, 1.03), yticks=[0, 0.5, 1])
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))


def _draw_confusion(ax: Any, counts: np.ndarray, classes: Sequence[str], noun: str) -> None:
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    ax.set(
        title=f"{capitalised(noun)}, shaded by their share of the row", xlabel="predicted class", ylabel="true class"
    )
    if len(classes) <= CLASSES_SHOWN:
        labels = [short(name, 18) for name in classes]
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, labels)) > 2 else {}
        ax.set_xticks(range(len(classes)), labels, **slant)
        ax.set_yticks(range(len(classes)), labels)
    if len(classes) <= _COUNTS_WRITTEN:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.6 else BLACK
            ax.text(column, row, counts[row, column], ha="center", va="center", color=colour, in_layout=False)


def _draw_roc(ax: Any, curves: Mapping[str, Mapping[str, list[float]]]) -> None:
    lines = []
    for number, curve in enumerate(curves.values()):
        dashes = ("-", "--", ":")[number // len(COLOURS) % 3]
        lines += ax.plot(curve["false_positive_rate"], curve["true_positive_rate"], linestyle=dashes)
    ax.plot([0, 1], [0, 1], color=GREY, linewidth=0.5)
    ax.set(title="Each class against the rest", xlabel="false positive rate", ylabel="true positive rate")
    ax.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    labels = [short(name, 18) for name in curves]
    ax.legend(lines, labels, loc="lower right", ncols=1 if len(labels) <= 10 else 2, fontsize="small")
