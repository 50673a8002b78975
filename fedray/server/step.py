"""The two ways in which accepted updates become the next model: averaging them, and mixing one in."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from fedray.base.layout import Layout
from fedray.base.vectors import Vector, Weights
from fedray.methods.aggregators import Claim, Tally, Update, shares
from fedray.methods.algorithms import Combined

if TYPE_CHECKING:
    from fedray.settings.schema import Settings


@dataclass
class GlobalModel:
    """The server's model, and all that its next value depends on."""

    weights: Weights
    memory: Vector
    optimiser: dict[str, Vector] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    window: list[Claim] = field(default_factory=list)
    """FedAsync's most recent arrivals."""

    def average(self, settings: Settings, layout: Layout) -> dict[int, float]:
        """Step by the updates in the tally, and empty it. Returns each job's weight."""
        tally, self.tally = self.tally, Tally()
        if not tally.claims:
            return {}
        blend = settings.weighting.size_share
        weights = shares(tally.claims, blend)
        if "memory" in tally.sums:
            self.memory = self.memory + tally.sums["memory"]
        if weights[:, 0].any():
            steps = np.array([[claim.steps] for claim in tally.claims])
            combined = Combined(
                delta=tally.mean("delta", layout, blend),
                steps=layout.spread((weights * steps).sum(axis=0)),
                server_memory=self.memory,
                sensitivity=tally.mean("sensitivity", layout, blend) if "sensitivity" in tally.sums else None,
                segments=layout.segments,
            )
            direction = settings.server.direction(settings.algorithm.direction(combined), self.optimiser)
            step = (
                direction if settings.server.lr == 1 else np.multiply(direction, settings.server.lr, dtype=np.float32)
            )
            parameters = np.add(step, self.weights.parameters, dtype=np.float32)
            self.weights = Weights(parameters, tally.mean("buffers", layout, blend))
        return {claim.job: float(weight) for claim, weight in zip(tally.claims, weights[:, 0])}

    def mix(self, update: Update, downloaded: Weights, rate: float, settings: Settings, layout: Layout) -> float:
        """Move toward one client's model, further if it scores well among recent arrivals. Returns how far."""
        self.window = [*self.window, update.claim][-settings.cohort :]
        relative = shares(self.window, settings.weighting.size_share, first=-1)[0] * len(self.window)
        rates = np.minimum(1, rate * relative)
        parameters = downloaded.parameters + update.vectors["delta"]
        parameters -= self.weights.parameters
        parameters *= layout.spread(rates)
        parameters += self.weights.parameters
        whole = float(rates[0])
        self.weights = Weights(parameters, (1 - whole) * self.weights.buffers + whole * update.vectors["buffers"])
        return whole
