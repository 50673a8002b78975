"""Weighted sums of updates. Raw scores are summed first and normalised last, so a sum can be made anywhere."""

from dataclasses import dataclass, field

import numpy as np

from fedray.base.errors import TrainingFailed
from fedray.base.layout import Layout
from fedray.base.vectors import Vector, entrywise


@dataclass(frozen=True)
class Claim:
    """One update's raw claim to a share of a step."""

    job: int
    scores: list[float]
    """The model's score, followed by each tensor's if they have their own."""
    size: int
    steps: float


@dataclass(frozen=True)
class Update:
    """A decoded upload."""

    claim: Claim
    vectors: dict[str, Vector]
    """What is averaged: `delta`, `buffers` and, for Elastic, `sensitivity`."""
    scale: float = 1.0
    memory_change: Vector | None = None
    memory_share: float = 1.0
    """The part of that change that goes into the server's memory."""


def shares(claims: list[Claim], size_share: float, first: int = 0) -> np.ndarray:
    """A row of normalised weights for each claim from the `first` on, with the columns of `Claim.scores`."""
    scores = np.reshape([score for claim in claims for score in claim.scores], (len(claims), -1))
    by_score = (1 - size_share) * scores[first:] * _inverse(scores.sum(axis=0))
    sizes = [claim.size for claim in claims]
    return by_score + size_share * np.array(sizes[first:])[:, None] / sum(sizes)


@dataclass
class Tally:
    """Updates on their way to one server step."""

    claims: list[Claim] = field(default_factory=list)
    sums: dict[str, Vector] = field(default_factory=dict)

    def add(self, update: Update, layout: Layout, size_share: float, discount: float = 1.0) -> None:
        self.claims.append(update.claim)
        for name, vector in update.vectors.items():
            scale = update.scale * discount if name == "delta" else 1.0
            self._add_scaled(name, vector, _spread(name, scale * np.array(update.claim.scores), layout))
            if size_share:
                self._add_scaled(f"{name} by size", vector, scale * update.claim.size)
        if update.memory_change is not None:
            self._add_scaled("memory", update.memory_change, update.memory_share)

    def merge(self, other: "Tally") -> None:
        self.claims += other.claims
        for name, vector in other.sums.items():
            self._accumulate(name, vector)

    def mean(self, name: str, layout: Layout, size_share: float) -> Vector:
        totals = np.sum([claim.scores for claim in self.claims], axis=0)
        if not all(total == 0 or 1e-25 < total < 1e25 for total in totals):
            raise TrainingFailed(
                f"A step's raw scores sum to {totals[0]:.1e}, too far from 1 for float32. Keep a weighting's scores "
                "between 1e-25 and 1e25; under fedvg, lower local.lr."
            )
        mean = self.sums[name] * _spread(name, (1 - size_share) * _inverse(totals), layout)
        if size_share:
            mean += self.sums[f"{name} by size"] * (size_share / sum(claim.size for claim in self.claims))
        return mean

    def _add_scaled(self, name: str, vector: Vector, factor: Vector | float) -> None:
        held, factor = self.sums.get(name), np.asarray(factor, np.float32)
        if held is None or not held.flags.writeable:
            self._accumulate(name, vector * factor)
        else:
            entrywise(lambda values, times, total: np.add(total, values * times, total), vector, factor, out=held)

    def _accumulate(self, name: str, vector: Vector) -> None:
        """The tally takes the vector over. One from another process is read-only."""
        held = self.sums.get(name)
        self.sums[name] = vector if held is None else np.add(held, vector, out=held if held.flags.writeable else None)


def _spread(name: str, values: np.ndarray, layout: Layout) -> Vector:
    return layout.spread(values[:1] if name == "buffers" else values)


def _inverse(totals: np.ndarray) -> np.ndarray:
    return np.divide(1, totals, out=np.zeros(len(totals)), where=totals > 0)
