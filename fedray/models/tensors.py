"""Each of a module's tensors gets its role here: shared, local or constant."""

import copy
import re
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from fedray.base.errors import InputError
from fedray.base.layout import Layout, Slot


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def trainable_state(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in module.named_parameters() if tensor.requires_grad}


def copy_of(module: nn.Module, shared: Iterable[Tensor] = ()) -> nn.Module:
    """Copy all but the `shared` tensors, even where a layer holds a computed one, as `weight_norm` leaves."""
    held = (value for layer in module.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    computed = {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf}
    return copy.deepcopy(module, computed | {id(tensor): tensor for tensor in shared})


def hooks_of(tensor: Tensor) -> list[dict | None]:
    """Give the tables of the hooks that run before and after a tensor's gradient is accumulated."""
    return [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


def natural_layout(
    module: nn.Module, frozen_base: bool, moving: Collection[str] = (), bases: Collection[str] = ()
) -> Layout:
    """Lay the tensors out in PyTorch's own order, as `parameters_to_vector` does.

    Trainable parameters are shared. So is the rest of the state dict that can change, unless the base is frozen.
    `moving` names the frozen parameters that the model itself changes, and `bases` those that exact LoRA changes.
    """
    trainable = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
    if not trainable or any(tensor.dtype != torch.float32 for tensor in trainable.values()):
        raise InputError("model.name: the model needs trainable parameters, all of them float32.")
    saved = module.state_dict().keys()
    for name, tensor in module.named_buffers():
        if tensor.layout != torch.strided and (name in saved or not tensor.is_sparse):
            raise InputError(f"model.name: the buffer {name} is sparse. Make it dense, or COO with persistent=False.")
    frozen = {name: tensor for name, tensor in module.named_parameters() if not tensor.requires_grad}
    changeable = {**dict(module.named_buffers()), **{name: frozen[name] for name in frozen if name in moving}}
    buffers = {name: tensor for name, tensor in changeable.items() if name in saved and not tensor.is_complex()}
    if frozen_base:
        buffers = {name: frozen[name] for name in bases}
    return Layout(
        parameters=tuple(Slot(name, tuple(tensor.shape), _block(name)) for name, tensor in trainable.items()),
        buffers=tuple(Slot(name, tuple(tensor.shape)) for name, tensor in buffers.items()),
        constants=tuple(name for name in frozen if name not in moving and name not in bases),
    )


def kept_layout(stored: Layout, natural: Layout, module: nn.Module) -> Layout:
    """A resumed run keeps the layout of its checkpoints, so its model's tensors must not have changed since."""
    then = {(slot.name, slot.shape) for slot in stored.parameters + stored.buffers}
    now = {(slot.name, slot.shape) for slot in natural.parameters + natural.buffers}
    # Format 1 shared neither integer buffers of several entries nor frozen parameters. Its runs go on without them.
    tensors = named_tensors(module)
    unshared = {
        (slot.name, slot.shape)
        for slot in natural.buffers
        if isinstance(tensors[slot.name], nn.Parameter) or not tensors[slot.name].is_floating_point()
    }
    if changed := (then - now) | (now - then - unshared):
        raise InputError(f"model.name: the tensor {min(changed)[0]} has changed since the run began. Put it back.")
    return replace(stored, constants=natural.constants)


def _block(name: str) -> str:
    """Give a tensor's top-level stage, or its block where a top-level list holds the blocks of a transformer."""
    match = re.match(r".*?\b(blocks|layers|stages)\.[^.]+|[^.]+", name.removeprefix("base_model.model."))
    assert match
    return match[0]
