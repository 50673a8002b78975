"""A timeline says when each job starts and ends. Its clock is virtual, so nothing sleeps."""

import heapq
import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from fedray.base.randomness import stream

Status = Literal["accepted", "late", "lost", "rejected", "unused"]


@dataclass(order=True)
class Job:
    """A job is one client's download, training and upload. Jobs sort by when they end, and then by client."""

    finished: float
    client: int
    serial: int
    """So many jobs were started before this one."""
    round: int
    """The job started in this round, which sets its learning rate."""
    version: int
    """The server had taken so many steps when the client downloaded the model."""
    started: float
    lost: bool
    """This is set if the client drops out, so that its update never arrives."""
    late: bool = False
    """This is set if the job was still in flight when its round ended."""
    staleness: int = 0
    """The server took so many steps while the job was in flight."""

    @property
    def arrived(self) -> bool:
        return not (self.lost or self.late)


@dataclass(frozen=True)
class Turn:
    """A turn gives the server some jobs that have ended, and says whether it takes a step after them."""

    jobs: list[Job]
    step: bool


@dataclass
class Clock:
    """This is all the state of a timeline, which a checkpoint saves."""

    now: float = 0.0
    round: int = 0
    version: int = 0
    jobs_started: int = 0
    arrivals: int = 0
    in_flight: list[Job] = field(default_factory=list)
    """These jobs have started and not yet ended. The list is a heap."""


@dataclass
class Timeline:
    """A schedule uses a timeline to choose clients, start their jobs and wait for the jobs to end."""

    seed: int
    cohort: int
    """A round has so many clients."""
    durations: np.ndarray
    """A job takes so many seconds on each client."""
    dropout: np.ndarray
    """A job is lost with this probability on each client."""
    clock: Clock = field(default_factory=Clock)

    def sample_cohort(self) -> list[int]:
        """Draw the clients of the current round."""
        rng = stream(self.seed, "cohort", self.clock.round)
        return sorted(rng.choice(len(self.durations), self.cohort, replace=False).tolist())

    def sample_idle(self) -> int:
        """Draw one of the clients that have no job in flight."""
        busy = sorted([job.client for job in self.clock.in_flight])
        rng = stream(self.seed, "idle", self.clock.jobs_started)
        # The draw is a rank among the idle clients. Stepping over each busy client turns it into a client's number.
        client = int(rng.integers(len(self.durations) - len(busy)))
        for other in busy:
            if other > client:
                break
            client += 1
        return client

    def start(self, client: int) -> Job:
        """Start a job on a client now. Whether it will be lost is drawn at once."""
        clock = self.clock
        dropout = self.dropout[client]
        lost = bool(dropout > 0 and stream(self.seed, "dropout", client, clock.jobs_started).random() < dropout)
        job = Job(
            finished=self.after(self.durations[client]),
            client=int(client),
            serial=clock.jobs_started,
            round=clock.round,
            version=clock.version,
            started=clock.now,
            lost=lost,
        )
        clock.jobs_started += 1
        heapq.heappush(clock.in_flight, job)
        return job

    def after(self, seconds: float) -> float:
        """Return a time from now. It is rounded to the nanosecond, so that times that are equal on paper are equal."""
        return round(self.clock.now + float(seconds), 9)

    def next_ending(self, deadline: float = math.inf) -> Job | None:
        """Advance the clock to the next job that arrives or is lost. Return it, or None if the deadline comes first."""
        job = self._wait(deadline)
        self.clock.now = max(self.clock.now, deadline if job is None else job.finished)
        if job is not None:
            job.staleness = self.clock.version - job.version
            if job.arrived:
                self.clock.arrivals += 1
        return job

    def _wait(self, deadline: float) -> Job | None:
        """Remove and return the next job to end, unless it ends after the deadline. The wall clock overrides this."""
        in_flight = self.clock.in_flight
        return heapq.heappop(in_flight) if in_flight[0].finished <= deadline else None

    def cancel_rest(self) -> list[Job]:
        """Mark all the jobs in flight as late, and return them."""
        late = sorted(self.clock.in_flight)
        self.clock.in_flight = []
        for job in late:
            job.late = True
        return late

    def turn(self, jobs: list[Job], step: bool) -> Turn:
        """Return a turn for the server, and count its step if it takes one."""
        if step:
            self.clock.version += 1
        return Turn(jobs, step)
