"""A group of jobs, from the model received to the updates decoded and scored."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fedray.accel.stack import Network, Stack
from fedray.accel.trainer import Trainer
from fedray.base.determinism import seeded
from fedray.base.errors import RunError
from fedray.base.randomness import stream
from fedray.base.vectors import Vector, Weights, finite
from fedray.federation.experiment import Experiment
from fedray.federation.messages import Order, Receipt, Reply
from fedray.methods.aggregators import Claim, Tally, Update
from fedray.methods.algorithms import LocalWork
from fedray.methods.weighting import Candidate, Size
from fedray.training import passes
from fedray.training.batches import batches
from fedray.training.feed import Feed


class Clients:
    """Stands in for any of a run's clients. No job leaves anything behind that could change the next."""

    def __init__(self, network: Network, feed: Callable[[str], Feed]) -> None:
        self.network, self.layout, self.feed = network, network.layout, feed
        self.zero = np.broadcast_to(np.float32(0), self.layout.size)
        self.trainer: Trainer | None = None
        self.empty: Callable[..., Vector] = np.empty
        """Makes room for a client's new state, where the server can read it if that is possible."""

    def join(self, experiment: Experiment) -> None:
        """Turn to a run of the same network."""
        self.experiment, self.settings = experiment, experiment.settings
        self.population_shares = self.settings.weighting.population_shares(experiment.sizes)
        if self.trainer:
            self.trainer.replays = self.trainer.replays.for_another_run()

    def work(
        self,
        orders: list[Order],
        models: list[Weights],
        memory: Vector | None,
        summed: bool,
        wanted: Callable[[], bool],
    ) -> Reply:
        """Train a stack of clients, which come by falling size and share a rate. `summed` tallies their updates."""
        settings, reply = self.settings, Reply({}, Tally())
        starts = [models[order.model] for order in orders]
        works = [self._local_work(order, memory) for order in orders]
        with seeded(stream(settings.seed, "model noise", orders[0].client, orders[0].job), self.network.device):
            losses, stack, measured = self._train(orders, starts, works, wanted)
            if not wanted():
                return reply
            if summed and settings.needs_only_sums and (whole := self._sum(orders, works, losses, stack, measured)):
                return whole
            measured["delta"] = stack.changes()
            for index, (order, start, work) in enumerate(zip(orders, starts, works)):
                upload = {name: rows[index] for name, rows in measured.items()}
                receipt = self._deliver(order, start, work, float(losses[index]), upload)
                if summed and receipt.update:
                    reply.tally.add(receipt.update, self.layout, settings.weighting.size_share)
                    receipt = replace(receipt, update=None)
                reply.receipts[order.job] = receipt
        if self.network.mixed and len(rejected := [o for o in orders if reply.receipts[o.job].rejected]) > 1:
            # PyTorch's grouped bfloat16 convolution can spread one client's NaN to its neighbours in the stack.
            for order in rejected:
                reply.join(self.work([order], models, memory, summed, wanted))
        return reply

    def _local_work(self, order: Order, memory: Vector | None) -> LocalWork:
        settings = self.settings
        return LocalWork(
            lr=settings.local.rate(order.round, settings.rounds),
            steps=settings.local.effective_steps(int(self.experiment.sizes[order.client])),
            client_memory=order.state[0] if settings.algorithm.remembers and order.state is not None else self.zero,
            server_memory=self.zero if memory is None else memory,
        )

    def _train(
        self, orders: list[Order], starts: list[Weights], works: list[LocalWork], wanted: Callable[[], bool]
    ) -> tuple[np.ndarray, Stack, dict[str, np.ndarray]]:
        """The clients' losses, the stack as they left it, and what they upload beside their changes, in rows."""
        settings, feed, measured = self.settings, self.feed("train"), {}
        client_rows = [self.experiment.client_rows[order.client] for order in orders]
        rank = len(self.experiment.recipe.image_shape) - 1

        def rngs(purpose: str) -> list[np.random.Generator]:
            return [stream(settings.seed, purpose, order.client, order.job) for order in orders]

        if settings.algorithm.measures_sensitivity:
            once = batches(
                client_rows, rngs("sensitivity"), settings.local.model_copy(update={"epochs": 1, "steps": None}), rank
            )
            measured["sensitivity"] = passes.sensitivities(self.network, starts, feed, once)
        steps = itertools.takewhile(lambda _: wanted(), batches(client_rows, rngs("batches"), settings.local, rank))
        corrections = [settings.algorithm.correction(work) for work in works]
        most_rows = settings.local.step_count(len(client_rows[0])) * min(settings.local.batch_size, len(client_rows[0]))
        needs = settings.local, len(orders), settings.runtime.replay
        if self.trainer is None or not self.trainer.serves(*needs):
            self.trainer = None  # Its memory is free for the next.
            self.trainer = Trainer(self.network, *needs)
        losses = self.trainer.train(starts, feed, steps, works[0].lr, corrections, most_rows)
        return losses, self.trainer.stack, {**measured, "buffers": self.trainer.stack.buffer_values()}

    def _sum(
        self, orders: list[Order], works: list[LocalWork], losses: np.ndarray, stack: Stack, rest: dict[str, np.ndarray]
    ) -> Reply | None:
        """Tally a whole stack at once. None if an update is not finite, since each must then be looked at."""
        sizes = [int(self.experiment.sizes[order.client]) for order in orders]
        scores = np.array(sizes if isinstance(self.settings.weighting, Size) else [1] * len(sizes), float)
        sums = {name: np.einsum("c,ce", scores.astype(np.float32), rows) for name, rows in rest.items()}
        sums["delta"] = stack.summed_changes(scores * [self.settings.algorithm.scale(work) for work in works])
        if not finite(losses, *sums.values()):
            return None
        claims = [
            Claim(o.job, [float(score)], size, w.steps) for o, score, size, w in zip(orders, scores, sizes, works)
        ]
        return Reply(
            {order.job: Receipt(False, float(loss)) for order, loss in zip(orders, losses)}, Tally(claims, sums)
        )

    def _deliver(
        self, order: Order, start: Weights, work: LocalWork, loss: float, upload: dict[str, Vector]
    ) -> Receipt:
        """The client's compression, and then the server's own decoding and scoring, done where the upload is."""
        settings, algorithm, size = self.settings, self.settings.algorithm, int(self.experiment.sizes[order.client])
        message = np.asarray(algorithm.message(upload["delta"], work), np.float32)
        state = self.empty((algorithm.remembers + settings.keeps_residual, len(message)), np.float32)
        if settings.keeps_residual and order.state is not None:
            message = np.add(message, order.state[-1], out=state[-1])
        if not (np.isfinite(loss) and finite(*{**upload, "delta": message}.values())):
            return Receipt(rejected=True)
        decoded = message
        if settings.compresses:
            make_rng = functools.partial(stream, settings.seed, "compression", order.client, order.job)
            decoded = settings.compression.transmit(message, self.layout.trainable, make_rng)
        if algorithm.remembers:
            np.add(work.client_memory, decoded, out=state[0])
        if settings.keeps_residual:
            np.subtract(message, decoded, out=state[-1])
        delta = upload["delta"] if settings.delivers_intact else algorithm.rebuild(decoded, work)

        def run_guide() -> passes.GuidePass:
            rebuilt = Weights(start.parameters + delta, upload["buffers"])
            return passes.guide_pass(
                self.network, rebuilt, self.feed("guide"), getattr(settings.weighting, "batch_size", 256)
            )

        score = settings.weighting.score(Candidate(order.client, size, loss, delta, run_guide))
        scores = np.atleast_1d(np.asarray(-1 if score is None else score, float))
        if not finite(scores):
            return Receipt(rejected=True)
        if scores.shape not in ((1,), (1 + len(self.layout.parameters),)) or scores.min() < 0:
            raise RunError(f"{settings.weighting.kind} gave the score {score}. It must give a number of 0 or more.")
        update = Update(
            Claim(order.job, scores.tolist(), size, work.steps),
            {**upload, "delta": delta},
            algorithm.scale(work),
            decoded if algorithm.remembers else None,
            float(self.population_shares[order.client]),
        )
        return Receipt(False, loss, state if len(state) else None, update)
