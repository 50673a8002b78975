"""What a PyTorch or Hugging Face dataset says about itself: its classes' names, and how it normalises."""

import bisect
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fedray.data.scale import Normalisation

Names = tuple[str, ...]

_GEOMETRIC = ("Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop", "RandomHorizontalFlip", "RandomVerticalFlip")
_REPEATED = re.compile(r"To[A-Z]\w+|\w+ToTensor|to_tensor|ConvertImageDtype|Resize|Grayscale|RGB|Normalize")
_AUGMENTATION = re.compile(r"Rand\w+|\w*Aug\w+|\w+Flip|\w+Jitter|Gaussian\w+|ElasticTransform")


def origin(dataset: Any, row: int) -> tuple[Any, int]:
    """Follow an item through any `Subset` and `ConcatDataset`, to the dataset that makes it and its row there.

    A subclass that has its own `__getitem__` may change the labels, so it counts as the item's maker.
    """
    getter = getattr(type(dataset).__getitem__, "__qualname__", "")
    if getter == "Subset.__getitem__":
        return origin(dataset.dataset, int(dataset.indices[row]))
    if getter == "ConcatDataset.__getitem__":
        part = bisect.bisect_right(dataset.cumulative_sizes, row)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        return origin(dataset.datasets[part], row - start)
    return dataset, row


def class_names(dataset: Any, label_key: str | None) -> Names | None:
    """Give the names of a dataset's class numbers, as torchvision, Hugging Face or MedMNIST keeps them."""
    names = getattr(dataset, "classes", None)
    features = getattr(dataset, "features", None)
    if names is None and isinstance(features, Mapping):
        names = getattr(features.get(label_key), "names", None)
    info = getattr(dataset, "info", None)
    if names is None and isinstance(info, Mapping) and isinstance(info.get("label"), Mapping):
        names = info["label"].values()
    return tuple(map(str, names)) if isinstance(names, Collection) and len(names) else None


def unwrapped(dataset: Any, row: int, label: Any) -> tuple[Any, int]:
    """Follow an item on through wrappers, such as one that adds a transform, for as long as its label is unchanged."""
    maker, makers_row = origin(dataset, row)
    if hasattr(maker, "classes") or not hasattr(maker, "__dict__"):
        return maker, makers_row
    for inner in vars(maker).values():
        if _is_torch_dataset(inner) and len(inner) == len(maker):
            found, found_row = unwrapped(inner, makers_row, label)
            if hasattr(found, "targets") and _is_target(found, found_row, label):
                return found, found_row
    return maker, makers_row


def _is_torch_dataset(value: Any) -> bool:
    return hasattr(value, "__len__") and any(base.__name__ == "Dataset" for base in type(value).__mro__)


def _is_target(dataset: Any, row: int, label: Any) -> bool:
    return np.array_equal(np.ravel(label), np.ravel(dataset.targets[row]))


def is_renumbered(dataset: Any, row: int, label: Any) -> bool:
    """Tell whether a `target_transform` has changed an item's number, so that the dataset's names no longer fit."""
    if getattr(dataset, "target_transform", None) is None or not hasattr(dataset, "targets"):
        return False
    return np.size(label) == 1 and not _is_target(dataset, row, label)


def normalisation(dataset: Any) -> Normalisation | None:
    """Give the statistics of a torchvision `Normalize` that is the one change to values after scaling to 0…1."""
    steps = [step for step in _steps(dataset) if _name(step) not in _GEOMETRIC]
    if len(steps) < 2 or _name(steps[-1]) != "Normalize":
        return None
    previous = steps[-2]
    if _name(previous) not in ("ToTensor", "ConvertImageDtype") and getattr(previous, "scale", 0) is not True:
        return None
    mean, std = (tuple(np.ravel(values).astype(float).tolist()) for values in (steps[-1].mean, steps[-1].std))
    return Normalisation(mean, std)


def unrepeated_steps(dataset: Any) -> Names:
    """Name the steps of a dataset's transform that `predict` cannot apply to a file, other than augmentations."""
    names = dict.fromkeys(map(_name, _steps(dataset)))
    return tuple(name for name in names if not (_REPEATED.fullmatch(name) or _AUGMENTATION.fullmatch(name)))


def _steps(dataset: Any) -> list[Any]:
    """Give the steps of the transform that makes a dataset's first item."""
    return _flattened(getattr(origin(dataset, 0)[0], "transform", None))


def _flattened(transform: Any) -> list[Any]:
    if _name(transform) == "Compose":
        return [step for inner in transform.transforms for step in _flattened(inner)]
    return [] if transform is None else [transform]


def _name(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)
