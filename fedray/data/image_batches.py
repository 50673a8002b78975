"""Rows of an image store become a batch on a device."""

import numpy as np
import torch
from torch import Tensor

from fedray.base.determinism import borrow


def resident(pixels: np.ndarray, device: torch.device) -> np.ndarray | Tensor:
    """Put a store on the GPU if it fits in a quarter of its free memory. Else it stays where it is."""
    fits = device.type == "cuda" and pixels.nbytes < torch.cuda.mem_get_info(device)[0] // 4
    return borrow(pixels, device) if fits and pixels.dtype in (np.uint8, np.float32) else pixels


def take_images(
    pixels: np.ndarray | Tensor, places: np.ndarray, moves: np.ndarray | None, device: torch.device
) -> Tensor:
    """Give a copy of some images, with their channels last."""
    if isinstance(pixels, Tensor):
        images = pixels[borrow(places, device)]
    else:
        taken = pixels.take(places, axis=0)
        images = torch.from_numpy(taken if taken.dtype == np.uint8 else taken.astype(np.float32)).to(device)
    return images if moves is None else shifted_and_mirrored(images, borrow(moves, device))


def shifted_and_mirrored(images: Tensor, moves: Tensor) -> Tensor:
    """The images have their channels last. Each has a shift along every axis and, last, whether to mirror it."""
    sides = images.shape[1:-1]
    index = [torch.arange(len(images), device=images.device).view(-1, *(1,) * len(sides))]
    for axis, side in enumerate(sides):
        places = (torch.arange(side, device=images.device) + moves[:, axis, None]).clamp_(0, side - 1)
        if axis == len(sides) - 1:
            places = torch.where(moves[:, -1:] > 0, places.flip(1), places)
        index.append(places.view(-1, *(side if other == axis else 1 for other in range(len(sides)))))
    return images[tuple(index)]
