"""Using a trained model: with its run's own preprocessing and class names."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedray.base.errors import InputError
from fedray.data.dataset import Split
from fedray.data.readers import folders, images, npz
from fedray.data.readers.assembly import value_range
from fedray.data.readers.tables import Table
from fedray.models import building, outputs
from fedray.models.recipe import Recipe
from fedray.models.settings import Model
from fedray.settings import yaml_files
from fedray.settings.loading import validate
from fedray.storage.folder import RunFolder
from fedray.tasks import metrics

_PIXELS_IN_A_BATCH = 2**20


class Predictor:
    def __init__(self, folder: RunFolder, best: bool = False) -> None:
        self.about = folder.read("model.json")
        weights = folder.path / ("best.safetensors" if best else "model.safetensors")
        if not weights.exists():
            raise InputError(f"{folder.path} has no {weights.name} yet. `fedray resume` writes it.")
        self.shape = tuple(self.about["image_shape"])
        spec = validate(Model, {**yaml_files.read(folder.config)["model"], "weights": str(weights)})
        self.module, self.preprocessing = building.build(
            Recipe.of(spec, None, 0, self.shape, len(self.about["classes"]), self.about.get("normalised", False))
        )
        self.module.eval()

    def table(self, source: Any) -> pd.DataFrame:
        """A row an image: where it came from, the predicted class, and each class's probability."""
        if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() != ".npz":
            paths = _image_paths(Path(source))
            names: dict[str, Any] = {"path": list(map(str, paths))}
            chances = np.concatenate([self._from_files(paths[i : i + 2048]) for i in range(0, len(paths), 2048)])
        else:
            array = npz.read_images(Path(source)) if isinstance(source, str | os.PathLike) else None
            chances = self.predict(source) if array is None else self._from_store(array)
            names = {"row": np.arange(len(chances))}
        classes = np.array(self.about["classes"])
        if self.about["multi_label"]:
            predicted = ["; ".join(classes[row > 0.5]) for row in chances]
        else:
            predicted = classes[chances.argmax(axis=1)].tolist()
        return pd.concat(
            [pd.DataFrame({**names, "prediction": predicted}), pd.DataFrame(chances, columns=classes)], axis=1
        )

    def predict(self, pixels: Any, params: Any = None) -> np.ndarray:
        """Class probabilities for an array of images, laid out as in an `.npz`. MLflow calls this too."""
        pixels = np.asarray(pixels)
        if pixels.ndim < len(self.shape) or (pixels.ndim == len(self.shape) and pixels.shape[-1] <= 4):
            pixels = pixels[None]
        return self._from_store(npz.channels_last(pixels, "The images"))

    def _from_files(self, paths: list[Path]) -> np.ndarray:
        """Files of each depth are scaled apart, so that no answer depends on what else is in the folder."""
        dtypes = [images.survey([path], lambda _: str(path), None)[1] for path in paths]  # noqa: B023
        chances = np.empty((len(paths), len(self.about["classes"])))
        for dtype in set(dtypes):
            rows = [row for row, other in enumerate(dtypes) if other == dtype]
            array, alike = np.empty((len(rows), *self.shape), dtype), [paths[row] for row in rows]
            images.decode(alike, lambda place: str(alike[place]), array)  # noqa: B023
            chances[rows] = self._from_store(array)
        return chances

    def _from_store(self, array: np.ndarray | Path) -> np.ndarray:
        whole = Split(array, np.arange(0), np.arange(0))
        whole = replace(whole, rows=np.arange(len(whole.pixels)))
        if not len(whole):
            raise InputError("There are no images to predict on.")
        own, trained = value_range(whole, "Image {}".format), tuple(self.about["value_range"])
        scale = trained if whole.pixels.dtype != np.uint8 and self.about["dtype"] != "uint8" else own
        if whole.pixels.dtype != np.uint8 and self.about["dtype"] == "uint8" and own[1] == 4095:
            scale = (0, 65535)  # A dark 16-bit image must not be brightened into another picture.
        if np.abs(whole.pixels[:64]).max() > 8 * max(map(abs, scale)):
            raise InputError(f"The pixels lie far outside {trained}, which the model was trained on. Scale them alike.")
        step, logits = max(1, _PIXELS_IN_A_BATCH // int(np.prod(self.preprocessing.size)) // 4), []
        for start in range(0, len(whole), step):
            pixels = images.fit_all(whole.pixels, whole.rows[start : start + step], self.shape)
            floats = torch.from_numpy(pixels.astype(np.float32))
            logits.append(self._logits(replace(whole, value_range=scale).scaled(floats)))
        return metrics.probabilities(np.concatenate(logits), self.about["multi_label"])

    @torch.no_grad()
    def _logits(self, scaled: torch.Tensor) -> np.ndarray:
        """The images come scaled, with their channels last."""
        inputs = self.preprocessing(scaled.movedim(-1, 1)).contiguous()
        found = outputs.main_output(self.module(inputs)).reshape(len(inputs), -1)
        return outputs.as_logits(found, len(self.about["classes"]), self.about.get("outputs", "logits")).numpy()


def _image_paths(source: Path) -> list[Path]:
    if not source.exists():
        raise InputError(f"There is no {source}. Give an image, a folder of images, a CSV of paths or an .npz.")
    if source.suffix.lower() in (".csv", ".tsv"):
        return [folders.listed_file(row) for row in Table(source, ("path",)).rows]
    paths = folders.image_files(source, Counter()) if source.is_dir() else [source]
    if not paths:
        raise InputError(f"{source} holds no images ({', '.join(sorted(images.SUFFIXES))}).")
    return paths


def _load_pyfunc(path: str) -> Predictor:
    """MLflow's hook for `mlflow.pyfunc.load_model`."""
    return Predictor(RunFolder(Path(path)))
