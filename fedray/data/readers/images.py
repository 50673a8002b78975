"""Image files, and arrays of any size, brought to one shape."""

import contextlib
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedray.base.errors import InputError
from fedray.base.terminal import progress_bar
from fedray.data import cache

SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".pgm", ".ppm"}
MAX_PIXELS = 80_000_000
LARGEST_KEPT_SIDE, RESIZED_SIDE = 224, 128
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM")
_SIDEWAYS = (5, 6, 7, 8)

Shape = tuple[int, ...]


def decode_all(source: str, paths: list[Path], where: Callable[[int], str], side: int | None) -> Path:
    """Decode files once, into the cache."""

    def make(target: Path) -> None:
        shape, dtype = survey(paths, where, side)
        cache.check_room(source, len(paths) * math.prod(shape) * dtype.itemsize, target)
        decode(paths, where, np.lib.format.open_memmap(target, "w+", dtype, (len(paths), *shape)))

    return cache.cached(f"{source} at {side}", paths, make)


def survey(paths: list[Path], where: Callable[[int], str], side: int | None) -> tuple[Shape, np.dtype]:
    """From the files' headers alone, a shape and a type that suit them all."""
    sizes, modes = [], set()
    with warnings.catch_warnings(action="ignore"):
        for row, path in enumerate(paths):
            with _opened(path, where(row)) as image:
                sideways = image.format == "JPEG" and image.getexif().get(0x0112) in _SIDEWAYS
                sizes.append(image.size if sideways else image.size[::-1])
                modes.add(image.mode)
    if side is None and (len(set(sizes)) > 1 or max(sizes[0]) > LARGEST_KEPT_SIDE):
        side = min(RESIZED_SIDE, statistics.median_low(map(max, sizes)))
    channels = 1 if all(_is_deep(mode) or mode in ("1", "L", "LA") for mode in modes) else 3
    dtype = np.dtype(np.float32 if any(map(_is_deep, modes)) else np.uint8)
    return (*((side, side) if side else sizes[0]), channels), dtype


def decode(paths: list[Path], where: Callable[[int], str], array: np.ndarray) -> None:
    def block(start: int) -> int:
        rows = range(start, min(start + 64, len(paths)))
        for row in rows:
            with _opened(paths[row], where(row)) as image:
                pixels = fit(to_array(image), array.shape[1:])
            # Among 16-bit images, white must be as bright in an 8-bit one.
            array[row] = pixels if pixels.dtype == array.dtype else pixels * 257.0
        return len(rows)

    large = array[0].size > 5000 or paths[0].stat().st_size > 20_000  # Threads only slow down small files.
    with (
        warnings.catch_warnings(action="ignore"),
        ThreadPoolExecutor(None if large else 1) as threads,
        progress_bar("Decoding images", len(paths)) as advance,
    ):
        for count in threads.map(block, range(0, len(paths), 64)):
            advance(count)


def to_array(image: Image.Image) -> np.ndarray:
    """Upright, over black where it is transparent, as height × width × channels of uint8, or float32 if deeper."""
    image = ImageOps.exif_transpose(image)
    if _is_deep(image.mode):
        return np.asarray(image, np.float32)[..., None]
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image.convert("L" if grey else "RGB")))


def fit(pixels: np.ndarray, shape: Shape) -> np.ndarray:
    """One image in another size and number of channels."""
    if pixels.shape == shape:
        return pixels
    *size, channels = shape
    if pixels.ndim != 3 or len(shape) != 3 or (pixels.shape[2] != channels and {pixels.shape[2], channels} != {1, 3}):
        raise InputError(f"Images of shape {pixels.shape} cannot be made {shape}: only 2D grey and RGB are converted.")
    dtype = np.uint8 if pixels.dtype == np.uint8 else np.float32
    planes = [Image.fromarray(np.ascontiguousarray(plane, dtype)) for plane in np.moveaxis(pixels, 2, 0)]
    resized = np.dstack([np.asarray(plane.resize((size[1], size[0]), Image.Resampling.BILINEAR)) for plane in planes])
    if resized.shape[2] > channels:
        luma = resized @ np.array([[0.299], [0.587], [0.114]], np.float32)
        return (np.rint(luma) if dtype == np.uint8 else luma).astype(dtype)
    return np.broadcast_to(resized, shape)


def fit_all(pixels: np.ndarray, rows: np.ndarray, shape: Shape) -> np.ndarray:
    if pixels.shape[1:] == shape:
        return pixels[rows]
    fitted = np.empty((len(rows), *shape), np.uint8 if pixels.dtype == np.uint8 else np.float32)
    for place, row in enumerate(rows):
        fitted[place] = fit(pixels[row], shape)
    return fitted


def _is_deep(mode: str) -> bool:
    return mode.startswith(("I", "F"))


@contextlib.contextmanager
def _opened(path: Path, where: str) -> Iterator[Image.Image]:
    too_large = InputError(f"{where} is past the limit of {MAX_PIXELS // 10**6} megapixels. Shrink it first.")
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                raise InputError(f"{where} has several pages. Save one image a file, or volumes as an .npz.")
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"{where} is not a readable image ({error}). Replace or remove it.") from None
