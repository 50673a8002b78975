"""A feed turns rows of one split into batches on the device, in the form that the model takes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedray.base.determinism import borrow
from fedray.data.dataset import Split
from fedray.tasks.task import Batch, Task
from fedray.training.batches import StepRows


def resident(examples: Split, device: torch.device) -> np.ndarray | Tensor:
    """Put a split's values on the GPU if they fit in a quarter of its free memory. Else they stay where they are."""
    pixels = examples.pixels
    fits = device.type == "cuda" and pixels.nbytes < torch.cuda.mem_get_info(device)[0] // 4
    return borrow(pixels, device) if fits and pixels.dtype in (np.uint8, np.float32) else pixels


@dataclass(frozen=True)
class Feed:
    task: Task
    examples: Split
    values: np.ndarray | Tensor
    preprocessing: Callable[[Tensor], Tensor]
    device: torch.device

    @property
    def axes(self) -> int:
        """An image has this many axes beside its channels."""
        return self.values.ndim - 2

    def batch(self, step: StepRows) -> Batch:
        """Both tensors begin with the axes samples × clients."""
        rows = step.rows.ravel()
        augmentations = None if step.augmentations is None else step.augmentations.reshape(len(rows), -1)
        inputs, targets = self.task.batch(self.examples, self.values, rows, augmentations, self.device)
        return Batch(self.preprocessing(inputs).unflatten(0, step.rows.shape), targets.unflatten(0, step.rows.shape))

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Give each sample's loss, as samples × clients."""
        return self.task.losses(logits.flatten(0, 1), targets.flatten(0, 1)).view(logits.shape[:2])
