"""Each example is a case: an image or a volume of its own size, with a mask. A model trains on patches of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from fedray.base.errors import InputError
from fedray.data import scale
from fedray.data.dataset import Dataset, counted
from fedray.data.intensities import Rule
from fedray.data.mask_values import MaskValues
from fedray.data.readers import arrays
from fedray.data.scale import Range, Scale
from fedray.data.split import Batch, Draws, Split

if TYPE_CHECKING:
    import torch
    from torch import Tensor

FOREGROUND_SHARE = 1 / 3
"""This share of the training patches is centred on the foreground, as in nnU-Net (Isensee et al., 2021)."""
_PREPARATION = (
    "Read the image as for classification, and resize it bilinearly to a square of size if that is set. Scale a "
    "picture by value_range and clip, and a scan as intensities says. Run the model in windows of image_shape, "
    "which is (depth,) height, width, channels, with MONAI's sliding_window_inference(overlap=0.25, mode='gaussian'). "
    "Resize the logits bilinearly to the image's own size. Output i is the value masks.values[i], and 0 is background."
)


class Kind(NamedTuple):
    """This is what decides how an image's pixels are scaled."""

    dtype: str
    levels: Range
    is_scan: bool = False
    """A scan's pixels have been scaled already, by the run's rule for scans."""


class Block(NamedTuple):
    """An array lies here among the bytes of a store."""

    start: int
    shape: tuple[int, ...]
    dtype: str

    def of(self, store: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, store, self.start)


class Case(NamedTuple):
    image: Block
    """The image is in the size that the model sees, with its channels last."""
    fitted_mask: Block
    mask: Block
    """These are the class numbers in the case's own size, and `fitted_mask` has them in the image's."""
    anchors: Block
    """These are the coordinates of a few foreground pixels of each class."""
    kind: Kind


@dataclass(frozen=True)
class Preparation:
    """This is how any image becomes a model's input, in training and afterwards."""

    shape: tuple[int, ...]
    """A patch has these sides and, last, channels."""
    scale: Scale
    dtype: str
    """The scale and the type are those of the training pictures."""

    @classmethod
    def of_run(cls, about: dict[str, Any]) -> Self:
        return cls(tuple(about["image_shape"]), Scale.of_run(about), about["dtype"])

    @property
    def patch(self) -> tuple[int, ...]:
        return self.shape[:-1]

    def takes(self, shape: tuple[int, ...]) -> bool:
        """Tell whether an image has the model's axes and channels. In 2D, grey and colour are converted."""
        is_converted = len(shape) == 3 and {shape[-1], self.shape[-1]} == {1, 3}
        return len(shape) == len(self.shape) and (shape[-1] == self.shape[-1] or is_converted)

    def range_of(self, kind: Kind) -> Range | None:
        """Give a picture's black and white, or None if it seems to be on another scale than the training pictures."""
        [found] = self.scale.ranges_of_inputs(np.array([kind.levels]), np.dtype(kind.dtype), np.dtype(self.dtype))
        return None if np.isnan(found[0]) else (float(found[0]), float(found[1]))

    def inputs(self, pixels: np.ndarray, kind: Kind) -> Tensor:
        """Scale an image or a part of one. Its channels stay last."""
        import torch

        values = torch.from_numpy(np.array(arrays.fit(pixels, (*pixels.shape[:-1], self.shape[-1])), np.float32))
        if kind.is_scan:
            return values
        is_as_trained = kind.dtype == self.dtype == "uint8"
        value_range = self.scale.value_range if is_as_trained else self.range_of(kind) or self.scale.value_range
        clip = self.scale.clip if value_range == self.scale.value_range else scale.OUTLIER_CLIP
        return scale.scaled(values, value_range, clip)


@dataclass(frozen=True, kw_only=True)
class CaseSplit(Split):
    """The store holds the bytes of all the cases' arrays. A row's labels say which foreground classes it has."""

    cases: tuple[Case, ...]
    preparation: Preparation

    needs_seeds = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.preparation.shape

    @property
    def axes(self) -> int:
        return len(self.preparation.patch)

    @property
    def own_cases(self) -> list[Case]:
        return [self.cases[row] for row in self.rows]

    def whole(self, row: int) -> tuple[Tensor, np.ndarray]:
        """Give a case as the model sees it, with its channels first, and its mask in its own size."""
        store = self.values
        case = self.cases[self.rows[row]]
        return self.preparation.inputs(case.image.of(store), case.kind).movedim(-1, 0), case.mask.of(store)

    def batch(self, values: np.ndarray | Tensor, rows: np.ndarray, draws: Draws, device: torch.device) -> Batch:
        """The inputs are patches × channels × sides, and the targets patches × sides."""
        import torch

        from fedray.base.determinism import borrow
        from fedray.data.image_batches import shifted_and_mirrored

        seeds = [None] * len(rows) if draws.seeds is None else draws.seeds.tolist()
        patches = [self._patch(np.asarray(values), self.cases[row], seed) for row, seed in zip(self.rows[rows], seeds)]
        images, masks = (torch.stack(tensors).to(device) for tensors in zip(*patches))
        if draws.moves is not None:
            moves = borrow(draws.moves, device)
            images = shifted_and_mirrored(images, moves)
            masks = shifted_and_mirrored(masks[..., None], moves)[..., 0]
        return Batch(images.movedim(-1, 1), masks)

    def contents(self) -> list[np.ndarray]:
        sides = np.array([case.mask.shape for case in self.cases])
        return [*super().contents(), sides, np.array([*self.shape, *self.preparation.scale.value_range])]

    def _patch(self, store: np.ndarray, case: Case, seed: int | None) -> tuple[Tensor, Tensor]:
        """A case that is smaller than the patch lies in its middle, among zeros and background."""
        import torch

        patch = np.array(self.preparation.patch)
        spare = np.array(case.fitted_mask.shape) - patch
        corner = _corner(case.anchors.of(store), patch, np.maximum(spare, 0), seed)
        taken = tuple(map(slice, corner, corner + patch))
        margins = np.maximum(-spare, 0) // 2
        placed = tuple(map(slice, margins, margins + patch + np.minimum(spare, 0)))
        image = torch.zeros(self.shape)
        mask = np.zeros(self.preparation.patch, np.int64)
        image[placed] = self.preparation.inputs(case.image.of(store)[taken], case.kind)
        mask[placed] = case.fitted_mask.of(store)[taken]
        return image, torch.from_numpy(mask)


def _corner(anchors: np.ndarray, patch: np.ndarray, spare: np.ndarray, seed: int | None) -> np.ndarray:
    """Choose where a patch begins. With no seed, it lies around the middle of the foreground."""
    if not spare.any():
        return spare
    if seed is None:
        return np.clip(anchors[len(anchors) // 2] - patch // 2, 0, spare) if len(anchors) else spare // 2
    rng = np.random.default_rng(seed)
    if len(anchors) and rng.random() < FOREGROUND_SHARE:
        return np.clip(rng.choice(anchors) - patch // 2, 0, spare)
    return rng.integers(spare + 1)


@dataclass(frozen=True)
class CaseDataset(Dataset[CaseSplit]):
    """Its classes are those of the foreground."""

    masks: MaskValues
    intensities: Rule | None

    inputs = "images"
    noun = "cases"

    def preparation(self) -> dict[str, Any]:
        preparation = self.train.preparation
        return {
            "image_shape": preparation.shape,
            "size": self.settings.size,
            "dtype": preparation.dtype,
            **preparation.scale.about(),
            **(self.intensities.about() if self.intensities else {}),
            "masks": self.masks.about(),
            "preparation": _PREPARATION,
        }

    def as_in_run(self, about: dict[str, Any]) -> Self:
        if MaskValues.of(about["masks"]).values != self.masks.values:
            raise InputError(
                f"data has changed since the run began: the masks' classes were {', '.join(about['classes'])}, and are "
                f"now {', '.join(self.classes)}. Put the files back."
            )
        return self

    def describe_task(self) -> dict[str, str]:
        count = len(self.classes)
        return {
            "Task": f"segmentation: {count} {'class' if count == 1 else 'classes'} and the background",
            "Classes": counted(self.classes, self.train.class_counts(count)),
            "Masks": self.masks.describe(),
        }

    def describe_inputs(self) -> dict[str, str]:
        cases = self.train.own_cases
        preparation = self.train.preparation
        sizes = sorted({case.mask.shape for case in cases}, key=math.prod)
        span = sides_text(sizes[0]) + (f" to {sides_text(sizes[-1])}" if len(sizes) > 1 else "")
        resized = f", resized to {self.settings.size}" if self.settings.size else ""
        channels = preparation.shape[-1]
        colours = {1: "grey", 3: "colour"}.get(channels, f"{channels} channels")
        noun = "images" if len(preparation.patch) == 2 else "volumes"
        scales = [self.intensities.describe()] if self.intensities else []
        if not all(case.kind.is_scan for case in cases):
            scales.append(f"{preparation.dtype} pixels: {preparation.scale.describe()}")
        return {
            "Shape": f"{noun} of {span}{resized}, {colours}, in patches of {sides_text(preparation.patch)}",
            "Scale": "; ".join(scales),
        }


def sides_text(sides: tuple[int, ...]) -> str:
    return " × ".join(map(str, sides))
