"""A stack holds several clients' copies of one model, and runs them together through the one module."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedray.accel import kernels
from fedray.accel.folding.apart import PADDED_BATCH_SIZE
from fedray.accel.folding.guard import CLIENT_AXIS
from fedray.accel.folding.layers import FOLDED_FORMS
from fedray.accel.folding.leaves import Leaf, folded
from fedray.accel.folding.mode import Binding, Folding
from fedray.accel.folding.products import Deferred, Gradient
from fedray.accel.kernels.convolution import fold
from fedray.accel.reordering import Reordering
from fedray.accel.unsupported import Unsupported, failing_safe
from fedray.base.determinism import borrow
from fedray.base.vectors import Vector, Weights
from fedray.models.outputs import main_output
from fedray.models.python_state import global_draws
from fedray.training.departures import Departures
from fedray.training.facts import Acceleration
from fedray.training.network import Mode, Network


class Lender:
    """A lender puts stacks' tensors in the places of a module's own, and takes them out again."""

    def __init__(self, network: Network, form: Acceleration) -> None:
        self.network = network
        self.form = form
        self.reordering = Reordering(network.layout, form.storage)
        self.channels_last = any(slot.channels_last for slot in form.storage.parameters)
        self.frozen_taps: dict[tuple, Tensor] = {}
        places = defaultdict(list)
        for layer in network.module.modules():
            tables: tuple[dict[str, Any], ...] = (layer._parameters, layer._buffers)
            for table in tables:
                for key, tensor in table.items():
                    places[id(tensor)].append((table, key))
        self.places = {name: places[id(tensor)] for name, tensor in network.tensors.items()}

    def bind(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            for table, key in self.places[name]:
                table[key] = tensor


class Stack:
    """The tensors stay where they are in memory from one use to the next, as a replay needs."""

    def __init__(self, lender: Lender, mode: Mode, capacity: int) -> None:
        self.lender = lender
        self.network = lender.network
        self.layout = lender.form.storage
        self.reordering = lender.reordering
        self.mode = mode
        self.capacity = capacity
        device = self.network.device
        self.storage = [torch.empty(capacity, part.stop - part.start, device=device) for part in self.layout.segments]
        self._memory = {tensor.untyped_storage().data_ptr() for tensor in self.storage}
        self._buffer_storage = [
            self.network.first_values[slot.name].new_empty(capacity, slot.live) for slot in self.layout.buffers
        ]
        self._deferred_storage = functools.cache(lambda index: Deferred(capacity, self.layout.parameters[index].shape))

        # These follow the models that the stack holds. Each tensor is clients × entries.
        self.starts: list[Tensor] = []
        self.parameters: list[Tensor] = []
        self.buffers: list[Tensor] = []
        self.deferred: dict[int, Deferred] = {}
        self.one_start = False
        """Whether all the clients downloaded the same model."""
        self._binding: Binding | None = None
        """The module holds no tensor of this stack until the first forward pass."""

    @contextlib.contextmanager
    def holding(self, models: list[Weights], deferred_rows: int | None = None) -> Iterator["Stack"]:
        """`deferred_rows` vouches for bare SGD on that many rows at most, so linear layers may defer their steps."""
        network = self.network
        with network.in_mode(self.mode), failing_safe():
            if network.state.unwatchable:
                raise Unsupported(f"it holds {network.state.unwatchable}")
            self._load(models, deferred_rows if network.device.type == "cpu" else None)
            try:
                yield self
            except Exception:
                network.state.outside.restore()  # The plain trainer must find the user's globals as the job did.
                raise
            finally:
                self.lender.bind(network.tensors)

    def _load(self, models: list[Weights], deferred_rows: int | None) -> None:
        clients = len(models)
        self._binding = None
        self.one_start = all(model.parameters is models[0].parameters for model in models)
        distinct = models[:1] if self.one_start else models
        vectors = [self.reordering.inward(model.parameters) for model in distinct]
        self.starts = self._split(vectors, clients, self.layout.segments)
        self.deferred = {}
        for index, slot in enumerate(self.layout.parameters) if deferred_rows else ():
            if slot.name in self.lender.form.deferrable and deferred_rows <= Deferred.most_samples(slot.shape):  # type: ignore[operator]
                self.deferred[index] = self._deferred_storage(index)
                self.deferred[index].clear(clients, deferred_rows)  # type: ignore[arg-type]
        # Always copy: where a received vector happens to lie in memory could change the last bits of a product.
        self.parameters = [
            storage[:1].copy_(start[:1]).expand_as(start)
            if index in self.deferred and self.one_start
            else storage[:clients].copy_(start)
            for index, (storage, start) in enumerate(zip(self.storage, self.starts))
        ]
        buffers = self._split([model.buffers for model in models], clients, self.layout.buffer_segments)
        self.buffers = [
            storage[:clients].copy_(self.network.as_buffer(slot.name, values))
            for slot, storage, values in zip(self.layout.buffers, self._buffer_storage, buffers)
        ]

    def _split(self, vectors: list[Vector], clients: int, segments: list[slice]) -> list[Tensor]:
        """Give a read-only tensor of clients × entries for each segment. One vector may stand for all clients'."""
        matrix = vectors[0][None] if all(vector is vectors[0] for vector in vectors) else np.stack(vectors)
        whole = borrow(matrix, self.network.device).expand(clients, -1)
        return [whole[:, segment] for segment in segments]

    @property
    def deferral(self) -> tuple:
        """Beside its batch, this decides which operations a pass runs on which memory."""
        return tuple((index, layer.used, self.one_start) for index, layer in self.deferred.items())

    def count_step(self, samples: int) -> None:
        """Count in a step of this many rows, whether it was run or replayed."""
        for layer in self.deferred.values():
            layer.used += samples

    def bind(self, clients: int) -> Binding:
        """Lend the module the first clients' tensors, as new leaves."""
        leaves = []
        for index, (slot, values) in enumerate(zip(self.layout.parameters, self.parameters)):
            # A deferred layer's own tensor is never read. It only stands for the layer.
            shown = values[: 1 if index in self.deferred else clients]
            tensor = folded(shown, slot).detach().requires_grad_()
            leaves.append(Leaf(slot, tensor, values[:clients], self.deferred.get(index)))
        lent = {leaf.slot.name: leaf.tensor for leaf in leaves}
        for slot, values in zip(self.layout.buffers, self.buffers):
            lent[slot.name] = folded(values[:clients], slot).data
        self.lender.bind(lent)
        constants = [tensor for tensor in self.network.unshared if not tensor.requires_grad]
        slots = self.layout.parameters + self.layout.buffers
        self._binding = Binding(
            clients=clients,
            leaves={id(leaf.tensor): leaf for leaf in leaves},
            shapes={id(lent[slot.name]): torch.Size(slot.shape) for slot in slots},
            known={*map(id, lent.values()), *map(id, constants), id(PADDED_BATCH_SIZE)},
            departures=Departures(self.network.batch_counters(), records_statistics=self.mode is Mode.TRAIN),
            memory=self._memory,
            frozen_taps=self.lender.frozen_taps,
            channels_last=self.lender.channels_last,
        )
        return self._binding

    def forward(self, inputs: Tensor, counts: Tensor | None = None) -> Tensor:
        """Give samples × clients × classes, for inputs of the first few clients that are samples × clients × …."""
        samples, clients = inputs.shape[:2]
        binding = self._binding if self._binding and self._binding.clients == clients else self.bind(clients)
        images = self._folded_inputs(inputs)
        setattr(images, CLIENT_AXIS, 1)
        folding = Folding(binding, FOLDED_FORMS, samples, counts)
        # A checkpointed block would be run again in the backward pass, where no mode sees it.
        no_checkpoints = torch.autograd.graph.disable_saved_tensors_hooks("The model checkpoints its activations.")
        with self._refusing_side_effects(), no_checkpoints, self.network.autocast():
            output = self.run_module(images, folding)
            folding.finish(output)
        return self.network.logits(output, samples, clients)

    def run_module(self, images: Tensor, folding: Folding) -> Tensor:
        """All the model's own Python runs inside this call."""
        with folding:
            return main_output(self.network.module(images))

    def _folded_inputs(self, inputs: Tensor) -> Tensor:
        if not self.lender.channels_last:
            return inputs.contiguous().flatten(1, 2)
        if inputs.shape[1] > 1 and kernels.can_run(inputs):
            return fold(inputs)
        return inputs.movedim((1, 2), (-2, -1)).contiguous().flatten(-2).movedim(-1, 1)

    @contextlib.contextmanager
    def _refusing_side_effects(self) -> Iterator[None]:
        """State that changes in a pass would be shared by the clients of a stack, and be missed by a replay."""
        state = self.network.state
        inside = state.inside.read()
        draws = global_draws()
        versions = [tensor._version for tensor in self.network.unshared]
        yield
        if not state.inside.read().same_as(inside):
            raise Unsupported("it changes its own attributes")
        if state.outside.has_changed():
            raise Unsupported("it changes Python state outside itself")
        if draws != global_draws():
            raise Unsupported("it draws from Python's or NumPy's generator")
        if versions != [tensor._version for tensor in self.network.unshared]:
            raise Unsupported("it changes a tensor that is not in its state dict")

    def backward(self, loss: Tensor) -> list[Gradient]:
        """Give the gradient of each segment of the layout. Those of idle entries are empty."""
        assert self._binding
        loss.backward()  # Given the gradient of a vector, PyTorch would import SymPy.
        gradients = []
        for leaf in self._binding.leaves.values():
            if (grad := leaf.tensor.grad) is not None:
                grad = grad.to_dense() if grad.is_sparse else grad
                stored = grad.movedim(1, -1) if leaf.slot.channels_last else grad
                leaf.gradient.dense = stored.reshape(self._binding.clients, -1)
            gradients.append(leaf.gradient)
            leaf.tensor.grad = None
            leaf.gradient = Gradient()
        return gradients + [Gradient() for _ in self.parameters[len(gradients) :]]
