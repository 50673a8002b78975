"""Using a trained model, with its run's own preprocessing and class names."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from fedray.base.errors import InputError
from fedray.base.terminal import progress_bar
from fedray.data import scale
from fedray.data.readers import arrays, images, label_tables, npz, objects, tables
from fedray.data.readers.tree import Folder
from fedray.data.scale import Scale
from fedray.data.settings import Data
from fedray.models import building, outputs
from fedray.models.recipe import Recipe
from fedray.models.settings import Model
from fedray.settings import yaml_files
from fedray.settings.loading import validate
from fedray.storage.folder import RunFolder
from fedray.tasks import metrics

_PIXELS_IN_A_BATCH = 2**18
_NO_IMAGES = "There are no images to predict on."


class Predictor:
    """A run's model. Each image is prepared from that image alone, so its answer is the same in any company."""

    def __init__(self, folder: RunFolder, best: bool = False) -> None:
        self.about = folder.read("model.json")
        weights = folder.path / ("best.safetensors" if best else "model.safetensors")
        if not weights.exists():
            raise InputError(f"{folder.path} has no {weights.name} yet. `fedray resume` writes it.")
        self.shape = tuple(self.about["image_shape"])
        self.scale = Scale.of_run(self.about)
        config = yaml_files.read(folder.config)
        # A run that does not say was trained on Pillow's reading of deep files.
        legacy = not self.about.get("full_depth", False)
        self.data = validate(Data, config["data"]).model_copy(update={"shape": self.shape, "legacy": legacy})
        spec = validate(Model, {**config["model"], "weights": str(weights)})
        self.module, self.preprocessing = building.build(
            Recipe.of(spec, None, 0, self.shape, len(self.about["classes"]), self.about.get("normalised", False))
        )
        self.module.eval()

    def table(self, source: Any) -> pd.DataFrame:
        """Give a row for each image: where it came from, the predicted class, and each class's probability."""
        names: dict[str, Any]
        if not isinstance(source, str | os.PathLike):
            chances = self._from_object(source)
            names = {"row": np.arange(len(chances))}
        elif Path(source).suffix.lower() == ".npz":
            chances = self._from_array(npz.read_images(Path(source), self.shape))
            names = {"row": np.arange(len(chances))}
        else:
            paths = self._image_paths(Path(source))
            chances = self._one_by_one(paths, lambda row: str(paths[row]))
            names = {"path": list(map(str, paths))}
        classes = np.array(self.about["classes"])
        if self.about["multi_label"]:
            predicted = ["; ".join(classes[row > 0.5]) for row in chances]
        else:
            predicted = classes[chances.argmax(axis=1)].tolist()
        return pd.concat(
            [pd.DataFrame({**names, "prediction": predicted}), pd.DataFrame(chances, columns=classes)], axis=1
        )

    def predict(self, pixels: Any, params: Any = None) -> np.ndarray:
        """Give class probabilities for an array of images, laid out as in an `.npz`. MLflow calls this too."""
        pixels = arrays.as_array(pixels)
        if self._is_one_image(pixels.shape):
            pixels = pixels[None]
        return self._from_array(arrays.channels_last(pixels, "The images", self.shape))

    def _from_object(self, source: Any) -> np.ndarray:
        """Predict on an array, a Pillow image, or a dataset or list of images, paths or labelled images."""
        items = [source] if isinstance(source, Image.Image) else source
        is_nested_list = isinstance(items, list) and len(items) > 0 and isinstance(items[0], list)
        if is_nested_list or hasattr(items, "ndim") or isinstance(items, Mapping) or not isinstance(items, Sized):
            return self.predict(source)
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
        paths = list(Folder(source).all_images())
        if not paths:
            raise InputError(f"{source} holds no images ({', '.join(sorted(images.SUFFIXES))}).")
        return paths

    def _one_by_one(self, items: Any, where: Callable[[int], str]) -> np.ndarray:
        """Pass files or items through the model alone, so that not even rounding depends on the others."""
        if not len(items):
            raise InputError(_NO_IMAGES)

        def logits_of(item: Any, name: str) -> np.ndarray:
            if isinstance(item, str | os.PathLike):
                pixels = self._read_file(Path(item))
            else:
                pixels = objects.item_image(item, name, self.data)
            return self._logits(self._prepared(pixels[None], np.arange(1), lambda _: name))

        logits = []
        with warnings.catch_warnings(action="ignore"), progress_bar("Predicting", len(items)) as advance:
            for row in range(len(items)):
                logits.append(logits_of(items[row], where(row)))
                advance(1)
        return metrics.probabilities(np.concatenate(logits), self.about["multi_label"])

    def _read_file(self, path: Path) -> np.ndarray:
        if steps := self.about.get("unrepeated_steps"):
            raise InputError(
                f"{path}: the model was trained on images that went through {', '.join(steps)}, which predict cannot "
                "repeat. Pass a Dataset with the training data's transform, or its images as an array or an .npz."
            )
        return images.read(path, str(path), self.data.full_depth)

    def _from_array(self, pixels: np.ndarray) -> np.ndarray:
        if not len(pixels):
            raise InputError(_NO_IMAGES)
        if pixels.dtype != np.uint8:
            levels = scale.measure(pixels, np.arange(len(pixels)), "Image {}".format)
            if self.scale.lack_normalising(levels):
                raise InputError(self._other_scale("The array", np.array([levels.min(), levels.max()])))
        step = max(1, _PIXELS_IN_A_BATCH // math.prod(self.preprocessing.size))
        batches = np.split(np.arange(len(pixels)), range(step, len(pixels), step))
        logits = [self._logits(self._prepared(pixels, rows, "Image {}".format)) for rows in batches]
        return metrics.probabilities(np.concatenate(logits), self.about["multi_label"])

    def _prepared(self, pixels: np.ndarray, rows: np.ndarray, where: Callable[[int], str]) -> torch.Tensor:
        """Give some images in the shape and on the scale that the model was trained on, or refuse them."""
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

    @torch.no_grad()
    def _logits(self, scaled: torch.Tensor) -> np.ndarray:
        """The images come scaled, with their channels last."""
        inputs = self.preprocessing(scaled.movedim(-1, 1)).contiguous()
        found = outputs.main_output(self.module(inputs)).reshape(len(inputs), -1)
        return outputs.as_logits(found, len(self.about["classes"]), self.about.get("outputs", "logits")).numpy()


def _load_pyfunc(path: str) -> Predictor:
    """Load a logged model. MLflow calls this from `mlflow.pyfunc.load_model`."""
    return Predictor(RunFolder(Path(path)))
