"""Images on disk, labelled by their folders or by a table."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedray.base.errors import InputError
from fedray.base.files import read_text
from fedray.data.dataset import Source
from fedray.data.readers import images
from fedray.data.readers.assembly import SPLIT_NAMES, Raw, assemble, natural, tidy
from fedray.data.readers.tables import Row, Table

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}
_ANNOTATIONS = "val_annotations.txt"


@dataclass(frozen=True)
class Sample:
    path: Path
    label: str
    split: str
    where: str
    site: str | None = None
    patient: str | None = None


def read_folder(root: Path, side: int | None) -> Source:
    splits, samples = _split_folders(root), list[Sample]()
    others = [entry for entry in _entries(root) if splits and entry.is_dir() and entry not in splits.values()]
    notes = [f"{folder} is not named as a split, so it is not used." for folder in others]
    skipped: Counter[str] = Counter()
    for split, folder in (splits or {"train": root}).items():
        classes = [entry for entry in _entries(folder) if entry.is_dir()]
        if (folder / _ANNOTATIONS).is_file():
            samples += _annotated(folder, split)
        elif split == "test" and [entry.name for entry in classes] in ([], ["images"]):
            notes.append(f"{folder} has no class folders, so it is not used.")
        elif not classes:
            raise InputError(f"{folder} must hold a folder for each class. For loose images, list them in a CSV.")
        else:
            if loose := [entry for entry in _entries(folder) if entry.suffix.lower() in images.SUFFIXES]:
                raise InputError(f"{loose[0]} lies beside the class folders, so it has no label. Move it.")
            for entry in classes:
                found = image_files(entry, skipped)
                if not found and split == "train":
                    raise InputError(f"{entry} holds no images ({', '.join(sorted(images.SUFFIXES))}). Remove it.")
                samples += [Sample(path, tidy(entry.name), split, str(path)) for path in found]
    notes += [f"{count:,} {suffix} files are not images, and are not used." for suffix, count in skipped.items()]
    return _decode(root, samples, side, notes)


def read_table(path: Path, side: int | None) -> Source:
    table = Table(path, ("path", "label"), ("site", "split", "patient"))
    samples, lines = [], dict[Path, int]()
    spellings: dict[tuple[str, str], str] = {}
    for row in table.rows:
        file = listed_file(row)
        if lines.setdefault(file, row.line) != row.line:
            raise row.error(f"{row.cells['path']} is listed on line {lines[file]} too. Keep one row.")
        split = SPLIT_NAMES.get(row.cells.get("split", "train").lower())
        if split is None:
            raise row.error(f"split is {row.cells['split']!r}. Write train, val or test.")
        if row.cells.get("site") == "":
            raise row.error("site is empty. Fill it in.")
        cells = {column: _spelt_once(row, column, spellings) for column in ("label", "site", "patient")}
        patient = f"(line {row.line})" if cells["patient"] == "" else cells["patient"]
        where = f"{path}, line {row.line}: {row.cells['path']}"
        samples.append(Sample(file, cells["label"] or "", split, where, cells["site"], patient))
    return _decode(path, samples, side, [])


def listed_file(row: Row) -> Path:
    file = Path(os.path.normpath(row.path.parent / row.cells["path"].replace("\\", "/")))
    if not file.is_file():
        raise row.error(f"there is no file {file}. Paths start from the table's own folder.")
    return file


def image_files(folder: Path, skipped: Counter[str], depth: int = 0) -> list[Path]:
    """Every image below a folder. Where `images` lies beside `masks`, the masks are not samples."""
    if depth > 20:
        raise InputError(f"{folder} is past the limit of 20 levels of folders. Look for a link that loops.")
    entries = _entries(folder)
    if {"images", "masks"} <= {entry.name.lower() for entry in entries}:
        entries = [entry for entry in entries if entry.name.lower() != "masks"]
    found = []
    for entry in entries:
        if entry.is_dir():
            found += image_files(entry, skipped, depth + 1)
        elif entry.suffix.lower() in images.SUFFIXES:
            found.append(entry)
        else:
            skipped[entry.suffix.lower() or "other"] += 1
    return found


def _split_folders(root: Path) -> dict[str, Path]:
    """Folders such as `train`, `Testing` or `training_set`. One with only images in it is a class of that name."""
    named = [
        (SPLIT_NAMES[word], entry)
        for entry in _entries(root)
        for word in re.findall("[a-z]+", entry.name.lower())
        if word in SPLIT_NAMES and entry.is_dir()
    ]
    if len({split for split, _ in named}) < 2 and not any(e.is_dir() for _, folder in named for e in _entries(folder)):
        return {}
    splits: dict[str, Path] = {}
    for split, folder in named:
        if splits.setdefault(split, folder) != folder:
            raise InputError(f"{folder} and {splits[split].name} could both be the {split} split. Move one away.")
    return splits


def _entries(folder: Path) -> list[Path]:
    kept = (e for e in folder.iterdir() if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_FILES)
    return sorted(kept, key=lambda entry: natural(tidy(entry.name)))


def _annotated(folder: Path, split: str) -> list[Sample]:
    """Tiny-ImageNet's validation folder: a file name and a class on each line."""
    samples, path = [], folder / _ANNOTATIONS
    for number, line in enumerate(read_text(path, 2**26).splitlines(), 1):
        if words := line.split():
            row = Row(path, number, {"path": f"images/{words[0]}"})
            if len(words) < 2:
                raise row.error("a class must follow the file name.")
            samples.append(Sample(listed_file(row), words[1], split, f"{path}, line {number}"))
    return samples


def _spelt_once(row: Row, column: str, spellings: dict[tuple[str, str], str]) -> str | None:
    if column not in row.cells:
        return None
    if re.fullmatch(r"\d[.,]\d+E\+\d+", row.cells[column]):
        raise row.error(f"{column} is {row.cells[column]}, a spreadsheet's rounding. Save the column as text.")
    text = re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(tidy(row.cells[column]).split()))
    first = spellings.setdefault((column, text.casefold()), text)
    if first != text:
        raise row.error(f"{column} is {text!r} here and {first!r} above. Spell it one way.")
    return text


def _decode(source: Path, samples: list[Sample], side: int | None, notes: list[str]) -> Source:
    if not samples:
        raise InputError(f"{source} holds no labelled images.")
    if lost := next((sample for sample in samples if not sample.path.exists()), None):
        raise InputError(f"{lost.where} is a link to nothing. Mend or remove it.")
    array = images.decode_all(str(source), [sample.path for sample in samples], lambda row: samples[row].where, side)

    def gather(split: str) -> Raw:
        rows = [row for row, sample in enumerate(samples) if sample.split == split]
        labels, sites, patients = (
            np.array([getattr(samples[row], name) for row in rows]) for name in ("label", "site", "patient")
        )
        given = {"sites": sites, "patients": patients}
        columns = {name: column for name, column in given.items() if column[0] is not None}
        return Raw(array, labels, lambda place: samples[rows[place]].where, np.array(rows), **columns)

    return assemble(str(source), {split: gather(split) for split in sorted({s.split for s in samples})}, notes=notes)
