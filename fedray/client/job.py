"""This is the first half of an update's route. `server/step.py` is the second.

    train → message → compress → decode → score → add

Decoding and scoring are the server's work, but they are done here, where the upload is. `JobRunner._send` is the route
from the message on. A `Partial` holds the updates that have been added so far, usually as weighted sums.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedray.base.determinism import seeded
from fedray.base.errors import RunError
from fedray.base.randomness import stream
from fedray.base.vectors import Vector, Weights, finite, finite_where_changed, read_only
from fedray.federation.client_state import ClientState
from fedray.federation.experiment import Experiment
from fedray.federation.messages import JobRequest, JobResult, TrainReply
from fedray.methods.aggregators import Score, Update, WeightedMean
from fedray.methods.algorithms import LocalWork
from fedray.methods.weighting import Candidate, Guided, GuidePass, KnownAhead
from fedray.training import passes
from fedray.training.feed import Feed
from fedray.training.trainer import LocalJob, Trained, Trainer

_GUIDE_BATCH_SIZE = Guided.model_fields["batch_size"].default


@dataclass(frozen=True)
class Caller:
    """Whoever sent a request offers the worker these."""

    wants_result: Callable[[], bool] = lambda: True
    allocate: Callable[..., Vector] = np.empty
    """This makes room for a client's new state, where the server can read it if that is possible."""


@dataclass(frozen=True)
class Job:
    """A request is resolved into all that its job reads. No job leaves anything behind that could change the next."""

    request: JobRequest
    start: Weights
    rows: np.ndarray
    state: ClientState | None
    work: LocalWork

    @classmethod
    def of(
        cls, request: JobRequest, experiment: Experiment, start: Weights, rows: np.ndarray, server_memory: Vector | None
    ) -> "Job":
        settings = experiment.settings
        state = None if request.state is None else ClientState(experiment.client_state, read_only(request.state))
        zero = _zeros(experiment.layout.size)
        work = LocalWork(
            lr=settings.local.rate(request.round, settings.rounds),
            steps=settings.local.effective_steps(len(rows)),
            client_memory=zero if state is None else state.get("memory", zero),
            server_memory=zero if server_memory is None else read_only(server_memory),
            layout=experiment.layout,
        )
        return cls(request, start, rows, state, work)


class JobRunner:
    """A runner takes stacks of jobs along the route, with one trainer."""

    def __init__(self, experiment: Experiment, trainer: Trainer, feed: Callable[[str], Feed], caller: Caller) -> None:
        self.experiment = experiment
        self.settings = experiment.settings
        self.trainer = trainer
        self.feed = feed
        self.caller = caller

    def run(self, jobs: list[Job], aggregated: bool) -> TrainReply:
        """The jobs come in order of falling size, and share a learning rate.

        If they are `aggregated`, all go into the coming step, so their updates are added here. Else each is sent back.
        """
        reply = TrainReply()
        with seeded(self._stream("model noise", jobs[0]), self.trainer.network.device):
            trained, uploads = self._train(jobs)
            if not self.caller.wants_result():
                return reply
            may_sum_at_once = aggregated and not self.settings.needs_single_updates
            if may_sum_at_once and (summed := self._sum_on_device(jobs, trained, uploads)):
                return summed
            uploads["delta"] = trained.changes()
            for index, job in enumerate(jobs):
                upload = {name: rows[index] for name, rows in uploads.items()}
                result = self._send(job, float(trained.losses[index]), upload)
                if aggregated and result.update:
                    self.experiment.aggregator.add(reply.partial, result.update, 1.0, self.experiment.terms)
                    result = replace(result, update=None)
                reply.results[job.request.job] = result
        return reply

    def _train(self, jobs: list[Job]) -> tuple[Trained, dict[str, np.ndarray]]:
        """Also give what the clients upload beside their changes, each as clients × entries."""
        algorithm = self.settings.algorithm
        local = self.settings.local
        uploads = {}
        if algorithm.measures_sensitivity:
            measuring = [LocalJob(job.start, job.rows, self._stream("sensitivity", job)) for job in jobs]
            uploads["sensitivity"] = passes.sensitivities(self.trainer, measuring, self.feed("train"), local)
        training = [
            LocalJob(job.start, job.rows, self._stream("batches", job), algorithm.correction(job.work)) for job in jobs
        ]
        trained = self.trainer.train(training, self.feed("train"), local, jobs[0].work.lr, self.caller.wants_result)
        uploads["buffers"] = trained.buffers()
        return trained, uploads

    def _send(self, job: Job, loss: float, upload: dict[str, Vector]) -> JobResult:
        """Take one client's trained change as far as a scored update, and propose the client's new state."""
        settings = self.settings
        algorithm = settings.algorithm
        lengths = self.experiment.client_state
        new_state = ClientState(lengths, self.caller.allocate((sum(lengths.values()),), np.float32))

        # The message is what the algorithm sends for the change, plus what compression left out last time.
        message = np.asarray(algorithm.message(upload["delta"], job.work), np.float32)
        if job.state and "residual" in job.state:
            message = np.add(message, job.state["residual"], out=new_state["residual"])
        if not self._is_finite(job, loss, {**upload, "delta": message}):
            return JobResult(rejected=True)

        # Compress and decode.
        decoded = message
        if settings.compression.compresses:
            make_rng = functools.partial(self._stream, "compression", job)
            decoded = settings.compression.transmit(message, self.experiment.layout.trainable, make_rng)
        if "memory" in new_state:
            np.add(job.work.client_memory, decoded, out=new_state["memory"])
        if "residual" in new_state:
            np.subtract(message, decoded, out=new_state["residual"])
        delta = upload["delta"] if settings.delivers_intact else algorithm.rebuild(decoded, job.work)

        score = self._score(job, loss, delta, upload["buffers"])
        if score is None:
            return JobResult(rejected=True)
        update = Update(score, {**upload, "delta": delta}, algorithm.scale(job.work))
        if algorithm.remembers:
            update = replace(
                update, memory_change=decoded, memory_share=float(self.experiment.memory_shares[job.request.client])
            )
        return JobResult(rejected=False, train_loss=loss, state=new_state.array if new_state else None, update=update)

    def _score(self, job: Job, loss: float, delta: Vector, buffers: Vector) -> Score | None:
        """Give None for a score that is not finite."""
        weighting = self.settings.weighting
        layout = self.experiment.layout

        def run_guide() -> GuidePass:
            rebuilt = Weights(job.start.parameters + delta, buffers)
            batch_size = weighting.batch_size if isinstance(weighting, Guided) else _GUIDE_BATCH_SIZE
            return passes.guide_pass(self.trainer, rebuilt, self.feed("guide"), batch_size)

        given = weighting.score(Candidate(job.request.client, len(job.rows), loss, read_only(delta), layout, run_guide))
        values = np.atleast_1d(np.asarray(-1 if given is None else given, float))
        if not finite(values):
            return None
        if values.shape not in ((1,), (1 + len(layout.parameters),)) or values.min() < 0:
            raise RunError(f"{weighting.kind} gave the score {given}. It must give a number of 0 or more.")
        return Score(job.request.job, values.tolist(), len(job.rows), job.work.steps)

    def _sum_on_device(self, jobs: list[Job], trained: Trained, uploads: dict[str, np.ndarray]) -> TrainReply | None:
        """Where no part needs single updates, the whole route comes to one weighted sum of the stack.

        Give None if anything is not finite, since each update must then be looked at.
        """
        weighting = self.settings.weighting
        aggregator = self.experiment.aggregator
        assert isinstance(weighting, KnownAhead) and isinstance(aggregator, WeightedMean)
        scores = [
            Score(job.request.job, [float(weighting.score_of_size(len(job.rows)))], len(job.rows), job.work.steps)
            for job in jobs
        ]
        factors = [score.values[0] * self.settings.algorithm.scale(job.work) for score, job in zip(scores, jobs)]
        partial = aggregator.of_stack(scores, trained.weighted_sum(np.array(factors)), uploads)
        if not finite(trained.losses, *partial.sums.values()):
            return None
        results = {job.request.job: JobResult(False, float(loss)) for job, loss in zip(jobs, trained.losses)}
        return TrainReply(results, partial)

    def _is_finite(self, job: Job, loss: float, upload: dict[str, Vector]) -> bool:
        others = [vector for name, vector in upload.items() if name != "buffers"]
        return (
            bool(np.isfinite(loss)) and finite(*others) and finite_where_changed(upload["buffers"], job.start.buffers)
        )

    def _stream(self, purpose: str, job: Job) -> np.random.Generator:
        return stream(self.settings.seed, purpose, job.request.client, job.request.job)


@functools.lru_cache(4)
def _zeros(size: int) -> Vector:
    return np.broadcast_to(np.float32(0), size)
