"""The `local` section of the settings."""

import math
from typing import Any, Literal, Self

import numpy as np
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fedray.base import references
from fedray.base.parts import BadKey, Decay, Need, Section, Share, one_of


class Local(Section):
    """How a client trains."""

    epochs: PositiveInt | None = Field(None, description="E, the passes over a client's data; 1 unless `steps` is set.")
    steps: PositiveInt | None = Field(None, description="A fixed number of steps instead of epochs.")
    batch_size: PositiveInt = Field(32, description="Samples in a step. The last batch of an epoch may be short.")
    lr: PositiveFloat = Field(
        0.05, description="The learning rate. 0.001 with adamw. A tenth of each for a pretrained model without lora."
    )
    optimizer: Literal["sgd", "adamw"] = Field("sgd", description="It starts afresh in every job.")
    momentum: Decay = Field(0.0, description="SGD's momentum.")
    weight_decay: NonNegativeFloat = Field(0.0, description="Added to SGD's gradient; decoupled under adamw.")
    lr_schedule: Literal["constant", "cosine"] = Field("constant", description="`cosine` falls to 0 over `rounds`.")
    lr_decay: Share = Field(1.0, description="Each round multiplies the rate by this.")
    clip: PositiveFloat | None = Field(None, description="Limit the L2 norm of the loss's gradient.")
    sam: PositiveFloat | None = Field(None, description="FedSAM's radius, such as 0.05. It doubles a job's compute.")
    flip: bool = Field(False, description="Mirror half the images left to right.")
    crop: NonNegativeInt = Field(0, description="Shift each image by up to this many pixels, repeating its edge.")
    transform: str | None = Field(
        None, description="`module:function(inputs, labels, generator)`, applied afresh to each training batch."
    )

    @field_validator("transform")
    @classmethod
    def _names_a_function(cls, transform: str | None) -> str | None:
        if transform is not None and not references.is_reference(transform):
            raise ValueError(f"{transform!r} is not a module:function.")
        return transform

    @model_validator(mode="before")
    @classmethod
    def _one_amount(cls, given: Any) -> Any:
        return one_of(given, "epochs", 1, "steps")

    @model_validator(mode="after")
    def _momentum_applies(self) -> Self:
        if self.optimizer == "adamw" and self.momentum:
            raise BadKey("momentum", "adamw would ignore this key. Remove it, or choose optimizer sgd.")
        return self

    def needs(self) -> set[Need]:
        return {Need.RAW_BATCHES} if self.sam else set()

    def forbids(self) -> dict[Need, str]:
        forbidden = {}
        if self.optimizer != "sgd":
            advice = "Use sgd with local.momentum, or adamw with fedprox."
            forbidden[Need.SGD] = f"under local.optimizer adamw it is not. {advice}"
        if self.sam:
            forbidden[Need.LOCAL_STEP] = "local.sam takes its own. Remove that key, or define only loss(step)."
        return forbidden

    def default_rate(self, fine_tuning: bool) -> float:
        """All the weights of a pretrained model move in smaller steps, or it forgets what it has learnt."""
        if self.optimizer == "adamw":
            return 1e-4 if fine_tuning else 1e-3
        return 0.005 if fine_tuning else 0.05

    def rate(self, round_number: int, rounds: int) -> float:
        done = round_number - 1
        cosine = (1 + math.cos(math.pi * done / rounds)) / 2 if self.lr_schedule == "cosine" else 1
        return max(self.lr * cosine * self.lr_decay**done, 1e-30)

    def step_count(self, size: int) -> int:
        return self.steps or (self.epochs or 1) * math.ceil(size / self.batch_size)

    def effective_steps(self, size: int) -> float:
        """The steps of a job, each counted by how far momentum carries it."""
        steps = self.step_count(size)
        rho = self.momentum
        return (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)

    def samples(self, sizes: np.ndarray) -> np.ndarray:
        """The samples that a job processes on clients of these sizes."""
        if self.steps is None:
            return (self.epochs or 1) * sizes
        epochs, batches = np.divmod(self.steps, -(-sizes // self.batch_size))
        return epochs * sizes + batches * self.batch_size
