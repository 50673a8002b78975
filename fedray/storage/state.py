"""All that a run has become, but for its clients' own state. Saving it is the checkpoint."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedray.base.vectors import Weights
from fedray.federation.messages import Receipt
from fedray.server.step import GlobalModel
from fedray.timing.timeline import Clock, Job, Status

Record = dict[str, Any]
"""A line of `history.jsonl`."""


@dataclass
class Event:
    """A line of `events.jsonl`."""

    round: int
    client: int
    started: float
    finished: float
    staleness: int
    status: Status
    weight: float = 0.0
    bytes_up: int = 0

    @classmethod
    def of(cls, job: Job, round_number: int, upload: int) -> "Event":
        """A job that has ended, before anything is known of its update."""
        status: Status = "late" if job.late else "lost" if job.lost else "accepted"
        return cls(
            round_number, job.client, job.started, job.finished, job.staleness, status, 0.0, upload * job.arrived
        )

    @classmethod
    def unfinished(cls, clock: Clock) -> list["Event"]:
        return [
            cls(clock.round, job.client, job.started, job.finished, clock.version - job.version, "unused")
            for job in sorted(clock.in_flight)
        ]


@dataclass(frozen=True)
class Best:
    round: int
    score: float
    weights: Weights


@dataclass
class State:
    model: GlobalModel
    versions: dict[int, Weights]
    """The models that jobs in flight downloaded, and last the current one."""
    clock: Clock = field(default_factory=Clock)
    buffered: dict[int, Event] = field(default_factory=dict)
    """Accepted jobs whose step is still to come."""
    trained_ahead: dict[int, Receipt] = field(default_factory=dict)
    """In a checkpoint: the jobs in flight that have already been trained."""
    record: Record = field(default_factory=dict)
    best: Best | None = None
    last_accepting_round: int = 0
    rejections: int = 0
    """Updates rejected since the last accepted one."""
    log_sizes: dict[str, int] = field(default_factory=dict)
    """How long the history and the events were, so that what a crash left past that can be cut."""

    @classmethod
    def first(cls, weights: Weights, remembers: bool) -> "State":
        return cls(GlobalModel(weights, np.zeros(len(weights.parameters) * remembers, np.float32)), {0: weights})
