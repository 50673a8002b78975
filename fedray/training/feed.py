"""A feed turns rows of one split into batches on the device, in the form that the model takes."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedray.base.determinism import borrow
from fedray.data.backdoor import with_patches
from fedray.data.own_rows import grouped
from fedray.data.scanners import Scanning
from fedray.data.split import Batch, Draws, Split
from fedray.tasks.task import Task
from fedray.training import batches
from fedray.training.batches import StepRows
from fedray.training.settings import Local
from fedray.training.transforms import Transform


class OwnersCounts:
    """This gives each row its client's count of each class. A client's counts are made when it first trains."""

    def __init__(self, examples: Split, owners: np.ndarray, classes: int) -> None:
        self.owners = owners
        client_rows = grouped(owners)

        @functools.lru_cache(1024)
        def counts(client: int) -> np.ndarray:
            return np.bincount(examples.labels[client_rows[client]], minlength=classes).astype(np.float32)

        self.of_client = counts

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        clients, places = np.unique(self.owners[rows], return_inverse=True)
        return np.stack([self.of_client(client) for client in clients.tolist()])[places.reshape(rows.shape)]


@dataclass(frozen=True)
class Feed:
    task: Task
    examples: Split
    values: np.ndarray | Tensor
    preprocessing: Callable[[Tensor], Tensor]
    device: torch.device
    transform: Transform | None = None
    counts: OwnersCounts | None = None
    scanning: Scanning | None = None
    patched: np.ndarray | None = None

    def steps(self, client_rows: list[np.ndarray], rngs: list[np.random.Generator], local: Local) -> Iterator[StepRows]:
        """Give the training steps of clients that come in order of falling size."""
        needs_seeds = self.examples.needs_seeds or self.transform is not None
        return batches.steps(client_rows, rngs, local, self.examples.axes, needs_seeds)

    def batch(self, step: StepRows) -> Batch:
        """Both tensors begin with the axes samples × clients."""
        rows = step.rows.ravel()
        moves = None if step.moves is None else step.moves.reshape(len(rows), -1)
        draws = Draws(moves, None if step.seeds is None else step.seeds.ravel())
        taken = self.examples.batch(self.values, rows, draws, self.device)
        taken = taken._replace(inputs=self.scanned(taken.inputs, rows))
        if self.patched is not None and self.patched[rows].any():
            taken = taken._replace(inputs=with_patches(taken.inputs, self.patched[rows]))
        inputs, targets = (tensor.unflatten(0, step.rows.shape) for tensor in taken)
        if self.transform and step.seeds is not None:
            inputs, targets = self._transformed(Batch(inputs, targets), step, step.seeds[0])
        return Batch(self.preprocessing(inputs.flatten(0, 1)).unflatten(0, step.rows.shape), targets)

    def scanned(self, images: Tensor, rows: np.ndarray) -> Tensor:
        """Give some rows' images as their clients' simulated scanners show them."""
        return images if self.scanning is None else self.scanning.scanners.scan(images, self.scanning.owners[rows])

    def class_counts(self, step: StepRows) -> Tensor | None:
        """Give samples × clients × classes, if the loss reads them."""
        return None if self.counts is None else borrow(self.counts[step.rows], self.device)

    def losses(self, outputs: Tensor, targets: Tensor, class_counts: Tensor | None = None) -> Tensor:
        """Give each sample's loss, as samples × clients."""
        counts = None if class_counts is None else class_counts.flatten(0, 1)
        return self.task.training_losses(outputs.flatten(0, 1), targets.flatten(0, 1), counts).view(outputs.shape[:2])

    def mean_loss(self, model: Callable[[Tensor], Tensor], step: StepRows) -> tuple[Tensor, int]:
        """Give one client's loss in a step, and the number of samples or tokens that it is a mean over."""
        inputs, targets = self.batch(step)
        scoring = BatchScoring(self, step, targets)
        return scoring.mean(scoring.losses(model(inputs)[:, 0])), scoring.count

    def _transformed(self, batch: Batch, step: StepRows, seeds: np.ndarray) -> Batch:
        """Each client's real samples are transformed by themselves, and then padded again."""
        assert self.transform
        by_client = []
        for client, count in enumerate(step.counts):
            own = Batch(*(tensor[:count, client] for tensor in batch))
            padded = torch.arange(len(step.rows), device=self.device).clamp(max=count - 1)
            by_client.append([tensor[padded] for tensor in self.transform(own, int(seeds[client]), self.device)])
        return Batch(*(torch.stack(tensors, dim=1) for tensors in zip(*by_client)))


class BatchScoring:
    """This scores the outputs for one client's batch, which have no axis of clients."""

    def __init__(self, feed: Feed, step: StepRows, targets: Tensor) -> None:
        self.feed = feed
        self.step = step
        self.targets = targets
        self.weights = feed.task.weights(targets[:, 0])
        self.count = len(targets) if self.weights is None else int(self.weights.sum())
        """The mean is over so many samples or tokens."""

    def losses(self, outputs: Tensor) -> Tensor:
        return self.feed.losses(outputs[:, None], self.targets, self.feed.class_counts(self.step))[:, 0]

    def mean(self, losses: Tensor) -> Tensor:
        return losses.mean() if self.weights is None else (losses * self.weights).sum() / max(self.count, 1)
