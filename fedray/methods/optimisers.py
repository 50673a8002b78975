"""A server optimiser turns the clients' combined update into the step that the model takes."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
from pydantic import Field, PositiveFloat

from fedray.base.parts import Choice, Decay, Need, Part
from fedray.base.vectors import Vector


class ServerOptimiser(Part):
    """This is the base of the server's update rules."""

    lr: PositiveFloat = Field(
        1.0, description="The server's learning rate; momentum's is 0.1 under fedbuff and feddyn."
    )
    cautious_lr: ClassVar[float | None] = None
    """This is the default rate under methods whose updates already lag, where momentum at the usual rate overshoots."""

    @abstractmethod
    def direction(self, delta: Vector, state: dict[str, Vector]) -> Vector:
        """Return the direction of the step for the combined update `delta`. The model moves by `lr` times the result.

        `state` starts empty. A vector that is put there is kept for the next step.
        """

    def needs(self) -> set[Need]:
        return set() if type(self) is Sgd and self.lr == 1 else {Need.SERVER_STEP}


class Sgd(ServerOptimiser):
    """Add the combined update to the model."""

    kind: str = "sgd"

    def direction(self, delta: Vector, state: dict[str, Vector]) -> Vector:
        return delta


class Momentum(ServerOptimiser):
    """FedAvgM (Hsu et al., 2019)."""

    kind: str = "momentum"
    cautious_lr = 0.1
    beta: Decay = Field(0.9, description="The share of the last step that is kept.")

    def direction(self, delta: Vector, state: dict[str, Vector]) -> Vector:
        state["velocity"] = self.beta * state.get("velocity", 0) + delta
        return state["velocity"]


class Adaptive(ServerOptimiser):
    """The optimisers of Reddi et al. (2021) differ only in their second moment. They have no bias correction."""

    lr: PositiveFloat = Field(0.01, description="The server's learning rate; 0.003 under fedbuff and feddyn.")
    cautious_lr = 0.003
    beta1: Decay = Field(0.9, description="Decay of the first moment.")
    tau: PositiveFloat = Field(1e-3, description="Added to the root of the second moment; larger is less adaptive.")

    @abstractmethod
    def second_moment(self, last: Vector, square: Vector) -> Vector:
        """Return the new second moment, from the last one and the square of the combined update."""

    def direction(self, delta: Vector, state: dict[str, Vector]) -> Vector:
        state["first"] = self.beta1 * state.get("first", 0) + (1 - self.beta1) * delta
        initial_second = np.array(self.tau**2, delta.dtype)
        state["second"] = self.second_moment(state.get("second", initial_second), delta**2)
        return state["first"] / (np.sqrt(state["second"]) + self.tau)


class Adam(Adaptive):
    """FedAdam (Reddi et al., 2021)."""

    kind: str = "adam"
    beta2: Decay = Field(0.99, description="Decay of the second moment.")

    def second_moment(self, last: Vector, square: Vector) -> Vector:
        return self.beta2 * last + (1 - self.beta2) * square


class Yogi(Adaptive):
    """FedYogi (Reddi et al., 2021)."""

    kind: str = "yogi"
    beta2: Decay = Field(0.99, description="Decay of the second moment.")

    def second_moment(self, last: Vector, square: Vector) -> Vector:
        return last - (1 - self.beta2) * square * np.sign(last - square)


class Adagrad(Adaptive):
    """FedAdagrad (Reddi et al., 2021)."""

    kind: str = "adagrad"

    def second_moment(self, last: Vector, square: Vector) -> Vector:
        return last + square


SERVER_OPTIMISERS = Choice(ServerOptimiser, (Sgd, Momentum, Adam, Yogi, Adagrad))
