"""The images of one DICOM series are nearly copies of each other, so they are kept in one split."""

from dataclasses import replace

import numpy as np

from fedray.data.readers.found import Found

_FEWEST_SERIES = 5
"""A test split of a fifth cannot be cut from fewer."""


def kept_together(found: Found) -> Found:
    """Let each series stand for a patient, where a source names none. It is named after its first file."""
    raws = list(found.splits.values())
    firsts = raws[0].images.series if raws else None
    if firsts is None or len(np.unique(firsts)) == len(firsts):
        return found
    where = raws[0].images.where
    count = len(np.unique(firsts))
    examples = f"Each of the {len(firsts):,} files is an example, and they come from {count:,} DICOM series."
    if raws[0].patients is not None:
        rows = np.concatenate([raw.rows for raw in raws]).tolist()
        patients = dict(zip(rows, (patient for raw in raws for patient in np.asarray(raw.patients).tolist())))
        stray = next((row for row in rows if patients[row] != patients[firsts[row]]), None)
        if stray is None:
            return _noted(found, examples)
        return _noted(
            found,
            f"{examples} {where(stray)} and {where(int(firsts[stray]))} are of one series but not of one patient, so "
            "that series may be both trained on and scored on.",
        )
    if count < _FEWEST_SERIES:
        return _noted(
            found,
            f"{examples} These are too few to keep apart, so slices of one series are both trained on and scored on, "
            "and the scores will be too good.",
        )
    paths = {row: path for raw in raws for row, path in zip(raw.rows.tolist(), np.asarray(raw.paths))}
    splits = {
        name: replace(raw, patients=np.array([f"the series of {paths[first]}" for first in firsts[raw.rows].tolist()]))
        for name, raw in found.splits.items()
    }
    return _noted(replace(found, splits=splits), f"{examples} Each series counts as a patient, so no cut divides it.")


def _noted(found: Found, note: str) -> Found:
    return replace(found, notes=[*found.notes, note])
