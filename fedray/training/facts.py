"""One worker looks at the model before the first round, and every process then goes by what it found."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fedray.base.layout import Anatomy, Layout
from fedray.models.settings import OutputKind


class Limits(NamedTuple):
    """A stack must not outgrow a core's caches, or a GPU's memory."""

    activations: int
    """Its largest activation may have this many entries."""
    parameters: int
    clients: int
    replayed_activations: int
    """Past this, a step's Python is too small a part of it to repay a recording's memory."""
    splits_cohort: bool
    """Whether a cohort is always split, for two actors. On a GPU half a stack takes as long as the whole."""


STACK_LIMITS = {
    "cpu": Limits(800_000, 5_000_000, 25, 2**21, splits_cohort=True),
    "cuda": Limits(2**24, 2**27, 256, 2**24, splits_cohort=False),
}


@dataclass(frozen=True)
class Acceleration:
    """The accelerator runs a model in this form."""

    storage: Layout
    """It keeps the parameters in this order, which need not be that of the vectors that travel."""
    stacks: bool
    """Whether it trains several clients at once."""
    replays: bool
    deferrable: tuple[str, ...]
    """These weights of linear layers are used once in a pass, on one row a sample, and in no other way."""


@dataclass(frozen=True)
class ModelFacts:
    layout: Layout
    activations: int
    """The largest tensor that one usual example becomes has this many entries."""
    outputs: OutputKind
    unused: tuple[str, ...]
    """These trainable parameters got no gradient."""
    device: str
    preprocessing: dict[str, Any]
    """This goes into `model.json`."""
    moving: tuple[str, ...] = ()
    """A training pass changes these tensors by itself, or normalises a layer of this name by its batch."""
    is_random: bool = False
    """Whether a training pass draws random numbers."""
    anatomy: Anatomy = field(default_factory=Anatomy)
    acceleration: Acceleration | None = None
    """None means that the plain trainer runs."""
    reason: str = ""
    """This says why no faster form runs."""

    @property
    def trainer(self) -> str:
        """Say in words which form runs."""
        if self.acceleration is None:
            return f"plain PyTorch, since {self.reason}"
        if self.acceleration.stacks:
            return "accelerated, several clients at once"
        return f"accelerated, one client at a time, since {self.reason}"
