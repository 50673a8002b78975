"""Images and volumes are brought to the shape and the scale that a run's model was trained on."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fedray.base.errors import InputError
from fedray.base.terminal import progress_bar
from fedray.data import scale
from fedray.data.intensities import Rule, intensities
from fedray.data.readers import arrays, images, label_tables, npz, objects, scan_stacking, scans, tables
from fedray.data.readers.tree import ALL_SUFFIXES, Folder
from fedray.data.scale import Scale
from fedray.data.scan import Scan
from fedray.prediction.predictor import Predictor
from fedray.storage.folder import RunFolder
from fedray.tasks.task import Column

_PIXELS_IN_A_BATCH = 2**18
_NO_IMAGES = "There are no images to predict on."


class ImagePredictor(Predictor):
    def __init__(self, folder: RunFolder, best: bool = False, client: str | int | None = None) -> None:
        super().__init__(folder, best, client)
        self.scale = Scale.of_run(self.about)
        # A run that does not say was trained on Pillow's reading of deep files.
        legacy = not self.about.get("full_depth", False)
        self.data = self.data.model_copy(update={"shape": self.shape, "legacy": legacy})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.about["image_shape"])

    def observe(self, source: Any) -> tuple[list[Column], np.ndarray]:
        if not isinstance(source, str | os.PathLike):
            logits = self._from_object(source)
        elif Path(source).suffix.lower() == ".npz":
            logits = self._from_array(npz.read_images(Path(source), self.shape))
        else:
            paths = self._image_paths(Path(source))
            return [("path", list(map(str, paths)))], self._one_by_one(paths, lambda row: str(paths[row]))
        return [("row", np.arange(len(logits)))], logits

    def _from_pixels(self, pixels: Any) -> np.ndarray:
        """Take one image or an array of them, laid out as in an `.npz`."""
        pixels = arrays.as_array(pixels)
        if self._is_one_image(pixels.shape):
            pixels = pixels[None]
        return self._from_array(arrays.channels_last(pixels, "The images", self.shape))

    def _from_object(self, source: Any) -> np.ndarray:
        """Predict on an array, a Pillow image, or a dataset or list of images, paths or labelled images."""
        items = [source] if isinstance(source, Image.Image) else source
        is_nested_list = isinstance(items, list) and len(items) > 0 and isinstance(items[0], list)
        if is_nested_list or hasattr(items, "ndim") or isinstance(items, Mapping) or not isinstance(items, Sized):
            return self._from_pixels(source)
        return self._one_by_one(items, "Image {}".format)

    def _is_one_image(self, shape: tuple[int, ...]) -> bool:
        if len(shape) != len(self.shape):
            return len(shape) < len(self.shape)
        has_channels_first = (*shape[1:], shape[0]) == self.shape
        return has_channels_first or shape == self.shape or shape[-1] <= 4

    def _image_paths(self, source: Path) -> list[Path]:
        if not source.exists():
            raise InputError(f"There is no {source}. Give an image, a folder of images, a table of paths or an .npz.")
        if source.is_file():
            return (
                label_tables.listed_images(source, self.data) if source.suffix.lower() in tables.FORMATS else [source]
            )
        folder = Folder(source, with_scans=False)
        if self.scale.intensities or not any(folder.all_images()):  # Other models pass over scans among images.
            folder = Folder(source)
        paths = list(folder.all_volumes() if len(self.shape) == 4 else folder.all_images())
        if not paths:
            raise InputError(f"{source} holds no images ({ALL_SUFFIXES}).")
        return paths

    def _one_by_one(self, items: Any, where: Callable[[int], str]) -> np.ndarray:
        """Pass files or items through the model alone, so that not even rounding depends on the others."""
        if not len(items):
            raise InputError(_NO_IMAGES)

        def logits_of(item: Any, name: str) -> np.ndarray:
            if isinstance(item, str | os.PathLike):
                return self._logits(self._prepared_file(Path(item), name))
            return self._logits(self._prepared_one(objects.item_image(item, name, self.data), name))

        logits = []
        with warnings.catch_warnings(action="ignore"), progress_bar("Predicting", len(items)) as advance:
            for row in range(len(items)):
                logits.append(logits_of(items[row], where(row)))
                advance(1)
        return np.concatenate(logits)

    def _prepared_file(self, path: Path, name: str) -> torch.Tensor:
        if steps := self.about.get("unrepeated_steps"):
            raise InputError(
                f"{path}: the model was trained on images that went through {', '.join(steps)}, which predict cannot "
                "repeat. Pass a Dataset with the training data's transform, or its images as an array or an .npz."
            )
        if not scan_stacking.is_read_as_scan(path):
            return self._prepared_one(images.read(path, str(path), self.data.full_depth), name)
        scan = scans.read(path, str(path))
        if rule := self.scale.intensities:
            return self._prepared_scan(scan, rule, str(path))
        if scan.window and self.about["dtype"] == "uint8":  # The model knows pictures as a viewer exports them.
            shown = intensities(scan.pixels, scan.modality, scan.window)
            return self._prepared_one(np.rint((shown + 1) * 127.5).astype(np.uint8), name)
        return self._prepared_one(scan.pixels, name)

    def _prepared_one(self, pixels: np.ndarray, name: str) -> torch.Tensor:
        return self._prepared(pixels[None], np.arange(1), lambda _: name)

    def _prepared_scan(self, scan: Scan, rule: Rule, name: str) -> torch.Tensor:
        return torch.tensor(scan_stacking.fit(rule.apply(scan, name), self.shape, name)[None])

    def _prepared_as_scan(self, pixels: np.ndarray, rule: Rule, name: str) -> torch.Tensor:
        """Take an array or an ordinary image for a scan's physical values. Arbitrary units may have 8 bits."""
        scan = Scan(pixels) if rule.kind == "relative" else scan_stacking.picture(pixels)
        return self._prepared_scan(scans.finite(scan, name), rule, name)

    def _from_array(self, pixels: np.ndarray) -> np.ndarray:
        if not len(pixels):
            raise InputError(_NO_IMAGES)
        if pixels.dtype != np.uint8 and not self.scale.intensities:
            levels = scale.measure(pixels, np.arange(len(pixels)), "Image {}".format)
            if self.scale.lack_normalising(levels):
                raise InputError(self._other_scale("The array", np.array([levels.min(), levels.max()])))
        step = max(1, _PIXELS_IN_A_BATCH // math.prod(self.preprocessing.size))
        batches = np.split(np.arange(len(pixels)), range(step, len(pixels), step))
        logits = [self._logits(self._prepared(pixels, rows, "Image {}".format)) for rows in batches]
        return np.concatenate(logits)

    def _prepared(self, pixels: np.ndarray, rows: np.ndarray, where: Callable[[int], str]) -> torch.Tensor:
        """Give some images in the shape and on the scale that the model was trained on, or refuse them."""
        if rule := self.scale.intensities:
            return torch.cat([self._prepared_as_scan(pixels[row], rule, where(row)) for row in rows.tolist()])
        is_bytes = pixels.dtype == np.uint8
        levels = np.zeros((len(rows), 2)) if is_bytes else scale.measure(pixels, rows, where)
        ranges = self.scale.ranges_of_inputs(levels, pixels.dtype, np.dtype(self.about["dtype"]))
        if (is_unknown := np.isnan(ranges[:, 0])).any():
            place = int(is_unknown.argmax())
            raise InputError(self._other_scale(where(int(rows[place])), None if is_bytes else levels[place]))
        values = torch.from_numpy(arrays.fit_all(pixels, rows, self.shape).astype(np.float32))
        for value_range in set(map(tuple, ranges.tolist())):
            is_on_it = torch.from_numpy((ranges == value_range).all(axis=1))
            clip = self.scale.clip if value_range == self.scale.value_range else scale.OUTLIER_CLIP
            values[is_on_it] = scale.scaled(values[is_on_it], value_range, clip)
        return self.scale.normalisation.of_scaled(values) if is_bytes and self.scale.normalisation else values

    def _other_scale(self, name: str, levels: np.ndarray | None) -> str:
        found = "8-bit pixels" if levels is None else f"pixels from {levels[0]:.4g} to {levels[1]:.4g}"
        if self.scale.normalised:
            return (
                f"{name} has {found}, but the model was trained on normalised pixels. Apply the training data's own "
                "transform, and pass the result as an array or an .npz."
            )
        return (
            f"{name} has {found}, far outside the scale that the model was trained on, where "
            f"{self.scale.describe()}. Put it on that scale, or save it with 8 bits."
        )

    def _logits(self, scaled: torch.Tensor) -> np.ndarray:
        """The images come scaled, with their channels last."""
        return self.outputs(scaled.movedim(-1, 1)).numpy()
