"""Rows of a split become a batch of scaled images on a device."""

import numpy as np
import torch
from torch import Tensor

from fedray.base.determinism import borrow
from fedray.data.dataset import Split


def take_images(
    examples: Split, pixels: np.ndarray | Tensor, rows: np.ndarray, moves: np.ndarray | None, device: torch.device
) -> Tensor:
    """Give images × channels × (depth ×) height × width.

    `moves` holds for each image a shift along every axis and, last, whether to mirror it.
    """
    places = examples.rows[rows]
    if isinstance(pixels, Tensor):
        images = pixels[borrow(places, device)]
    else:
        taken = pixels.take(places, axis=0)
        images = torch.from_numpy(taken if taken.dtype == np.uint8 else taken.astype(np.float32)).to(device)
    if moves is not None:
        images = _shifted_and_mirrored(images, borrow(moves, device))
    return examples.scaled(images).movedim(-1, 1)


def _shifted_and_mirrored(images: Tensor, moves: Tensor) -> Tensor:
    sides = images.shape[1:-1]
    index = [torch.arange(len(images), device=images.device).view(-1, *(1,) * len(sides))]
    for axis, side in enumerate(sides):
        places = (torch.arange(side, device=images.device) + moves[:, axis, None]).clamp_(0, side - 1)
        if axis == len(sides) - 1:
            places = torch.where(moves[:, -1:] > 0, places.flip(1), places)
        index.append(places.view(-1, *(side if other == axis else 1 for other in range(len(sides)))))
    return images[tuple(index)]
