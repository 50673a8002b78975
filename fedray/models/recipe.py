"""A recipe is all that a process needs to build the run's model. Holding one needs no PyTorch."""

import pickle
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedray.base import references
from fedray.base.errors import InputError
from fedray.models.settings import Lora, Model

_live_factories = weakref.WeakValueDictionary[bytes, Any]()
"""These are the functions that this process has packed."""


@dataclass(frozen=True)
class Recipe:
    model: Model
    lora: Lora | None
    seed: int
    image_shape: tuple[int, ...]
    """This is (depth ×) height × width × channels, as the data has them."""
    classes: int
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
        cls, model: Model, lora: Lora | None, seed: int, image_shape: tuple[int, ...], classes: int, normalised: bool
    ) -> "Recipe":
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
        return cls(model, lora, seed, image_shape, classes, factory, start, normalised)

    def unpacked_factory(self) -> Any:
        """In the user's own process this is the user's own function, whose globals are not copies."""
        assert self.factory
        live = _live_factories.get(self.factory)
        return self.copied_factory() if live is None else live

    def copied_factory(self) -> Any:
        assert self.factory
        return pickle.loads(self.factory)  # This run's driver packed it from live code. It never comes from a file.
