"""The state is all that a run has become, but for its clients' own. Saving it makes the checkpoint."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedray.base.vectors import Vector, Weights
from fedray.federation.messages import JobResult
from fedray.methods.aggregators import Partial, Score
from fedray.timing.timeline import Clock, Job, Status

Record = dict[str, Any]
"""This is a line of `history.jsonl`."""


@dataclass
class Event:
    """This is a line of `events.jsonl`."""

    round: int
    client: int
    started: float
    finished: float
    staleness: int
    status: Status
    weight: float = 0.0
    bytes_up: int = 0

    @classmethod
    def of(cls, job: Job, round_number: int, upload_bytes: int) -> "Event":
        """Note a job that has ended, before anything is known of its update."""
        status: Status = "late" if job.late else "lost" if job.lost else "accepted"
        sent = upload_bytes if job.arrived else 0
        return cls(round_number, job.client, job.started, job.finished, job.staleness, status, bytes_up=sent)

    @classmethod
    def unfinished(cls, clock: Clock) -> list["Event"]:
        return [
            cls(clock.round, job.client, job.started, job.finished, clock.version - job.version, "unused")
            for job in sorted(clock.in_flight)
        ]


@dataclass
class GlobalModel:
    """This is the server's model, and all that its next value depends on."""

    weights: Weights
    memory: Vector
    """This is the mean of the clients' memories. It is empty unless the algorithm remembers."""
    optimiser: dict[str, Vector] = field(default_factory=dict)
    partial: Partial = field(default_factory=Partial)
    """This holds the updates that have been accepted since the last step."""
    recent_scores: list[Score] = field(default_factory=list)
    aggregator: dict[str, Vector] = field(default_factory=dict)
    clip: float | None = None
    """Client-level privacy clips the next round's updates to this norm."""


@dataclass(frozen=True)
class Best:
    round: int
    score: float
    weights: Weights


@dataclass
class State:
    model: GlobalModel
    versions: dict[int, Weights]
    """These are the models that jobs in flight downloaded, and last the current one."""
    clock: Clock = field(default_factory=Clock)
    buffered: dict[int, Event] = field(default_factory=dict)
    """These jobs have been accepted, and their step is still to come."""
    trained_ahead: dict[int, JobResult] = field(default_factory=dict)
    """In a checkpoint, these are the jobs in flight that have already been trained."""
    record: Record = field(default_factory=dict)
    best: Best | None = None
    last_accepting_round: int = 0
    rejections: int = 0
    """This many updates have been rejected since the last accepted one."""
    log_sizes: dict[str, int] = field(default_factory=dict)
    """The history and the events were this long, so that what a crash left past that can be cut."""

    @classmethod
    def first(cls, weights: Weights, remembers: bool, clip: float | None) -> "State":
        memory = np.zeros(len(weights.parameters) if remembers else 0, np.float32)
        return cls(GlobalModel(weights, memory, clip=clip), {0: weights})
