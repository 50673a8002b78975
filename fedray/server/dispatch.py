"""A dispatcher gets each job that will arrive trained, by the time the server needs it. Each clock has its own."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable

from fedray.base.randomness import stream
from fedray.base.vectors import Vector
from fedray.federation import stacks
from fedray.federation.experiment import Experiment
from fedray.federation.messages import JobRequest, JobResult, Train, TrainReply
from fedray.federation.pool import Call, Pool
from fedray.federation.stacks import Fork
from fedray.methods.aggregators import together
from fedray.methods.attacks import checked
from fedray.methods.secure.aggregator import Secure
from fedray.methods.secure.participant import sealed_bytes
from fedray.server.wall_clock import WallTimeline
from fedray.storage.client_states import ClientStates
from fedray.storage.state import State
from fedray.timing.timeline import Job, Timeline, Turn
from fedray.training.facts import STACK_LIMITS


class Dispatcher(ABC):
    timeline: Timeline

    def __init__(self, experiment: Experiment, state: State, client_states: ClientStates, pool: Pool) -> None:
        self.experiment = experiment
        self.settings = experiment.settings
        self.state = state
        self.client_states = client_states
        self.pool = pool
        self.calls: dict[int, Call] = {}
        """Each job that has been launched, and has not yet arrived, is in this call."""

    @abstractmethod
    def turns(self) -> Iterable[Turn]:
        """Play one round of the schedule."""

    def collect(self, turn: Turn) -> TrainReply:
        """Give the results of a turn's arrivals. The server has taken in all earlier turns."""
        reply = TrainReply()
        for job in turn.jobs:
            if job.arrived:
                whole: TrainReply = self.pool.result(self.calls.pop(job.serial))
                reply.results[job.serial] = whole.results[job.serial]
                reply.fallbacks.update(whole.fallbacks)
        return reply

    def trained_ahead(self) -> dict[int, JobResult]:
        """Give the results that a checkpoint must keep."""
        return {}

    def _submit(self, tree: list[Job] | Fork, aggregated: bool, forged: Vector | None = None) -> Call:
        jobs: list[Job] = stacks.items_of(tree)
        versions = sorted({job.version for job in jobs})

        def requests(stack: list[Job]) -> list[JobRequest] | Fork:
            return [
                JobRequest(
                    job.serial, job.client, job.round, versions.index(job.version), self.client_states.get(job.client)
                )
                for job in stack
            ]

        models = [self.state.versions[version] for version in versions]
        return self.pool.submit(
            Train(stacks.reduce_tree(tree, requests, Fork), aggregated, self.state.model.clip, forged),
            self.pool.broadcast(models[0]) if len(models) == 1 else models,
            self.pool.broadcast(self.state.model.memory) if self.settings.algorithm.remembers else None,
            priority=-self._steps(jobs) if aggregated else min(job.finished for job in jobs),
            result_bytes=self._result_bytes(len(jobs), aggregated),
        )

    def _result_bytes(self, jobs: int, aggregated: bool) -> list[int]:
        vector = self.state.model.weights.parameters.nbytes
        update = [vector, vector] if self.settings.algorithm.remembers else [vector]
        state = 4 * sum(self.experiment.client_state.values())
        if isinstance(self.settings.aggregator, Secure):
            update = [sealed_bytes(sum(self.experiment.summed.values()))]
        is_summed = aggregated and not self.experiment.aggregator.keeps_updates
        return update * (1 if is_summed else jobs) + [state] * (jobs if state else 0)

    def _size(self, job: Job) -> int:
        return int(self.experiment.roster.sizes[job.client])

    def _steps(self, jobs: list[Job]) -> int:
        return sum(self.settings.local.step_count(self._size(job)) for job in jobs)


class WallDispatcher(Dispatcher):
    """Each job trains alone as soon as it starts, and the schedule waits for it in real time."""

    def __init__(self, experiment: Experiment, state: State, client_states: ClientStates, pool: Pool) -> None:
        super().__init__(experiment, state, client_states, pool)
        virtual = experiment.timeline(state.clock)
        self.timeline = WallTimeline(virtual, pool, self.calls, lambda job: self._submit([job], aggregated=False))

    def turns(self) -> Iterable[Turn]:
        return self.settings.schedule.play(self.timeline)


class VirtualDispatcher(Dispatcher):
    """A whole round is worked out first. Only the jobs that will arrive are trained, and they train in stacks."""

    def __init__(self, experiment: Experiment, state: State, client_states: ClientStates, pool: Pool) -> None:
        super().__init__(experiment, state, client_states, pool)
        self.timeline = experiment.timeline(state.clock)
        self.width = stacks.stack_width(experiment)
        restored = Call(request=None, result=TrainReply(state.trained_ahead))
        self.calls.update(dict.fromkeys(state.trained_ahead, restored))
        state.trained_ahead = {}
        self.is_one_step = False
        """Whether all the updates of this round go into one step."""
        self.due: list[Job] = []
        """These jobs are still to arrive, in this round or a later one, in their order."""
        self.turns_collected = 0

    def turns(self) -> list[Turn]:
        turns = list(self.settings.schedule.play(self.timeline))
        later = [job for job in sorted(self.state.clock.in_flight) if not job.lost]
        self.is_one_step = len(turns) == 1 and not self.settings.schedule.asynchronous
        self.due = [job for turn in turns for job in turn.jobs if job.arrived] + later
        self.turns_collected = 0
        return turns

    def collect(self, turn: Turn) -> TrainReply:
        arrivals = [job for job in turn.jobs if job.arrived]
        if self.is_one_step:
            return (
                self._train_in_collusion(arrivals) if self.settings.attack.colludes else self._train_together(arrivals)
            )
        self._train_ahead(urgently=any(job.serial not in self.calls for job in arrivals))
        del self.due[: len(arrivals)]
        self.turns_collected += 1
        return super().collect(turn)

    def trained_ahead(self) -> dict[int, JobResult]:
        """Training these again, in other stacks, could change their last bits."""
        return {serial: self.pool.result(call).results[serial] for serial, call in self.calls.items()}

    def _train_in_collusion(self, jobs: list[Job]) -> TrainReply:
        """The bad clients come last, and send what they have forged from the honest updates."""
        attack = self.settings.attack
        bad_clients = attack.count(len(self.experiment.roster.sizes))
        bad = [job for job in jobs if job.client < bad_clients]
        reply = self._train_together([job for job in jobs if job.client >= bad_clients], aggregated=False)
        honest = [update for job in sorted(reply.results) if (update := reply.results[job].update)]
        forged = None
        if bad and honest:
            rng = stream(self.settings.seed, "collusion", self.state.clock.round)
            seen = together(honest, self.experiment.terms, rng, {})
            forged = checked(attack, attack.forge(seen, len(bad)), self.experiment.layout.size)
        return reply.join(self._train_together(bad, aggregated=False, forged=forged), self.experiment.aggregator)

    def _train_together(self, jobs: list[Job], aggregated: bool = True, forged: Vector | None = None) -> TrainReply:
        """Each worker gets branches of one tree of stacks and, if they are `aggregated`, adds up their updates."""
        if not jobs:
            return TrainReply()
        splits_cohort = STACK_LIMITS[self.experiment.model.device].splits_cohort
        leaves = stacks.into_stacks(jobs, self._size, self.width, splits_cohort)
        tree = stacks.balanced_tree(leaves, self._steps)
        depth = stacks.depth_for(self.pool.size, len(leaves), self.experiment.layout.size)
        calls = stacks.cut(tree, depth, lambda branch: self._submit(branch, aggregated, forged))
        join = functools.partial(TrainReply.join, aggregator=self.experiment.aggregator)
        return stacks.reduce_tree(calls, self.pool.result, join)

    def _train_ahead(self, urgently: bool) -> None:
        """Launch the jobs whose models have appeared: all of them if one is needed now, and else only full stacks."""
        # Stacks are small enough that the next is ready well before the server has to wait for this one.
        width = max(1, min(self.width, self.settings.cohort // 5))
        if not urgently and self.turns_collected % width:
            return
        ready = self._ready()
        if not urgently:
            ready = ready[: len(ready) // width * width]
        for _, same_rate in itertools.groupby(sorted(ready, key=self._rate), key=self._rate):
            jobs = list(same_rate)
            for start in range(0, len(jobs), width):
                stack = sorted(jobs[start : start + width], key=self._size, reverse=True)
                call = self._submit(stack, aggregated=False)
                self.calls.update({job.serial: call for job in stack})

    def _ready(self) -> list[Job]:
        """A job is ready once its model exists, and its client has no earlier update still to be accepted."""
        earliest = {job.client: job for job in reversed(self.due)}
        return [
            job
            for job in self.due
            if job.version in self.state.versions and job.serial not in self.calls and earliest[job.client] is job
        ]

    def _rate(self, job: Job) -> float:
        return self.settings.local.rate(job.round, self.settings.rounds)
