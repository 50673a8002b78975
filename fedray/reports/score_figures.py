"""Figures of how well a run's model does: over time, by class and by client."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedray.reports.drawing import BLACK, COLOURS, COSTS, GREY, label_cost_axis, short, use_log_scale
from fedray.reports.page import Page
from fedray.reports.wording import metric_name, score_text
from fedray.storage.state import Record

CLASSES_SHOWN = 20
BARS_SHOWN = 20
_COUNTS_WRITTEN = 12
"""The cells of a confusion matrix show their counts for up to this many classes."""
_POINTS_MARKED = 12

_ACCURACIES = {"val_accuracy": "validation", "val_balanced_accuracy": "validation, balanced", "test_accuracy": "test"}
_LOSSES = {"val_loss": "validation", "train_loss": "training", "test_loss": "test"}
_AREAS = {"val_auc": "validation", "test_auc": "test"}


def add_curves(page: Page, history: Sequence[Record], result: Mapping[str, Any]) -> None:
    """Draw accuracy against each cost, then loss and AUC against rounds. An unfinished run's result is empty."""
    if any("val_accuracy" in record for record in history):
        with page.figure("accuracy", "Accuracy", columns=len(COSTS), height=2.7, sharey=True) as axes:
            for ax, cost in zip(axes, COSTS):
                _draw_lines(ax, history, cost, _ACCURACIES)
                if (constant := result.get("constant_test_accuracy")) is not None:
                    ax.axhline(constant, color=GREY, linestyle="--", linewidth=1, label="a constant, on test")
                if result and result["best_round"] <= len(history):
                    best = history[result["best_round"] - 1]
                    ax.axvline(best[cost], color=BLACK, linestyle=":", linewidth=1, label="best round")
            axes[0].yaxis.set_major_formatter(PercentFormatter(1))
            axes[0].figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=5)

    losses = [record[key] for record in history for key in _LOSSES if record.get(key)]
    if not losses:
        return
    with page.figure("loss", "Loss and AUC", columns=2, height=2.5) as (loss, area):
        _draw_lines(loss, history, "round", _LOSSES)
        _draw_lines(area, history, "round", _AREAS)
        if max(losses) > 100 * min(losses) > 0:
            use_log_scale(loss.yaxis)
        for ax, name in ((loss, "loss"), (area, "AUC")):
            ax.set_ylabel(name)
            ax.legend()


def _draw_lines(ax: Any, history: Sequence[Record], cost: str, labels: Mapping[str, str]) -> None:
    for key, label in labels.items():
        points = [(record[cost], record[key]) for record in history if record.get(key) is not None]
        if points:
            ax.plot(*zip(*points), label=label, marker="o" if len(points) < _POINTS_MARKED else "")
    ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    label_cost_axis(ax, cost)


def add_test_results(
    page: Page, details: Mapping[str, Any], classes: Sequence[str], site_names: Sequence[str] | None
) -> None:
    """Draw what `details.json` holds. It has no ROC curves or confusion matrix if the classes are very many."""
    recalls = {name: value for name, value in details["test_recall"].items() if value is not None}
    bars = max(len(recalls), len(site_names or ()))
    height = max(2.4, 0.9 + 0.2 * min(bars, BARS_SHOWN))
    caption = "A client's accuracy is the test recall of each class, weighted by that client's own mix of classes."
    with page.figure("recall", "Test results by class and client", caption, columns=2, height=height) as axes:
        _draw_shares(axes[0], recalls, "Recall", "classes")
        if site_names:
            by_site = {name: value for name, value in zip(site_names, details["client_accuracy"]) if value is not None}
            _draw_shares(axes[1], by_site, "Accuracy on the site's mix of classes", "sites")
        else:
            _draw_client_accuracies(axes[1], details["client_accuracy"])

    confusion = details.get("confusion")
    curves = details.get("roc")
    panels = [name for name, content in (("confusion matrix", confusion), ("ROC curves", curves)) if content]
    if panels:
        height = 3.2 + 0.1 * min(len(classes), CLASSES_SHOWN)
        with page.figure("confusion", f"Test {' and '.join(panels)}", columns=len(panels), height=height) as axes:
            if confusion:
                _draw_confusion(axes[0], np.array(confusion), classes)
            if curves:
                _draw_roc(axes[-1], curves)

    if sites := details.get("sites"):
        header = ["site", *map(metric_name, next(iter(sites.values())))]
        rows = [[site, *map(_count_or_score, scores.values())] for site, scores in sites.items()]
        page.table("Test results by site", header, rows)


def _count_or_score(value: float | None) -> str:
    return f"{value:,}" if isinstance(value, int) else score_text(value)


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


def _draw_confusion(ax: Any, counts: np.ndarray, classes: Sequence[str]) -> None:
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    ax.set(title="Images, shaded by their share of the row", xlabel="predicted class", ylabel="true class")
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
