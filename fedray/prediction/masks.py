"""A segmentation model's masks are predicted at each input's own size, and written in its own geometry."""

import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from fedray.base.errors import InputError
from fedray.base.terminal import progress_bar
from fedray.data.case_data import Preparation, sides_text
from fedray.data.intensities import Rule
from fedray.data.mask_values import MaskValues
from fedray.data.readers import arrays, case_files, case_folders, cases, label_tables, masks, scans, tables
from fedray.data.readers.case_files import CaseFiles, CaseImage
from fedray.data.readers.tables import Sheets, Table
from fedray.data.readers.tree import Folder
from fedray.data.settings import Columns
from fedray.prediction.predictor import Predictor
from fedray.reports.tables import frame_of
from fedray.storage.folder import RunFolder
from fedray.tasks.segmentation import Segmentation, classes_of, whole_logits
from fedray.tasks.task import Column


class MaskPredictor(Predictor):
    task: Segmentation

    def __init__(self, folder: RunFolder, best: bool = False, client: str | int | None = None) -> None:
        super().__init__(folder, best, client)
        self.preparation = Preparation.of_run(self.about)
        self.rule = Rule.of_run(self.about)
        self.values = MaskValues.of(self.about["masks"])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.about["image_shape"])

    def observe(self, source: Any) -> tuple[list[Column], np.ndarray]:
        """Give the masks of some images of one size, with the training masks' own values."""
        images = self._images(source)
        if len({image.own_size for image in images}) > 1:
            raise InputError("Masks of several sizes make no array. Predict on each image, or write them to a folder.")
        numbers = np.stack([classes_of(self._logits(image, f"Image {row}")) for row, image in enumerate(images)])
        return [("row", np.arange(len(images)))], self.values.pixels(numbers)

    def table(self, source: Any, output: Path | None = None) -> pd.DataFrame:
        """Write each input's mask into `output`, and count its classes' pixels. A table's own masks are scored."""
        if not _names_files(source):
            return self._table_of_pixels(source, output)
        files = self._files(source)
        if output is None and not files.masks:
            raise InputError("--output: a segmentation writes a mask for each input. Name a folder for them.")
        stems = [] if output is None else _stems(files, output)
        written = []
        counts = []
        observed = []
        with warnings.catch_warnings(action="ignore"), progress_bar("Predicting", len(files.images)) as advance:
            for row, path in enumerate(files.images):
                image = case_files.read_image(path, files.image_name(row), self.data, self.rule)
                logits = self._logits(image, files.image_name(row))
                numbers = classes_of(logits)
                counts.append(np.bincount(numbers.ravel(), minlength=len(self.values.values)))
                if files.masks:
                    true = case_files.read_mask(files.masks[row], files.mask_name(row), image, self.values)
                    observed.append(self.task.observe_case(logits, true))
                if stems:
                    written.append(str(masks.write(numbers, self.values, path, stems[row])))
                advance(1)
        columns: list[Column] = [("path", list(map(str, files.images)))]
        columns += [("prediction", written)] if written else []
        columns += self.task.columns(np.stack(observed)) if observed else []
        sizes = [(f"pixels {name}", own) for name, own in zip(self.values.classes, np.array(counts).T[1:])]
        return frame_of([*columns, *sizes])

    def _table_of_pixels(self, source: Any, output: Path | None) -> pd.DataFrame:
        """Arrays have no geometry to write in, so each row holds its mask."""
        if output is not None:
            raise InputError("output: masks are written for files. For arrays leave it out, and the table holds them.")
        images = self._images(source)
        numbers = [classes_of(self._logits(image, f"Image {row}")) for row, image in enumerate(images)]
        return pd.DataFrame({"row": range(len(images)), "prediction": list(map(self.values.pixels, numbers))})

    def _logits(self, image: CaseImage, where: str) -> Tensor:
        if not self.preparation.takes(image.pixels.shape):
            raise InputError(
                f"{where} is {sides_text(image.pixels.shape)} with its channels, but the model takes "
                f"{len(self.preparation.patch)} sides and {self.shape[-1]} channels."
            )
        if not image.kind.is_scan and self.preparation.range_of(image.kind) is None:
            low, high = image.kind.levels
            raise InputError(
                f"{where} has pixels from {low:.4g} to {high:.4g}, far outside the scale that the model was trained "
                f"on, where {self.preparation.scale.describe()}. Put it on that scale."
            )
        inputs = self.preparation.inputs(image.pixels, image.kind).movedim(-1, 0)
        return whole_logits(self.outputs, inputs, self.preparation.patch, image.own_size)

    def _images(self, source: Any) -> list[CaseImage]:
        """Take files, one image as an array, or an array or a list of them. Arrays are scaled as the run's files."""
        if _names_files(source):
            return [case_files.read_image(path, str(path), self.data, self.rule) for path in self._files(source).images]
        is_list = isinstance(source, list | tuple) and not any(isinstance(item, list) for item in source)
        pixels = [one for part in (source if is_list else [source]) for one in self._laid_out(arrays.as_array(part))]
        if not pixels:
            raise InputError("There are no images to predict on.")
        return [self._of_array(one, f"Image {row}") for row, one in enumerate(pixels)]

    def _of_array(self, pixels: np.ndarray, where: str) -> CaseImage:
        if self.rule is None or self.rule.kind == "displayed":
            return case_files.of_pixels(pixels, False, where, self.data)
        return case_files.of_pixels(self.rule.scaled(scans.finite(scans.Scan(pixels), where)), True, where, self.data)

    def _laid_out(self, pixels: np.ndarray) -> np.ndarray:
        """Give one image or several as images × sides × channels."""
        rank = len(self.preparation.patch)
        is_one = pixels.ndim == rank or (
            pixels.ndim == rank + 1 and self.shape[-1] in (pixels.shape[0], pixels.shape[-1])
        )
        return arrays.channels_last(pixels[None] if is_one else pixels, "The images", self.shape)

    def _files(self, source: Any) -> CaseFiles:
        if isinstance(source, list | tuple):
            return CaseFiles([image for one in source for image in self._files(one).images], [])
        path = Path(source)
        if not path.exists():
            raise InputError(f"There is no {path}. Give an image, a folder of images or a table of paths.")
        if path.is_file() and path.suffix.lower() in tables.FORMATS:
            return self._listed(path)
        if path.is_file():
            return CaseFiles([path], [])
        true_masks = [pair.masks for pair in case_folders.pairs_in(path)]
        found = Folder(path).all_volumes() if len(self.preparation.patch) == 3 else Folder(path).all_images()
        images = [image for image in found if not any(map(image.is_relative_to, true_masks))]
        if not images:
            raise InputError(f"{path} holds no images.")
        return CaseFiles(images, [])

    def _listed(self, path: Path) -> CaseFiles:
        """A table's columns have the run's own names for them, or else the usual ones."""
        sheets = Sheets.of_file(path)
        own = {role: getattr(self.data.columns or Columns(), role) for role in ("path", "mask")}
        titles = {role: title for role, title in own.items() if title and sheets.has(title)}
        if not sheets.has(titles.get("mask", "mask")):
            return CaseFiles(label_tables.listed_images(path, self.data), [])
        return cases.files_of(Table(sheets, ("path", "mask"), (), titles, self.data.sheet_of(path)))


def _names_files(source: Any) -> bool:
    items = source if isinstance(source, list | tuple) and len(source) else [source]
    return all(isinstance(item, str | os.PathLike) for item in items)


def _stems(files: CaseFiles, output: Path) -> list[Path]:
    """Give each mask's path without its suffix. The folders in which the inputs differ are kept."""
    images = [Path(os.path.abspath(image)) for image in files.images]  # noqa: PTH100  Links keep their own names.
    common = Path(os.path.commonpath([image.parent for image in images]))
    stems = [output / image.parent.relative_to(common) / scans.stem(image) for image in images]
    uses = Counter(str(stem).casefold() for stem in stems)
    stems = [
        stem if uses[str(stem).casefold()] == 1 else stem.with_name(image.name) for stem, image in zip(stems, images)
    ]
    _check_vacant(stems, files, output)
    return stems


def _check_vacant(stems: list[Path], files: CaseFiles, output: Path) -> None:
    """Refuse to write over an input, or over the masks that lie beside the inputs' folder of images."""
    inputs = {file.resolve() for file in (*files.images, *files.masks)}
    folders = {folder for image in files.images for folder in image.resolve().parents}
    true_masks = [folder for folder in map(case_folders.masks_beside, folders) if folder]
    folders_written = {stem.parent for stem in stems if stem.parent.is_dir()}
    taken = {(file.parent, scans.stem(file)): file for folder in folders_written for file in folder.iterdir()}
    for stem in stems:
        file = taken.get((stem.parent, stem.name))
        if file and (file.resolve() in inputs or any(map(file.resolve().is_relative_to, true_masks))):
            raise InputError(f"--output: a mask in {output} would take the place of {file}. Name another folder.")
