"""The trained model as files that need no fedray to load."""

import safetensors.torch
from torch import nn

from fedray.accel.stack import copy_of, named_tensors
from fedray.base.layout import Layout
from fedray.base.vectors import Weights
from fedray.models import building, lora
from fedray.models.packing import unpack
from fedray.models.recipe import Recipe


def files(module: nn.Module, recipe: Recipe, layout: Layout, weights: Weights) -> dict[str, bytes]:
    """Paths in the run folder, with their contents."""
    trained = copy_of(module).cpu()
    unpack(weights, named_tensors(trained), layout)
    if recipe.lora is None:
        return {"model.safetensors": _state(trained)}
    contents = {f"adapter/{name}": content for name, content in lora.adapter_files(trained).items()}
    if not recipe.model.pretrained and recipe.start is None:
        contents["adapter/base.safetensors"] = _state(building.build(recipe)[0])
    return {**contents, "model.safetensors": _state(trained.merge_and_unload())}  # type: ignore[operator]


def _state(module: nn.Module) -> bytes:
    # Cloning unties shared weights, so that `load_state_dict(strict=True)` finds every name.
    return safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in module.state_dict().items()})
