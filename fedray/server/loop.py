"""The server's loop: play a round, take in its arrivals, step, evaluate, record."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedray.base.errors import TrainingFailed, contained
from fedray.base.vectors import finite
from fedray.data.dataset import Dataset
from fedray.federation.experiment import Experiment
from fedray.federation.messages import Blueprint, Receipt
from fedray.federation.pool import Pool
from fedray.server.dispatch import Dispatcher
from fedray.server.evaluation import Evaluator, diverged
from fedray.storage.checkpoints import Checkpoints
from fedray.storage.folder import RunFolder
from fedray.storage.state import Best, Event, Record, State
from fedray.timing.timeline import Job

MAX_EMPTY_ROUNDS = 25
MAX_REJECTED_COHORTS = 3


@dataclass(frozen=True)
class Progress:
    """What the driver hears after each round."""

    record: Record
    done: bool
    warnings: list[str]


class Server:
    def __init__(
        self, experiment: Experiment, dataset: Dataset, pool: Pool, blueprint: Blueprint, path: Path, elapsed: float
    ) -> None:
        self.experiment, self.settings, self.layout = experiment, experiment.settings, blueprint.layout
        self.pool, self.folder = pool, RunFolder(path)
        self.checkpoints = Checkpoints(self.folder.checkpoint, self.settings.runtime.checkpoint_seconds)
        saved, self.clients = self.checkpoints.load(pool.warnings.append)
        self.state = saved or State.first(blueprint.first_model, self.settings.algorithm.remembers)
        self.folder.rewind(self.state.log_sizes)
        self.began = time.monotonic() - elapsed - self.state.record.get("wall_seconds", 0)
        self.dispatcher = Dispatcher(experiment, self.state, self.clients, pool, blueprint.device)
        self.evaluator = Evaluator(experiment, dataset, pool)

    def call(self, method: str, *args: Any) -> Any:
        with contained(), np.errstate(all="ignore"):
            return getattr(self, method)(*args)

    def progress(self) -> Progress:
        warnings = self.pool.warnings.copy()
        self.pool.warnings.clear()
        return Progress(self.state.record, self.settings.is_over(self.state.record), warnings)

    def play_round(self) -> Progress:
        state, events, settled, losses = self.state, [], [], []
        state.clock.round += 1
        for turn, receipts in self.dispatcher.play():
            for job in turn.jobs:
                events.append(event := Event.of(job, state.clock.round, self.experiment.job_bytes[1]))
                if job.arrived and self._take_in(job, receipts[job.serial], event):
                    losses.append((receipts[job.serial].train_loss, self.experiment.sizes[job.client]))
                if job.serial not in state.buffered:
                    settled.append(event)
            if turn.step:
                settled += self._step()
        needed = {job.version for job in state.clock.in_flight} | {state.clock.version}
        state.versions = {version: weights for version, weights in state.versions.items() if version in needed}

        trained = sum(size for _, size in losses)
        state.record = {
            **self.experiment.totals(state.clock),
            "accepted": len(losses),
            "dropped": len(events) - len(losses),
            "train_loss": float(sum(loss * size for loss, size in losses) / trained) if losses else None,
        }
        failure = self._failure(events)
        if not failure and (
            state.clock.round % self.settings.evaluate.every == 0 or self.settings.is_over(state.record)
        ):
            self._evaluate()
        state.record["wall_seconds"] = round(time.monotonic() - self.began, 4)
        state.log_sizes = self.folder.append([state.record], sorted(settled, key=lambda e: (e.finished, e.client)))
        if failure:
            raise failure
        if self.checkpoints.due:
            self._checkpoint()
        return self.progress()

    def catch_up(self, round_number: int) -> None:
        """After a restart, play again the rounds that the driver has already heard of."""
        while self.state.clock.round < round_number:
            self.play_round()

    def finish(self, test: bool) -> dict[str, Any]:
        """Write the model, and return the result. Trials pass `test=False`: no search may see the test split."""
        state = self.state
        self._checkpoint()
        if "val_loss" not in state.record:
            self._evaluate()
        assert state.best
        buffered = [replace(event, status="unused") for event in state.buffered.values()]
        self.folder.append([], buffered + Event.unfinished(state.clock))
        result = {"rounds": state.clock.round, "best_round": state.best.round}
        result |= {key: value for key, value in state.record.items() if key.startswith(("sim_", "bytes_", "val_"))}
        if test:
            scores, details = self.evaluator.test_in_full(state.model.weights)
            self.folder.write_details(details)
            if state.best.round == state.clock.round:
                best = {f"best_{key}": value for key, value in scores.items() if key.startswith("test_")}
            else:
                best = self.evaluator.measure("test", state.best.weights, "best_")
            result |= scores | best  # type: ignore[arg-type]
        self.folder.write_files(self.pool.result(self.pool.submit("export", state.model.weights)))
        return {**result, "wall_seconds": round(time.monotonic() - self.began, 4)}

    def _take_in(self, job: Job, receipt: Receipt, event: Event) -> bool:
        """Accept an arrival, unless it is not finite. Only then does its client's state change."""
        state, settings = self.state, self.settings
        if receipt.rejected:
            event.status = "rejected"
            state.rejections += 1
            return False
        state.last_accepting_round, state.rejections = state.clock.round, 0
        if receipt.state is not None:
            self.clients.put(job.client, self.pool.detach(receipt.state))
        discount, mixing = settings.schedule.discount(job.staleness), settings.schedule.mixing_rate()
        if receipt.update and mixing is not None:
            downloaded = state.versions[job.version]
            event.weight = state.model.mix(receipt.update, downloaded, mixing * discount, settings, self.layout)
            return True
        if receipt.update:
            state.model.tally.add(receipt.update, self.layout, settings.weighting.size_share, discount)
        state.buffered[job.serial] = event
        return True

    def _step(self) -> list[Event]:
        """Make the next version of the model. Returns the buffered jobs, which now have their weights."""
        state = self.state
        shares = state.model.average(self.settings, self.layout)
        if shares and not any(shares.values()):
            self.pool.warnings.append(f"Round {state.clock.round}: every update scored 0, so the model stays as it is.")
        for serial, share in shares.items():
            event = state.buffered[serial]
            event.weight = share * self.settings.schedule.discount(event.staleness)
        state.versions[next(reversed(state.versions)) + 1] = state.model.weights
        stepped, state.buffered = list(state.buffered.values()), {}
        return stepped

    def _evaluate(self) -> None:
        state, evaluate = self.state, self.settings.evaluate
        for split in ("val", "test") if evaluate.test else ("val",):
            state.record |= self.evaluator.measure(split, state.model.weights)
        score = (state.record[f"val_{evaluate.best_by}"] or 0) * (-1 if evaluate.best_by == "loss" else 1)
        if state.best is None or score > state.best.score:
            state.best = Best(state.clock.round, score, state.model.weights)

    def _failure(self, events: list[Event]) -> TrainingFailed | None:
        state, number = self.state, self.state.clock.round
        if rejected := sorted({event.client for event in events if event.status == "rejected"}):
            named = ", ".join(map(str, rejected[:20])) + "…" * (len(rejected) > 20)
            self.pool.warnings.append(f"Round {number}: rejected client {named}, whose update is not finite.")
        if not finite(state.model.weights.parameters, state.model.weights.buffers):
            return diverged(self.experiment, f"after round {number} the model is no longer finite")
        empty, over = number - state.last_accepting_round, self.settings.is_over(state.record)
        given_up = empty >= MAX_EMPTY_ROUNDS or (over and empty == number)
        if state.rejections >= (1 if given_up else MAX_REJECTED_COHORTS * self.settings.cohort):
            return diverged(self.experiment, f"the last {state.rejections} updates were rejected as not finite")
        if given_up:
            return TrainingFailed(
                f"No update was accepted in {empty} rounds: every job was late or lost. Raise schedule.seconds, or "
                "lower the devices' dropout; `fedray plan` shows who is dropped."
            )
        return None

    def _checkpoint(self) -> None:
        self.folder.sync_logs()
        self.checkpoints.save(replace(self.state, trained_ahead=self.dispatcher.trained_ahead()), self.clients)
