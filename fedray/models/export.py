"""A trained model is written as files that need no fedray to load."""

import copy
from collections.abc import Mapping

import safetensors.torch
from torch import Tensor, nn

from fedray.models import building, lora
from fedray.models.recipe import Recipe
from fedray.models.tensors import trainable_state


def state_file(module: nn.Module, recipe: Recipe) -> bytes:
    """Give the state dict of the plain model, with any adapters merged into it, or else the adapters alone."""
    if recipe.saves_only_adapters:
        return _saved(trainable_state(module))
    plain = module if recipe.lora is None else _copy(module).cpu().merge_and_unload()  # type: ignore[operator]
    return _saved(plain.state_dict())


def adapter_folder(module: nn.Module, recipe: Recipe) -> dict[str, bytes]:
    """Give the paths in the run folder, with their contents. A random base has to go with its adapters."""
    if recipe.lora is None:
        return {}
    contents = lora.adapter_files(module)
    if not recipe.model.is_pretrained and recipe.start is None:
        contents["base.safetensors"] = _saved(building.build(recipe)[0].state_dict())
    return {f"adapter/{name}": content for name, content in contents.items()}


def _saved(tensors: Mapping[str, Tensor]) -> bytes:
    # Cloning unties shared weights, so that `load_state_dict(strict=True)` finds every name.
    state = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(state)


def _copy(module: nn.Module) -> nn.Module:
    """Make a deep copy, even where a layer holds a computed tensor, as `weight_norm` leaves."""
    held = (value for layer in module.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf})
