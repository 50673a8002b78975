"""Low-rank adapters, through peft."""

import re
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from fedray.base.determinism import seeded
from fedray.base.errors import InputError
from fedray.base.randomness import stream
from fedray.models.recipe import Recipe

_ADAPTABLE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def adapt(module: nn.Module, recipe: Recipe) -> nn.Module:
    """Freeze a model, and give it adapters and a head that train."""
    import peft

    lora = recipe.lora
    assert lora is not None
    # MultiheadAttention reads its out_proj's weight directly, so an adapter there would never be used.
    hidden = {id(layer.out_proj) for layer in module.modules() if isinstance(layer, nn.MultiheadAttention)}
    layers = {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, _ADAPTABLE) and getattr(layer, "groups", 1) == 1 and id(layer) not in hidden
    }
    heads = [name for name, layer in layers.items() if len(layer.weight) == recipe.classes]
    targets = [name for name in layers if name not in heads[-1:]]
    for ending in lora.targets or ():
        if not any(_ends_with(name, ending) for name in targets):
            raise InputError(f"lora.targets: no layer's name ends in {ending}. Some are {', '.join(targets[:8])}.")
    targets = [name for name in targets if lora.targets is None or any(_ends_with(name, end) for end in lora.targets)]
    if not heads or not targets:
        raise InputError("lora needs a head with one output a class, and a linear layer or convolution before it.")
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or lora.rank,
        target_modules="|".join(map(re.escape, targets)),
        modules_to_save=heads[-1:],
    )
    with seeded(stream(recipe.seed, "lora")):
        adapted = peft.get_peft_model(module, config)
    for name, parameter in adapted.named_parameters():
        if lora.freeze_a and ".lora_A." in name:
            parameter.requires_grad_(False)
    return adapted


def adapter_files(adapted: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        adapted.save_pretrained(folder, save_embedding_layers=False)
        return {path.name: path.read_bytes() for path in Path(folder).glob("adapter_*")}


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")
