"""The `secure` aggregator is the weighted mean, taken of a sum whose terms the server never sees."""

import math
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from fedray.base.errors import InputError
from fedray.base.parts import BadKey, Need
from fedray.base.secrecy import KEY_BYTES
from fedray.methods.aggregators import Aggregator, Partial, Terms, Update, WeightedMean
from fedray.methods.secure.fixed_point import EXPONENTS
from fedray.methods.secure.participant import BOX_BYTES
from fedray.methods.secure.ring import Ring
from fedray.methods.secure.shamir import SHARE_BYTES

_EXCHANGES_IN_A_SUM = 4


class Overhead(NamedTuple):
    """The protocol adds these to a job."""

    bytes_down: int
    bytes_up: int
    exchanges: int


class Secure(WeightedMean):
    """Take the weighted mean by SecAgg+, so that the server sees only masked vectors (Bell et al., 2020)."""

    kind: str = "secure"
    neighbours: PositiveInt | None = Field(None, description="k, an even number. Default: about 3 log₂ of the cohort.")
    threshold: PositiveInt | None = Field(None, description="t of k shares give a secret back. Default: over half.")

    keeps_updates = True

    def add(self, partial: Partial, update: Update, discount: float, terms: Terms) -> None:
        """Sealed updates are listed. `server/secure.py` turns the list into the sums that `finish` takes."""
        Aggregator.add(self, partial, update, discount, terms)

    def merge(self, partial: Partial, other: Partial) -> None:
        Aggregator.merge(self, partial, other)

    @model_validator(mode="after")
    def _threshold_has_neighbours(self) -> Self:
        if self.threshold and not (self.neighbours and self.neighbours < 2 * self.threshold <= 2 * self.neighbours):
            raise BadKey("threshold", "it must be over half of aggregator.neighbours, and at most all. Set both.")
        return self

    def needs(self) -> set[Need]:
        return {Need.SINGLE_UPDATES, Need.SHARED_MODEL, Need.ROUNDS}

    def forbids(self) -> dict[Need, str]:
        reason = "aggregator secure shows it only their sum. Use the default there, or aggregator=mean."
        return dict.fromkeys((Need.READS_UPDATES, Need.MEMORY), reason)

    def check(self, cohort: int) -> None:
        if cohort < 2:
            raise InputError("aggregator: secure needs two clients in a round, or more. Raise clients_per_round.")
        if self.neighbours and (self.neighbours >= cohort or (self.neighbours % 2 and self.neighbours < cohort - 1)):
            raise InputError(
                f"aggregator.neighbours: give an even number below the cohort's {cohort}, or {cohort - 1}."
            )

    def ring(self, cohort: list[int], rng: np.random.Generator) -> Ring:
        degree = self._degree(len(cohort))
        threshold = self.threshold if self.threshold and degree == self.neighbours else degree // 2 + 1
        return Ring.of(cohort, degree, min(threshold, degree), rng)

    def overhead(self, cohort: int, vectors: int, finds_scale: bool) -> Overhead:
        """A first sum finds the scale of each of the update's `vectors`, unless a clip has fixed it."""
        degree = self._degree(cohort)
        sums = 2 if finds_scale else 1
        down = degree * (2 * KEY_BYTES + BOX_BYTES) + math.ceil(degree / 8)
        up = 2 * KEY_BYTES + degree * (BOX_BYTES + SHARE_BYTES)
        # Both sums publish their keys and shares in the same two exchanges.
        exchanges = _EXCHANGES_IN_A_SUM + 2 * (sums - 1)
        return Overhead(sums * down, sums * up + (sums - 1) * 4 * EXPONENTS * vectors, exchanges)

    def _degree(self, cohort: int) -> int:
        if self.neighbours and self.neighbours >= cohort - 1:
            return max(0, cohort - 1)
        wanted = self.neighbours or 3 * math.log2(max(cohort, 1))
        return min(2 * math.ceil(wanted / 2), max(0, cohort - 1))
