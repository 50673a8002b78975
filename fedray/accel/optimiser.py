"""The local update rule, for a stack of clients."""

import numpy as np
import torch
from torch import Tensor

from fedray.accel.folding.products import Gradient
from fedray.accel.stack import Stack
from fedray.base.determinism import borrow
from fedray.methods.algorithms import Correction
from fedray.training.settings import Local

ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8


def _corrected(corrections: list[Correction]) -> bool:
    return any(correction.pull or correction.offset is not None for correction in corrections)


class Optimiser:
    """SGD with momentum, or AdamW, on the gradient plus `pull * (w - x) + offset`. Tensors are clients × entries.

    Numbers that change from job to job, such as the rate, are tensors too, so that a replayed step reads them afresh.
    """

    def __init__(self, stack: Stack, local: Local) -> None:
        self.stack, self.local, self.adam = stack, local, local.optimizer == "adamw"
        self.rate, self.momentum = stack.room[0].new_zeros(()), torch.tensor(local.momentum)
        self.decay, self.steps = stack.room[0].new_zeros(2, stack.capacity, 1)
        self.moments = [list(map(torch.empty_like, stack.room)) for _ in range(2 if self.adam else local.momentum > 0)]
        self.drifts: list[Tensor] = []
        """The part of the added term that stays the same all through a job. Like `decay`, it is ready to be added."""

    def is_plain(self, corrections: list[Correction]) -> bool:
        return not (_corrected(corrections) or self.moments or self.local.weight_decay or self.local.clip)

    def begin(self, lr: float, corrections: list[Correction]) -> None:
        """Start on the models that the stack has just been given."""
        stack, clients, pulls = self.stack, len(corrections), [correction.pull for correction in corrections]
        decays = [pull + (0 if self.adam else self.local.weight_decay) for pull in pulls]
        self.form = self.decays, self.drifting = any(decays), _corrected(corrections)
        self.rate.fill_(-lr)
        self.decay[:clients, 0] = torch.tensor(decays) * (scale := 1 if self.moments else -lr)
        torch._foreach_zero_([self.steps, *(tensor[:clients] for kind in self.moments for tensor in kind)])
        self.active = 0
        if not self.drifting:
            return
        if not self.drifts:
            self.whole_drifts = self.rate.new_empty(stack.capacity, stack.network.layout.size)
            self.drifts = [self.whole_drifts[:, segment] for segment in stack.network.layout.segments]
        for drift, correction in zip(self.whole_drifts, corrections):
            if correction.offset is None:
                drift.zero_()
            else:
                terms = correction.offset, correction.minus
                offset, minus = (borrow(np.asarray(term, np.float32), drift.device) for term in terms)
                torch.sub(offset.expand_as(drift), minus, out=drift).mul_(scale)
        pull = -scale * self.rate.new_tensor(pulls)[:, None]
        for drift, start in zip(self.drifts, stack.starts) if any(pulls) else ():
            drift[:clients].addcmul_(start, pull)

    def step(self, gradients: list[Gradient], active: int) -> None:
        deferred = self.stack.deferred
        if active != self.active:
            kinds = (self.stack.room, self.drifts, *self.moments)
            self.tensors = [[t[:active] for index, t in enumerate(kind) if index not in deferred] for kind in kinds]
            self.active = active
        for index, layer in deferred.items():
            layer.add(gradients[index], self.rate)
        gradients = [gradient for index, gradient in enumerate(gradients) if index not in deferred]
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
        if self.adam:
            targets = list(map(torch.zeros_like, weights))
        elif moments:
            targets = moments[0]
            torch._foreach_mul_(targets, self.momentum)
        else:
            targets = weights
        if self.decays:
            torch._foreach_addcmul_(targets, weights, [self.decay[: self.active]] * len(weights))
        scale = None if moments else self.rate
        for index, (gradient, target) in enumerate(zip(gradients, targets)):
            gradient.add_to(target, scale, drifts[index] if self.drifting else None)
        if self.adam:
            (beta1, beta2), steps = ADAM_BETAS, self.steps[: self.active].add_(1)
            size, bias, shrink = (
                self.rate / (1 - beta1**steps),
                1 - beta2**steps,
                1 + self.rate * self.local.weight_decay,
            )
            for tensor, target, first, second in zip(weights, targets, *moments):
                first.lerp_(target, 1 - beta1)
                second.mul_(beta2).addcmul_(target, target, value=1 - beta2)
                tensor.mul_(shrink).addcmul_(first / (second / bias).sqrt_().add_(ADAM_EPSILON), size)
        elif moments:
            torch._foreach_addcmul_(weights, targets, [self.rate] * len(weights))
