"""A trained model is written as files that need no fedray to load."""

from collections.abc import Mapping

import safetensors.torch
from torch import Tensor, nn

from fedray.models import building, lora
from fedray.models.recipe import Recipe
from fedray.models.tensors import copy_of, trainable_state


def state_of(module: nn.Module, recipe: Recipe) -> dict[str, Tensor]:
    """Copy the state dict of the plain model, with any adapters merged into it, or else the adapters alone."""
    if recipe.saves_only_adapters:
        return _untied(trainable_state(module))
    plain = module if recipe.lora is None else copy_of(module).cpu().merge_and_unload()  # type: ignore[operator]
    return _untied(plain.state_dict())


def state_file(module: nn.Module, recipe: Recipe) -> bytes:
    return safetensors.torch.save(state_of(module, recipe))


def difference_file(state: Mapping[str, Tensor], common: Mapping[str, Tensor]) -> bytes | None:
    """Give the tensors in which a client's model differs from the global one, or None if there are none."""
    own = {name: tensor for name, tensor in state.items() if not tensor.equal(common[name])}
    return safetensors.torch.save(own) if own else None


def adapter_folder(module: nn.Module, recipe: Recipe) -> dict[str, bytes]:
    """Give the paths in the run folder, with their contents. A random base has to go with its adapters."""
    if recipe.lora is None or recipe.moves_base:
        return {}
    contents = lora.adapter_files(module)
    if not recipe.model.is_pretrained and recipe.start is None:
        contents["base.safetensors"] = safetensors.torch.save(_untied(building.build(recipe)[0].state_dict()))
    return {f"adapter/{name}": content for name, content in contents.items()}


def _untied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    # Cloning unties shared weights, so that `load_state_dict(strict=True)` finds every name.
    return {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
