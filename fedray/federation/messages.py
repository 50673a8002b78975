"""The server sends these requests to the workers, and gets these results.

Models go beside a request and not inside it, so that one copy can serve many.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fedray.base.layout import Layout
from fedray.base.vectors import Vector, Weights
from fedray.federation.stacks import Fork
from fedray.methods.aggregators import Aggregator, Partial, Update
from fedray.methods.secure.participant import Message
from fedray.models.settings import OutputKind
from fedray.tasks.task import Statistics
from fedray.training.facts import ModelFacts


@dataclass(frozen=True)
class Inspect:
    """Build the model, and choose its trainer. A run that is resumed says what it has to keep."""

    stored_layout: Layout | None = None
    stored_outputs: OutputKind | None = None


@dataclass(frozen=True)
class Inspection:
    facts: ModelFacts
    first_model: Weights


@dataclass(frozen=True)
class JobRequest:
    """A job's result is a pure function of these fields and of the model that it starts from."""

    job: int
    client: int
    round: int
    model: int
    """It starts from this one of the models that go beside the request."""
    state: Vector | None
    """These are the values of the client's `ClientState`. It has none before its first accepted update."""


@dataclass(frozen=True)
class Train:
    stacks: list[JobRequest] | Fork
    """This is one stack of jobs, or a tree of stacks."""
    aggregated: bool
    """Whether all the updates go into one step, so that the worker adds them to a partial."""
    clip: float | None = None
    """Under client-level privacy, each update is clipped to this norm."""
    forged: Vector | None = None
    """Bad clients that collude send this in place of their own updates."""


@dataclass(frozen=True)
class TrainOnGuide:
    """Give the change that a client's job would make on the guide set."""

    round: int
    version: int


@dataclass(frozen=True)
class Exchange:
    """Give each of some clients' answers to a message of one secure sum."""

    session: int
    messages: dict[int, Message]


@dataclass(frozen=True)
class JobResult:
    rejected: bool
    train_loss: float = 0.0
    state: Vector | None = None
    """This is a proposal, which is committed only if the server accepts the update."""
    update: Update | None = None
    """It is None if it was added to the reply's partial instead."""
    rms_loss: float = 0.0


@dataclass(frozen=True)
class TrainReply:
    results: dict[int, JobResult] = field(default_factory=dict)
    partial: Partial = field(default_factory=Partial)
    fallbacks: set[str] = field(default_factory=set)
    """For these reasons the accelerator handed some stacks to the plain trainer."""

    def join(self, other: "TrainReply", aggregator: Aggregator) -> "TrainReply":
        """Take in another reply, which must not be used again."""
        self.results.update(other.results)
        aggregator.merge(self.partial, other.partial)
        self.fallbacks.update(other.fallbacks)
        return self


@dataclass(frozen=True)
class Evaluate:
    """Measure the global model."""

    split: str
    rows: range
    in_full: bool
    """Whether to measure each site and client too, and to give what was observed of each row."""


@dataclass(frozen=True)
class EvaluateClients:
    """Measure each of some clients' own models on that client's own rows."""

    split: str
    clients: dict[int, Vector | None]
    """Each client has its `personal` vector, if it has one yet. `NOBODY` stands for the rows that are no client's."""
    in_full: bool


class Group(NamedTuple):
    rows: int
    statistics: Statistics


@dataclass(frozen=True)
class Measurement:
    finite: bool
    """Whether all the model's outputs were."""
    whole: Statistics
    owned: Statistics | None
    """These are the statistics of the clients' rows. They are measured only where some rows are nobody's."""
    sites: dict[str, Group]
    clients: dict[int, Group]
    observed: list[tuple[np.ndarray, np.ndarray]]
    """Each pair has some rows, and what the task observed of them."""


@dataclass(frozen=True)
class Export:
    """Give the model as files: their paths in the run folder, with their contents."""

    name: str
    with_adapters: bool


@dataclass(frozen=True)
class ExportClients:
    """Give each of some clients a file of the tensors in which its model differs from the global one, if any do."""

    clients: dict[int, Vector | None]


Request = Inspect | Train | TrainOnGuide | Exchange | Evaluate | EvaluateClients | Export | ExportClients
Downloads = tuple[Any, ...]
"""These go beside a request: a model or a list of them and, for training, the server's memory or None."""
