"""Finding whether a recorded pass through a model can stand in for the model's own code."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedray.accel.replay.side_effects import is_steady
from fedray.accel.replay.tape import Scratch, Tape
from fedray.accel.stack import Network, Stack, copy_of, named_tensors
from fedray.base.determinism import CPU, seeded
from fedray.base.layout import Layout
from fedray.base.randomness import stream
from fedray.federation.stacks import STACK_LIMITS
from fedray.models.packing import pack

_SAMPLES = 3


def shake(tensor: Tensor) -> None:
    """Weights that start at zero or all alike would hide a mistake."""
    tensor.detach().add_(torch.randn_like(tensor), alpha=0.3 * max(float(tensor.detach().abs().mean()), 0.05))


def replays_alike(
    module: nn.Module, layout: Layout, image: tuple[int, ...], frozen_statistics: bool, mixed: bool, on_cpu: bool
) -> bool:
    if 8 * layout.activations > STACK_LIMITS["cpu" if on_cpu else "cuda"].replayed:
        return False
    network = Network(copy_of(module), layout, CPU, frozen_statistics, mixed and on_cpu)
    with network.stack([pack(named_tensors(module), layout)] * (1 + layout.stackable), "train") as stack:
        try:
            return _rehearse(stack, torch.empty(_SAMPLES, stack.capacity, *image))
        except Exception:  # The model then simply runs its own code at every step.
            return False


def _rehearse(stack: Stack, images: Tensor) -> bool:
    """A pass must be steady, and its tape must give the bits and draw the numbers of a real pass on other images."""
    module, tape = stack.network.module, Tape(Scratch())
    found, start = torch.empty(stack.capacity, stack.network.layout.size), [buffer.clone() for buffer in stack.buffers]

    def run() -> None:
        outputs = stack.forward(images)
        gradients = stack.backward(outputs.sin().sum())
        torch.cat([gradient.value(like) for gradient, like in zip(gradients, stack.parameters)], dim=1, out=found)

    def record() -> None:
        with tape:
            run()

    def outcome(action: Callable[[], None]) -> list[Tensor]:
        for buffer, values in zip(stack.buffers, start):
            buffer.copy_(values)
        with seeded(stream(0, "replay")):
            images.normal_()
            action()
            return [tensor.clone() for tensor in (found, *stack.buffers, torch.get_rng_state())]

    with seeded(stream(0, "rehearsal")):
        for tensor in stack.parameters:
            shake(tensor)
        images.normal_()
        run()  # A model may fill caches in its first pass, but not in buffers, which each job starts afresh.
        buffers = dict(module.named_buffers())
        if any(buffers.get(name) is not own for name, own in stack.scratch.items()) or not is_steady(module, record):
            return False
    return tape.whole and all(map(torch.equal, outcome(tape.play), outcome(run)))
