"""An algorithm's `loss`, `step` and `end` are given a local step, which they take in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from fedray.base.errors import InputError

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn


class Runner(Protocol):
    """The plain trainer does these for a step."""

    def run(self, model: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Give the outputs, and the head's input if it can be seen."""

    def frozen(self, tensors: Mapping[str, Tensor]) -> nn.Module: ...

    def tensors(self) -> dict[str, Tensor]: ...

    @property
    def downloaded(self) -> nn.Module: ...


class Scoring(Protocol):
    """The task scores a batch's outputs."""

    def losses(self, outputs: Tensor) -> Tensor: ...

    def mean(self, losses: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Client:
    """A job's steps know this of their client."""

    number: int
    class_counts: Tensor
    generator: torch.Generator
    state: dict[str, Tensor]
    scratch: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LocalStep:
    """This is one batch of one client's job. `outputs`, `features` and the losses come from one forward pass."""

    model: nn.Module
    inputs: Tensor
    targets: Tensor
    optimizer: torch.optim.Optimizer
    """Its `step` first applies `local.clip` and the algorithm's correction."""
    number: int
    """The job has taken so many steps before this one."""
    _scoring: Scoring
    _runner: Runner
    _own: Client | None
    """Only an algorithm's own hooks are told of the client."""

    @property
    def _client(self) -> Client:
        assert self._own
        return self._own

    @property
    def client(self) -> int:
        return self._client.number

    @property
    def class_counts(self) -> Tensor:
        """The client has so many training examples of each class."""
        return self._client.class_counts

    @property
    def generator(self) -> torch.Generator:
        """It is seeded for this job, and is on the model's device."""
        return self._client.generator

    @property
    def state(self) -> dict[str, Tensor]:
        """The client keeps these tensors for its next job, if this one's update is accepted."""
        return self._client.state

    @property
    def scratch(self) -> dict[str, Any]:
        """Anything may be kept here until the job ends."""
        return self._client.scratch

    @property
    def outputs(self) -> Tensor:
        return self._forward[0]

    @property
    def features(self) -> Tensor:
        """This is the head's input, with one row an example."""
        features = self._forward[1]
        if features is None or len(features) != len(self.inputs):
            raise InputError(
                "algorithm: it reads the input of the model's head, which must be a layer that trains, is not "
                "scripted, and is called on one row an example. This model has no such head."
            )
        return features.flatten(1).float()

    @cached_property
    def losses(self) -> Tensor:
        """This is each example's loss, as the settings choose it."""
        return self._scoring.losses(self.outputs)

    @cached_property
    def task_loss(self) -> Tensor:
        """This is the mean of `losses`. In a language model it is the mean over tokens."""
        return self._scoring.mean(self.losses)

    @property
    def was_scored(self) -> bool:
        return "losses" in vars(self)

    @property
    def downloaded(self) -> nn.Module:
        """This is a frozen copy, in eval mode, of the model that the job began with."""
        return self._runner.downloaded

    def on(self, model: nn.Module) -> LocalStep:
        """Give this step with a fresh forward pass, of another model or of the same one."""
        return replace(self, model=model)

    def tensors(self) -> dict[str, Tensor]:
        """Copy the trainable parameters and the buffers of the model that is being trained, by name."""
        return self._runner.tensors()

    def frozen(self, tensors: Mapping[str, Tensor]) -> nn.Module:
        """Make a frozen copy of the downloaded model, in eval mode, with these tensors in it."""
        return self._runner.frozen(tensors)

    @cached_property
    def _forward(self) -> tuple[Tensor, Tensor | None]:
        return self._runner.run(self.model, self.inputs)


def descend(step: LocalStep, loss_of: Callable[[LocalStep], Tensor]) -> Tensor:
    """Take the usual step on a loss."""
    loss = _backward(step, loss_of)
    step.optimizer.step()
    return loss


def descend_sharpness_aware(step: LocalStep, loss_of: Callable[[LocalStep], Tensor], radius: float) -> Tensor:
    """Step with the gradient at `w + radius × g / ‖g‖`, on the same batch (FedSAM, Qu et al., 2022)."""
    import torch

    loss = _backward(step, loss_of)
    moved = [parameter for parameter in step.model.parameters() if parameter.grad is not None]
    # Running statistics are those of the first pass alone.
    saved = [(tensor, tensor.detach().clone()) for tensor in (*moved, *step.model.buffers())]
    with torch.no_grad():
        gradients = [parameter.grad.to_dense() for parameter in moved]  # type: ignore[union-attr]
        factor = radius / (torch.nn.utils.get_total_norm(gradients) + 1e-12)
        for parameter, gradient in zip(moved, gradients):
            parameter.addcmul_(gradient, factor)
    _backward(step.on(step.model), loss_of)
    with torch.no_grad():
        for tensor, values in saved:
            tensor.copy_(values)
    step.optimizer.step()
    return loss


def _backward(step: LocalStep, loss_of: Callable[[LocalStep], Tensor]) -> Tensor:
    step.optimizer.zero_grad()
    loss = loss_of(step)
    if getattr(loss, "shape", None) not in ((), (1,)) or not loss.requires_grad:
        raise InputError(
            "algorithm: loss(step) must give a tensor of one number with a gradient, such as step.task_loss plus a "
            "term of your own. Take the mean over the examples."
        )
    loss.backward()
    return loss
