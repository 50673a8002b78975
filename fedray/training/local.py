"""The one training loop. It trains a stack of clients, and knows no algorithm."""

import functools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fedray.grouping import STACK_LIMITS
from fedray.methods.algorithms import Correction
from fedray.settings.sections import Local
from fedray.training.batches import Batch, sample_shares
from fedray.training.feed import Feed
from fedray.training.optimiser import Optimiser
from fedray.training.replay import Replays
from fedray.training.stack import Network, Stack
from fedray.vectors import Weights


class Trainer:
    """Trains one stack after another in the same memory, so that a step recorded for one serves them all."""

    def __init__(self, network: Network, local: Local, capacity: int, replay: bool) -> None:
        self.network, self.stack = network, Stack(network, "train", capacity)
        self.optimiser = Optimiser(self.stack, local)
        self.totals = torch.zeros(capacity, device=network.device)
        self.replays = Replays(self.stack)
        entries = STACK_LIMITS[network.device.type].replayed if replay and network.layout.replayable else 0
        self.most_replayed = entries // network.layout.activations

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
                counts, step = tuple(batch.counts), functools.partial(self._step, batch.counts)
                images, labels = feed.images(batch.rows, batch.moves), feed.labels(batch.rows)
                inputs = (images, labels, *sample_shares(counts, self.network.device))
                # A step with unequal batches is seldom seen twice.
                if len(set(counts)) == 1 and sum(counts) <= self.most_replayed:
                    self.replays.run((counts, stack.form, optimiser.form), len(counts), step, inputs)
                else:
                    step(*inputs)
                stack.advance(max(counts))
                samples[: len(counts)] += counts
        return self.totals[: len(models)].cpu().numpy() / samples

    def _step(self, counts: list[int], images: Tensor, labels: Tensor, real: Tensor, shares: Tensor) -> None:
        losses = Feed.losses(self.stack.forward(images, counts), labels)
        self.optimiser.step(self.stack.backward(losses, shares), len(counts))
        self.totals[: len(counts)].add_((losses.detach() * real).sum(0))
