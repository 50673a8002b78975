"""Getting each job that will arrive trained, by the time the server needs it."""

import itertools
import operator
from collections.abc import Iterator

from fedray.federation import stacks as grouping
from fedray.federation.experiment import Experiment
from fedray.federation.messages import Order, Receipt, Reply
from fedray.federation.pool import Call, Pool
from fedray.federation.stacks import Fork
from fedray.methods.aggregators import Tally
from fedray.server.wall_clock import WallTimeline
from fedray.storage.client_states import ClientStates
from fedray.storage.state import State
from fedray.timing.timeline import Job, Turn


class Dispatcher:
    def __init__(self, experiment: Experiment, state: State, clients: ClientStates, pool: Pool, device: str) -> None:
        self.experiment, self.settings = experiment, experiment.settings
        self.state, self.clients, self.pool = state, clients, pool
        self.width, self.halves = grouping.stack_width(experiment, device), grouping.STACK_LIMITS[device].halves
        restored = Call("train", (), done=True, result=Reply(state.trained_ahead, Tally()))
        self.calls, state.trained_ahead = dict.fromkeys(state.trained_ahead, restored), {}
        self.timeline = experiment.timeline(state.clock)
        if self.settings.runtime.clock == "wall":
            self.timeline = WallTimeline(self.timeline, pool, lambda job: self._submit([job], summed=False))
            self.calls = self.timeline.calls

    def play(self) -> Iterator[tuple[Turn, dict[int, Receipt]]]:
        """One round's turns, each with the receipts of its arrivals. Take in each before asking for the next."""
        turns = self.settings.schedule.play(self.timeline)
        if not isinstance(self.timeline, WallTimeline):
            known = list(turns)
            if len(known) == 1 and not self.settings.schedule.asynchronous:
                yield known[0], self._train_and_sum([job for job in known[0].jobs if job.arrived])
                return
            turns = self._train_ahead(known)
        for turn in turns:
            serials = [job.serial for job in turn.jobs if job.arrived]
            yield turn, {serial: self.pool.result(self.calls.pop(serial)).receipts[serial] for serial in serials}

    def _train_and_sum(self, jobs: list[Job]) -> dict[int, Receipt]:
        """When all updates go into one step, each actor sums those that it has trained."""
        if not jobs:
            return {}
        stacks = grouping.stacks(jobs, self._size, self.width, self.halves)
        tree = grouping.balanced(stacks, self._work)
        depth = grouping.depth_for(self.pool.size, len(stacks), len(self.state.model.weights.parameters))
        calls = grouping.cut(tree, depth, lambda part: self._submit(part, summed=True))
        reply = grouping.fold(calls, self.pool.result, Reply.join)
        self.state.model.tally.merge(reply.tally)
        return reply.receipts

    def _train_ahead(self, turns: list[Turn]) -> Iterator[Turn]:
        """On the virtual clock it is known which jobs will arrive. They train in stacks, as their models appear."""
        later = [job for job in sorted(self.state.clock.in_flight) if not job.lost]
        due, taken = [job for turn in turns for job in turn.jobs if job.arrived] + later, 0
        # Small enough that the next stack is ready well before the server has to wait for this one.
        width = max(1, min(self.width, self.settings.cohort // 5))
        for number, turn in enumerate(turns):
            needed = any(job.arrived and job.serial not in self.calls for job in turn.jobs)
            if needed or number % width == 0:
                ready = self._ready(due[taken:])
                ready = ready if needed else ready[: len(ready) // width * width]
                for _, same_rate in itertools.groupby(sorted(ready, key=self._rate), key=self._rate):
                    jobs = list(same_rate)
                    for start in range(0, len(jobs), width):
                        stack = sorted(jobs[start : start + width], key=self._size, reverse=True)
                        self.calls |= dict.fromkeys((job.serial for job in stack), self._submit(stack, summed=False))
            yield turn
            taken += sum(job.arrived for job in turn.jobs)

    def trained_ahead(self) -> dict[int, Receipt]:
        """For a checkpoint: training these again, in other stacks, could change their last bits."""
        calls = {} if isinstance(self.timeline, WallTimeline) else self.calls
        return {serial: self.pool.result(call).receipts[serial] for serial, call in calls.items()}

    def _ready(self, due: list[Job]) -> list[Job]:
        """Jobs not yet launched whose model exists, and whose client has no earlier update still to be accepted."""
        firsts = {job.client: job for job in reversed(due)}
        return [
            job
            for job in due
            if job.version in self.state.versions and job.serial not in self.calls and firsts[job.client] is job
        ]

    def _submit(self, tree: list[Job] | Fork, summed: bool) -> Call:
        jobs = grouping.fold(tree, list, operator.add)
        versions = sorted({job.version for job in jobs})

        def order(job: Job) -> Order:
            return Order(job.serial, job.client, job.round, versions.index(job.version), self.clients.get(job.client))

        orders: object = grouping.fold(tree, lambda stack: list(map(order, stack)), Fork)
        models = [self.state.versions[version] for version in versions]
        sent = self.pool.share(models[0]) if len(models) == 1 else models  # Ray stores each argument on its own.
        memory = self.pool.share(self.state.model.memory) if self.settings.algorithm.remembers else None
        urgency = -self._work(jobs) if summed else min(job.finished for job in jobs)
        return self.pool.submit(
            "train", orders, summed, memory, sent, priority=urgency, returns=self._returns(len(jobs), summed)
        )

    def _returns(self, jobs: int, summed: bool) -> list[int]:
        vector, remembers = self.state.model.weights.parameters.nbytes, self.settings.algorithm.remembers
        rows = remembers + self.settings.keeps_residual
        return [vector] * (1 + remembers) * (1 if summed else jobs) + [rows * vector] * (jobs if rows else 0)

    def _size(self, job: Job) -> int:
        return int(self.experiment.sizes[job.client])

    def _work(self, stack: list[Job]) -> int:
        return sum(self.settings.local.step_count(self._size(job)) for job in stack)

    def _rate(self, job: Job) -> float:
        return self.settings.local.rate(job.round, self.settings.rounds)
