"""A trainer runs clients' local steps. The plain one is the reference, and the accelerator must agree with it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedray.base.vectors import Vector, Weights
from fedray.methods.algorithms import Algorithm, Correction
from fedray.methods.local_step import Client
from fedray.training.feed import Feed
from fedray.training.network import Mode, Network
from fedray.training.private import Noising
from fedray.training.settings import Local


class Hooks(NamedTuple):
    """An algorithm takes a job's steps itself, and is told this of the client."""

    algorithm: Algorithm
    client: Client


@dataclass(frozen=True)
class LocalJob:
    start: Weights
    rows: np.ndarray
    """These are the client's rows of the feed."""
    rng: np.random.Generator
    """This shuffles the rows and draws their augmentations."""
    correction: Correction = field(default_factory=Correction)
    frozen: frozenset[str] = frozenset()
    """These parameters stay as they are. Only the plain trainer is given any, or hooks."""
    hooks: Hooks | None = None
    noising: Noising | None = None
    """With this the job takes DP-SGD's steps, on the plain trainer too."""


class Trained(ABC):
    """These are some jobs' results. They hold only until the trainer is used again."""

    losses: np.ndarray
    """Each job has the mean loss of the samples that it processed."""
    rms_losses: np.ndarray
    """This is the root mean square of those samples' losses."""

    @abstractmethod
    def changes(self) -> np.ndarray:
        """Give each job's change in the parameters, as jobs × entries."""

    @abstractmethod
    def buffers(self) -> np.ndarray:
        """Give each job's shared buffers, as jobs × entries."""

    def models(self, jobs: list[LocalJob]) -> list[Weights]:
        """Give each job's trained model."""
        ends = zip(jobs, self.changes(), self.buffers())
        return [Weights(job.start.parameters + change, buffers) for job, change, buffers in ends]

    def weighted_sum(self, factors: np.ndarray) -> Vector:
        """Give `factors @ changes()`."""
        return factors.astype(np.float32) @ self.changes()


class LoadedModels(ABC):
    """Some clients' models are ready for passes that leave them as they are."""

    @abstractmethod
    def forward(self, inputs: Tensor, counts: Tensor | None = None) -> Tensor:
        """Give samples × clients × outputs, for inputs of the first few clients that are samples × clients × ….

        `counts` has each client's real samples, if some are padding.
        """

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add the gradient of a loss to those so far."""

    @abstractmethod
    def take_gradients(self) -> Tensor:
        """Give the gradients so far as clients × entries, and start again from zero."""


class Trainer(ABC):
    """All vectors are in the network's layout."""

    def __init__(self, network: Network, stacks: bool) -> None:
        self.network = network
        self.stacks = stacks
        """Whether it takes several jobs or models at once."""
        self.steps_taken = 0
        """This counts up with each batch, which shows that the process has not hung."""

    @abstractmethod
    def train(self, jobs: list[LocalJob], feed: Feed, local: Local, lr: float, wanted: Callable[[], bool]) -> Trained:
        """Train jobs that come in order of falling size. It may stop early once `wanted` says no."""

    @abstractmethod
    def loaded(self, models: list[Weights], mode: Mode) -> AbstractContextManager[LoadedModels]: ...
