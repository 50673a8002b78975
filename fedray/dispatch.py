"""Getting each job that will arrive trained, by the time the server needs it."""

import itertools
import math
from collections.abc import Iterator

from fedray.experiment import Experiment
from fedray.messages import Order, Receipt
from fedray.runtime.pool import Call, Pool
from fedray.state import State
from fedray.timing.timeline import Job, Turn
from fedray.timing.wall import WallTimeline
from fedray.tracking.client_states import ClientStates

# How large a stack may grow before it falls out of a core's caches, or a GPU's memory: in entries of its largest
# activation, in parameters, and in clients.
STACK_LIMITS = {"cpu": (800_000, 2_700_000, 25), "cuda": (2**26, 2**27, 256)}


def stack_width(experiment: Experiment, device: str) -> int:
    layout, settings = experiment.layout, experiment.settings
    assert layout
    activations, parameters, clients = STACK_LIMITS[device]
    batch = min(settings.local.batch_size, int(experiment.sizes.max()))
    fitting = max(1, min(activations // (layout.activations * batch), parameters // layout.size, clients))
    return (settings.runtime.stack or fitting) if layout.stackable else 1


def group(sizes: list[int], width: int) -> list[list[int]]:
    """Positions in `sizes`, cut into stacks of like clients that two actors can share evenly, the largest first."""
    stacks = math.ceil(len(sizes) / width / 2) * 2
    most_clients, most_samples = math.ceil(len(sizes) / stacks), sum(sizes) * 0.52
    groups: list[list[int]] = []
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place]):
        last = groups[-1] if groups else []
        if 0 < len(last) < most_clients and sum(sizes[other] for other in last) + sizes[place] <= most_samples:
            last.append(place)
        else:
            groups.append([place])
    return sorted(groups, key=lambda members: -sum(sizes[place] for place in members))


class Dispatcher:
    """How jobs are grouped, and so the order of every sum, follows from the settings and never from the cluster."""

    def __init__(self, experiment: Experiment, state: State, clients: ClientStates, pool: Pool, device: str) -> None:
        self.experiment, self.settings = experiment, experiment.settings
        self.state, self.clients, self.pool = state, clients, pool
        self.width = stack_width(experiment, device)
        self.calls: dict[int, Call] = {}
        self.timeline = experiment.timeline(state.clock)
        if self.settings.runtime.clock == "wall":
            self.timeline = WallTimeline(self.timeline, pool, lambda job: self._launch([job], False)[0])
            self.calls = self.timeline.calls

    def play(self) -> Iterator[tuple[Turn, dict[int, Receipt]]]:
        """One round's turns, each with the receipts of its arrivals. Take in each before asking for the next."""
        turns = self.settings.schedule.play(self.timeline)
        for turn in turns if isinstance(self.timeline, WallTimeline) else self._train_ahead(list(turns)):
            calls = {job.serial: self.calls.pop(job.serial) for job in turn.jobs if job.arrived}
            for call in sorted(set(calls.values()), key=lambda call: call.number):
                self.state.model.tally.merge(self.pool.result(call).tally)
            yield turn, {serial: call.result.receipts[serial] for serial, call in calls.items()}

    def _train_ahead(self, turns: list[Turn]) -> Iterator[Turn]:
        """On the virtual clock a round's arrivals are known in advance. Each trains once its model exists."""
        due = [job for turn in turns for job in turn.jobs if job.arrived]
        summed = len(turns) == 1 and not self.settings.schedule.asynchronous
        taken = 0
        for number, turn in enumerate(turns):
            needed = any(job.arrived and job.serial not in self.calls for job in turn.jobs)
            if needed or number % self.width == 0:
                ready = self._ready(due[taken:])
                self._launch(ready if needed else ready[: len(ready) // self.width * self.width], summed)
            yield turn
            taken += sum(job.arrived for job in turn.jobs)

    def _ready(self, due: list[Job]) -> list[Job]:
        """Jobs not yet launched whose model exists, and whose client has no earlier update still to be accepted."""
        firsts = {job.client: job for job in reversed(due)}
        return [
            job
            for job in due
            if job.version in self.state.versions and job.serial not in self.calls and firsts[job.client] is job
        ]

    def _launch(self, jobs: list[Job], summed: bool) -> list[Call]:
        settings, state, calls = self.settings, self.state, []
        memory = self.pool.share(state.model.memory) if settings.algorithm.remembers else None
        for _, alike in itertools.groupby(sorted(jobs, key=self._rate), key=self._rate):
            jobs = list(alike)
            for places in group([int(self.experiment.sizes[job.client]) for job in jobs], self.width):
                members = [jobs[place] for place in places]
                versions = sorted({job.version for job in members})
                orders = [
                    Order(job.serial, job.client, job.round, versions.index(job.version), self.clients.get(job.client))
                    for job in members
                ]
                models = [state.versions[version] for version in versions]
                sent = [self.pool.share(models[0])] if len(models) == 1 else models
                urgency = 0 if summed else min(job.finished for job in members)
                calls.append(self.pool.submit("train", orders, summed, memory, *sent, priority=urgency))
                self.calls.update(dict.fromkeys((job.serial for job in members), calls[-1]))
        return calls

    def _rate(self, job: Job) -> float:
        return self.settings.local.rate(job.round, self.settings.rounds)
