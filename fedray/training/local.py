"""The one training loop. It trains a stack of clients, and knows no algorithm."""

import functools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fedray.methods.algorithms import Correction
from fedray.settings.sections import Local
from fedray.training.batches import Batch, sample_shares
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
    shares = functools.cache(lambda counts: sample_shares(counts, network.device))
    with network.stack(models, "train", most_rows if plain else None) as stack:
        optimiser = _Optimiser(stack, local, lr, corrections)
        for batch in batches:
            active, (real, share) = len(batch.counts), shares(tuple(batch.counts))
            logits = stack.forward(feed.images(batch.rows, batch.moves), batch.counts)
            losses = feed.losses(logits, batch.rows)
            optimiser.step(stack.backward(losses, share), active)
            totals[:active].add_((losses.detach() * real).sum(0))
            samples[:active] += batch.counts
        return totals.cpu().numpy() / samples, *stack.results()


class _Optimiser:
    """SGD with momentum, or AdamW, on the gradient plus `pull * (w - x) + offset`. Tensors are clients × entries."""

    def __init__(self, stack: Stack, local: Local, lr: float, corrections: list[Correction]) -> None:
        network, pulls = stack.network, [correction.pull for correction in corrections]
        self.local, self.lr, self.adam, self.deferred = local, lr, local.optimizer == "adamw", stack.deferred
        self.pull: float | Tensor = pulls[0] if len(set(pulls)) == 1 else stack.starts[0].new_tensor(pulls)[:, None]
        self.steps = stack.starts[0].new_zeros(len(corrections), 1)
        # The part of the added term that stays the same all through the job.
        drifts = [-self.pull * start for start in stack.starts] if any(pulls) else []
        if any(correction.offset is not None for correction in corrections):
            zero = np.zeros(network.layout.size, np.float32)
            offsets = [zero if c.offset is None else np.asarray(c.offset, np.float32) for c in corrections]
            split = network.split(offsets, network.layout.segments)
            drifts = list(torch._foreach_add(drifts, split)) if drifts else split
        weights = [tensor for index, tensor in enumerate(stack.parameters) if index not in self.deferred]
        moments = [list(map(torch.zeros_like, weights)) for _ in range(2 if self.adam else local.momentum > 0)]
        self.all_clients, self.active = [weights, drifts, *moments], 0

    def step(self, gradients: list[Gradient], active: int) -> None:
        if active != self.active:
            self.active, self.tensors = active, [[tensor[:active] for tensor in kind] for kind in self.all_clients]
        for index, layer in self.deferred.items():
            layer.add(gradients[index], -self.lr)
        gradients = [gradient for index, gradient in enumerate(gradients) if index not in self.deferred]
        if self.local.clip:
            dense = [gradient.value(like) for gradient, like in zip(gradients, self.tensors[0])]
            norms = torch.stack([tensor.norm(dim=1) for tensor in dense]).norm(dim=0)
            factor = (self.local.clip / (norms + 1e-6)).clamp_(max=1)[:, None]
            gradients = [Gradient(tensor * factor) for tensor in dense]
        self._update(gradients, *self.tensors)

    def _update(
        self, gradients: list[Gradient], weights: list[Tensor], drifts: list[Tensor], *moments: list[Tensor]
    ) -> None:
        """The corrected gradient is summed straight into whatever the rule adds it to."""
        local, lr = self.local, self.lr
        if self.adam:
            targets, scale = list(map(torch.zeros_like, weights)), 1.0
        elif moments:
            targets, scale = moments[0], 1.0
            torch._foreach_mul_(targets, torch.tensor(local.momentum))
        else:
            targets, scale = weights, -lr
        decay = self.pull + (0 if self.adam else local.weight_decay)
        if isinstance(decay, Tensor):
            torch._foreach_addcmul_(targets, weights, [decay[: self.active]] * len(weights), scale)
        elif decay:
            torch._foreach_add_(targets, weights, alpha=scale * decay)
        if drifts:
            torch._foreach_add_(targets, drifts, alpha=scale)
        for gradient, target in zip(gradients, targets):
            gradient.add_to(target, scale)
        if self.adam:
            (beta1, beta2), steps = ADAM_BETAS, self.steps[: self.active].add_(1)
            bias1, bias2 = 1 - beta1**steps, 1 - beta2**steps
            for tensor, target, first, second in zip(weights, targets, *moments):
                first.lerp_(target, 1 - beta1)
                second.mul_(beta2).addcmul_(target, target, value=1 - beta2)
                spread = (second / bias2).sqrt_().add_(ADAM_EPSILON).mul_(bias1)
                tensor.mul_(1 - lr * local.weight_decay).addcdiv_(first, spread, value=-lr)
        elif moments:
            torch._foreach_add_(weights, targets, alpha=-lr)
