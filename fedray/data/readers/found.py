"""What a reader gives: images and labels as it found them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedray.data.intensities import Rule
from fedray.data.scale import Normalisation, Range

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Images:
    """A store of examples as a reader made it."""

    array: np.ndarray | Path
    where: Callable[[int], str]
    """This function names a row in a message."""
    levels: np.ndarray | None = None
    """Each row's levels, where the reader measured them before it resized the images."""
    value_range: Range | None = None
    """The range that images of several depths were brought onto."""
    intensities: Rule | None = None
    """Scans have been scaled by this rule."""
    series: np.ndarray | None = None
    """Among scans, each row has the first row that is of the same DICOM series."""


@dataclass(frozen=True)
class Raw:
    """One split as it was read."""

    images: Images
    rows: np.ndarray
    labels: np.ndarray
    sites: np.ndarray | None = None
    patients: np.ndarray | None = None
    paths: np.ndarray | None = None


@dataclass(frozen=True)
class Found:
    """All that a reader found in a source."""

    splits: dict[str, Raw]
    classes: Sequence[str] | None = None
    """The names of the label columns or of the numbers from 0, or else the order of labels that are text."""
    notes: list[str] = field(default_factory=list)
    normalisation: Normalisation | None = None
    unrepeated_steps: tuple[str, ...] = ()
    """These steps of a Dataset's transform cannot be applied to a further image file."""
    by_client: bool = False
    """Whether it was given as one dataset a client."""
