"""A user's own transform is applied afresh to each client's batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fedray.base import references
from fedray.base.errors import InputError
from fedray.data.split import Batch

if TYPE_CHECKING:
    import torch

_GENERATOR_NAMES = ("generator", "gen", "g")


@dataclass(frozen=True)
class Transform:
    """The function takes the inputs and, if it has places for them, the labels and a generator."""

    function: Callable[..., Any]
    name: str
    extras: dict[str, str]
    """Each parameter after the inputs gets one of these: `labels`, `generator` (PyTorch's) or `rng` (NumPy's)."""

    @classmethod
    def of(cls, reference: str, needs_labels: bool) -> Transform:
        function = references.resolve(reference)
        if not callable(function) or isinstance(function, type):
            raise InputError(f"local.transform: {reference} must be a function of a batch, or a transform object.")
        parameters = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
        extras: dict[str, str] = {}
        for parameter in parameters[1:]:
            is_required = parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
            if parameter.name in (*_GENERATOR_NAMES, "rng"):
                extras[parameter.name] = "rng" if parameter.name == "rng" else "generator"
            elif is_required or parameter.name == "labels":
                extras[parameter.name] = "generator" if "labels" in extras.values() else "labels"
        if needs_labels and "labels" not in extras.values():
            raise InputError(
                f"local.transform: {reference} must take and return both the inputs and their labels, so that the "
                "two stay together."
            )
        return cls(function, reference, extras)

    def __call__(self, batch: Batch, seed: int, device: torch.device) -> Batch:
        """The global generators are seeded too, since torchvision's and MONAI's functions draw from them."""
        import torch

        from fedray.base.determinism import seeded

        rng = np.random.default_rng(seed)
        generator = torch.Generator(device).manual_seed(seed)
        offered = {"labels": batch.targets.clone(), "generator": generator, "rng": rng}
        with seeded(rng, device):
            result = self._applied(batch.inputs.clone(), {name: offered[what] for name, what in self.extras.items()})
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        changed = Batch(*result) if is_pair else Batch(result, batch.targets)
        if "labels" in self.extras.values() and batch.targets.dim() > 2 and not is_pair:
            raise InputError(f"local.transform: {self.name} must return the images and their masks.")
        for what, before, after in zip(("inputs", "labels"), batch, changed):
            if not isinstance(after, torch.Tensor) or after.shape != before.shape:
                found = tuple(after.shape) if isinstance(after, torch.Tensor) else type(after).__name__
                raise InputError(
                    f"local.transform: {self.name} must keep the {what} a tensor of {tuple(before.shape)}, not {found}."
                )
            if not before.is_floating_point() and after.is_floating_point() and (after != after.round()).any():
                raise InputError(f"local.transform: {self.name} made fractions of the {what}. Do not interpolate them.")
        return Batch(*(after.as_subclass(torch.Tensor).to(before) for before, after in zip(batch, changed)))

    def _applied(self, inputs: torch.Tensor, extras: dict[str, Any]) -> Any:
        """Torchvision takes images from 0 to 1, and its changes of colour would cut off all that is below 0."""
        if inputs.dim() > 2 and type(self.function).__module__.startswith("torchvision."):
            return self.function((inputs + 1) / 2, **extras) * 2 - 1
        return self.function(inputs, **extras)
