"""The tensors that an algorithm keeps in `step.state` are packed into the tail of a client's state."""

from collections.abc import Mapping

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fedray.base.errors import InputError
from fedray.base.vectors import Vector

_LENGTH_BYTES = 8


def packed(state: Mapping[str, Tensor]) -> Vector:
    """Give the length of a safetensors file, and then its bytes, padded to whole float32 entries."""
    for name, value in state.items():
        if not (isinstance(name, str) and isinstance(value, Tensor)):
            raise InputError(
                f"algorithm: step.state keeps tensors under names, but it has a {type(value).__name__} under "
                f"{name!r}. Use torch.tensor, or step.state.update(step.tensors()) for a model."
            )
    content = safetensors.torch.save({name: value.detach().cpu().contiguous().clone() for name, value in state.items()})
    return np.frombuffer(len(content).to_bytes(_LENGTH_BYTES) + content + bytes(-len(content) % 4), np.float32)


def unpacked(tail: Vector, device: torch.device) -> dict[str, Tensor]:
    content = tail.tobytes()
    length = int.from_bytes(content[:_LENGTH_BYTES])
    tensors = safetensors.torch.load(content[_LENGTH_BYTES : _LENGTH_BYTES + length])
    return {name: tensors[name].to(device) for name in sorted(tensors)}
