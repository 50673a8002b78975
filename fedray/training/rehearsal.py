"""Finding whether a recorded pass through a model can stand in for the model's own code."""

import io
import random
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedray.grouping import STACK_LIMITS
from fedray.models.layout import Layout
from fedray.models.packing import pack
from fedray.randomness import stream
from fedray.training.determinism import CPU, seeded
from fedray.training.stack import Network, copy_of, named_tensors
from fedray.training.tape import Scratch, Tape

_SAMPLES = 3
_READERS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__)
"""These hand a tensor's values to Python without an operation that a tape would see."""


def replays_alike(
    module: nn.Module, layout: Layout, image: tuple[int, ...], frozen_statistics: bool, mixed: bool, on_cpu: bool
) -> bool:
    """A pass must leave Python's state as it was, and its tape must give the bits of a real pass on other images."""
    if 8 * layout.activations > STACK_LIMITS["cpu" if on_cpu else "cuda"].replayed:
        return False
    network, clients = Network(copy_of(module), layout, CPU, frozen_statistics, mixed and on_cpu), 1 + layout.stackable
    models, images = [pack(named_tensors(module), layout)] * clients, torch.empty(_SAMPLES, clients, *image)
    with network.stack(models, "train") as stack:
        found, start = torch.empty(clients, layout.size), [buffer.clone() for buffer in stack.buffers]

        def run() -> None:
            outputs = stack.forward(images, [_SAMPLES] * clients)
            gradients = stack.backward(outputs.sin().sum())
            torch.cat([gradient.value(like) for gradient, like in zip(gradients, stack.parameters)], dim=1, out=found)

        def outcome(action: Any, seed: int) -> list[Tensor]:
            for buffer, values in zip(stack.buffers, start):
                buffer.copy_(values)
            with seeded(stream(seed, "rehearsal")):
                images.normal_()
                before = _State(network.module)
                action()
                if _State(network.module).text != before.text and seed:
                    raise _Unsteady
            return [tensor.clone() for tensor in (found, *stack.buffers)]

        def record() -> None:
            with _Unread(), tape:
                run()

        try:
            tape = Tape(Scratch())
            outcome(run, 0)  # A model may fill caches in its first pass.
            outcome(record, 1)
            return tape.whole and all(map(torch.equal, outcome(tape.play, 2), outcome(run, 2)))
        except Exception:  # The model then simply runs its own code at every step.
            return False


class _Unsteady(Exception):
    pass


class _Unread(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in _READERS or (kwargs or {}).get("non_blocking"):  # A GPU would copy from memory long since freed.
            raise _Unsteady
        return func(*args, **(kwargs or {}))


class _State(cloudpickle.Pickler):
    """All that a module and the global generators hold in Python. A tensor counts by its identity alone."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(file := io.BytesIO())
        self.tensors: list[Tensor] = []
        self.dump((module, random.getstate(), np.random.get_state()))
        self.text = file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value)  # While it lives, no other tensor can take its identity.
        return id(value)
