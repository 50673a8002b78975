"""Each example is an image or a volume, and all have one shape and one scale."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedray.base.errors import InputError
from fedray.data import leaks, scale
from fedray.data.dataset import Dataset, class_notes
from fedray.data.design import completed
from fedray.data.scale import BYTE_RANGE, Range, Scale
from fedray.data.settings import Data
from fedray.data.split import Batch, Draws, Split

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_PREPARATION = (
    "Turn the image upright, lay it over black, and resize it bilinearly to image_shape, which is (depth,) height, "
    "width, channels. With value_range as black and white, compute 2 * (pixel - black) / (white - black) - 1, keep "
    "that within -clip and clip if clip is set, and put the channels first. An 8-bit image has black 0 and white 255 "
    "unless dtype is uint8. If normalised is true, the model instead takes pixels as the data's own transform gave "
    "them: (pixel / 255 - mean) / std, where normalisation holds those. That transform's steps in "
    "unrepeated_steps come first."
)
_PREPARATION_OF_SCANS = (
    "Take the scan's physical values, with MONOCHROME1 inverted and padding made black. Turn a volume so that its "
    "depth runs to the head, its height to the back and its width to the left. With black and white as intensities "
    "describes them, compute 2 * (pixel - black) / (white - black) - 1, and keep that from -1 to 1, or to 3 under "
    "percentiles. Resize it linearly to image_shape, which is (depth,) height, width, channels, and put the channels "
    "first."
)


@dataclass(frozen=True)
class ImageSplit(Split):
    """The store is images × (depth ×) height × width × channels."""

    value_range: Range = BYTE_RANGE
    """The pixel values that reach a model as −1 and 1."""
    clip: float | None = None
    """The largest size that a scaled value may have."""

    @property
    def pixels(self) -> np.ndarray:
        return self.values

    @property
    def axes(self) -> int:
        return len(self.shape) - 1

    def scaled(self, pixels: Tensor) -> Tensor:
        """Give some of this split's pixels as the float32 values that a model gets. They may be overwritten."""
        return scale.scaled(pixels, self.value_range, self.clip)

    def on_device(self, device: torch.device) -> np.ndarray | Tensor:
        from fedray.data.image_batches import resident

        return resident(self.pixels, device)

    def batch(self, values: np.ndarray | Tensor, rows: np.ndarray, draws: Draws, device: torch.device) -> Batch:
        """The inputs are images × channels × (depth ×) height × width, from −1 to 1."""
        from fedray.base.determinism import borrow
        from fedray.data.image_batches import take_images

        images = take_images(values, self.rows[rows], draws.moves, device)
        return Batch(self.scaled(images).movedim(-1, 1), borrow(self.targets[rows], device))


@dataclass(frozen=True)
class Source:
    """The splits that the data came with, or that a study's design cut: `train`, and perhaps `val` and `test`."""

    splits: dict[str, ImageSplit]
    given: tuple[str, ...]
    """The data came with these."""
    classes: tuple[str, ...]
    notes: list[str]
    scale: Scale
    where: dict[str, Callable[[int], str]]
    """For each split, a function that names a row of its image store in a message."""
    unrepeated_steps: tuple[str, ...] = ()


@dataclass(frozen=True)
class ImageDataset(Dataset[ImageSplit]):
    scale: Scale
    unrepeated_steps: tuple[str, ...]
    """These steps of the data's own transform cannot be applied to a further image file."""

    inputs = "images"
    noun = "images"

    @classmethod
    def complete(cls, source: Source, settings: Data) -> Self:
        """Cut the splits that a source lacks."""
        about_classes = list(class_notes(source.splits, source.classes, settings.name, cls.noun))
        splits, about_splits = completed(source.splits, settings, cls.noun)
        return cls(
            splits=splits,
            classes=source.classes,
            notes=[*source.notes, *_repeated_images(splits, source), *about_splits, *about_classes],
            settings=settings,
            task="classification" if splits["train"].numbers is None else "regression",
            given=source.given,
            scale=source.scale,
            unrepeated_steps=source.unrepeated_steps,
        )

    @property
    def normalised(self) -> bool:
        """Whether its maker has normalised the pixels, so that they must reach any model as they are."""
        return self.scale.normalised

    def preparation(self) -> dict[str, Any]:
        return {
            "image_shape": self.train.shape,
            "dtype": self.train.pixels.dtype.name,
            **self.scale.about(),
            "full_depth": self.settings.full_depth,
            "unrepeated_steps": self.unrepeated_steps,
            "preparation": _PREPARATION_OF_SCANS if self.scale.intensities else _PREPARATION,
        }

    def as_in_run(self, about: dict[str, Any]) -> Self:
        """Give the same data with the scale and the class names that a run began with, from its `model.json`."""
        facts = (
            ("the number of classes", len(about["classes"]), len(self.classes), "data.labels or data.layout"),
            ("multi-label", about["multi_label"], self.multi_label, "data.labels"),
            ("the type of pixel", about["dtype"], self.train.pixels.dtype.name, "data.legacy"),
            ("the shape", list(about["image_shape"]), list(self.train.shape), "data.shape"),
        )
        for fact, then, now, keys in facts:
            if then != now:
                raise InputError(
                    f"data has changed since the run began: {fact} was {then}, and is now {now}. Put the files back "
                    f"or, if they are the same, set {keys} to read them as the run did."
                )
        began = Scale.of_run(about)

        def rescaled(split: ImageSplit) -> ImageSplit:
            is_bytes_among_deep = split.pixels.dtype == np.uint8 and self.train.pixels.dtype != np.uint8
            has_own_range = is_bytes_among_deep or split.value_range != self.scale.value_range
            return split if has_own_range else replace(split, value_range=began.value_range, clip=began.clip)

        splits = {name: rescaled(split) for name, split in self.splits.items()}
        return replace(self, splits=splits, classes=tuple(about["classes"]), scale=began)

    def describe_inputs(self) -> dict[str, str]:
        shape = _describe_shape(self.train.shape)
        if self.scale.intensities:
            return {"Shape": shape, "Scale": f"scans: {self.scale.describe()}"}
        return {
            "Shape": shape if self.train.axes == 2 else f"{shape} (if one axis holds channels, set data.shape)",
            "Scale": f"{self.train.pixels.dtype.name} pixels: {self.scale.describe()}",
        }


def _repeated_images(splits: dict[str, ImageSplit], source: Source) -> Iterator[str]:
    def namer(name: str, rows: np.ndarray) -> Callable[[int], str]:
        where = source.where.get(name, source.where["train"])  # A split that the source lacks was cut from train.
        return lambda place: where(int(rows[place]))

    train = splits["train"]
    trained = leaks.image_hashes(train.pixels, train.rows)
    scored = {"val": np.sort(np.concatenate([splits["guide"].rows, splits["val"].rows])), "test": splits["test"].rows}
    for name, rows in scored.items():
        hashes = leaks.image_hashes(splits[name].pixels, rows)
        yield from leaks.repeated_images(trained, hashes, name, namer("train", train.rows), namer(name, rows))


def _describe_shape(shape: tuple[int, ...]) -> str:
    *sides, channels = shape
    size = " × ".join(map(str, sides))
    colours = {1: "grey", 3: "colour"}.get(channels, f"{channels} channels")
    return f"{'images' if len(sides) == 2 else 'volumes'} of {size}, {colours}"
