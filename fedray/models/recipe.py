"""A recipe is all that a process needs to build the run's model. Holding one needs no PyTorch."""

import pickle
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedray.base import hub, references
from fedray.base.errors import InputError
from fedray.data.settings import InputKind, TaskKind
from fedray.models.settings import Lora, Model
from fedray.tasks.task import Task

_live_factories = weakref.WeakValueDictionary[bytes, Any]()
"""These are the functions that this process has packed."""


@dataclass(frozen=True)
class Recipe:
    model: Model
    lora: Lora | None
    seed: int
    shape: tuple[int, ...]
    """It is (depth ×) height × width × channels for images, features for a table, and tokens × vocabulary for text."""
    classes: int
    """The model has this many outputs for each example, pixel or token."""
    inputs: InputKind = "images"
    task: TaskKind = "classification"
    gives_class_scores: bool = True
    factory: bytes | None = None
    """This is a user's function, packed."""
    start: bytes | None = None
    """These are the contents of `model.weights`."""
    normalised: bool = False
    """Whether the data is normalised already, so that a pretrained model's statistics must not be applied again."""
    from_format_1: bool = False
    """Whether the run began in format 1 of the run folder, whose choice of layers for LoRA it must keep."""

    @classmethod
    def of(
        cls, model: Model, lora: Lora | None, seed: int, shape: tuple[int, ...], task: Task, about: Mapping[str, Any]
    ) -> "Recipe":
        """`about` is the data's part of `model.json`."""
        factory = None
        if references.is_reference(model.name):
            live = references.resolve(model.name)
            factory = references.pack(live)
            if callable(live):
                _live_factories[factory] = live
        start = None
        if model.weights:
            try:
                start = Path(model.weights).read_bytes()
            except OSError as error:
                raise InputError(f"model.weights: cannot read {model.weights}: {error.strerror}.") from None
        return cls(
            model=model,
            lora=lora,
            seed=seed,
            shape=shape,
            classes=shape[-1] if about["task"] == "language" else task.output_count(),
            inputs=about["inputs"],
            task=about["task"],
            gives_class_scores=task.gives_class_scores,
            factory=factory,
            start=start,
            normalised=about.get("normalised", False),
        )

    @property
    def moves_base(self) -> bool:
        return self.lora is not None and self.lora.is_exact

    @property
    def saves_only_adapters(self) -> bool:
        """A Hugging Face base is named and never copied, so its run's state files hold only what LoRA trains."""
        return self.lora is not None and hub.is_named(self.model.name) and not self.moves_base

    def unpacked_factory(self) -> Any:
        """In the user's own process this is the user's own function, whose globals are not copies."""
        assert self.factory
        live = _live_factories.get(self.factory)
        return self.copied_factory() if live is None else live

    def copied_factory(self) -> Any:
        assert self.factory
        return pickle.loads(self.factory)  # This run's driver packed it from live code. It never comes from a file.
