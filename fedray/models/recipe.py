"""All that a process needs to build the run's model, without needing PyTorch to hold it."""

from dataclasses import dataclass
from pathlib import Path

from fedray.base import references
from fedray.base.errors import InputError
from fedray.models.settings import Lora, Model


@dataclass(frozen=True)
class Recipe:
    model: Model
    lora: Lora | None
    seed: int
    image_shape: tuple[int, ...]
    """(Depth ×) height × width × channels, as the data has them."""
    classes: int
    factory: bytes | None = None
    """A user's function, packed."""
    start: bytes | None = None
    """The contents of `model.weights`."""
    normalised: bool = False
    """Whether the data is normalised already, so that a pretrained model's statistics must not be applied again."""

    @classmethod
    def of(
        cls, model: Model, lora: Lora | None, seed: int, image_shape: tuple[int, ...], classes: int, normalised: bool
    ) -> "Recipe":
        factory = start = None
        if references.is_reference(model.name):
            factory = references.pack(references.resolve(model.name))
        if model.weights:
            try:
                start = Path(model.weights).read_bytes()
            except OSError as error:
                raise InputError(f"model.weights: cannot read {model.weights}: {error.strerror}.") from None
        return cls(model, lora, seed, image_shape, classes, factory, start, normalised)
