"""Robust rules withstand a share of bad updates. They weigh no client more for its size."""

import math
from abc import abstractmethod
from typing import Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from fedray.base.errors import InputError
from fedray.base.parts import Need
from fedray.base.vectors import Vector
from fedray.methods.aggregators import Aggregator, Combination
from fedray.methods.updates import Updates

_SAMPLED_ENTRIES = 4096
_MOST_ITERATIONS = 1000
_CLIPPINGS = 3


class Robust(Aggregator):
    bad: float = Field(
        0.2, ge=0, lt=0.5, description="The share of a step's updates that `trimmed`, `krum` and `mix` allow for."
    )
    mix: Literal["none", "nearest", "buckets"] = Field(
        "none", description="First average each update with its nearest (Allouah et al., 2023), or in random pairs."
    )

    @abstractmethod
    def rule(self, updates: Updates, bad: int, reference: Vector | None) -> Combination:
        """`bad` of the updates may be bad, which is less than half. The weights are those of the mixed rows."""

    def bad_among(self, count: int) -> int:
        return math.floor(round(self.bad * count, 9))

    def is_the_mean_of(self, count: int) -> bool:
        return False

    def check(self, count: int) -> None:
        if self.is_the_mean_of(count) or (self.mix == "nearest" and not self.bad_among(count)):
            raise InputError(
                f"aggregator: on {count} updates a step, {self.kind} with these keys is the plain mean. Raise "
                "aggregator.bad, lower any aggregator.keep, or give a step more updates."
            )

    def combination(self, updates: Updates, reference: Vector | None) -> Combination:
        bad = self.bad_among(len(updates))
        if self.mix == "nearest":
            nearest = np.argsort(updates.squared_distances() - np.eye(len(updates)), kind="stable")
            mixing = np.zeros((len(updates),) * 2)
            np.put_along_axis(mixing, nearest[:, : len(updates) - bad], 1 / (len(updates) - bad), axis=1)
        elif self.mix == "buckets":
            mixing = np.arange((len(updates) + 1) // 2)[:, None] == updates.rng.permutation(len(updates)) // 2
            mixing = mixing / mixing.sum(axis=1, keepdims=True)
        else:
            return self.rule(updates, bad, reference)
        vector, weights = self.rule(updates.mixed(mixing), min(bad, (len(mixing) - 1) // 2), reference)
        return Combination(vector, weights @ mixing)

    def forbids(self) -> dict[Need, str]:
        return super().forbids() | {Need.WEIGHTS: f"{self.kind} weighs all alike. Use uniform, or aggregator=mean."}


class Trimmed(Robust):
    """Drop the most extreme values at each end of every coordinate, and average the rest (Yin et al., 2018)."""

    kind: str = "trimmed"

    def is_the_mean_of(self, count: int) -> bool:
        return not self.bad_among(count)

    def rule(self, updates: Updates, bad: int, reference: Vector | None) -> Combination:
        return _trimmed_mean(updates, bad)


class Median(Robust):
    """Take each coordinate's median (Yin et al., 2018)."""

    kind: str = "median"

    def is_the_mean_of(self, count: int) -> bool:
        return count < 3

    def rule(self, updates: Updates, bad: int, reference: Vector | None) -> Combination:
        return _trimmed_mean(updates, (len(updates) - 1) // 2)


class Krum(Robust):
    """Average the updates that lie closest to their neighbours (Blanchard et al., 2017)."""

    kind: str = "krum"
    keep: PositiveInt | None = Field(None, description="How many to average. Default: all but the bad share.")

    def is_the_mean_of(self, count: int) -> bool:
        return (self.keep or count - self.bad_among(count)) >= count

    def rule(self, updates: Updates, bad: int, reference: Vector | None) -> Combination:
        count = len(updates)
        neighbours = max(1, count - bad - 2)
        scores = np.sort(updates.squared_distances())[:, 1 : 1 + neighbours].sum(axis=1)
        kept = np.argsort(scores, kind="stable")[: self.keep or count - bad]
        weights = np.bincount(kept, minlength=count) / len(kept)
        return Combination(updates.weighted_sum(weights), weights)


class GeometricMedian(Robust):
    """Take the point with the least sum of distances, by Weiszfeld's iteration (Pillutla et al., 2022)."""

    kind: str = "geomedian"

    def is_the_mean_of(self, count: int) -> bool:
        return count < 3

    def rule(self, updates: Updates, bad: int, reference: Vector | None) -> Combination:
        apart = np.sqrt(updates.squared_distances())
        typical = np.median(apart, axis=1)
        # It starts among the majority, so that an update of any size takes no more iterations.
        weights = (typical <= np.median(typical)) / np.count_nonzero(typical <= np.median(typical))
        smallest = max(1e-6 * typical.min(), 1e-30)
        for _ in range(_MOST_ITERATIONS):
            inverses = 1 / np.maximum(updates.distances_from(weights), smallest)
            before, weights = weights, inverses / inverses.sum()
            if np.allclose(weights, before, rtol=1e-7, atol=0):
                break
        return Combination(updates.weighted_sum(weights), weights)


class CentredClipping(Robust):
    """Move from the last step toward each update, by a limited distance, three times (Karimireddy et al., 2021)."""

    kind: str = "clipped"
    radius: PositiveFloat | None = Field(None, description="τ, that limit. Default: the median distance.")

    def rule(self, updates: Updates, bad: int, reference: Vector | None) -> Combination:
        count = len(updates)
        # Buffers start from no change, so that a variance cannot be carried below zero.
        last = updates.state.get("centre") if updates.name == "delta" else None
        rows = updates.with_row(np.zeros_like(updates.vectors[0]) if last is None else last)
        weights = np.eye(count + 1)[-1]
        for _ in range(_CLIPPINGS):
            distances = rows.distances_from(weights)[:count]
            radius = self.radius if self.radius and updates.name == "delta" else np.median(distances)
            pulls = np.divide(radius, distances, out=np.ones(count), where=distances > radius) / count
            weights = weights * (1 - pulls.sum()) + np.append(pulls, 0)
        centre = rows.weighted_sum(weights)
        if updates.name == "delta":
            updates.state["centre"] = centre
        return Combination(centre, weights[:count])


class FLTrust(Robust):
    """Trust each update as far as it agrees with the server's own, from the guide set (Cao et al., 2021)."""

    kind: str = "fltrust"
    trains_on_guide = True

    def needs(self) -> set[Need]:
        return super().needs() | {Need.GUIDE_SET}

    def forbids(self) -> dict[Need, str]:
        return super().forbids() | {Need.DIRECTION: "fltrust gives every update one length. Use another rule."}

    def rule(self, updates: Updates, bad: int, reference: Vector | None) -> Combination:
        if reference is None:  # Rescaling buffers could make a variance negative.
            return _trimmed_mean(updates, (len(updates) - 1) // 2)
        products = updates.with_row(reference).products()
        *lengths, own_length = np.sqrt(np.diag(products))
        inverses = np.divide(1, lengths, out=np.zeros(len(updates)), where=np.array(lengths) > 0)
        trust = np.maximum(0, products[-1, :-1] * inverses)
        weights = trust / (trust.sum() or 1)
        return Combination(updates.weighted_sum(weights * inverses * own_length), weights)


def _trimmed_mean(updates: Updates, dropped: int) -> Combination:
    """An update's weight is its share of the values that are kept, in a sample of the coordinates that differ."""
    kept = slice(dropped, len(updates) - dropped)
    shares = np.full(kept.stop - kept.start, 1 / (kept.stop - kept.start), np.float32)

    def of_block(block: np.ndarray) -> np.ndarray:
        ordered = np.array(block.T, order="C")
        ordered.sort(axis=1)
        return ordered[:, kept] @ shares

    sample = updates.sample(_SAMPLED_ENTRIES)
    ordered = np.sort(sample, axis=0)
    is_kept = (ordered[kept.start] <= sample) & (sample <= ordered[kept.stop - 1])
    differs = ordered[0] < ordered[-1]
    counted = is_kept[:, differs] if differs.any() else is_kept
    return Combination(updates.by_coordinate(of_block), (counted / counted.sum(axis=0)).mean(axis=1))
