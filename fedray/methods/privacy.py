"""Differential privacy, of whole clients or of single samples. `training/private.py` takes DP-SGD's steps."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from fedray.base.parts import BadKey, Choice, Need, Part
from fedray.base.secrecy import Secret
from fedray.base.vectors import Vector, norm
from fedray.methods.accounting import LEAST_NOISE

FIRST_ADAPTIVE_CLIP = 0.1
_CLIP_RATE = 0.2
_CLIPPED_SHARE = 0.5


class Privacy(Part):
    """This is the base of the levels of privacy."""


class NoPrivacy(Privacy):
    """Add no noise."""

    kind: str = "none"


class Private(Privacy):
    epsilon: PositiveFloat | None = Field(None, description="The budget. The noise spends it by the last round.")
    noise: float | None = Field(None, ge=LEAST_NOISE, le=1e4, description="Instead, the noise's multiplier z.")
    delta: float = Field(1e-5, gt=0, lt=1, description="Keep it below one over the number of clients, or of samples.")
    repeatable: bool = Field(False, description="Derive the noise from `seed`. Such a model is not private.")

    @model_validator(mode="after")
    def _has_one_amount(self) -> Self:
        if (self.epsilon is None) == (self.noise is None):
            raise BadKey("epsilon", "give either this budget, such as 3, or privacy.noise.")
        return self

    def forbids(self) -> dict[Need, str]:
        return {
            Need.UNNOISED: f"privacy {self.kind} would not cover that. Leave that choice at its default.",
            Need.WALL_CLOCK: f"privacy {self.kind} must play a round again just as it was. Use the virtual clock.",
        }


@dataclass(frozen=True)
class Noised:
    delta: Vector
    next_clip: float


class ClientLevel(Private):
    """Hide each client: Poisson cohorts, clipped updates, and noise on their sum (McMahan et al., 2018)."""

    kind: str = "client"
    clip: PositiveFloat | Literal["adaptive"] = Field(
        1.0, description="The most that an update's norm may be. `adaptive` follows the median (Andrew et al., 2021)."
    )

    @model_validator(mode="before")
    @classmethod
    def _names_a_clip(cls, given: Any) -> Any:
        if isinstance(clip := given.get("clip"), str) and clip != "adaptive":
            raise BadKey("clip", "give a number, or the word adaptive.")
        return given

    @property
    def is_adaptive(self) -> bool:
        return self.clip == "adaptive"

    @property
    def first_clip(self) -> float:
        return FIRST_ADAPTIVE_CLIP if self.clip == "adaptive" else self.clip

    def needs(self) -> set[Need]:
        return {Need.SINGLE_UPDATES, Need.SHARED_MODEL}

    def forbids(self) -> dict[Need, str]:
        reason = "privacy client bounds only a plain sum of clipped updates. Use privacy=sample, or the default there."
        return (
            super().forbids()
            | dict.fromkeys((Need.MORE_THAN_A_SUM, Need.MEMORY, Need.DIRECTION), reason)
            | {Need.WEIGHTS: "under privacy client that would void the clip. Use uniform, or privacy=sample."}
        )

    def clipped(self, delta: Vector, clip: float) -> dict[str, Vector]:
        """Give a client's part of the sums. Adaptive clipping adds ±½ for whether it was within the clip."""
        length = norm(delta)
        vectors = {"delta": delta if length <= clip else delta * np.float32(clip / length)}
        if self.is_adaptive:
            vectors["unclipped"] = np.array([0.5 if length <= clip else -0.5], np.float32)
        return vectors

    def noised(self, sums: dict[str, Vector], clip: float, noise: float, cohort: int, secret: Secret) -> Noised:
        """The divisor is the expected cohort, and not the one that was drawn."""
        next_clip = clip
        if self.is_adaptive:
            deviation = max(cohort / 20, noise)
            [count] = sums.get("unclipped", 0) + secret.derive("count").normal(deviation, np.empty(1, np.float32))
            share = 0.5 + float(count) / cohort
            next_clip = clip * math.exp(-_CLIP_RATE * (min(max(share, -2), 3) - _CLIPPED_SHARE))
            noise = (noise**-2 - (2 * deviation) ** -2) ** -0.5
        total = secret.normal(noise * clip, np.empty(len(sums["delta"]), np.float32))
        total += sums["delta"]
        total /= cohort
        return Noised(total, next_clip)


class SampleLevel(Private):
    """Hide each sample: clients train by DP-SGD (Abadi et al., 2016), and each has a ledger of its steps."""

    kind: str = "sample"
    clip: PositiveFloat = Field(1.0, description="The most that one example's gradient's norm may be.")

    def needs(self) -> set[Need]:
        return {Need.SINGLE_UPDATES}

    def forbids(self) -> dict[Need, str]:
        reason = "privacy sample clips only the task's own gradient. Use privacy=client, or the default there."
        return super().forbids() | {Need.RAW_BATCHES: reason}


PRIVACIES = Choice(Privacy, (NoPrivacy, ClientLevel, SampleLevel), is_open=False)
