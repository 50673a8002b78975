"""Between a module's tensors and the flat vectors of a layout."""

import numpy as np
import torch
from torch import Tensor

from fedray.base.layout import Layout, Slot
from fedray.base.vectors import Weights


def pack(tensors: dict[str, Tensor], layout: Layout) -> Weights:
    parameters = [_stored(tensors[slot.name], slot)[index] for slot, index in _parts(layout)]
    return Weights(_joined(parameters), _joined([tensors[slot.name] for slot in layout.buffers]))


def unpack(weights: Weights, tensors: dict[str, Tensor], layout: Layout) -> None:
    """Write a model's values into tensors. Idle entries that the layout leaves out keep theirs."""
    parameters, buffers = torch.tensor(weights.parameters), torch.tensor(weights.buffers)
    for (slot, index), segment in zip(_parts(layout), layout.segments):
        stored = _stored(tensors[slot.name], slot)
        stored[index] = parameters[segment].view(stored[index].shape).to(stored)
    for slot, segment in zip(layout.buffers, layout.buffer_segments):
        buffer, values = tensors[slot.name], buffers[segment].view(slot.shape)
        buffer.copy_(values if buffer.is_floating_point() else values.round())


def _stored(tensor: Tensor, slot: Slot) -> Tensor:
    return tensor.detach().movedim(1, -1) if slot.channels_last else tensor.detach()


def _parts(layout: Layout) -> list[tuple[Slot, tuple]]:
    """For each segment of the parameter vector, its tensor and its place there."""
    live: list[tuple[Slot, tuple]] = []
    idle: list[tuple[Slot, tuple]] = []
    for slot in layout.parameters:
        if slot.window is None:
            live.append((slot, (...,)))
            continue
        rows, columns = slice(*slot.window[:2]), slice(*slot.window[2:])
        live.append((slot, (slice(None), rows, columns)))
        if slot.idle and layout.keeps_idle:
            outside = torch.ones(slot.shape[2:], dtype=torch.bool)
            outside[rows, columns] = False
            idle.append((slot, (slice(None), outside)))
    return live + idle


def _joined(tensors: list[Tensor]) -> np.ndarray:
    return torch.cat([torch.empty(0), *(tensor.flatten().float().cpu() for tensor in tensors)]).numpy()
