"""What a PyTorch or Hugging Face dataset says about itself: its classes' names, and how it normalises."""

import bisect
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fedray.data.scale import Normalisation

Names = tuple[str, ...]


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
    """Give the names of a dataset's class numbers, from torchvision's `classes` or Hugging Face's `features`."""
    names = getattr(dataset, "classes", None)
    features = getattr(dataset, "features", None)
    if names is None and isinstance(features, Mapping):
        names = getattr(features.get(label_key), "names", None)
    return tuple(map(str, names)) if isinstance(names, Collection) and len(names) else None


def is_renumbered(dataset: Any, row: int, label: Any) -> bool:
    """Tell whether a `target_transform` has changed an item's number, so that the dataset's names no longer fit."""
    if getattr(dataset, "target_transform", None) is None or not hasattr(dataset, "targets"):
        return False
    return np.size(label) == 1 and not np.array_equal(np.ravel(label), np.ravel(dataset.targets[row]))


def normalisation(dataset: Any) -> Normalisation | None:
    """Give the statistics of a torchvision `Normalize` that directly follows scaling to 0…1 and ends the transform."""
    transform = getattr(dataset, "transform", None)
    steps = list(getattr(transform, "transforms", ()))
    if len(steps) < 2 or type(steps[-1]).__name__ != "Normalize":
        return None
    previous = steps[-2]
    if type(previous).__name__ not in ("ToTensor", "ConvertImageDtype") and getattr(previous, "scale", 0) is not True:
        return None
    mean, std = (tuple(np.ravel(values).astype(float).tolist()) for values in (steps[-1].mean, steps[-1].std))
    return Normalisation(mean, std)
