"""What each client did in a run, or would do in a plan: who is slow, and who is never heard."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.sparse import csr_array

from fedray.reports.wording import counted, listing, metric_name, score_text
from fedray.storage.folder import RunFolder

if TYPE_CHECKING:
    import pandas as pd

    from fedray.reports.page import Page

STATUSES = ("accepted", "late", "lost", "rejected", "unused")
DROPPED = ("late", "lost", "rejected")
ROWS_SHOWN = 200
_ROWS_IN_VIEW = 20
_SLOWEST_NAMED = 3

Events = Sequence[dict[str, Any]]


class Clients:
    """Each array here has an entry for every client.

    Args:
        events: The lines of `events.jsonl`.
        class_counts: A sparse array of clients × classes.
        names: The sites' names, or None if clients have only numbers.
        about: The data's part of `model.json`. With multi-label data, a client's size is counted in labels.
        sizes: Each client's examples. A segmentation needs them, since a case has any number of classes.
    """

    def __init__(
        self,
        events: Events,
        class_counts: csr_array,
        names: Sequence[str] | None,
        about: Mapping[str, Any],
        sizes: np.ndarray | None = None,
    ) -> None:
        self.events = events
        self.class_counts = class_counts
        self.names = names
        self.count: int = self.class_counts.shape[0]
        self.sizes = self.class_counts.sum(axis=1) if sizes is None or about["multi_label"] else sizes
        self.bad: int = about.get("bad_clients", 0)
        """So many of the clients, the first ones, attack."""
        self.examples = self.sizes if sizes is None else sizes
        self.unit = "labels" if about["multi_label"] else about["noun"]
        self.classes: Sequence[str] = about["classes"]
        self.group = "decile" if about["task"] == "regression" else "class"
        self.have_mixes = np.count_nonzero(class_counts.sum(axis=0)) > 1

        owners = np.array([event["client"] for event in events], int)
        statuses = np.array([event["status"] for event in events], str)
        weights = np.array([event["weight"] for event in events], float)
        durations = np.array([event["finished"] - event["started"] for event in events], float)
        self.jobs = {status: np.bincount(owners[statuses == status], minlength=self.count) for status in STATUSES}
        self.started = np.bincount(owners, minlength=self.count)
        self.dropped = np.sum([self.jobs[status] for status in DROPPED], axis=0)
        self.weight_shares = np.bincount(owners, weights, self.count) / (weights.sum() or 1)
        self.job_seconds = np.bincount(owners, durations, self.count) / np.maximum(self.started, 1)
        self.always_dropped = (self.jobs["accepted"] == 0) & (self.dropped > 0)

    @classmethod
    def of_run(cls, folder: RunFolder) -> Self:
        sizes = np.array(list(map(len, folder.read("partition.json"))))
        return cls(folder.events(), folder.class_counts(), folder.client_names(), folder.about(), sizes)

    @property
    def bad_weight(self) -> float:
        return float(self.weight_shares[: self.bad].sum())

    def frame(self, details: Mapping[str, Any]) -> pd.DataFrame:
        """Give `clients.csv`. Each client's own scores are in `details.json`, if the run was tested."""
        import pandas as pd

        columns = {
            "client": range(self.count),
            "name": list(map(self.name, range(self.count))),
            "size": self.examples,
            "jobs": self.started,
            **self.jobs,
            "weight": self.weight_shares,
            "job_seconds": np.where(self.started, self.job_seconds, np.nan),
        }
        if self.bad:
            columns["bad"] = np.arange(self.count) < self.bad
        scores = pd.DataFrame(details.get("clients", []))
        counts = scores.filter(["val_rows", "test_rows"]).fillna(0).astype(int)
        return pd.DataFrame(columns).join(scores.assign(**counts))

    def name(self, client: int) -> str:
        return self.names[client] if self.names else str(client)

    def named(self, clients: Sequence[int] | np.ndarray) -> str:
        """Name some clients as a sentence would: "Oslo and Lyon", or "clients 3 and 7"."""
        names = listing([self.name(client) for client in clients])
        if self.names:
            return names
        return f"client {names}" if len(clients) == 1 else f"clients {names}"


def tell_who_is_heard(page: Page, clients: Clients) -> None:
    """Add to the page's answer who never reaches the server, and who is slow."""
    if not clients.events:
        return
    always_dropped = np.flatnonzero(clients.always_dropped)
    always_dropped = always_dropped[np.argsort(-clients.dropped[always_dropped], kind="stable")]
    never_picked = np.flatnonzero(clients.started == 0)
    if len(always_dropped):
        causes = [status for status in DROPPED if clients.jobs[status][always_dropped].any()]
        share = clients.sizes[always_dropped].sum() / clients.sizes.sum()
        page.warn(
            f"Always dropped, and so never heard: {clients.named(always_dropped)}. That is {len(always_dropped):,} of "
            f"{counted(clients.count, 'client')}, with {share:.0%} of the training {clients.unit}. "
            f"Every such job is {listing(causes, 'or')}."
        )

    sentences = []
    if clients.jobs["accepted"].all():
        sentences.append("Every client is heard.")
    elif not len(always_dropped):
        sentences.append("No client is always dropped.")
    if len(never_picked):
        sentences.append(f"Never picked for a round: {clients.named(never_picked)}.")
    if clients.dropped.any():
        sentences.append(f"Dropped jobs: {clients.dropped.sum():,} of {len(clients.events):,}.")
    page.say(" ".join([*sentences, *_slowest(clients)]))


def _slowest(clients: Clients) -> list[str]:
    seconds = clients.job_seconds[clients.started > 0]
    if len(seconds) < 2:
        return []
    median = np.median(seconds)
    slowest = np.argsort(-clients.job_seconds, kind="stable")[:_SLOWEST_NAMED]
    slowest = slowest[clients.job_seconds[slowest] > 1.05 * median]
    if not len(slowest):
        return [f"No client is slower than the rest: a job takes {median:,.2f} s."]
    times = listing([f"{clients.job_seconds[client]:,.2f}" for client in slowest])
    return [f"Slowest: {clients.named(slowest)}, at {times} s a job, where the median is {median:,.2f} s."]


def tell_of_attack(page: Page, clients: Clients, backdoor: float | None) -> None:
    accepted = clients.jobs["accepted"]
    if not clients.bad or not accepted.any():
        return
    text = (
        f"The attack came from {clients.named(range(clients.bad))}, which sent "
        f"{accepted[: clients.bad].sum() / accepted.sum():.0%} of the accepted updates, and got "
        f"{clients.bad_weight:.1%} of the weight."
    )
    page.say(
        text if backdoor is None else f"{text} Their patch calls up its target on {backdoor:.1%} of the test images."
    )


def tell_who_is_served(page: Page, clients: Clients, details: Mapping[str, Any], metric: str, direction: str) -> None:
    """Add to the page's answer which client does worst on its own test rows, and which best."""
    key = f"test_{metric}"
    scored = {client: own for client, own in enumerate(details.get("clients", ())) if own.get(key) is not None}
    if len(scored) < 2:
        return
    worst, *_, best = sorted(scored, key=lambda client: scored[client][key], reverse=direction == "lower")
    ends = [
        f"{score_text(own[key])} for {clients.named([client])} ({counted(own['test_rows'], 'row')})"
        for client, own in ((worst, scored[worst]), (best, scored[best]))
    ]
    page.say(f"On the clients' own test rows, {metric_name(metric)} is from {ends[0]} to {ends[1]}.")


def add_table(page: Page, clients: Clients, details: Mapping[str, Any], metric: str = "") -> None:
    """List the clients by name, with those that are heard least at the top."""
    dropped_shares = clients.dropped / np.maximum(clients.started, 1)
    order = np.lexsort((-clients.job_seconds, -dropped_shares, ~clients.always_dropped))[:ROWS_SHOWN]
    columns = {
        "site" if clients.names else "client": [clients.name(client) for client in order],
        clients.unit: [f"{size:,}" for size in clients.sizes[order]],
    }
    if clients.have_mixes:
        columns[f"main {clients.group}"] = [
            f"{clients.classes[row.argmax()]} ({row.max() / max(size, 1):.0%})"
            for row, size in zip(clients.class_counts[order].toarray(), clients.sizes[order])
        ]
    columns["job seconds"] = [f"{clients.job_seconds[one]:,.2f}" if clients.started[one] else "" for one in order]
    for status, jobs in clients.jobs.items():
        if status == "accepted" or jobs.any():
            columns[status] = [f"{count:,}" for count in jobs[order]]
    if clients.weight_shares.any():
        columns["share of weight"] = [f"{share:.1%}" for share in clients.weight_shares[order]]
    if own := details.get("clients"):
        columns["own test rows"] = [f"{own[client].get('test_rows', 0):,}" for client in order]
        columns[f"own {metric_name(metric)}"] = [score_text(own[client].get(f"test_{metric}")) for client in order]
    elif estimates := details.get("client_accuracy"):  # Format 1 estimated them.
        columns["accuracy on its mix of classes"] = [score_text(estimates[client]) for client in order]
    caption = "Those that are dropped most often come first, then the slowest."
    if len(order) > _ROWS_IN_VIEW:
        caption += " The table scrolls."
    if len(order) < clients.count:
        caption += f" It has {len(order)} of the {clients.count:,} clients."
    page.table("Clients", list(columns), list(zip(*columns.values())), caption)
