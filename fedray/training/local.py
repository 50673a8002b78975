"""The one training loop. It trains a stack of clients, and knows no algorithm."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedray.methods.algorithms import Correction
from fedray.settings.sections import Local
from fedray.training.batches import Batch
from fedray.training.feed import Feed
from fedray.training.products import Gradient
from fedray.training.stack import Network, Stack
from fedray.vectors import Weights

ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8


def train(
    network: Network,
    models: list[Weights],
    feed: Feed,
    batches: Iterable[Batch],
    local: Local,
    lr: float,
    corrections: list[Correction],
    most_rows: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each client: its mean loss over the samples it processed, its change in the parameters, and its buffers."""
    corrected = any(correction.pull or correction.offset is not None for correction in corrections)
    plain = local.optimizer == "sgd" and not (corrected or local.momentum or local.weight_decay or local.clip)
    totals, samples = torch.zeros(len(models), device=network.device), np.zeros(len(models))
    with network.stack(models, "train", most_rows if plain else None) as stack:
        optimiser = _Optimiser(stack, local, lr, corrections)
        for batch in batches:
            active = len(batch.counts)
            logits = stack.forward(feed.images(batch.rows, batch.moves), batch.counts)
            losses = (feed.losses(logits, batch.rows) * torch.from_numpy(batch.shares).to(network.device)).sum(0)
            optimiser.step(stack.backward(losses.sum()), active)
            totals[:active].addcmul_(losses.detach(), totals.new_tensor(batch.counts))
            samples[:active] += batch.counts
        return totals.cpu().numpy() / samples, *stack.results()


class _Optimiser:
    """SGD with momentum, or AdamW, on the gradient plus `pull * (w - x) + offset`."""

    def __init__(self, stack: Stack, local: Local, lr: float, corrections: list[Correction]) -> None:
        network, pulls = stack.network, [correction.pull for correction in corrections]
        self.local, self.lr, self.adam = local, lr, local.optimizer == "adamw"
        self.pull: float | Tensor = pulls[0] if len(set(pulls)) == 1 else stack.starts[0].new_tensor(pulls)[:, None]
        # The part of the added term that stays the same all through the job.
        drifts: list[Tensor | None] = [None] * len(stack.starts)
        if any(correction.offset is not None for correction in corrections):
            zero = np.zeros(network.layout.size, np.float32)
            offsets = [zero if c.offset is None else np.asarray(c.offset, np.float32) for c in corrections]
            drifts = list(network.split(offsets, network.layout.segments))
        if any(pulls):
            drifts = [
                -self.pull * x if drift is None else drift - self.pull * x for drift, x in zip(drifts, stack.starts)
            ]
        moments = 2 if self.adam else int(local.momentum > 0)
        self.states: list[tuple[Any, ...]] = [
            (weights, drift, *(torch.zeros_like(weights) for _ in range(moments)))
            for weights, drift in zip(stack.parameters, drifts)
        ]
        self.deferred = stack.deferred
        self.steps = stack.starts[0].new_zeros(len(corrections), 1)

    def step(self, gradients: list[Gradient], active: int) -> None:
        states = self.states
        if active < len(self.steps):
            states = [tuple(None if tensor is None else tensor[:active] for tensor in state) for state in states]
        if self.local.clip:
            dense = [gradient.value(state[0]) for gradient, state in zip(gradients, states)]
            norms = torch.stack([tensor.norm(dim=1) for tensor in dense]).norm(dim=0)
            factor = (self.local.clip / (norms + 1e-6)).clamp_(max=1)[:, None]
            gradients = [Gradient(tensor * factor) for tensor in dense]
        if self.adam:
            self.steps[:active] += 1
        for index, (gradient, state) in enumerate(zip(gradients, states)):
            if index in self.deferred:
                self.deferred[index].add(gradient, -self.lr)
            else:
                self._update(gradient, *state)

    def _update(self, gradient: Gradient, weights: Tensor, drift: Tensor | None, *moments: Tensor) -> None:
        """The rule for one tensor. The corrected gradient is summed straight into whatever the rule adds it to."""
        local, lr = self.local, self.lr
        if self.adam:
            target, scale = torch.zeros_like(weights), 1.0
        else:
            target, scale = (moments[0].mul_(local.momentum), 1.0) if moments else (weights, -lr)
        decay = self.pull + (0 if self.adam else local.weight_decay)
        if isinstance(decay, Tensor):
            target.addcmul_(weights, decay[: len(weights)], value=scale)
        elif decay:
            target.add_(weights, alpha=scale * decay)
        if drift is not None:
            target.add_(drift, alpha=scale)
        gradient.add_to(target, scale)
        if self.adam:
            (first, second), (beta1, beta2), steps = moments, ADAM_BETAS, self.steps[: len(weights)]
            first.lerp_(target, 1 - beta1)
            second.mul_(beta2).addcmul_(target, target, value=1 - beta2)
            spread = (second / (1 - beta2**steps)).sqrt_().add_(ADAM_EPSILON).mul_(1 - beta1**steps)
            weights.mul_(1 - lr * local.weight_decay).addcdiv_(first, spread, value=-lr)
        elif moments:
            weights.add_(target, alpha=-lr)
