"""Each simulated client may have a scanner of its own, which changes how all its images look."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Scanners:
    """Each array has a row for each client. A last row changes nothing, and serves images that are no client's."""

    blurs: np.ndarray
    gains: np.ndarray
    offsets: np.ndarray

    @classmethod
    def drawn(cls, strength: float, clients: int, channels: int, rng: np.random.Generator) -> Self:
        """At full strength a channel's contrast is from half to double, and its brightness moves by up to ±1."""
        draws = np.vstack([strength * rng.uniform(-1, 1, (clients, 1 + 2 * channels)), np.zeros(1 + 2 * channels)])
        blurs, exponents, offsets = np.split(draws.astype(np.float32), [1, 1 + channels], axis=1)
        return cls(np.abs(blurs), 2**exponents, offsets)

    def scan(self, images: Tensor, owners: np.ndarray) -> Tensor:
        """The images are scaled, and have their channels first. An owner of −1 is no client."""
        import torch

        blurs, gains, offsets = (
            torch.from_numpy(table[owners]).to(images.device)[(..., *(None,) * (images.dim() - 2))]
            for table in (self.blurs, self.gains, self.offsets)
        )
        blurred = images
        for axis in range(2, images.dim()):
            places = torch.arange(images.shape[axis], device=images.device)
            before, after = (blurred.index_select(axis, (places + by).clamp(0, len(places) - 1)) for by in (-1, 1))
            blurred = (before + 2 * blurred + after) / 4
        return (images + blurs * (blurred - images)) * gains + offsets


class Scanning(NamedTuple):
    """Each row of a split is seen through its owner's scanner."""

    scanners: Scanners
    owners: np.ndarray
