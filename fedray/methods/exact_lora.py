"""The mean of products B A is not the product of the means. Exact LoRA puts the difference into the base's weights.

Those weights are buffers of the layout. Each update's product is added to them before the mean is taken, and the
product of the means is subtracted afterwards (FedEx-LoRA, Singhal et al., 2025).
"""

from dataclasses import dataclass

import numpy as np

from fedray.base.layout import Adapter, Layout
from fedray.base.vectors import Vector, Weights


@dataclass(frozen=True)
class ExactLora:
    layout: Layout
    adapters: tuple[Adapter, ...]

    def shifted_bases(self, weights: Weights, sign: int) -> Vector:
        """Give the buffers, with `sign × scale × B A` added to each adapted weight."""
        tensors = self.layout.named(weights.parameters)
        segments = {slot.name: segment for slot, segment in zip(self.layout.buffers, self.layout.buffer_segments)}
        buffers = weights.buffers.copy()
        for adapter in self.adapters:
            a, b = (tensors[name].reshape(len(tensors[name]), -1) for name in (adapter.a, adapter.b))
            # Unlike a matrix product, einsum adds in one order whatever the number of threads.
            product = np.einsum("or,ri->oi", b * np.float32(sign * adapter.scale), a)
            buffers[segments[adapter.base]] += (product.T if adapter.transposed else product).ravel()
        return buffers

    def download_entries(self, cohort: int, clients: int) -> int:
        """A round's residual goes down as factors, or whole if that is shorter or the client may have missed rounds."""
        sizes = {slot.name: slot.live for slot in self.layout.parameters + self.layout.buffers}
        if cohort < clients:
            return sum(sizes[adapter.base] for adapter in self.adapters)
        return sum(min(sizes[one.base], cohort * (sizes[one.a] + sizes[one.b])) for one in self.adapters)
