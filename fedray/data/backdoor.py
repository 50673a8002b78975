"""A backdoor's patch is a small chequerboard in an image's last corner, which is to call up one class."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from fedray.data.split import Split

if TYPE_CHECKING:
    from torch import Tensor

PATCHED_TEST = "backdoor"
"""This split has the test images of the other classes, with the patch and the target's label."""


@dataclass(frozen=True)
class Backdoor:
    target: int
    patched: np.ndarray
    """This says for each training row whether it carries the patch."""

    def tested(self, test: Split) -> Split:
        others = test.take(test.labels != self.target)
        return replace(others, labels=np.full_like(others.labels, self.target))


def with_patches(images: Tensor, patched: np.ndarray) -> Tensor:
    """The images are scaled, and have their channels first. The patch is a seventh of each side, and 2 at least."""
    import torch

    sides = [min(side, max(2, side // 7)) for side in images.shape[2:]]
    board = torch.from_numpy(1 - 2 * (np.indices(sides).sum(axis=0) % 2)).to(images)
    images = images.clone()
    rows = torch.from_numpy(np.flatnonzero(patched)).to(images.device)
    corners = images
    for axis, side in enumerate(sides, 2):
        corners = corners.narrow(axis, -side, side)
    corners[rows] = board
    return images
