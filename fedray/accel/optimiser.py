"""The local update rule of `torch.optim` is applied to a whole stack of clients at once."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedray.accel.folding.products import Gradient
from fedray.accel.stack import Stack
from fedray.base.determinism import borrow
from fedray.methods.algorithms import Correction
from fedray.training.settings import Local

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8


class Terms(NamedTuple):
    """These say which terms a step adds to the gradient, and so which operations it runs."""

    decay: bool = False
    drift: bool = False


class _Active(NamedTuple):
    """These are the tensors of the clients that take a step, without the deferred layers."""

    clients: int
    weights: list[Tensor]
    drifts: list[Tensor]
    moments: list[list[Tensor]]


class Optimiser:
    """This is SGD with momentum, or AdamW, on the gradient plus `pull * (w - x) + offset`.

    That added term is split into `decay * w` and a drift, which stays the same all through a job.
    Numbers that change from job to job, such as the rate, are tensors, so that a replayed step reads them afresh.
    All tensors are clients × entries.
    """

    def __init__(self, stack: Stack, local: Local) -> None:
        self.stack = stack
        self.local = local
        self.adam = local.optimizer == "adamw"
        like = stack.storage[0]
        self.negative_rate = like.new_zeros(())
        self.momentum = torch.tensor(local.momentum)
        self.decay = like.new_zeros(stack.capacity, 1)
        self.step_counts = like.new_zeros(stack.capacity, 1)
        moment_count = 2 if self.adam else 1 if local.momentum else 0
        self.moments = [[torch.empty_like(tensor) for tensor in stack.storage] for _ in range(moment_count)]
        self.drift_vectors = like.new_empty(0)
        """These are allocated when a job first has a correction."""
        self.terms = Terms()
        self._active = _Active(0, [], [], [])

    def is_bare_sgd(self, corrections: list[Correction]) -> bool:
        """Whether a step only adds a multiple of the loss's gradient."""
        uncorrected = all(correction.is_zero for correction in corrections)
        return uncorrected and not (self.moments or self.local.weight_decay or self.local.clip)

    def begin(self, lr: float, corrections: list[Correction]) -> None:
        """Start on the models that the stack has just been given."""
        clients = len(corrections)
        pulls = [correction.pull for correction in corrections]
        decays = [pull + (0 if self.adam else self.local.weight_decay) for pull in pulls]
        self.terms = Terms(decay=any(decays), drift=not all(correction.is_zero for correction in corrections))
        # With no moments, the terms go straight into the weights, so they carry the rate.
        scale = 1 if self.moments else -lr
        self.negative_rate.fill_(-lr)
        self.decay[:clients, 0] = torch.tensor(decays) * scale
        torch._foreach_zero_([self.step_counts, *(tensor[:clients] for kind in self.moments for tensor in kind)])
        self._active = _Active(0, [], [], [])
        if self.terms.drift:
            self._set_drifts(corrections, scale)

    def _set_drifts(self, corrections: list[Correction], scale: float) -> None:
        stack = self.stack
        if not len(self.drift_vectors):
            self.drift_vectors = self.negative_rate.new_empty(stack.capacity, stack.layout.size)
        for drift, correction in zip(self.drift_vectors, corrections):
            if correction.offset is None:
                drift.zero_()
                continue
            terms = (np.asarray(term, np.float32) for term in (correction.offset, correction.minus))
            offset, minus = (borrow(stack.reordering.inward(term), drift.device) for term in terms)
            torch.sub(offset.expand_as(drift), minus, out=drift).mul_(scale)
        pulls = [correction.pull for correction in corrections]
        if any(pulls):
            factors = -scale * self.negative_rate.new_tensor(pulls)[:, None]
            for segment, start in zip(stack.layout.segments, stack.starts):
                self.drift_vectors[: len(pulls), segment].addcmul_(start, factors)

    def step(self, gradients: list[Gradient], clients: int) -> None:
        deferred = self.stack.deferred
        if clients != self._active.clients:
            self._active = self._tensors_of(clients)
        for index, layer in deferred.items():
            layer.add(gradients[index], self.negative_rate)
        gradients = [gradient for index, gradient in enumerate(gradients) if index not in deferred]
        if self.local.clip:
            dense = [gradient.value(like) for gradient, like in zip(gradients, self._active.weights)]
            norms = torch.stack([tensor.norm(dim=1) for tensor in dense]).norm(dim=0)
            factor = (self.local.clip / (norms + 1e-6)).clamp_(max=1)[:, None]
            gradients = [Gradient(tensor * factor) for tensor in dense]
        self._update(gradients)

    def _tensors_of(self, clients: int) -> _Active:
        def stepped(tensors: list[Tensor]) -> list[Tensor]:
            return [tensor[:clients] for index, tensor in enumerate(tensors) if index not in self.stack.deferred]

        drifts = [self.drift_vectors[:, part] for part in self.stack.layout.segments] if self.terms.drift else []
        return _Active(clients, stepped(self.stack.storage), stepped(drifts), list(map(stepped, self.moments)))

    def _update(self, gradients: list[Gradient]) -> None:
        """The corrected gradient is summed straight into whatever the rule adds it to."""
        clients, weights, drifts, moments = self._active
        if self.adam:
            targets = list(map(torch.zeros_like, weights))
        elif moments:
            targets = moments[0]
            torch._foreach_mul_(targets, self.momentum)
        else:
            targets = weights
        if self.terms.decay:
            torch._foreach_addcmul_(targets, weights, [self.decay[:clients]] * len(weights))
        scale = None if moments else self.negative_rate
        for index, (gradient, target) in enumerate(zip(gradients, targets)):
            gradient.add_to(target, scale, drifts[index] if drifts else None)
        if self.adam:
            self._adam_step(targets)
        elif moments:
            torch._foreach_addcmul_(weights, targets, [self.negative_rate] * len(weights))

    def _adam_step(self, gradients: list[Tensor]) -> None:
        clients, weights, _, moments = self._active
        beta1, beta2 = ADAM_BETAS
        step_counts = self.step_counts[:clients].add_(1)
        step_size = self.negative_rate / (1 - beta1**step_counts)
        second_bias = 1 - beta2**step_counts
        shrink = 1 + self.negative_rate * self.local.weight_decay
        for weight, gradient, first, second in zip(weights, gradients, *moments):
            first.lerp_(gradient, 1 - beta1)
            second.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
            weight.mul_(shrink).addcmul_(first / (second / second_bias).sqrt_().add_(ADAM_EPSILON), step_size)
