"""What passes between the server and the client actors."""

from dataclasses import dataclass

from fedray.base.layout import Layout
from fedray.base.vectors import Vector, Weights
from fedray.methods.aggregators import Tally, Update


@dataclass(frozen=True)
class Blueprint:
    """What an actor found when it built the model."""

    layout: Layout
    first_model: Weights
    device: str


@dataclass(frozen=True)
class Order:
    """One job. Its result is a pure function of these fields and the model that it names."""

    job: int
    client: int
    round: int
    model: int
    """Which of the models that were sent along it starts from."""
    state: Vector | None
    """The client's memory, its residual, or both, as rows; None before its first accepted update."""


@dataclass(frozen=True)
class Receipt:
    """One job's result."""

    rejected: bool
    train_loss: float = 0.0
    state: Vector | None = None
    """A proposal, committed only if the server accepts the update."""
    update: Update | None = None
    """None if it was added to the reply's tally instead."""


@dataclass(frozen=True)
class Reply:
    receipts: dict[int, Receipt]
    tally: Tally

    def join(self, other: "Reply") -> "Reply":
        """Take in another reply, which must not be used again."""
        self.receipts.update(other.receipts)
        self.tally.merge(other.tally)
        return self
