"""This is the first half of an update's route. `server/step.py` is the second.

    train → keep local tensors → attack → message → compress → decode → clip → score → seal → add

Decoding and scoring are the server's work, but they are done here, where the upload is. `JobRunner._send` is the route
after training. A `Partial` holds the updates that have been added so far, usually as weighted sums.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedray.base.determinism import seeded
from fedray.base.errors import InputError, RunError
from fedray.base.randomness import stream
from fedray.base.vectors import Vector, Weights, change_between, finite, finite_where_changed, read_only
from fedray.client import kept_tensors
from fedray.client.personal import FurtherTraining, own_model
from fedray.federation.client_state import ClientState
from fedray.federation.experiment import Experiment
from fedray.federation.messages import JobRequest, JobResult, Train, TrainReply
from fedray.methods.aggregators import Score, Update, WeightedMean
from fedray.methods.algorithms import LocalWork
from fedray.methods.attacks import checked
from fedray.methods.local_step import Client
from fedray.methods.privacy import ClientLevel, SampleLevel
from fedray.methods.secure import fixed_point, participant
from fedray.methods.secure.aggregator import Secure
from fedray.methods.weighting import Candidate, Guided, GuidePass, KnownAhead
from fedray.training import passes
from fedray.training.feed import Feed
from fedray.training.personal import Ditto, FedRep
from fedray.training.private import Noising
from fedray.training.trainer import Hooks, LocalJob, Trained, Trainer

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
    download: Weights
    rows: np.ndarray
    state: ClientState | None
    work: LocalWork

    @classmethod
    def of(
        cls,
        request: JobRequest,
        experiment: Experiment,
        download: Weights,
        rows: np.ndarray,
        server_memory: Vector | None,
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
        return cls(request, download, rows, state, work)

    @property
    def personal(self) -> Vector | None:
        return None if self.state is None else self.state.get("personal")


@dataclass(frozen=True)
class Outcome:
    """Training has left this of one job."""

    loss: float
    rms_loss: float
    upload: dict[str, Vector]
    start: Weights
    """The `delta` of the upload is the change from this model."""
    personal_model: Weights | None
    """Ditto has trained this one too."""
    hooks: Hooks | None


class JobRunner:
    """A runner takes stacks of jobs along the route, with one trainer."""

    def __init__(
        self, experiment: Experiment, trainer: Trainer, feed: Callable[[str], Feed], caller: Caller, request: Train
    ) -> None:
        self.request = request
        self.experiment = experiment
        self.settings = experiment.settings
        self.trainer = trainer
        self.feed = feed
        self.caller = caller

    def run(self, jobs: list[Job]) -> TrainReply:
        """The jobs come in order of falling size, and share a learning rate.

        If they are `aggregated`, all go into the coming step, so their updates are added here. Else each is sent back.
        """
        reply = TrainReply()
        aggregated = self.request.aggregated
        personal_models = self._train_personal_models(jobs)
        with seeded(self._stream("model noise", jobs[0]), self.trainer.network.device):
            training = self._local_jobs(jobs)
            trained, uploads = self._train(jobs, training)
            if not self.caller.wants_result():
                return reply
            may_sum_at_once = aggregated and not self.settings.needs_single_updates
            if may_sum_at_once and (summed := self._sum_on_device(jobs, trained, uploads)):
                return summed
            uploads["delta"] = trained.changes()
            for index, job in enumerate(jobs):
                outcome = Outcome(
                    loss=float(trained.losses[index]),
                    rms_loss=float(trained.rms_losses[index]),
                    upload={name: rows[index] for name, rows in uploads.items()},
                    start=training[index].start,
                    personal_model=personal_models[index] if personal_models else None,
                    hooks=training[index].hooks,
                )
                result = self._send(job, outcome)
                if aggregated and result.update:
                    self.experiment.aggregator.add(reply.partial, result.update, 1.0, self.experiment.terms)
                    result = replace(result, update=None)
                reply.results[job.request.job] = result
        return reply

    def _train_personal_models(self, jobs: list[Job]) -> list[Weights]:
        method = self.settings.personal
        if not isinstance(method, Ditto):
            return []
        downloads = [job.download for job in jobs]
        own = self._from_own_models(jobs)
        models = self._further().pulled_toward(method, own, downloads, jobs[0].work.lr)
        if not self.experiment.is_private:
            return models
        # These train without noise, so one that diverges must not get the update rejected. It stays as it was.
        return [model if finite(model.parameters) else job.start for model, job in zip(models, own)]

    def _local_jobs(self, jobs: list[Job]) -> list[LocalJob]:
        """Each job starts from its download, with its client's local tensors in it. FedRep first trains those alone."""
        method = self.settings.personal
        frozen: frozenset[str] = frozenset()
        if isinstance(method, FedRep):
            starts = self._further().of_heads(method, self._from_own_models(jobs), jobs[0].work.lr)
            frozen = method.local_tensors(self.experiment.model)
        elif method.splits_model:
            starts = [own_model(self.experiment, job.download, job.personal) for job in jobs]
        else:
            starts = [job.download for job in jobs]
        correction = self.settings.algorithm.correction
        return [
            LocalJob(
                start=start,
                rows=job.rows,
                rng=self._stream("batches", job),
                correction=correction(job.work),
                frozen=frozen,
                hooks=self._hooks(job),
                noising=self._noising(job),
            )
            for job, start in zip(jobs, starts)
        ]

    def _train(self, jobs: list[Job], training: list[LocalJob]) -> tuple[Trained, dict[str, np.ndarray]]:
        """Also give what the clients upload beside their changes, each as clients × entries."""
        local = self.settings.local
        uploads = {}
        if self.settings.algorithm.measures_sensitivity:
            measuring = [
                LocalJob(own.start, job.rows, self._stream("sensitivity", job)) for job, own in zip(jobs, training)
            ]
            uploads["sensitivity"] = passes.sensitivities(self.trainer, measuring, self.feed("train"), local)
        trained = self.trainer.train(training, self.feed("train"), local, jobs[0].work.lr, self.caller.wants_result)
        uploads["buffers"] = trained.buffers()
        return trained, uploads

    def _send(self, job: Job, outcome: Outcome) -> JobResult:
        """Take one client's trained change as far as a scored update, and propose the client's new state."""
        experiment = self.experiment
        settings = self.settings
        algorithm = settings.algorithm
        loss = outcome.loss
        new_state = self._new_state(outcome)
        if "personal" in new_state and not self._keep(job, outcome, new_state["personal"]):
            return JobResult(rejected=True)
        upload = self._without_local_tensors(job, {**outcome.upload, "delta": self._attacked(job, outcome)})
        if experiment.is_private:  # A buffer that training had changed would carry the data past the noise.
            upload["buffers"] = job.download.buffers

        # The message is what the algorithm sends for the change, plus what compression left out last time.
        message = np.asarray(algorithm.message(upload["delta"], job.work), np.float32)
        if job.state and "residual" in job.state:
            message = np.add(message, job.state["residual"], out=new_state["residual"])
        if not self._is_finite(job, loss, {**upload, "delta": message}):
            return JobResult(rejected=True)

        # Compress and decode.
        decoded = self._transmitted(job, message) if settings.compression.compresses else message
        if "memory" in new_state:
            np.add(job.work.client_memory, decoded, out=new_state["memory"])
        if "residual" in new_state:
            np.subtract(message, decoded, out=new_state["residual"])
        delta = upload["delta"] if settings.delivers_intact else algorithm.rebuild(decoded, job.work)

        vectors = {**upload, "delta": delta}
        if isinstance(settings.privacy, ClientLevel):
            assert self.request.clip
            vectors |= settings.privacy.clipped(delta, self.request.clip)

        score = self._score(job, loss, vectors["delta"], upload["buffers"])
        if score is None or (experiment.is_private and not finite(vectors["delta"])):
            return JobResult(rejected=True)
        if experiment.exact_lora:
            rebuilt = Weights(job.download.parameters + delta, upload["buffers"])
            vectors["buffers"] = experiment.exact_lora.shifted_bases(rebuilt, +1)
        update = Update(score, vectors, algorithm.scale(job.work))
        if isinstance(settings.aggregator, Secure):
            if (sealed := self._sealed(job, update)) is None:
                return JobResult(rejected=True)
            update = sealed
        if algorithm.remembers:
            update = replace(
                update, memory_change=decoded, memory_share=float(experiment.memory_shares[job.request.client])
            )
        return JobResult(False, loss, new_state.array if new_state.array.size else None, update, outcome.rms_loss)

    def _attacked(self, job: Job, outcome: Outcome) -> Vector:
        attack = self.settings.attack
        delta = outcome.upload["delta"]
        if job.request.client >= attack.count(len(self.experiment.roster.sizes)):
            return delta
        if self.request.forged is not None:
            return self.request.forged
        return checked(attack, attack.send(read_only(delta), self._stream("attack", job)), len(delta))

    def _sealed(self, job: Job, update: Update) -> Update | None:
        """Weigh an update, and seal it until its turn in the secure sum. Give None if it is then not finite."""
        [weight] = update.score.values
        vectors = {**update.vectors, "buffers": change_between(job.download.buffers, update.vectors["buffers"])}
        weighted = [
            vectors[name] * np.float32(weight * update.scale if name == "delta" else weight)
            for name in self.experiment.summed
        ]
        if not finite(*weighted):
            return None
        seal = functools.partial(participant.sealed, self.experiment.secret, job.request.client)
        sealed = {"exponents": seal(list(map(fixed_point.exponent_words, weighted))), "values": seal(weighted)}
        return Update(update.score, sealed)

    def _new_state(self, outcome: Outcome) -> ClientState:
        """Make room for the client's vectors, followed by what the algorithm's hooks have kept."""
        lengths = self.experiment.client_state
        tail = kept_tensors.packed(outcome.hooks.client.state) if outcome.hooks else _zeros(0)
        state = ClientState(lengths, self.caller.allocate((sum(lengths.values()) + len(tail),), np.float32))
        state.tail[:] = tail
        return state

    def _keep(self, job: Job, outcome: Outcome, personal: Vector) -> bool:
        """Write the client's own tensors into its new state, and say whether they are finite."""
        upload = outcome.upload
        model = outcome.personal_model or Weights(outcome.start.parameters + upload["delta"], upload["buffers"])
        self.experiment.personal.take(model, personal)
        return finite(model.parameters) and finite_where_changed(model.buffers, job.download.buffers)

    def _without_local_tensors(self, job: Job, upload: dict[str, Vector]) -> dict[str, Vector]:
        """To the server, a local tensor seems never to change."""
        local = self.experiment.local
        if not local.size:
            return upload
        buffers = local.buffers.replaced(upload["buffers"], local.buffers.take(job.download.buffers))
        others = {name: local.parameters.replaced(vector, 0) for name, vector in upload.items() if name != "buffers"}
        return {**others, "buffers": buffers}

    def _transmitted(self, job: Job, message: Vector) -> Vector:
        """A compressor is given only the entries that travel."""
        travelling = self.experiment.travelling
        make_rng = functools.partial(self._stream, "compression", job)
        transmit = functools.partial(self.settings.compression.transmit, size=travelling.trainable, make_rng=make_rng)
        if not self.experiment.local.parameters.size:
            return transmit(message)
        return travelling.parameters.replaced(_zeros(len(message)), transmit(travelling.parameters.take(message)))

    def _score(self, job: Job, loss: float, delta: Vector, buffers: Vector) -> Score | None:
        """Give None for a score that is not finite."""
        weighting = self.settings.weighting
        layout = self.experiment.layout

        def run_guide() -> GuidePass:
            if not len(self.feed("guide").examples):
                raise InputError(
                    f"weighting: {weighting.kind} reads the guide set, but data.validation=whole leaves none. "
                    "Remove that key."
                )
            rebuilt = Weights(job.download.parameters + delta, buffers)
            batch_size = weighting.batch_size if isinstance(weighting, Guided) else _GUIDE_BATCH_SIZE
            return passes.guide_pass(self.trainer, rebuilt, self.feed("guide"), batch_size)

        known_loss = math.nan if isinstance(self.settings.privacy, SampleLevel) else loss
        given = weighting.score(
            Candidate(job.request.client, len(job.rows), known_loss, read_only(delta), layout, run_guide)
        )
        values = np.atleast_1d(np.asarray(-1 if given is None else given, float))
        if not finite(values):
            return None
        if values.shape not in ((1,), (1 + len(layout.parameters),)) or values.min() < 0:
            raise RunError(f"{weighting.kind} gave the score {given}. It must give a number of 0 or more.")
        return Score(job.request.job, values.tolist(), len(job.rows), job.work.steps, job.request.client)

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
        results = {
            job.request.job: JobResult(False, float(loss), rms_loss=float(rms_loss))
            for job, loss, rms_loss in zip(jobs, trained.losses, trained.rms_losses)
        }
        return TrainReply(results, partial)

    def _is_finite(self, job: Job, loss: float, upload: dict[str, Vector]) -> bool:
        others = [vector for name, vector in upload.items() if name != "buffers"]
        return (
            bool(np.isfinite(loss))
            and finite(*others)
            and finite_where_changed(upload["buffers"], job.download.buffers)
        )

    def _further(self) -> FurtherTraining:
        return FurtherTraining(self.experiment, self.trainer, self.feed("train"), self.caller.wants_result)

    def _from_own_models(self, jobs: list[Job]) -> list[LocalJob]:
        starts = [own_model(self.experiment, job.download, job.personal) for job in jobs]
        return [LocalJob(start, job.rows, self._stream("personal batches", job)) for job, start in zip(jobs, starts)]

    def _noising(self, job: Job) -> Noising | None:
        privacy = self.settings.privacy
        if not isinstance(privacy, SampleLevel):
            return None
        assert self.experiment.accountant
        secret = self.experiment.secret.derive("sample noise", job.request.client, job.request.job)
        may_batch = self.settings.runtime.accelerate and self.experiment.recipe.inputs != "text"
        return Noising(privacy.clip, self.experiment.accountant.noise, secret, may_batch)

    def _hooks(self, job: Job) -> Hooks | None:
        if not self.settings.algorithm.has_local_hooks:
            return None
        device = self.trainer.network.device
        counts = self.feed("train").examples.take(job.rows).class_counts(len(self.experiment.roster.classes))
        client = Client(
            number=job.request.client,
            class_counts=torch.tensor(counts, dtype=torch.float32, device=device),
            generator=torch.Generator(device).manual_seed(int(self._stream("local steps", job).integers(2**62))),
            state={} if job.state is None else kept_tensors.unpacked(job.state.tail, device),
        )
        return Hooks(self.settings.algorithm, client)

    def _stream(self, purpose: str, job: Job) -> np.random.Generator:
        return stream(self.experiment.job_seed, purpose, job.request.client, job.request.job)


@functools.lru_cache(4)
def _zeros(size: int) -> Vector:
    return np.broadcast_to(np.float32(0), size)
