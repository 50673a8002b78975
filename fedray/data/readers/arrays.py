"""Images in arrays: which axis holds the channels, and how an image gets another size or number of channels."""

from typing import Any

import numpy as np
from PIL import Image

from fedray.base.errors import InputError

Shape = tuple[int, ...]
"""One image's (depth ×) height × width × channels."""

_MOST_GUESSED_CHANNELS = 4
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


def as_array(images: Any) -> np.ndarray:
    """Give an array, or a tensor on any device and of any type, as a NumPy array."""
    if not hasattr(images, "detach"):
        return np.asarray(images)
    tensor = images.detach().cpu()
    return np.asarray(tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor)


def channels_last(images: np.ndarray, source: str, shape: Shape | None = None) -> np.ndarray:
    """Give images as N × (depth ×) height × width × channels.

    The reading that gives `shape` wins, and then one that gives its channels. Otherwise an axis of four entries or
    fewer is taken for the channels.
    """
    if not 3 <= images.ndim <= 5 or images.dtype.kind not in "biuf" or 0 in images.shape[1:]:
        raise InputError(
            f"{source} must be numbers, N × height × width (× channels), not {images.dtype} {images.shape}."
        )
    channels_were_first = np.moveaxis(images, 1, -1)
    if images.ndim > 3 and images.shape[-1] <= _MOST_GUESSED_CHANNELS:
        usual = images
    elif images.ndim == 5 or (images.ndim == 4 and images.shape[1] <= _MOST_GUESSED_CHANNELS):
        usual = channels_were_first
    else:
        usual = images[..., None]
    if shape is None:
        return usual
    readings = [usual, images, channels_were_first, images[..., None]]
    exact = [reading for reading in readings if reading.shape[1:] == shape]
    resizable = [reading for reading in readings if reading.ndim == len(shape) + 1 and reading.shape[-1] == shape[-1]]
    return [*exact, *resizable, usual][0]


def fit(pixels: np.ndarray, shape: Shape) -> np.ndarray:
    """Give one image in another size and number of channels."""
    if pixels.shape == shape:
        return pixels
    *size, channels = shape
    if pixels.ndim != 3 or len(shape) != 3 or (pixels.shape[2] != channels and {pixels.shape[2], channels} != {1, 3}):
        raise InputError(
            f"Images of shape {pixels.shape} cannot be made {shape}: only 2D images are resized, and only grey and "
            "RGB are converted."
        )
    dtype = stored_type(pixels.dtype)
    planes = [Image.fromarray(np.ascontiguousarray(plane, dtype)) for plane in np.moveaxis(pixels, 2, 0)]
    resized = np.dstack([np.asarray(plane.resize((size[1], size[0]), Image.Resampling.BILINEAR)) for plane in planes])
    if resized.shape[2] > channels:
        luma = resized @ _LUMA
        return (np.rint(luma) if dtype == np.uint8 else luma).astype(dtype)
    return np.broadcast_to(resized, shape)


def fit_all(pixels: np.ndarray, rows: np.ndarray, shape: Shape) -> np.ndarray:
    """Give some rows of an image store in another shape."""
    if pixels.shape[1:] == shape:
        return pixels[rows]
    fitted = np.empty((len(rows), *shape), stored_type(pixels.dtype))
    for place, row in enumerate(rows):
        fitted[place] = fit(pixels[row], shape)
    return fitted


def stored_type(dtype: np.dtype) -> np.dtype:
    """Give the type that resized or decoded pixels are kept in: 8-bit ones stay so, and all others become float32."""
    return np.dtype(np.uint8 if dtype == np.uint8 else np.float32)
