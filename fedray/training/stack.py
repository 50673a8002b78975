"""Several clients' copies of one model, held and run together."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedray import kernels
from fedray.kernels.convolution import fold
from fedray.models.layout import Layout, Slot
from fedray.training.determinism import borrow
from fedray.training.folding import Folding, Leaf
from fedray.training.products import Deferred, Gradient
from fedray.training.rules import FOLDING_RULES, PLAIN_RULES
from fedray.vectors import Vector, Weights

Mode = Literal["train", "score", "predict"]
"""`score` is for gradients that change nothing: no dropout, and batch statistics that are not recorded."""


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def copy_of(module: nn.Module) -> nn.Module:
    """A deep copy, even where a layer holds a computed tensor, as `weight_norm` leaves."""
    held = (value for layer in module.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf})


def set_mode(module: nn.Module, mode: Mode, frozen_statistics: bool) -> None:
    module.train(mode == "train")
    if mode == "score" or frozen_statistics:
        for layer in module.modules():
            if isinstance(layer, _BatchNorm):
                layer.train(not frozen_statistics)


class Network:
    """A module that lends its forward pass to stacks. Its own tensors keep their first values."""

    def __init__(self, module: nn.Module, layout: Layout, device: torch.device, frozen_statistics: bool, mixed: bool):
        self.module, self.layout, self.device = module.to(device), layout, device
        self.frozen_statistics, self.mixed = frozen_statistics, mixed
        self.tensors = named_tensors(module)
        self.channels_last = any(slot.channels_last for slot in layout.parameters)
        self.frozen: dict[tuple, Tensor] = {}
        self.passes = 0
        """Counts up, which shows that the process has not hung."""
        places = defaultdict(list)
        for layer in module.modules():
            tables: tuple[dict[str, Any], ...] = (layer._parameters, layer._buffers)
            for table in tables:
                for key, tensor in table.items():
                    places[id(tensor)].append((table, key))
        self.places = {name: places[id(tensor)] for name, tensor in self.tensors.items()}
        travelling = {slot.name for slot in layout.buffers}
        self.scratch = [name for name, _ in module.named_buffers() if name not in travelling and not frozen_statistics]

    def bind(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            for table, key in self.places[name]:
                table[key] = tensor

    @contextlib.contextmanager
    def stack(self, models: list[Weights], mode: Mode, samples: int | None = None) -> Iterator["Stack"]:
        """`samples`, if given, promises plain SGD on that many rows at most, which lets linear layers defer steps."""
        set_mode(self.module, mode, self.frozen_statistics)
        self.bind({name: self.tensors[name].clone() for name in self.scratch})
        # cuDNN refuses to run a recurrent layer backward in eval mode.
        plain = (
            mode == "score"
            and self.device.type == "cuda"
            and any(isinstance(m, nn.RNNBase) for m in self.module.modules())
        )
        try:
            with torch.backends.cudnn.flags(enabled=False) if plain else contextlib.nullcontext():
                yield Stack(self, models, mode, samples)
        finally:
            self.bind(self.tensors)

    def split(self, vectors: list[Vector], segments: list[slice]) -> list[Tensor]:
        """Read-only tensors of clients × entries, one for each segment."""
        shared = all(vector is vectors[0] for vector in vectors)
        matrix = borrow(vectors[0][None] if shared else np.stack(vectors), self.device).expand(len(vectors), -1)
        return [matrix[:, segment] for segment in segments]


class Stack:
    def __init__(self, network: Network, models: list[Weights], mode: Mode, samples: int | None) -> None:
        self.network, self.mode, layout = network, mode, network.layout
        self.starts = network.split([model.parameters for model in models], layout.segments)
        self.deferred = {
            index: Deferred(self.starts[index], slot.shape, samples)
            for index, slot in enumerate(layout.parameters)
            if samples and slot.plain_linear and Deferred.pays(slot.shape, samples)
        }
        # Always copies: where a received vector happens to lie in memory could change the last bits of a product.
        self.parameters = [
            _own(start[:1]).expand_as(start) if index in self.deferred and start.stride(0) == 0 else _own(start)
            for index, start in enumerate(self.starts)
        ]
        buffers = network.split([model.buffers for model in models], layout.buffer_segments)
        self.buffers = []
        for slot, values in zip(layout.buffers, buffers):
            own = network.tensors[slot.name]
            self.buffers.append(_own(values if own.is_floating_point() else values.round()).to(own.dtype))
        self.active = 0
        self.leaves: dict[int, Leaf] = {}
        self.bound_buffers: dict[str, Tensor] = {}

    def forward(self, images: Tensor, counts: list[int]) -> Tensor:
        """Samples × clients × outputs, from samples × clients × channels × …, for the first `len(counts)` clients."""
        network, clients = self.network, len(counts)
        if clients != self.active:
            self._activate(clients)
        if network.channels_last and clients > 1 and kernels.suit(images):
            folded = fold(images)
        elif network.channels_last:
            folded = images.movedim((1, 2), (-2, -1)).contiguous().flatten(-2).movedim(-1, 1)
        else:
            folded = images.contiguous().flatten(1, 2)
        rules = FOLDING_RULES if network.layout.rewritten else PLAIN_RULES
        with (
            torch.autocast(network.device.type, torch.bfloat16) if network.mixed else contextlib.nullcontext(),
            Folding(counts, self.leaves, rules, network.layout.compiled, self.mode == "train", network.frozen),
        ):
            outputs = network.module(folded)
        network.passes += 1
        if self.mode == "train":
            self._settle(counts)
        return outputs.float().reshape(len(images), clients, -1)

    def backward(self, losses: Tensor, shares: Tensor | None = None) -> list[Gradient]:
        """The gradient of the losses' weighted sum, for each segment of the layout; those of idle entries are empty."""
        losses.backward(shares)
        gradients = []
        for leaf in self.leaves.values():
            if (grad := leaf.tensor.grad) is not None:
                grad = grad.to_dense() if grad.is_sparse else grad
                leaf.gradient.dense = (grad.movedim(1, -1) if leaf.slot.channels_last else grad).reshape(
                    self.active, -1
                )
            gradients.append(leaf.gradient)
            leaf.tensor.grad, leaf.gradient = None, Gradient()
        return gradients + [Gradient() for _ in self.parameters[len(gradients) :]]

    def results(self) -> tuple[np.ndarray, np.ndarray]:
        """Each client's change in the parameters, and its buffers, as clients × entries."""
        layout, clients = self.network.layout, len(self.parameters[0])
        deltas = torch.empty(clients, layout.size, device=self.network.device)
        for index, (segment, now, start) in enumerate(zip(layout.segments, self.parameters, self.starts)):
            if index in self.deferred:
                self.deferred[index].multiply_out(deltas[:, segment])
            else:
                torch.sub(now, start, out=deltas[:, segment])
        buffers = torch.cat([deltas[:, :0], *self.buffers], dim=1)
        return deltas.cpu().numpy(), buffers.float().cpu().numpy()

    def _activate(self, clients: int) -> None:
        layout, self.active = self.network.layout, clients
        leaves = []
        for index, (slot, values) in enumerate(zip(layout.parameters, self.parameters)):
            # A deferred layer's own tensor is never read: it only stands for the layer.
            tensor = _folded(values[: 1 if index in self.deferred else clients], slot).detach().requires_grad_()
            leaves.append(Leaf(slot, tensor, values[:clients], self.deferred.get(index)))
        self.leaves = {id(leaf.tensor): leaf for leaf in leaves}
        self.bound_buffers = {s.name: _folded(values[:clients], s) for s, values in zip(layout.buffers, self.buffers)}
        self.network.bind({leaf.slot.name: leaf.tensor for leaf in leaves} | self.bound_buffers)

    def _settle(self, counts: list[int]) -> None:
        """Take back any tensor that the model replaced rather than changed in place, as max-norm constraints do."""
        for leaf in self.leaves.values():
            if leaf.tensor.data_ptr() != leaf.values.data_ptr():
                leaf.tensor.data = _folded(leaf.values, leaf.slot).copy_(leaf.tensor.detach())
        for name, bound in self.bound_buffers.items():
            table, key = self.network.places[name][0]
            if table[key] is not bound:
                bound.copy_(table[key].detach())
                table[key] = bound
            if 1 in counts and key == "num_batches_tracked":
                bound.view(-1).sub_(torch.tensor(counts, device=bound.device).eq(1).long()).clamp_(min=0)


def _own(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _folded(values: Tensor, slot: Slot) -> Tensor:
    """Clients × entries, in the shape of the module's tensor with one client's below another's."""
    if not slot.shape:
        return values.view(()) if len(values) == 1 else values.view(-1)
    folded = values.view(-1, *slot.live_shape[1:])
    return folded.movedim(-1, 1) if slot.channels_last else folded
