"""The cohort stands on a shuffled ring, and each client shares masks and secrets with its nearest neighbours."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Ring:
    neighbours: dict[int, list[int]]
    threshold: int
    """So many of a client's neighbours can give back one of its secrets."""

    @classmethod
    def of(cls, cohort: Sequence[int], degree: int, threshold: int, rng: np.random.Generator) -> Self:
        """`degree` is even, or else takes in the whole cohort."""
        order = rng.permutation(sorted(cohort)).tolist()
        reach = (degree + 1) // 2
        neighbours = {
            client: sorted({order[(place + step) % len(order)] for step in range(-reach, reach + 1)} - {client})
            for place, client in enumerate(order)
        }
        return cls(neighbours, threshold)

    def needed(self, arrived: Collection[int]) -> list[int]:
        """The server needs one secret of each client that arrived, and of each neighbour of theirs."""
        return sorted({*arrived, *(neighbour for client in arrived for neighbour in self.neighbours[client])})

    def survives(self, arrived: set[int]) -> bool:
        """Whether these clients hold enough shares to unmask their sum."""
        return all(len(arrived.intersection(self.neighbours[one])) >= self.threshold for one in self.needed(arrived))
