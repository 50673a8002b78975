"""The one training loop. It trains a stack of clients, and knows no algorithm."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fedray.accel.optimiser import Optimiser
from fedray.accel.replay.recordings import Replays
from fedray.accel.stack import Network, Stack
from fedray.base.vectors import Weights
from fedray.federation.stacks import STACK_LIMITS
from fedray.methods.algorithms import Correction
from fedray.training.batches import Batch, client_means
from fedray.training.feed import Feed
from fedray.training.settings import Local


def _purpose(local: Local, replay: bool) -> tuple:
    """What a recorded step depends on. The trials of a study often agree in it."""
    return local.model_dump(exclude={"epochs", "steps", "lr", "lr_schedule", "lr_decay"}), replay


class Trainer:
    """Trains one stack after another in the same memory, so that a step recorded for one serves them all."""

    def __init__(self, network: Network, local: Local, capacity: int, replay: bool) -> None:
        self.network, self.stack = network, Stack(network, "train", capacity)
        self.optimiser = Optimiser(self.stack, local)
        self.totals = torch.zeros(capacity, device=network.device)
        self.replays = Replays(self.stack)
        entries = STACK_LIMITS[network.device.type].replayed if replay and network.layout.replayable else 0
        self.most_replayed = entries // network.layout.activations
        self.purpose = _purpose(local, replay)

    def serves(self, local: Local, clients: int, replay: bool) -> bool:
        return clients <= self.stack.capacity and self.purpose == _purpose(local, replay)

    def train(
        self,
        models: list[Weights],
        feed: Feed,
        batches: Iterable[Batch],
        lr: float,
        corrections: list[Correction],
        most_rows: int,
    ) -> np.ndarray:
        """Returns each client's mean loss over the samples it processed. Its model is left in `self.stack`."""
        stack, optimiser, samples = self.stack, self.optimiser, np.zeros(len(models))
        self.totals.zero_()
        with stack.holding(models, most_rows if optimiser.is_plain(corrections) else None):
            optimiser.begin(lr, corrections)
            for batch in batches:
                (rows, clients), counts = batch.rows.shape, batch.uneven_counts(self.network.device)
                inputs = feed.images(batch.rows, batch.moves), (labels := feed.labels(batch.rows)), counts
                if rows * clients <= self.most_replayed:
                    key = labels.shape, labels.dtype, counts is None, stack.form, optimiser.form
                    self.replays.run(key, clients, self._step, inputs)
                else:
                    self._step(*inputs)
                stack.advance(rows)
                samples[:clients] += batch.counts
        return self.totals[: len(models)].cpu().numpy() / samples

    def _step(self, images: Tensor, labels: Tensor, counts: Tensor | None) -> None:
        losses = client_means(Feed.losses(self.stack.forward(images, counts), labels), counts)
        self.optimiser.step(self.stack.backward(losses.sum()), len(losses))
        self.totals[: len(losses)].add_(losses.detach() * (len(images) if counts is None else counts))
