"""The pages of one run and of one plan."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from fedray.base.terminal import byte_size
from fedray.reports.page import COLOURS, Page, short
from fedray.settings import trees, yaml_files
from fedray.storage.folder import RunFolder

Events = list[dict[str, Any]]
STATUS_COLOURS = dict(
    zip(("accepted", "late", "lost", "rejected", "unused"), (*COLOURS[:2], COLOURS[6], COLOURS[3], "#C4C9D1"))
)
FEW = 40
"""Up to this many clients or classes are drawn one by one."""
JOBS_DRAWN = 300


def write_report(folder: RunFolder) -> Path:
    result, events = folder.read("result.json"), folder.events()
    classes, counts = folder.read("model.json")["classes"], folder.class_counts().toarray()
    split = "test" if "test_loss" in result else "val"
    scores = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "auc": "AUC"}
    headlines = {f"{split} {label}": f"{result[f'{split}_{key}'] or np.nan:.3f}" for key, label in scores.items()}
    page = Page(folder.path / "report.html", f"Run {folder.path.name}", headlines | _costs(result, result["rounds"]))
    _curves(page, folder.history())
    _heat_map(page, counts, classes)
    _timeline(page, events, len(counts), result["sim_seconds"])
    _participation(page, events, len(counts))
    if split == "test":
        _recall(page, folder.read("details.json"))
    config = trees.flatten(yaml_files.read(folder.config))
    sections: dict[str, list[str]] = {}
    for key, value in config.items():
        if value not in (None, {}):
            section, _, name = key.partition(".")
            sections.setdefault(section, []).append(f"{name} {value}".strip())
    page.table("Settings", ["section", "values"], [[name, ", ".join(values)] for name, values in sections.items()])
    return page.write()


def write_plan(
    path: Path,
    totals: dict[str, float],
    events: Events,
    class_counts: Any,
    classes: Sequence[str],
    client_names: Sequence[str] | None,
) -> Path:
    page = Page(path, "Plan", _costs(totals, totals["round"]), formats=())
    _heat_map(page, class_counts.toarray(), classes)
    _timeline(page, events, class_counts.shape[0], totals["sim_seconds"])
    return page.write()


def _costs(totals: dict[str, Any], rounds: float) -> dict[str, str]:
    sent = {"uploaded": byte_size(totals["bytes_up"]), "downloaded": byte_size(totals["bytes_down"])}
    return {"rounds": f"{rounds:,}", "simulated time": f"{totals['sim_seconds']:,.1f} s", **sent}


def cost_axes(axes: Sequence[Any]) -> list[str]:
    """Label three axes by what a run spends. Returns their keys in the history."""
    for ax, label in zip(axes, ("round", "simulated seconds", "bytes uploaded")):
        ax.set_xlabel(label)
        ax.grid(axis="y", alpha=0.3)
    axes[0].xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes[2].xaxis.set_major_locator(MaxNLocator(5))
    axes[2].xaxis.set_major_formatter(EngFormatter("B"))
    return ["round", "sim_seconds", "bytes_up"]


def _curves(page: Page, history: list[dict[str, Any]]) -> None:
    lines = {"val_accuracy": "validation", "val_balanced_accuracy": "validation, balanced", "test_accuracy": "test"}
    with page.figure("accuracy", "Accuracy", columns=3, sharey=True) as axes:
        for ax, cost in zip(axes, cost_axes(axes)):
            for key, label in lines.items():
                if points := [(record[cost], record[key]) for record in history if record.get(key) is not None]:
                    ax.plot(*zip(*points), label=label, marker="o" if len(points) < 12 else "")
        axes[0].yaxis.set_major_formatter(PercentFormatter(1))
        axes[0].legend()


def _heat_map(page: Page, counts: np.ndarray, classes: Sequence[str]) -> None:
    many = len(counts) > FEW
    mix = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    order = np.lexsort((-mix.max(axis=1), mix.argmax(axis=1))) if many else np.arange(len(counts))
    caption = "Each column is a client's mix of classes. Bars above it are its size."
    with page.figure("classes", "Who holds what", caption, height=2 + 0.2 * min(len(classes), 20)) as (ax,):
        drawn = order[:: -(-len(order) // 1500)]
        extent = (-0.5, len(order) - 0.5, len(classes) - 0.5, -0.5)
        image = ax.imshow(mix[drawn].T, aspect="auto", cmap="Blues", vmin=0, interpolation="nearest", extent=extent)
        ax.figure.colorbar(
            image, format=PercentFormatter(1, decimals=0), label="share of the client's images", pad=0.01
        )
        ax.set_xlabel("clients, sorted by main class" if many else "client")
        if not many:
            ax.set_xticks(order)
        if len(classes) <= FEW:
            ax.set_yticks(range(len(classes)), [short(name) for name in classes])
        ax.set_ylabel("class")
        sizes = ax.inset_axes((0, 1.03, 1, 0.3), sharex=ax)
        sizes.stairs(counts.sum(axis=1)[drawn], np.linspace(*extent[:2], len(drawn) + 1), fill=True, color=COLOURS[-1])
        sizes.tick_params(bottom=False, labelbottom=False)
        sizes.set_ylabel("images")


def _timeline(page: Page, events: Events, clients: int, end: float) -> None:
    events = sorted(events, key=lambda event: (event["started"], event["finished"]))
    drawn, by_client = events[: JOBS_DRAWN if clients > FEW else 8 * max(clients, 10)], clients <= FEW
    caption = "Each bar is a job, from download to arrival. A late job is cut off at the cross, where its round closed."
    caption += f" These are the first {len(drawn)} of {len(events):,}." if len(drawn) < len(events) else ""
    closings: dict[int, float] = {}
    for event in events:
        closings.setdefault(event["round"] - 1, event["started"])
    with page.figure("timeline", "Timeline", caption, height=min(1.6 + 0.14 * clients, 5)) as (ax,):
        for status, colour in STATUS_COLOURS.items():
            jobs = [
                (event["client"] if by_client else row, event)
                for row, event in enumerate(drawn)
                if event["status"] == status
            ]
            if jobs:
                rows, starts = [row for row, _ in jobs], [event["started"] for _, event in jobs]
                ends = [
                    min(e["finished"], closings.get(e["round"], end)) if status == "late" else e["finished"]
                    for _, e in jobs
                ]
                ax.hlines(rows, starts, ends, colour, linewidth=5 if by_client else 1, label=status)
                if status == "late":
                    ax.plot(ends, rows, "x", color=colour, markersize=8 if by_client else 3)
                if by_client:
                    ax.plot(starts, rows, "|", color="white", markersize=6)
        ax.set(xlabel="simulated seconds", ylabel="client" if by_client else "jobs, in order of start", xlim=(0, None))
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
        ax.invert_yaxis()
        ax.figure.legend(loc="outside upper right", ncols=5)


def _participation(page: Page, events: Events, clients: int) -> None:
    owners, statuses, weights, ages = (
        np.array([e[key] for e in events]) for key in ("client", "status", "weight", "staleness")
    )
    jobs = {status: np.bincount(owners[statuses == status], minlength=clients) for status in STATUS_COLOURS}
    shares = np.bincount(owners, weights, clients) / (weights.sum() or 1)
    many, edges = clients > FEW, np.arange(clients + 1) - 0.5
    order = np.lexsort((-jobs["late"], -jobs["accepted"])) if many else np.arange(clients)
    with page.figure("clients", "Participation, weight and staleness", columns=3, width_ratios=(3, 3, 2)) as axes:
        below = np.zeros(clients)
        for status, counts in jobs.items():
            if counts.any():
                top = below + counts[order]
                axes[0].stairs(
                    top, edges, baseline=below, fill=True, color=STATUS_COLOURS[status], label=status, rasterized=many
                )
                below = top
        axes[1].stairs(np.sort(shares)[::-1] if many else shares, edges, fill=True, rasterized=many)
        axes[0].set(
            title="Jobs", xlabel="clients, sorted by accepted jobs" if many else "client", ylim=(0, below.max() * 1.25)
        )
        axes[0].legend(ncols=3, loc="upper center", columnspacing=0.8, handlelength=1)
        axes[1].set(title="Share of all weight", xlabel="clients, sorted by weight" if many else "client")
        axes[1].yaxis.set_major_formatter(PercentFormatter(1))
        fresh = np.bincount(ages[statuses == "accepted"], minlength=4)
        axes[2].stairs(fresh, np.arange(len(fresh) + 1) - 0.5, fill=True)
        axes[2].set(title="Accepted updates by staleness", xlabel="server steps since download")
        for axis in (axes[0].yaxis, *(ax.xaxis for ax in axes)):
            axis.set_major_locator(MaxNLocator(7, integer=True))


def _recall(page: Page, details: dict[str, Any]) -> None:
    recalls = {name: value for name, value in details["test_recall"].items() if value is not None}
    worst = sorted(recalls, key=recalls.__getitem__)[:20]
    names = worst if len(worst) < len(recalls) else list(recalls)
    caption = "A client's accuracy is the test recall of each class, weighted by that client's own mix of classes."
    with page.figure(
        "recall", "Test results by class and client", caption, 2, max(2.6, 0.9 + 0.22 * len(names))
    ) as axes:
        axes[0].barh(range(len(names)), [recalls[name] for name in names], tick_label=[short(name) for name in names])
        axes[0].set(title="Recall" if names is not worst else "Recall of the 20 worst classes", xlim=(0, 1))
        axes[0].invert_yaxis()
        axes[0].xaxis.set_major_formatter(PercentFormatter(1))
        scores = sorted(value for value in details["client_accuracy"] if value is not None)
        axes[1].plot(range(1, len(scores) + 1), scores, marker="o" if len(scores) <= FEW else "")
        axes[1].set(title="Each client's accuracy", xlabel="clients, worst first", ylim=(0, 1.03))
        axes[1].xaxis.set_major_locator(MaxNLocator(integer=True))
        axes[1].yaxis.set_major_formatter(PercentFormatter(1))
    if sites := details.get("sites"):
        header = list(next(iter(sites.values())))
        rows = [
            [site, *("n/a" if v is None else f"{v:.4g}" for v in scores.values())] for site, scores in sites.items()
        ]
        page.table("Test results by site", ["site", *header], rows)
