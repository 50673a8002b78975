"""Several clients' copies of one model, held and run together."""

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedray.accel import kernels
from fedray.accel.folding.mode import Folding, Leaf
from fedray.accel.folding.products import Deferred, Gradient
from fedray.accel.folding.rules import FOLDING_RULES, PLAIN_RULES
from fedray.accel.kernels.convolution import fold
from fedray.base.determinism import borrow
from fedray.base.layout import Layout, Slot
from fedray.base.vectors import Vector, Weights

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

    def stack(self, models: list[Weights], mode: Mode) -> contextlib.AbstractContextManager["Stack"]:
        return Stack(self, mode, len(models)).holding(models)

    def split(self, vectors: list[Vector], segments: list[slice]) -> list[Tensor]:
        """Read-only tensors of clients × entries, one for each segment."""
        shared = all(vector is vectors[0] for vector in vectors)
        matrix = borrow(vectors[0][None] if shared else np.stack(vectors), self.device).expand(len(vectors), -1)
        return [matrix[:, segment] for segment in segments]


class Stack:
    """Room for some clients' tensors. They stay where they are from one use to the next, as a replay needs."""

    def __init__(self, network: Network, mode: Mode, capacity: int) -> None:
        self.network, self.mode, self.capacity, layout = network, mode, capacity, network.layout
        self.room = [torch.empty(capacity, part.stop - part.start, device=network.device) for part in layout.segments]
        self.buffer_room = [network.tensors[slot.name].new_empty(capacity, slot.live) for slot in layout.buffers]
        self.scratch = {name: torch.empty_like(network.tensors[name]) for name in network.scratch}
        self.factors = functools.cache(lambda index: Deferred(capacity, layout.parameters[index].shape))
        self.leaves: dict[int, Leaf] = {}
        self.bound_buffers: dict[str, Tensor] = {}

    @contextlib.contextmanager
    def holding(self, models: list[Weights], samples: int | None = None) -> Iterator["Stack"]:
        """`samples`, if given, promises plain SGD on that many rows at most, which lets linear layers defer steps."""
        network, on_gpu = self.network, self.network.device.type == "cuda"
        self._load(models, None if on_gpu else samples)
        set_mode(network.module, self.mode, network.frozen_statistics)
        network.bind({name: tensor.copy_(network.tensors[name]) for name, tensor in self.scratch.items()})
        # cuDNN refuses to run a recurrent layer backward in eval mode.
        plain = self.mode == "score" and on_gpu and any(isinstance(m, nn.RNNBase) for m in network.module.modules())
        try:
            with torch.backends.cudnn.flags(enabled=False) if plain else contextlib.nullcontext():
                yield self
        finally:
            network.bind(network.tensors)

    def _load(self, models: list[Weights], samples: int | None) -> None:
        network, layout, clients = self.network, self.network.layout, len(models)
        self.starts = network.split([model.parameters for model in models], layout.segments)
        self.shared, self.deferred, self.active = self.starts[0].stride(0) == 0, dict[int, Deferred](), 0
        for index, slot in enumerate(layout.parameters):
            if samples and slot.plain_linear and samples <= Deferred.most_samples(slot.shape):
                self.deferred[index] = self.factors(index)
                self.deferred[index].clear(clients, samples)
        # Always copies: where a received vector happens to lie in memory could change the last bits of a product.
        self.parameters = [
            room[:1].copy_(start[:1]).expand_as(start)
            if index in self.deferred and self.shared
            else room[:clients].copy_(start)
            for index, (room, start) in enumerate(zip(self.room, self.starts))
        ]
        self.buffers = [
            room[:clients].copy_(values if room.is_floating_point() else values.round())
            for room, values in zip(
                self.buffer_room, network.split([m.buffers for m in models], layout.buffer_segments)
            )
        ]

    @property
    def form(self) -> tuple:
        """What decides which operations a pass runs on which memory, apart from its batch."""
        return tuple((index, layer.used, self.shared) for index, layer in self.deferred.items())

    def advance(self, samples: int) -> None:
        """Count in a step of this many rows, whether it was run or replayed."""
        self.network.passes += 1
        for layer in self.deferred.values():
            layer.used += samples

    def forward(self, images: Tensor, counts: Tensor | None = None) -> Tensor:
        """Samples × clients × outputs, from samples × clients × channels × …, for the stack's first clients.

        `counts` gives each one's real samples, if some are padding.
        """
        network, shape, clients = self.network, images.shape[:2], images.shape[1]
        if clients != self.active:
            self.activate(clients)
        if network.channels_last and clients > 1 and kernels.suit(images):
            folded = fold(images)
        elif network.channels_last:
            folded = images.movedim((1, 2), (-2, -1)).contiguous().flatten(-2).movedim(-1, 1)
        else:
            folded = images.contiguous().flatten(1, 2)
        rules = FOLDING_RULES if network.layout.rewritten else PLAIN_RULES
        with (
            torch.autocast(network.device.type, torch.bfloat16) if network.mixed else contextlib.nullcontext(),
            Folding(shape, counts, self.leaves, rules, network.layout.compiled, self.mode == "train", network.frozen),
        ):
            outputs = network.module(folded)
        network.passes += 1
        if self.mode == "train":
            self._settle(len(images), counts)
        return outputs.float().reshape(len(images), clients, -1)

    def backward(self, loss: Tensor) -> list[Gradient]:
        """The gradient for each segment of the layout; those of idle entries are empty."""
        loss.backward()  # Given a vector's weights, PyTorch would import SymPy.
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

    def changes(self) -> np.ndarray:
        """Each client's change in the parameters, as clients × entries."""
        layout, clients = self.network.layout, len(self.parameters[0])
        deltas = torch.empty(clients, layout.size, device=self.network.device)
        for index, (segment, now, start) in enumerate(zip(layout.segments, self.parameters, self.starts)):
            if index in self.deferred:
                self.deferred[index].multiply_out(deltas[:, segment])
            else:
                torch.sub(now, start, out=deltas[:, segment])
        return deltas.cpu().numpy()

    def summed_changes(self, weights: Vector) -> Vector:
        """`weights @ changes()`, worked out on the device and with no client's change written out for good."""
        factors = torch.tensor(weights, dtype=torch.float32, device=self.network.device)
        parts = [
            self.deferred[index].weighted_sum(factors) if index in self.deferred else factors @ (now - start)
            for index, (now, start) in enumerate(zip(self.parameters, self.starts))
        ]
        return torch.cat(parts).cpu().numpy()

    def buffer_values(self) -> np.ndarray:
        """As clients × entries."""
        return torch.cat([self.parameters[0][:, :0], *self.buffers], dim=1).float().cpu().numpy()

    def activate(self, clients: int) -> None:
        """Lend the module the first clients' tensors, as new leaves."""
        layout, self.active = self.network.layout, clients
        leaves = []
        for index, (slot, values) in enumerate(zip(layout.parameters, self.parameters)):
            # A deferred layer's own tensor is never read: it only stands for the layer.
            tensor = _folded(values[: 1 if index in self.deferred else clients], slot).detach().requires_grad_()
            leaves.append(Leaf(slot, tensor, values[:clients], self.deferred.get(index)))
        self.leaves = {id(leaf.tensor): leaf for leaf in leaves}
        self.bound_buffers = {s.name: _folded(values[:clients], s) for s, values in zip(layout.buffers, self.buffers)}
        self.network.bind(
            {leaf.slot.name: leaf.tensor for leaf in leaves} | {n: b.data for n, b in self.bound_buffers.items()}
        )

    def _settle(self, samples: int, counts: Tensor | None) -> None:
        """Take back any tensor that the model replaced rather than changed in place, as max-norm constraints do."""
        for leaf in self.leaves.values():
            if leaf.tensor.data_ptr() != leaf.values.data_ptr():
                # Through `data`, so that autograd does not take the weight for changed since it was used.
                leaf.tensor.data = _folded(leaf.values, leaf.slot).data.copy_(leaf.tensor.detach())
        for name, bound in self.bound_buffers.items():
            table, key = self.network.places[name][0]
            if table[key].data_ptr() != bound.data_ptr():
                table[key] = bound.data.copy_(table[key].detach())
            if key == "num_batches_tracked" and (samples == 1 or counts is not None):
                bound.view(-1).sub_(1 if counts is None else counts.eq(1).long()).clamp_(min=0)


def _folded(values: Tensor, slot: Slot) -> Tensor:
    """Clients × entries, in the shape of the module's tensor with one client's below another's."""
    if not slot.shape:
        return values.view(()) if len(values) == 1 else values.view(-1)
    folded = values.view(-1, *slot.live_shape[1:])
    return folded.movedim(-1, 1) if slot.channels_last else folded
