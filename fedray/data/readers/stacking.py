"""Many images of any sizes and depths, from files or from a Dataset, brought into one array."""

import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fedray.base.terminal import progress_bar
from fedray.data import cache, scale
from fedray.data.readers import arrays, images
from fedray.data.readers.found import Images
from fedray.data.readers.images import Form
from fedray.data.scale import Range, Scale
from fedray.data.settings import Data

LARGEST_KEPT_SIDE = 224
RESIZED_SIDE = 128

_IMAGES_IN_A_BLOCK = 64


def common_form(forms: Sequence[Form], data: Data, largest_kept_side: float = LARGEST_KEPT_SIDE) -> Form:
    """Choose a shape and a type that suit images of all these forms."""
    distinct = set(forms)
    is_all_bytes = all(form.dtype == np.uint8 for form in distinct)
    dtype = np.dtype(np.uint8 if is_all_bytes else np.float32)
    if data.shape:
        return Form(data.shape, dtype)
    channels = max(form.shape[-1] for form in distinct)
    size = forms[0].shape[:-1]
    if data.size and set(size) != {data.size}:
        size = (data.size, data.size)
    elif not data.size and (len({form.shape[:-1] for form in distinct}) > 1 or max(size) > largest_kept_side):
        side = min(RESIZED_SIDE, statistics.median_low(max(form.shape[:-1]) for form in forms))
        size = (side, side)
    return Form((*size, channels), dtype)


class Stack:
    """An array that is being filled with images. It remembers the form that each came in."""

    def __init__(self, array: np.ndarray, where: Callable[[int], str]) -> None:
        self.array = array
        self.where = where
        self.form = Form(array.shape[1:], array.dtype)
        self.forms = [self.form] * len(array)
        self.levels_before_resizing: dict[int, np.ndarray] = {}

    def put(self, row: int, pixels: np.ndarray) -> None:
        if (pixels.shape, pixels.dtype) != self.form:
            self.forms[row] = Form(pixels.shape, pixels.dtype)
        if pixels.dtype != np.uint8 and self.form.dtype == np.uint8:
            return  # This image does not fit, so the stack will be made again in a wider type.
        if pixels.dtype != np.uint8 and pixels.shape != self.form.shape:  # Resizing smears padding into its neighbours.
            self.levels_before_resizing[row] = scale.levels_of(pixels[None])[0]
        self.array[row] = arrays.fit(pixels, self.form.shape)

    def finish(self, data: Data) -> Images:
        """Measure the images, and bring those of several depths onto one range."""
        if self.form.dtype == np.uint8:
            return Images(self.array, self.where)
        levels = scale.measure(self.array, np.arange(len(self.array)), self.where)
        for row, own_levels in self.levels_before_resizing.items():
            levels[row] = own_levels
        is_bytes = np.array([form.dtype == np.uint8 for form in self.forms])
        is_float = np.array([form.dtype.kind == "f" for form in self.forms])
        deep_groups = sorted(filter(np.any, (~is_bytes & ~is_float, is_float)), key=np.count_nonzero, reverse=True)
        if not is_bytes.any() and len(deep_groups) == 1:
            return Images(self.array, self.where, levels)
        if not data.full_depth:
            self._convert(is_bytes, levels, scale.BYTE_RANGE, scale.WORD_RANGE)
            return Images(self.array, self.where, levels)

        if data.scale is None:
            main = Scale.of_images(levels[deep_groups[0]], self.form.dtype)
        else:
            main = Scale.of_setting(data.scale, levels[deep_groups[0]])
        self._convert(is_bytes, levels, scale.BYTE_RANGE, main.value_range)
        for group in deep_groups[1:] if data.scale is None else ():
            if main.is_foreign(levels[group]).mean() > 0.5:
                own_range = Scale.of_images(levels[group], self.form.dtype).value_range
                self._convert(group, levels, own_range, main.value_range)
        return Images(self.array, self.where, levels, main.value_range)

    def _convert(self, which: np.ndarray, levels: np.ndarray, source: Range, target: Range) -> None:
        levels[which] = scale.converted(levels[which], source, target)
        for row in np.flatnonzero(which):
            self.array[row] = scale.converted(self.array[row], source, target)


def decode_files(source: Path, paths: list[Path], where: Callable[[int], str], data: Data) -> Images:
    """Decode files once, into the cache. A deep store's levels and range follow its pixels in the same file."""

    def decoded(form: Form, target: Path) -> Stack:
        cache.check_room(str(source), len(paths) * math.prod(form.shape) * form.dtype.itemsize, target)
        array = np.lib.format.open_memmap(target, "w+", form.dtype, (len(paths), *form.shape))
        stack = Stack(np.asarray(array), where)
        _decode(paths, stack, data.full_depth)
        return stack

    def make(target: Path) -> None:
        with warnings.catch_warnings(action="ignore"):
            headers = [images.read_form(path, where(row), data.full_depth) for row, path in enumerate(paths)]
            stack = decoded(common_form(headers, data), target)
            if (form := common_form(stack.forms, data)) != stack.form:  # A PNG may state its rotation after its pixels.
                stack = decoded(form, target)
        finished = stack.finish(data)
        if finished.levels is not None:
            with target.open("ab") as file:
                np.save(file, finished.levels)
                np.save(file, np.array(finished.value_range or ()))

    path = cache.cached(f"{source} as {data.size, data.shape, data.scale, data.full_depth}", paths, make)
    pixels = np.load(path, mmap_mode="r")
    if pixels.dtype == np.uint8:
        return Images(path, where)
    with path.open("rb") as file:
        file.seek(pixels.offset + pixels.nbytes)
        levels = np.load(file)
        value_range = np.load(file).tolist()
    return Images(path, where, levels, (value_range[0], value_range[1]) if value_range else None)


def _decode(paths: list[Path], stack: Stack, full_depth: bool) -> None:
    def decode_block(start: int) -> int:
        rows = range(start, min(start + _IMAGES_IN_A_BLOCK, len(paths)))
        for row in rows:
            stack.put(row, images.read(paths[row], stack.where(row), full_depth))
        return len(rows)

    is_large = stack.array[0].size > 5000 or paths[0].stat().st_size > 20_000  # Threads only slow down small files.
    with ThreadPoolExecutor(None if is_large else 1) as threads, progress_bar("Decoding images", len(paths)) as advance:
        for count in threads.map(decode_block, range(0, len(paths), _IMAGES_IN_A_BLOCK)):
            advance(count)
