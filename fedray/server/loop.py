"""The server plays a round, takes in its arrivals, steps, evaluates and records."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedray.base.errors import TrainingFailed
from fedray.base.randomness import stream
from fedray.base.statelessness import Statelessness
from fedray.base.vectors import Weights, finite, finite_where_changed
from fedray.federation.experiment import Experiment
from fedray.federation.messages import JobResult, TrainOnGuide
from fedray.federation.pool import Pool
from fedray.methods.aggregators import Step
from fedray.methods.privacy import ClientLevel
from fedray.methods.secure.aggregator import Secure
from fedray.server import export, step
from fedray.server.dispatch import VirtualDispatcher, WallDispatcher
from fedray.server.evaluation import Evaluator, diverged
from fedray.server.own_models import Models
from fedray.server.secure import SecureRound
from fedray.storage.checkpoints import Checkpoints
from fedray.storage.folder import RunFolder
from fedray.storage.state import Best, Event, Record, State
from fedray.timing.timeline import Job, Turn

MAX_EMPTY_ROUNDS = 25
MAX_REJECTED_COHORTS = 3


@dataclass(frozen=True)
class Progress:
    """The driver hears this after each round."""

    record: Record
    done: bool
    warnings: list[str]


@dataclass(frozen=True)
class Finished:
    result: dict[str, Any]
    test_outputs: np.ndarray | None
    """This is what the task observed of each test row."""


@dataclass
class _Round:
    """This collects what happens in one round."""

    events: list[Event]
    settled: list[Event]
    """These jobs' weights are known, so they can be logged. Some may have ended in earlier rounds."""
    losses: list[tuple[float, int]]
    """Each accepted job has its loss and its client's size."""

    @property
    def train_loss(self) -> float | None:
        if not self.losses:
            return None
        return float(sum(loss * size for loss, size in self.losses) / sum(size for _, size in self.losses))


class Server:
    def __init__(self, experiment: Experiment, first_model: Weights, pool: Pool, path: Path, elapsed: float) -> None:
        """The server starts from the folder's newest checkpoint, if it has one."""
        self.experiment = experiment
        self.settings = experiment.settings
        self.statelessness = Statelessness(self.settings.parts())
        self.first_buffers = first_model.buffers
        self.pool = pool
        self.folder = RunFolder(path)
        self.checkpoints = Checkpoints(self.folder.checkpoint, self.settings.runtime.checkpoint_seconds)
        saved, self.client_states = self.checkpoints.load(pool.warnings.append)
        privacy = self.settings.privacy
        first_clip = privacy.first_clip if isinstance(privacy, ClientLevel) else None
        self.state = saved or State.first(first_model, self.settings.algorithm.remembers, first_clip)
        self.folder.rewind(self.state.log_sizes)
        self.began = time.monotonic() - elapsed - self.state.record.get("wall_seconds", 0)
        dispatcher = WallDispatcher if self.settings.runtime.clock == "wall" else VirtualDispatcher
        self.dispatcher = dispatcher(experiment, self.state, self.client_states, pool)
        self.evaluator = Evaluator(experiment, pool)
        self.fallbacks: set[str] = set()
        """The user has been told of these reasons for training plainly."""

    def progress(self) -> Progress:
        warnings = self.pool.warnings.copy()
        self.pool.warnings.clear()
        return Progress(self.state.record, self.settings.is_over(self.state.record), warnings)

    def play_round(self) -> Progress:
        state = self.state
        state.clock.round += 1
        played = _Round([], [], [])
        for turn in self.dispatcher.turns():
            self._play_turn(turn, played)
        self.statelessness.check()
        needed = {job.version for job in state.clock.in_flight} | {state.clock.version}
        state.versions = {version: weights for version, weights in state.versions.items() if version in needed}

        state.record = {
            **self.experiment.totals(state.clock),
            "accepted": len(played.losses),
            "dropped": len(played.events) - len(played.losses),
            "train_loss": None if self.experiment.is_private else played.train_loss,
        }
        if "unclipped" in self.experiment.summed:
            state.record["clip"] = state.model.clip
        failure = self._failure(played.events)
        is_due = state.clock.round % self.settings.evaluate.every == 0 or self.settings.is_over(state.record)
        if is_due and not failure:
            self._evaluate()
        state.record["wall_seconds"] = self._wall_seconds()
        played.settled.sort(key=lambda event: (event.finished, event.client))
        state.log_sizes = self.folder.append([state.record], played.settled)
        if failure:
            raise failure
        if self.checkpoints.due:
            self._checkpoint()
        return self.progress()

    def catch_up(self, round_number: int) -> None:
        """After a restart, play again the rounds that the driver has already heard of."""
        while self.state.clock.round < round_number:
            self.play_round()

    def finish(self, test: bool) -> Finished:
        """Write the models, and give the result. Trials pass `test=False`, since no search may see the test split."""
        state = self.state
        self._checkpoint()
        if "val_loss" not in state.record:
            self._evaluate()
        assert state.best
        never_stepped = [replace(event, status="unused") for event in state.buffered.values()]
        self.folder.append([], never_stepped + Event.unfinished(state.clock))
        result: dict[str, Any] = {"rounds": state.clock.round, "best_round": state.best.round}
        result |= {key: value for key, value in state.record.items() if key.startswith(("sim_", "bytes_", "val_"))}
        if accountant := self.experiment.accountant:
            result |= {"epsilon": state.record["epsilon"], "delta": accountant.delta, "noise": accountant.noise}
            if isinstance(self.settings.privacy, ClientLevel):
                result["epsilon_without_sampling"] = accountant.epsilon_without_sampling(state.clock.round)
        if self.settings.is_out_of_patience(state.record):
            result["stopped_by"] = "patience"
        last = self._models
        best = None if state.best.round == state.clock.round else Models(state.best.weights, self.client_states.at_mark)
        outputs = None
        if test:
            scores, details, outputs = self.evaluator.test_in_full(last)
            self.folder.write_details(details)
            at_best = self.evaluator.scores("test", best) if best else scores
            result |= scores
            result |= {f"best_{key}": value for key, value in at_best.items() if key.startswith("test_")}
        export.write_models(self.experiment, self.pool, self.folder, last, best)
        return Finished({**result, "wall_seconds": self._wall_seconds()}, outputs)

    @property
    def _models(self) -> Models:
        return Models(self.state.model.weights, self.client_states.get)

    def _play_turn(self, turn: Turn, played: _Round) -> None:
        state = self.state
        reply = self.dispatcher.collect(turn)
        secure = None
        if isinstance(self.settings.aggregator, Secure):
            secure = SecureRound(self.experiment, turn, state.clock.round)
            if secure.is_void:
                return self._play_void_turn(turn, played)
        step.merge(state.model, reply.partial, self.experiment)
        for reason in sorted(reply.fallbacks - self.fallbacks):
            self.fallbacks.add(reason)
            self.pool.warnings.append(f"Some jobs ran on plain PyTorch, which is slower, since {reason}.")
        downloads = {}
        for job in turn.jobs:
            event = Event.of(job, state.clock.round, self.experiment.job_bytes.up)
            played.events.append(event)
            if job.arrived and self._accept(job, reply.results[job.serial], event):
                played.losses.append((reply.results[job.serial].train_loss, self.experiment.roster.sizes[job.client]))
                downloads[job.serial] = state.versions[job.version]
            else:
                self.dispatcher.timeline.report_missing(job)
                played.settled.append(event)
        if secure:
            state.model.partial = secure.opened(state.model, self.pool)
        if turn.step:
            played.settled += self._step(downloads)
        return None

    def _play_void_turn(self, turn: Turn, played: _Round) -> None:
        """Too few clients arrived to unmask their sum. The round keeps its cost, and changes no client's state."""
        number = self.state.clock.round
        self.pool.warnings.append(f"Round {number} is void: too few clients arrived to unmask their sum.")
        for job in turn.jobs:
            event = Event.of(job, number, self.experiment.job_bytes.up)
            event.status = "unused" if job.arrived else event.status
            played.events.append(event)
            played.settled.append(event)
        self._step({})

    def _accept(self, job: Job, result: JobResult, event: Event) -> bool:
        """Accept an arrival, unless it is not finite. Only then does its client's state change."""
        state = self.state
        if result.rejected:
            event.status = "rejected"
            state.rejections += 1
            return False
        state.last_accepting_round = state.clock.round
        state.rejections = 0
        self.dispatcher.timeline.report(job, result.train_loss, result.rms_loss)
        if result.state is not None:
            self.client_states.put(job.client, self.pool.detach(result.state))
        if result.update:
            step.add(state.model, result.update, self.settings.schedule.discount(job.staleness), self.experiment)
        state.buffered[job.serial] = event
        return True

    def _step(self, downloads: dict[int, Weights]) -> list[Event]:
        """Make the next version of the model, and give the buffered jobs, which now have their weights."""
        state = self.state
        discounts = {job: self.settings.schedule.discount(event.staleness) for job, event in state.buffered.items()}
        model = state.model
        version = next(reversed(state.versions))
        reference = None
        if self.experiment.aggregator.trains_on_guide and model.partial.scores:
            reference = self.pool.result(self.pool.submit(TrainOnGuide(state.clock.round, version), model.weights))
        rng = stream(self.settings.seed, "aggregator", version)
        known = Step(model.weights, downloads, discounts, model.recent_scores, model.aggregator, rng, reference)
        weights = step.step(model, known, version, self.experiment)
        if weights is None:
            self.pool.warnings.append(f"Round {state.clock.round}: every update scored 0, so the model stays as it is.")
        for job, weight in (weights or {}).items():
            state.buffered[job].weight = weight
        state.versions[version + 1] = model.weights
        stepped = list(state.buffered.values())
        state.buffered = {}
        return stepped

    def _evaluate(self) -> None:
        state = self.state
        evaluate = self.settings.evaluate
        for split in ("val", "test") if evaluate.test else ("val",):
            state.record |= self.evaluator.scores(split, self._models)
        score = self.settings.score(state.record)
        if state.best is None or score > state.best.score:
            state.best = Best(state.clock.round, score, state.model.weights)
            if self.settings.personal.personalises:
                self.client_states.mark()
        if self.settings.stop.patience:
            state.record["best_round"] = state.best.round

    def _failure(self, events: list[Event]) -> TrainingFailed | None:
        state = self.state
        number = state.clock.round
        if rejected := sorted({event.client for event in events if event.status == "rejected"}):
            named = ", ".join(map(str, rejected[:20])) + ("…" if len(rejected) > 20 else "")
            self.pool.warnings.append(f"Round {number}: rejected client {named}, whose update is not finite.")
        weights = state.model.weights
        if not (finite(weights.parameters) and finite_where_changed(weights.buffers, self.first_buffers)):
            return diverged(self.experiment, f"after round {number} the model is no longer finite")
        if isinstance(self.settings.privacy, ClientLevel):  # Empty rounds are usual, and stopping would tell of them.
            return None
        empty_rounds = number - state.last_accepting_round
        ends_with_nothing = self.settings.is_over(state.record) and empty_rounds == number
        given_up = empty_rounds >= MAX_EMPTY_ROUNDS or ends_with_nothing
        if state.rejections >= (1 if given_up else MAX_REJECTED_COHORTS * self.settings.cohort):
            return diverged(self.experiment, f"the last {state.rejections} updates were rejected as not finite")
        if given_up:
            void = ", or in a void round" if isinstance(self.settings.aggregator, Secure) else ""
            return TrainingFailed(
                f"No update was accepted in {empty_rounds} rounds: every job was late or lost{void}. Raise "
                "schedule.seconds, lower the devices' dropout, or keep clients online for longer; `fedray plan` shows "
                "who is dropped."
            )
        return None

    def _checkpoint(self) -> None:
        self.folder.sync_logs()
        self.checkpoints.save(replace(self.state, trained_ahead=self.dispatcher.trained_ahead()), self.client_states)

    def _wall_seconds(self) -> float:
        return round(time.monotonic() - self.began, 4)
