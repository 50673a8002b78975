"""From rows of a split to batches on the device."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedray.base.determinism import borrow
from fedray.data.dataset import Split
from fedray.models.building import Preprocessing


def resident(split: Split, device: torch.device) -> np.ndarray | Tensor:
    """A split's store: on the GPU if it fits in a quarter of the free memory, else where it is."""
    pixels = split.pixels
    fits = device.type == "cuda" and pixels.nbytes < torch.cuda.mem_get_info(device)[0] // 4
    return borrow(pixels, device) if fits and pixels.dtype in (np.uint8, np.float32) else pixels


class Feed:
    def __init__(self, split: Split, pixels: np.ndarray | Tensor, preprocessing: Preprocessing, device: torch.device):
        self.split, self.pixels, self.preprocessing, self.device = split, pixels, preprocessing, device

    def images(self, rows: np.ndarray, moves: np.ndarray | None = None) -> Tensor:
        """Samples × clients × channels × …, for rows that are samples × clients.

        `moves` holds for each image a shift along every axis and, last, whether to mirror it.
        """
        places = self.split.rows[rows.ravel()]
        if isinstance(self.pixels, Tensor):
            pixels = self.pixels[borrow(places, self.device)]
        else:
            taken = self.pixels.take(places, axis=0)
            pixels = torch.from_numpy(taken if taken.dtype == np.uint8 else taken.astype(np.float32)).to(self.device)
        if moves is not None:
            pixels = _move(pixels, borrow(moves.reshape(len(places), -1), self.device))
        return self.preprocessing(self.split.scaled(pixels).movedim(-1, 1)).unflatten(0, rows.shape)

    def labels(self, rows: np.ndarray) -> Tensor:
        return borrow(self.split.labels[rows], self.device)

    @staticmethod
    def losses(logits: Tensor, labels: Tensor) -> Tensor:
        """Each sample's loss, as samples × clients."""
        if labels.dim() == logits.dim():
            return functional.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none").mean(2)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view(labels.shape)


def _move(pixels: Tensor, moves: Tensor) -> Tensor:
    sides = pixels.shape[1:-1]
    index = [torch.arange(len(pixels), device=pixels.device).view(-1, *(1,) * len(sides))]
    for axis, side in enumerate(sides):
        places = (torch.arange(side, device=pixels.device) + moves[:, axis, None]).clamp_(0, side - 1)
        if axis == len(sides) - 1:
            places = torch.where(moves[:, -1:] > 0, places.flip(1), places)
        index.append(places.view(-1, *(side if other == axis else 1 for other in range(len(sides)))))
    return pixels[tuple(index)]
