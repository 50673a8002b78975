"""DP-SGD takes Poisson batches, clips each example's gradient, and adds noise to their sum (Abadi et al., 2016)."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedray.base.errors import InputError
from fedray.base.secrecy import Secret
from fedray.training.batches import StepRows
from fedray.training.example_gradients import NeedsLoop, add_clipped_sum, clip_factors
from fedray.training.feed import BatchScoring, Feed
from fedray.training.settings import Local

Model = Callable[[Tensor], Tensor]
"""It gives the outputs for one client's inputs."""


@dataclass(frozen=True)
class Noising:
    """A job's steps are made private with these."""

    clip: float
    noise: float
    secret: Secret
    may_batch: bool
    """Whether the examples may go through the model together. One at a time is the reference."""


class PrivateGradients:
    """This sets the parameters' gradients for each step of one job."""

    def __init__(self, model: Model, parameters: list[Tensor], feed: Feed, noising: Noising) -> None:
        self.model = model
        self.parameters = parameters
        self.feed = feed
        self.noising = noising
        # A transform or a loss of the user's own might mix examples, and padding follows a batch's longest text.
        self.may_batch = noising.may_batch and feed.transform is None and not feed.task.has_own_loss
        self.sizes = [parameter.numel() for parameter in parameters]
        self.noise = np.empty(sum(self.sizes), np.float32)

    def set_for_step(self, number: int, rows: np.ndarray, rng: np.random.Generator, local: Local) -> None:
        """Each of the client's rows is in the batch with one probability. An empty batch is a step too."""
        expected = min(local.batch_size, len(rows))
        batch = rng.choice(rows, rng.binomial(len(rows), expected / len(rows)), replace=False)
        deviation = self.noising.noise * self.noising.clip / expected
        noise = torch.from_numpy(self.noising.secret.derive("step", number).normal(deviation, self.noise))
        parts = noise.to(self.feed.device).split(self.sizes)
        totals = {parameter: part.view(parameter.shape) for parameter, part in zip(self.parameters, parts)}
        versions = [parameter._version for parameter in self.parameters]
        if len(batch):
            self.add_clipped(batch, rng.spawn(1)[0], local, totals, 1 / expected)
        if versions != [parameter._version for parameter in self.parameters]:
            raise InputError(
                "privacy: sample would not cover this model, whose forward pass changes its own parameters, as an "
                "Embedding with max_norm does. Remove that, or use privacy=client."
            )
        for parameter, total in totals.items():
            parameter.grad = total

    def add_clipped(
        self, rows: np.ndarray, rng: np.random.Generator, local: Local, totals: dict[Tensor, Tensor], factor: float
    ) -> None:
        """Add `factor` times the sum of these rows' clipped gradients to the totals."""
        if self.may_batch:
            [step] = self._steps(rows, rng, local, len(rows))
            inputs, targets = self.feed.batch(step)
            losses_of = BatchScoring(self.feed, step, targets).losses
            with contextlib.suppress(NeedsLoop):
                return add_clipped_sum(self.model, inputs[:, 0], losses_of, totals, self.noising.clip, factor)
            self.may_batch = False
        for step in self._steps(rows, rng, local, 1):
            loss, _ = self.feed.mean_loss(lambda inputs: self.model(inputs[:, 0])[:, None], step)
            found = torch.autograd.grad(loss, self.parameters, allow_unused=True)
            gradients = {own: one.to_dense() for own, one in zip(self.parameters, found) if one is not None}
            norm = torch.nn.utils.get_total_norm(gradients.values())
            if norm.isfinite():  # A rejected update would tell of the example that caused it.
                share = float(clip_factors(norm, self.noising.clip)) * factor
                for parameter, gradient in gradients.items():
                    totals[parameter].add_(gradient, alpha=share)
        return None

    def _steps(self, rows: np.ndarray, rng: np.random.Generator, local: Local, size: int) -> list[StepRows]:
        """Draw the rows' augmentations, in batches of a size."""
        once = local.model_copy(update={"batch_size": size, "epochs": 1, "steps": None})
        return list(self.feed.steps([rows], [rng], once))
