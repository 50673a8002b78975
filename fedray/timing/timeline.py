"""Jobs on a clock. This one is virtual: durations come from the devices, and nothing sleeps."""

import heapq
import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from fedray.base.randomness import stream

Status = Literal["accepted", "late", "lost", "rejected", "unused"]


@dataclass(order=True)
class Job:
    """One client's download, training and upload. Jobs sort by when they end, and equal times by client."""

    finished: float
    client: int
    serial: int
    round: int
    """The round in which it started, which sets its learning rate."""
    version: int
    """The number of server steps before its download."""
    started: float
    lost: bool
    late: bool = False
    staleness: int = 0

    @property
    def arrived(self) -> bool:
        return not (self.lost or self.late)


@dataclass(frozen=True)
class Turn:
    """Jobs that have ended, and whether the server steps once it has taken them in."""

    jobs: list[Job]
    step: bool


@dataclass
class Clock:
    """All that a timeline has become."""

    now: float = 0.0
    round: int = 0
    version: int = 0
    jobs_started: int = 0
    arrivals: int = 0
    in_flight: list[Job] = field(default_factory=list)
    """A heap."""


@dataclass
class Timeline:
    """What a schedule acts on."""

    seed: int
    cohort: int
    durations: np.ndarray
    """The seconds that a job takes on each client."""
    dropout: np.ndarray
    clock: Clock = field(default_factory=Clock)

    def sample_cohort(self) -> list[int]:
        rng = stream(self.seed, "cohort", self.clock.round)
        return sorted(rng.choice(len(self.durations), self.cohort, replace=False).tolist())

    def sample_idle(self) -> int:
        busy = sorted([job.client for job in self.clock.in_flight])
        client = int(stream(self.seed, "idle", self.clock.jobs_started).integers(len(self.durations) - len(busy)))
        for other in busy:
            if other > client:
                break
            client += 1
        return client

    def start(self, client: int) -> Job:
        clock, dropout = self.clock, self.dropout[client]
        lost = bool(dropout and stream(self.seed, "dropout", client, clock.jobs_started).random() < dropout)
        finished = self.after(self.durations[client])
        job = Job(finished, int(client), clock.jobs_started, clock.round, clock.version, clock.now, lost)
        clock.jobs_started += 1
        heapq.heappush(clock.in_flight, job)
        return job

    def after(self, seconds: float) -> float:
        """A time from now, to the nanosecond, so that times which are equal on paper are equal here."""
        return round(self.clock.now + float(seconds), 9)

    def next_ending(self, deadline: float = math.inf) -> Job | None:
        """Move on to when the next job arrives or is found lost. None if the deadline comes first."""
        job = self._wait(deadline)
        self.clock.now = max(self.clock.now, deadline if job is None else job.finished)
        if job is not None:
            job.staleness = self.clock.version - job.version
            self.clock.arrivals += job.arrived
        return job

    def _wait(self, deadline: float) -> Job | None:
        in_flight = self.clock.in_flight
        return heapq.heappop(in_flight) if in_flight[0].finished <= deadline else None

    def cancel_rest(self) -> list[Job]:
        late, self.clock.in_flight = sorted(self.clock.in_flight), []
        for job in late:
            job.late = True
        return late

    def turn(self, jobs: list[Job], step: bool) -> Turn:
        self.clock.version += step
        return Turn(jobs, step)
