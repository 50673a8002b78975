"""The accelerator may store a model in another order than the one in which its vectors travel."""

import numpy as np
import torch
from torch import Tensor

from fedray.base.layout import Layout
from fedray.base.vectors import Vector


class Reordering:
    def __init__(self, travelling: Layout, storage: Layout) -> None:
        self.travelling = travelling
        self.storage = storage
        self.needed = (travelling.parameters, travelling.size) != (storage.parameters, storage.size)

    def inward(self, vector: Vector) -> Vector:
        """A single number, which stands for every entry, stays as it is."""
        if not self.needed or vector.size == 1:
            return vector
        return self.storage.flatten(self.travelling.named(vector))

    def outward(self, changes: Tensor) -> Tensor:
        """Reorder changes or gradients that are clients × entries. They are zero where nothing is stored."""
        if not self.needed:
            return changes
        rows = [self.travelling.flatten(self.storage.named(row)) for row in changes.cpu().numpy()]
        return torch.from_numpy(np.stack(rows))
