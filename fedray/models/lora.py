"""A model gets low-rank adapters through peft."""

import re
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from fedray.base.determinism import seeded
from fedray.base.errors import InputError
from fedray.base.randomness import stream
from fedray.models.recipe import Recipe
from fedray.models.tensors import trainable_state

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def adapt(module: nn.Module, recipe: Recipe) -> nn.Module:
    """Freeze a model, and give it adapters and a head that train."""
    import peft

    lora = recipe.lora
    assert lora is not None
    is_transformer = recipe.inputs == "text" and hasattr(module, "get_input_embeddings")
    options, head = _for_transformer(module, recipe) if is_transformer else _for_any_model(module, recipe)
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha or lora.rank, **options)
    with seeded(stream(recipe.seed, "lora")):
        adapted = peft.get_peft_model(module, config)
    if head is not None:
        head.requires_grad_(True)
    for name, parameter in adapted.named_parameters():
        if lora.freeze_a and ".lora_A." in name:
            parameter.requires_grad_(False)
    return adapted


def _for_any_model(module: nn.Module, recipe: Recipe) -> tuple[dict[str, Any], nn.Module | None]:
    """Give peft's options, and the head if peft cannot be told to train it."""
    layers = _linear_layers(module)
    head = _head(layers, recipe.classes)
    targets = [
        name for name, layer in layers.items() if name != head and (recipe.from_format_1 or _is_adaptable(layer))
    ]
    if head is None or not targets:
        raise InputError("lora needs a head with one output a class, and a linear layer or convolution before it.")
    options = {"target_modules": _pattern(targets, recipe)}
    # peft finds the layers that train in full by the ends of their names, so it is told only of a head with its own.
    namesakes = [name for name, _ in module.named_modules() if name != head and _ends_with(name, head)]
    if namesakes and not recipe.from_format_1:
        return options, layers[head]
    return {**options, "modules_to_save": [head]}, None


def _for_transformer(module: Any, recipe: Recipe) -> tuple[dict[str, Any], None]:
    """The layers of the base get adapters. A classifier's head trains in full, and a language model's stays frozen."""
    from transformers.pytorch_utils import Conv1D

    inside = {id(layer) for layer in module.base_model.modules()}
    heads = [name for name, child in module.named_children() if id(child) not in inside and list(child.parameters())]
    pooler = f"{module.base_model_prefix}.pooler"
    if any(name.startswith(pooler) for name in getattr(module, "new_weights", ())):
        # A BERT that was saved as a masked language model has none. A random one must be saved with the adapters.
        heads.append(pooler)
        inside -= {id(layer) for layer in module.get_submodule(pooler).modules()}
    layers = {name: layer for name, layer in module.named_modules() if id(layer) in inside}
    targets = [name for name, layer in layers.items() if isinstance(layer, Conv1D) or _is_adaptable(layer)]
    options = {
        "target_modules": _pattern(targets, recipe),
        "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in layers.values()),
    }
    if recipe.task == "language":
        return {**options, "task_type": "CAUSAL_LM"}, None
    return {**options, "task_type": "SEQ_CLS", "modules_to_save": heads}, None


def _pattern(targets: list[str], recipe: Recipe) -> str:
    assert recipe.lora
    return "|".join(map(re.escape, _chosen(targets, recipe.lora.targets)))


def adapter_files(adapted: Any) -> dict[str, bytes]:
    """Give the files that `peft.PeftModel.from_pretrained` loads."""
    with tempfile.TemporaryDirectory() as folder:
        adapted.save_pretrained(folder, save_embedding_layers=False)
        contents = {path.name: path.read_bytes() for path in Path(folder).glob("adapter_*")}
    head = {name: tensor for name, tensor in trainable_state(adapted).items() if ".lora_" not in name}
    if head and not adapted.active_peft_config.modules_to_save:
        # peft loads any other tensor in the file into the base model, and that is how it gets this head.
        adapters = safetensors.torch.load(contents["adapter_model.safetensors"])
        contents["adapter_model.safetensors"] = safetensors.torch.save(adapters | head, {"format": "pt"})
    return contents


def _linear_layers(module: nn.Module) -> dict[str, Any]:
    # MultiheadAttention reads its out_proj's weight directly, so an adapter there would never be used.
    hidden = {id(layer.out_proj) for layer in module.modules() if isinstance(layer, nn.MultiheadAttention)}
    return {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) and getattr(layer, "groups", 1) == 1
        if id(layer) not in hidden
    }


def _head(layers: dict[str, Any], classes: int) -> str | None:
    """The head is the last layer with an output for each class or, for two classes, else with a single one."""
    for outputs in (classes, 1) if classes == 2 else (classes,):
        if fitting := [name for name, layer in layers.items() if len(layer.weight) == outputs]:
            return fitting[-1]
    return None


def _is_adaptable(layer: nn.Module) -> bool:
    """A subclass may pad or standardise in its own way, and then an adapter could not be merged into its weight."""
    if isinstance(layer, nn.Linear):
        return type(layer).forward is nn.Linear.forward and "weight" in layer._parameters
    return type(layer) in _CONVOLUTIONS and "weight" in layer._parameters


def _chosen(names: list[str], endings: list[str] | None) -> list[str]:
    if endings is None:
        return names
    for ending in endings:
        if not any(_ends_with(name, ending) for name in names):
            raise InputError(f"lora.targets: no layer's name ends in {ending}. Some are {', '.join(names[:8])}.")
    return [name for name in names if any(_ends_with(name, ending) for ending in endings)]


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")
