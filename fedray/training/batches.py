"""A stack of clients sees its data in this order. The plain trainer's stacks have one client."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedray.training.settings import Local


@dataclass(frozen=True)
class StepRows:
    """The first `len(counts)` clients of a stack take one step on these rows."""

    rows: np.ndarray
    """This is samples × clients. A short batch is padded with its own last row."""
    counts: list[int]
    """Each client has this many real samples."""
    moves: np.ndarray | None = None
    """This is samples × clients × a shift along each axis and, last, whether to mirror the image."""
    seeds: np.ndarray | None = None
    """Each sample has one, if its batch is drawn or transformed at random."""

    @classmethod
    def of_one_client(cls, rows: np.ndarray) -> "StepRows":
        return cls(rows[:, None], [len(rows)])

    def uneven_counts(self, device: torch.device) -> Tensor | None:
        """Give the counts, or None if there is no padding."""
        return torch.tensor(self.counts, device=device) if min(self.counts) < len(self.rows) else None


def client_means(values: Tensor, counts: Tensor | None) -> Tensor:
    """Average values that are samples × clients over each client's real samples."""
    if counts is None:
        return values.mean(0)
    real = torch.arange(len(values), device=values.device)[:, None] < counts
    return (values * real).sum(0) / counts


def steps(
    client_rows: list[np.ndarray], rngs: list[np.random.Generator], local: Local, axes: int, with_seeds: bool
) -> Iterator[StepRows]:
    """Give the steps of clients that come in order of falling size, whose images have this many axes.

    Smaller clients join later in an epoch, so that all end together. Then only its last step needs padding.
    """
    epochs_by_client = [_epochs(rows, rng, local, axes, with_seeds) for rows, rng in zip(client_rows, rngs)]
    if local.steps:
        endless = map(itertools.chain.from_iterable, epochs_by_client)
        yield from _aligned([list(itertools.islice(batches, local.steps)) for batches in endless], with_seeds)
        return
    for _ in range(local.epochs or 1):
        yield from _aligned([next(epochs) for epochs in epochs_by_client], with_seeds)


def _aligned(batches_by_client: list[list[np.ndarray]], with_seeds: bool) -> Iterator[StepRows]:
    for steps_left in range(len(batches_by_client[0]), 0, -1):
        batches = [own[-steps_left] for own in batches_by_client if len(own) >= steps_left]
        counts = [len(batch) for batch in batches]
        longest = max(counts)
        padded = [batch if len(batch) == longest else batch.take(range(longest), 0, mode="clip") for batch in batches]
        table = np.stack(padded, axis=1)
        moves = table[..., 1:-1] if with_seeds else table[..., 1:]
        yield StepRows(table[..., 0], counts, moves if moves.size else None, table[..., -1] if with_seeds else None)


def _epochs(
    rows: np.ndarray, rng: np.random.Generator, local: Local, axes: int, with_seeds: bool
) -> Iterator[list[np.ndarray]]:
    """Give one client's epochs for ever. A batch has each sample's row, followed by any moves and any seed."""
    while True:
        table = rng.permutation(rows)[:, None]
        if local.flip or local.crop:
            shifts = rng.integers(-local.crop, local.crop + 1, (len(rows), axes))
            mirrored = rng.integers(2 if local.flip else 1, size=table.shape)
            table = np.hstack([table, shifts, mirrored])
        if with_seeds:
            table = np.hstack([table, rng.integers(2**62, size=(len(rows), 1))])
        yield [table[start : start + local.batch_size] for start in range(0, len(rows), local.batch_size)]
