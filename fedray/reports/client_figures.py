"""Figures of who holds which data, and of who takes part when."""

import math
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedray.reports.clients import Clients
from fedray.reports.drawing import BLACK, BLUE, GREY, PALE_GREY, PINK, RED, short
from fedray.reports.page import Page

STATUS_COLOURS = {"accepted": BLUE, "late": RED, "lost": BLACK, "rejected": PINK, "unused": PALE_GREY}
FEW = 40
"""Up to this many clients or classes each have a label of their own."""
_COLUMNS_DRAWN = 1500
_JOBS_DRAWN = 300


def add_heat_map(page: Page, clients: Clients) -> None:
    """Data with no classes, such as a language model's, gets no map."""
    if not clients.have_mixes:
        return
    classes = clients.classes
    many = clients.count > FEW
    order = np.arange(clients.count)
    if many:
        main_shares = clients.class_counts.max(axis=1).toarray().ravel() / np.maximum(clients.sizes, 1)
        order = np.lexsort((-main_shares, clients.class_counts.argmax(axis=1)))
    drawn = _thinned(order)
    mixes = clients.class_counts[drawn].toarray() / np.maximum(clients.sizes[drawn, None], 1)

    caption = "Each column is a client's mix of labels. The bar above it is its size."
    height = 2 + 0.17 * len(classes) if len(classes) <= FEW else 5
    height += _room_for_names(clients)
    with page.figure("classes", "Who holds what", caption, height=height) as (ax,):
        left = -0.5
        right = clients.count - 0.5
        extent = (left, right, len(classes) - 0.5, -0.5)
        image = ax.imshow(mixes.T, aspect="auto", cmap="Blues", vmin=0, interpolation="none", extent=extent)
        percent = PercentFormatter(1, decimals=0)
        ax.figure.colorbar(image, format=percent, ticks=MaxNLocator(4), label=f"share of its {clients.unit}", pad=0.01)
        if many:
            ax.set(xlabel=f"{clients.count:,} clients, sorted by main {clients.group}", xticks=[])
        else:
            _name_clients(ax, clients)
        if len(classes) <= FEW:
            ax.set_yticks(range(len(classes)), [short(name) for name in classes])
        ax.set_ylabel(clients.group)

        sizes = ax.inset_axes((0, 1.03, 1, 0.3))
        sizes.stairs(clients.sizes[drawn], np.linspace(left, right, len(drawn) + 1), fill=True, color=GREY)
        sizes.set(xlim=(left, right), xticks=[], ylabel=clients.unit)
        sizes.yaxis.set_major_locator(MaxNLocator(2, integer=True))


def add_timeline(page: Page, clients: Clients, end: float) -> None:
    """Draw a row for each client, or for each job if the clients are many. The run ended at `end`."""
    events = sorted(clients.events, key=lambda event: (event["started"], event["finished"]))
    by_client = clients.count <= FEW
    drawn = events[: 8 * max(clients.count, 10) if by_client else _JOBS_DRAWN]
    closings: dict[int, float] = {}  # A round closes when the next one's first job starts.
    for event in events:
        closings.setdefault(event["round"] - 1, event["started"])

    caption = "Each bar is a job, from download to arrival. A late job is cut off at the cross, where its round closed."
    if len(drawn) < len(events):
        caption += f" These are the first {len(drawn)} of {len(events):,}."
    height = 1.4 + 0.15 * clients.count if by_client else 4.5
    with page.figure("timeline", "Timeline", caption, height=height) as (ax,):
        for status, colour in STATUS_COLOURS.items():
            places = [place for place, event in enumerate(drawn) if event["status"] == status]
            if not places:
                continue
            jobs = [drawn[place] for place in places]
            rows = [job["client"] for job in jobs] if by_client else places
            starts = [job["started"] for job in jobs]
            ends = [job["finished"] for job in jobs]
            if status == "late":
                ends = [min(job["finished"], closings.get(job["round"], end)) for job in jobs]
                ax.plot(ends, rows, "x", color=colour, markersize=8 if by_client else 3)
            ax.hlines(rows, starts, ends, colour, linewidth=5 if by_client else 1, label=status)
            if by_client:
                ax.plot(starts, rows, "|", color="white", markersize=6)
        ax.set(xlabel="simulated seconds", xlim=(0, None))
        if by_client:
            ax.set_yticks(range(clients.count), _labels(clients))
            ax.set(ylabel="site" if clients.names else "client", ylim=(-0.6, clients.count - 0.4))
        else:
            ax.set_ylabel("jobs, in order of start")
        ax.invert_yaxis()
        ax.figure.legend(loc="outside upper right", ncols=len(STATUS_COLOURS))


def add_participation(page: Page, clients: Clients) -> None:
    height = 2.7 + _room_for_names(clients)
    heading = "Participation, weight and staleness"
    with page.figure("clients", heading, columns=3, height=height, width_ratios=(3, 3, 2)) as axes:
        _draw_jobs(axes[0], clients)
        _draw_weights(axes[1], clients)
        _draw_staleness(axes[2], clients)


def _draw_jobs(ax: Any, clients: Clients) -> None:
    order = np.arange(clients.count)
    if clients.count > FEW:
        order = _thinned(np.lexsort((-clients.jobs["late"], -clients.jobs["accepted"])))
    below = np.zeros(len(order))
    for status, jobs in clients.jobs.items():
        if jobs.any():
            top = below + jobs[order]
            ax.stairs(
                top, _edges(clients, order), baseline=below, fill=True, color=STATUS_COLOURS[status], label=status
            )
            below = top
    ax.set(title="Jobs", ylim=(0, max(below.max(), 1) * 1.3))
    ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    ax.legend(ncols=3, loc="upper center", columnspacing=0.8, handlelength=1)
    _label_narrow_axis(ax, clients, "accepted jobs")


def _draw_weights(ax: Any, clients: Clients) -> None:
    shares = clients.weight_shares
    if clients.count > FEW:
        shares = _thinned(np.sort(shares)[::-1])
    ax.stairs(shares, _edges(clients, shares), fill=True)
    ax.set(title="Share of all weight", ylim=(0, None))
    ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    _label_narrow_axis(ax, clients, "weight")


def _draw_staleness(ax: Any, clients: Clients) -> None:
    ages = np.array([event["staleness"] for event in clients.events if event["status"] == "accepted"], int)
    counts = np.bincount(ages, minlength=4)
    ax.stairs(counts, np.arange(len(counts) + 1) - 0.5, fill=True)
    ax.set(title="Accepted updates by staleness", xlabel="server steps since download", ylim=(0, None))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True))


def _label_narrow_axis(ax: Any, clients: Clients, sorted_by: str) -> None:
    if clients.names and clients.count <= FEW:
        _name_clients(ax, clients)
        ax.tick_params(axis="x", labelsize=min(9, 220 / clients.count))
    else:
        ax.set_xlabel(f"clients, sorted by {sorted_by}" if clients.count > FEW else "client")
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))


def _name_clients(ax: Any, clients: Clients) -> None:
    if clients.names:
        ax.set_xticks(range(clients.count), _labels(clients), rotation=45, ha="right", rotation_mode="anchor")
    else:
        ax.set(xticks=range(clients.count), xlabel="client")


def _labels(clients: Clients) -> list[str]:
    return [short(clients.name(client), 18) for client in range(clients.count)]


def _room_for_names(clients: Clients) -> float:
    """Return the inches that slanted names take below an axis."""
    return 0.6 if clients.names and clients.count <= FEW else 0


def _thinned(values: np.ndarray) -> np.ndarray:
    """Keep evenly spaced values, no more than a figure can show."""
    return values[:: math.ceil(len(values) / _COLUMNS_DRAWN)]


def _edges(clients: Clients, drawn: np.ndarray) -> np.ndarray:
    return np.linspace(-0.5, clients.count - 0.5, len(drawn) + 1)
