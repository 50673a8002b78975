"""A timeline says when each job starts and ends. Its clock is virtual, so nothing sleeps."""

import heapq
import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from fedray.base.errors import InputError
from fedray.base.randomness import stream
from fedray.base.vectors import Vector, read_only
from fedray.timing.availability import Hours
from fedray.timing.selection import Clients, Selection, Uniform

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
    """This is set if the client drops out or goes offline, so that its update never arrives."""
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
    vacancies: int = 0
    """An asynchronous schedule would start so many more jobs, if it found clients online."""
    reports: Vector = field(default_factory=lambda: np.empty(0))
    """If a policy reads them, these rows have each client's last loss, its root mean square, and that job's round."""
    ledger: Vector = field(default_factory=lambda: np.empty(0))
    """Under sample-level privacy, each client has sent so many results."""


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
    hours: Hours | None = None
    """None means that every client is always online."""
    selection: Selection = field(default_factory=Uniform)
    sizes: np.ndarray = field(default_factory=lambda: np.empty(0))
    """Each client has so many training examples. Only a policy reads them."""
    is_poisson: bool = False
    """Whether each client joins a round independently, so that `cohort` is only the expected number."""
    keeps_ledger: bool = False

    def __post_init__(self) -> None:
        if self.selection.reads_losses and not self.clock.reports.size:
            self.clock.reports = np.repeat([[math.inf], [math.inf], [0]], len(self.durations), axis=1)
        if self.keeps_ledger and not self.clock.ledger.size:
            self.clock.ledger = np.zeros(len(self.durations), np.int64)

    def sample_cohort(self) -> list[int]:
        """Choose the clients of the current round. If none is online, the clock first moves on until one is."""
        if self.hours and not self.hours.online(self.clock.now).any():
            self.clock.now = self.hours.next_opening(self.clock.now)
        rng = stream(self.seed, "cohort", self.clock.round)
        if not self.is_selective:
            clients = len(self.durations)
            count = rng.binomial(clients, self.cohort / clients) if self.is_poisson else self.cohort
            return sorted(rng.choice(clients, count, replace=False).tolist())
        return self._selected(self.cohort, rng)

    def fill_vacancies(self) -> None:
        """Start a job on an idle client for each vacancy, as far as any are online."""
        while self.clock.vacancies:
            rng = stream(self.seed, "idle", self.clock.jobs_started)
            chosen = self._selected(1, rng) if self.is_selective else [self._draw_idle(rng)]
            if not chosen:
                return
            self.start(chosen[0])
            self.clock.vacancies -= 1

    def next_chance(self) -> float:
        """Give the time at which a client may come online to fill a vacancy."""
        return self.hours.next_opening(self.clock.now) if self.hours and self.clock.vacancies else math.inf

    def report(self, job: Job, loss: float, rms_loss: float) -> None:
        """Note the losses that came with an accepted update."""
        if self.selection.reads_losses:
            self.clock.reports[:, job.client] = (loss, rms_loss, job.round)

    def report_missing(self, job: Job) -> None:
        """A client whose update did not come gets the lowest loss known, or a policy would pick it for ever."""
        reports = self.clock.reports
        if self.selection.reads_losses and (is_known := np.isfinite(reports[0])).any():
            reports[:, job.client] = (*reports[:2, is_known].min(axis=1), job.round)

    @property
    def is_selective(self) -> bool:
        """Otherwise any client may be drawn, which takes a time that does not grow with their number."""
        return self.hours is not None or self.selection.reads_losses

    def _selected(self, wanted: int, rng: np.random.Generator) -> list[int]:
        """Let the policy choose among the clients that are online and idle."""
        clock = self.clock
        is_free = self.hours.online(clock.now) if self.hours else np.ones(len(self.durations), bool)
        is_free[[job.client for job in clock.in_flight]] = False
        available = np.flatnonzero(is_free)
        count = min(wanted, len(available))
        if not count:
            return []
        losses, rms_losses, rounds = read_only(clock.reports) if clock.reports.size else np.empty((3, 0))
        clients = Clients(
            available=read_only(available),
            sizes=read_only(self.sizes),
            job_seconds=read_only(self.durations),
            losses=losses,
            rms_losses=rms_losses,
            last_rounds=rounds,
            round=clock.round,
            cohort=self.cohort,
            rng=rng,
        )
        chosen = np.array(list(self.selection.choose(clients, count)))
        if not (
            0 < len(chosen) <= count and np.isin(chosen, available).all() and len(np.unique(chosen)) == len(chosen)
        ):
            raise InputError(
                f"selection: {self.selection.kind} chose {chosen[:20].tolist()}. It must choose from 1 to {count} "
                "distinct clients of clients.available."
            )
        return sorted(map(int, chosen))

    def _draw_idle(self, rng: np.random.Generator) -> int:
        busy = sorted([job.client for job in self.clock.in_flight])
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
        if self.hours and not self.hours.stays_online(client, clock.now, self.durations[client]):
            lost = True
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
                if self.keeps_ledger:
                    self.clock.ledger[job.client] += 1
        return job

    def _wait(self, deadline: float) -> Job | None:
        """Remove and return the next job to end, unless it ends after the deadline. The wall clock overrides this."""
        in_flight = self.clock.in_flight
        return heapq.heappop(in_flight) if in_flight and in_flight[0].finished <= deadline else None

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
