"""Some methods treat a model's head, its normalisation layers or its adapters in their own way. They are found here."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from fedray.base.layout import Adapter, Anatomy, Layout
from fedray.models.tensors import named_tensors

_NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def anatomy_of(module: nn.Module, layout: Layout, last_uses: Mapping[int, int]) -> Anatomy:
    """`last_uses` says when a forward pass last read each parameter, by the parameter's identity."""
    tensors = named_tensors(module)
    norms = [layer for layer in module.modules() if isinstance(layer, _NORMS)]
    in_norms = {id(tensor) for layer in norms for tensor in named_tensors(layer).values()}
    norm_names = tuple(sorted(name for name in layout.names if id(tensors[name]) in in_norms))

    # The head is the layer of the last matrix or kernel that the pass used, with whatever was used after it.
    in_order = sorted((slot.name for slot in layout.parameters), key=lambda name: last_uses.get(id(tensors[name]), -1))
    matrices = [name for name in in_order if tensors[name].dim() > 1 and name not in norm_names]
    if not matrices or ".lora_" in matrices[-1]:
        return Anatomy(norms=norm_names, adapters=adapters_of(module))
    layer_name, layer = _last_owner(module, tensors[matrices[-1]])
    in_head = set(map(id, layer.parameters(recurse=False))) if layer_name else set()
    after = in_order[in_order.index(matrices[-1]) :]
    head = tuple(name for name in in_order if name in after or id(tensors[name]) in in_head)
    return Anatomy(head, layer_name, norm_names, adapters_of(module))


def adapters_of(module: nn.Module) -> tuple[Adapter, ...]:
    layers: dict[str, Any] = {name: layer for name, layer in module.named_modules() if hasattr(layer, "lora_B")}
    return tuple(
        Adapter(
            base=f"{name}.base_layer.weight",
            a=f"{name}.lora_A.default.weight",
            b=f"{name}.lora_B.default.weight",
            scale=layer.scaling["default"],
            transposed=getattr(layer, "fan_in_fan_out", False),
        )
        for name, layer in layers.items()
        if hasattr(layer, "base_layer")
    )


def _last_owner(module: nn.Module, parameter: Any) -> tuple[str, nn.Module]:
    """A language model's head may share its weight with the embedding, which comes first."""
    layers = reversed(list(module.named_modules()))
    return next(pair for pair in layers if any(own is parameter for own in pair[1].parameters(recurse=False)))
