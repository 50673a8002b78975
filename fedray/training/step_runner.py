"""A local step reaches the model that is being trained, and frozen copies of it, through this runner."""

import contextlib
from collections.abc import Callable, Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

from fedray.base.errors import InputError
from fedray.base.vectors import Weights
from fedray.models.tensors import copy_of, named_tensors
from fedray.training.network import Network


class StepRunner:
    """It lasts for one job, which began with the model `start`."""

    def __init__(
        self, network: Network, start: Weights, outputs: Callable[[nn.Module, Tensor], Tensor], watches_head: bool
    ) -> None:
        self.network = network
        self.start = start
        self.outputs = outputs
        self.head = network.facts.anatomy.head_layer if watches_head else ""

    def run(self, model: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        head_inputs: list[Tensor] = []
        with contextlib.ExitStack() as hooks:
            if self.head and not isinstance(head := model.get_submodule(self.head), torch.jit.ScriptModule):
                hooks.enter_context(head.register_forward_pre_hook(lambda _, given: head_inputs.extend(given[:1])))
            outputs = self.outputs(model, inputs)
        return outputs, head_inputs[-1] if head_inputs else None

    def tensors(self) -> dict[str, Tensor]:
        names = self.network.layout.names
        return {
            name: tensor.detach().clone()
            for name, tensor in named_tensors(self.network.module).items()
            if name in names
        }

    @cached_property
    def downloaded(self) -> nn.Module:
        return self.frozen({})

    def frozen(self, tensors: Mapping[str, Tensor]) -> nn.Module:
        network = self.network
        module = copy_of(network.module, shared=[network.tensors[name] for name in network.layout.constants])
        module.requires_grad_(False)
        own = named_tensors(module)
        network.load(self.start, own)
        for name, values in tensors.items():
            if name not in network.layout.names:
                raise InputError(f"algorithm: step.frozen was given {name}, which is not among step.tensors().")
            own[name].copy_(values.detach())
        return module.eval()
