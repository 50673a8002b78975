"""The order in which a stack of clients sees its data."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedray.training.settings import Local


@dataclass(frozen=True)
class Batch:
    """One step of the first `len(counts)` clients of a stack."""

    rows: np.ndarray
    """Samples × clients. A short batch is padded with its own last row."""
    counts: list[int]
    moves: np.ndarray | None

    def uneven_counts(self, device: torch.device) -> Tensor | None:
        """None if there is no padding."""
        return torch.tensor(self.counts, device=device) if min(self.counts) < len(self.rows) else None


def client_means(values: Tensor, counts: Tensor | None) -> Tensor:
    """Of samples × clients, without the padding."""
    if counts is None:
        return values.mean(0)
    return (values * (torch.arange(len(values), device=values.device)[:, None] < counts)).sum(0) / counts


def batches(shares: list[np.ndarray], rngs: list[np.random.Generator], local: Local, rank: int) -> Iterator[Batch]:
    """Steps for clients that come in order of falling size.

    Smaller clients join later in an epoch, so that all end together: then only its last step needs padding.
    """
    own = [_epochs(rows, rng, local, rank) for rows, rng in zip(shares, rngs)]
    if local.steps:
        stretches = iter([[list(itertools.islice(itertools.chain.from_iterable(e), local.steps)) for e in own]])
    else:
        stretches = ([next(epochs) for epochs in own] for _ in range(local.epochs or 1))
    for stretch in stretches:
        for left in range(len(stretch[0]), 0, -1):
            parts = [client[-left] for client in stretch if len(client) >= left]
            counts = [len(part) for part in parts]
            longest = max(counts)
            padded = [
                part if len(part) == longest else part.take(range(longest), axis=0, mode="clip") for part in parts
            ]
            table = np.stack(padded, axis=1)
            yield Batch(table[..., 0], counts, table[..., 1:] if table.shape[2] > 1 else None)


def _epochs(rows: np.ndarray, rng: np.random.Generator, local: Local, rank: int) -> Iterator[list[np.ndarray]]:
    """For ever, one client's batches: each sample's row, followed by its augmentation if there is any."""
    while True:
        table = rng.permutation(rows)[:, None]
        if local.flip or local.crop:
            shifts = rng.integers(-local.crop, local.crop + 1, (len(rows), rank))
            table = np.hstack([table, shifts, rng.integers(1 + local.flip, size=table.shape)])
        yield [table[start : start + local.batch_size] for start in range(0, len(rows), local.batch_size)]
