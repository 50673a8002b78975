"""An algorithm changes the local gradient, loss or step, and keeps the state that it needs for that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from fedray.base.layout import Layout
from fedray.base.parts import Choice, Need, Part, Probability
from fedray.base.vectors import Vector, entrywise
from fedray.methods.local_step import LocalStep, descend

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Correction:
    """Local training adds `pull * (w - x) + offset - minus` to the gradient, where `x` is the downloaded model."""

    pull: float = 0.0
    offset: Vector | None = None
    minus: Vector | float = 0.0
    """Counts only with an offset. It is subtracted as that is copied in, which spares a pass over memory."""

    @property
    def is_zero(self) -> bool:
        return not self.pull and self.offset is None


@dataclass(frozen=True)
class LocalWork:
    """What an algorithm may know of one job. The memories are zero unless the algorithm `remembers`."""

    lr: float
    steps: float
    """The number of local steps, each counted by how far momentum carries it."""
    client_memory: Vector
    """The sum of this client's accepted messages, as the server decoded them."""
    server_memory: Vector
    """The mean of all clients' memories."""
    layout: Layout
    """`layout.named(vector)` gives a vector's tensors by name."""


@dataclass(frozen=True)
class Combined:
    """The accepted updates of one server step."""

    delta: Vector
    """Their weighted mean."""
    steps: Vector
    """The weighted mean of their `LocalWork.steps`: one number, or one for each entry."""
    server_memory: Vector
    sensitivity: Vector | None
    layout: Layout

    @property
    def segments(self) -> list[slice]:
        """Each tensor lies in one of these slices of the vectors."""
        return self.layout.segments


class Algorithm(Part):
    """Every hook does nothing by default. Vectors hold the trainable parameters and must not be changed in place."""

    remembers: ClassVar[bool] = False
    """Keep `client_memory` and `server_memory`."""
    downloads_memory: ClassVar[bool] = False
    """Clients read `server_memory`, which doubles the download."""
    corrects_compression: ClassVar[bool] = False
    """The memory does the job of error feedback's residual."""
    measures_sensitivity: ClassVar[bool] = False
    has_inertia: ClassVar[bool] = False
    """Past updates keep moving the model, as momentum would."""
    passes: ClassVar[float] = 1
    """A step takes as much simulated time as this many usual ones."""

    @property
    def has_local_hooks(self) -> bool:
        """Whether it must be given each local step, which only the plain trainer can do."""
        return self._overrides("loss", "step", "end")

    @property
    def changes_updates(self) -> bool:
        """Whether the server may rebuild another update than was trained, even with no compression."""
        return self._overrides("message", "rebuild")

    def _overrides(self, *hooks: str) -> bool:
        return any(getattr(type(self), hook) is not getattr(Algorithm, hook) for hook in hooks)

    def needs(self) -> set[Need]:
        applies = {
            Need.ROUNDS: self.remembers,
            Need.SINGLE_UPDATES: self.remembers or self.changes_updates or self.has_local_hooks,
            Need.DIRECTION: self._overrides("scale", "direction"),
            Need.LOCAL_STEP: self._overrides("step"),
            Need.MEMORY: self.remembers,
            Need.READS_UPDATES: self.changes_updates,
            Need.UNNOISED: self.measures_sensitivity,
            Need.RAW_BATCHES: self.has_local_hooks,
            Need.SHARED_MODEL: type(self) is not FedAvg,
        }
        return {need for need, is_needed in applies.items() if is_needed}

    def loss(self, step: LocalStep) -> Tensor:
        """The number that a local step lowers."""
        return step.task_loss

    def step(self, step: LocalStep) -> Tensor:
        """Take one local step, and give its loss."""
        return descend(step, self.loss)

    def end(self, step: LocalStep) -> None:
        """This is called once, after a job's last step."""

    def correction(self, work: LocalWork) -> Correction:
        return Correction()

    def message(self, delta: Vector, work: LocalWork) -> Vector:
        """What the client compresses and sends for its update."""
        return delta

    def rebuild(self, message: Vector, work: LocalWork) -> Vector:
        """The update that the server takes a decoded message to mean."""
        return message

    def scale(self, work: LocalWork) -> float:
        """A factor on the update as it enters the weighted mean."""
        return 1.0

    def direction(self, combined: Combined) -> Vector:
        """What the server optimiser is given."""
        return combined.delta


class FedAvg(Algorithm):
    """Plain local training (McMahan et al., 2017)."""

    kind: str = "fedavg"


class FedProx(Algorithm):
    """Pull local training back toward the global model (Li et al., 2020)."""

    kind: str = "fedprox"
    mu: NonNegativeFloat = Field(0.01, description="Strength of the pull; try 0.001 to 1.")

    def correction(self, work: LocalWork) -> Correction:
        return Correction(pull=self.mu)


class Scaffold(Algorithm):
    """Correct drift with control variates (Karimireddy et al., 2020), sent as one vector (Huang et al., 2023)."""

    kind: str = "scaffold"
    remembers = True
    downloads_memory = True
    corrects_compression = True

    @property
    def changes_updates(self) -> bool:
        """Its `rebuild` undoes its `message`."""
        return (type(self).message, type(self).rebuild) != (Scaffold.message, Scaffold.rebuild)

    def needs(self) -> set[Need]:
        return super().needs() | {Need.SGD, Need.ERROR_FEEDBACK}

    def correction(self, work: LocalWork) -> Correction:
        return Correction(offset=work.server_memory, minus=work.client_memory)

    def message(self, delta: Vector, work: LocalWork) -> Vector:
        distance = -work.steps * work.lr
        return entrywise(lambda d, c, out: np.subtract(d / distance, c, out), delta, work.server_memory)

    def rebuild(self, message: Vector, work: LocalWork) -> Vector:
        distance = -work.steps * work.lr
        return entrywise(lambda m, c, out: np.multiply(m + c, distance, out), message, work.server_memory)


class FedDyn(Algorithm):
    """Move each client's optimum to the global one with a dynamic regulariser (Acar et al., 2021)."""

    kind: str = "feddyn"
    alpha: PositiveFloat = Field(0.01, description="Strength of the regulariser; try 0.001 to 0.1.")
    remembers = True
    has_inertia = True

    def correction(self, work: LocalWork) -> Correction:
        return Correction(pull=self.alpha, offset=self.alpha * work.client_memory)

    def direction(self, combined: Combined) -> Vector:
        return combined.delta + combined.server_memory


class FedNova(Algorithm):
    """Average updates per local step, so that clients with more steps do not dominate (Wang et al., 2020)."""

    kind: str = "fednova"

    def needs(self) -> set[Need]:
        return super().needs() | {Need.ROUNDS, Need.SGD}

    def scale(self, work: LocalWork) -> float:
        return 1 / work.steps

    def direction(self, combined: Combined) -> Vector:
        return combined.steps * combined.delta


class Elastic(Algorithm):
    """Move parameters less where the output is sensitive to them, and more elsewhere (Chen et al., 2023)."""

    kind: str = "elastic"
    tau: Probability = Field(0.5, description="The factor on the most sensitive entry; the least gets 1 + tau.")
    measures_sensitivity = True

    def needs(self) -> set[Need]:
        return super().needs() | {Need.ROUNDS}

    def direction(self, combined: Combined) -> Vector:
        assert combined.sensitivity is not None
        factor = np.ones_like(combined.delta)
        for segment in combined.segments:
            sensitivity = combined.sensitivity[segment]
            if (peak := sensitivity.max(initial=0)) > 0:
                factor[segment] = 1 + self.tau - sensitivity / peak
        return factor * combined.delta


class Moon(Algorithm):
    """Draw the head's input toward the global model's, and away from the client's last model's (Li et al., 2021)."""

    kind: str = "moon"
    mu: NonNegativeFloat = Field(1.0, description="The weight of the contrastive term; try 0.1 to 10.")
    temperature: PositiveFloat = Field(0.5, description="The cosines are divided by this.")

    def loss(self, step: LocalStep) -> Tensor:
        from torch.nn.functional import cosine_similarity, softplus

        features = step.features
        if not step.state:  # The client's last model is then the global one, and the term has no gradient.
            return step.task_loss
        if "previous" not in step.scratch:
            step.scratch["previous"] = step.frozen(step.state)
        toward = cosine_similarity(features, step.on(step.downloaded).features)
        away = cosine_similarity(features, step.on(step.scratch["previous"]).features)
        return step.task_loss + self.mu * softplus((away - toward) / self.temperature).mean()

    def end(self, step: LocalStep) -> None:
        step.state.update(step.tensors())


ALGORITHMS = Choice(Algorithm, (FedAvg, FedProx, Scaffold, FedDyn, FedNova, Elastic, Moon))
