"""Image files with their labels, as folders list them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedray.base.errors import InputError
from fedray.data.readers import scan_stacking
from fedray.data.readers.found import Found, Raw
from fedray.data.settings import Data


class Sample(NamedTuple):
    path: Path
    label: str
    split: str
    where: str
    """This names the sample in a message."""
    site: str | None = None
    patient: str | None = None


def decode(source: Path, samples: list[Sample], data: Data, notes: list[str]) -> Found:
    """Decode the samples into one image store, which all their splits share."""
    if not samples:
        raise InputError(f"{source} holds no labelled images.")
    paths = [sample.path for sample in samples]
    images = scan_stacking.decode_files(source, paths, lambda row: samples[row].where, data)

    def gather(split: str) -> Raw:
        rows = [row for row, sample in enumerate(samples) if sample.split == split]
        labels = np.array([samples[row].label for row in rows])
        sites = [samples[row].site for row in rows]
        patients = [samples[row].patient for row in rows]
        listed = np.array([str(samples[row].path).removeprefix(f"{source}/") for row in rows], object)
        return Raw(images, np.array(rows), labels, _column(sites), _column(patients), listed)

    splits = sorted({sample.split for sample in samples})
    return Found({split: gather(split) for split in splits}, notes=notes)


def _column(names: list[str | None]) -> np.ndarray | None:
    return None if names[0] is None else np.array(names)
