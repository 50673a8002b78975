"""The rules for labels, sites and patients are applied here, to every source and every kind of example."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fedray.base.errors import InputError
from fedray.data import spelling
from fedray.data.design import is_of_test_sites
from fedray.data.labels import LabelReader, Labels, as_text
from fedray.data.readers.found import Found, Raw
from fedray.data.settings import Data, TaskKind
from fedray.data.split import Split


@dataclass(frozen=True)
class Labelled:
    splits: dict[str, Split]
    """These are the splits that the source has, without any rows that lack a label."""
    classes: tuple[str, ...]
    notes: list[str]


def label(found: Found, data: Data, task: TaskKind, noun: str) -> Labelled:
    """Messages call the examples `noun`."""
    if "train" not in found.splits:
        raise InputError(f"{data.name} has no training split; it has {', '.join(found.splits) or f'no {noun}'}.")
    raws = {"train": found.splits["train"], **found.splits}
    labels = _labels(raws, found.classes, data, task, noun)
    for raw in raws.values():
        _check_sites(raw, data)
    sites, site_notes = _spelt_once({name: raw.sites for name, raw in raws.items()}, "site", data)
    patients, patient_notes = _spelt_once(
        {name: _patients(name, raw, data) for name, raw in raws.items()}, "patient", data
    )

    splits = {}
    start = 0
    for name, raw in raws.items():
        part = slice(start, start + len(raw.rows))
        start = part.stop
        split = Split(
            array=raw.images.array,
            rows=raw.rows,
            labels=labels.numbers[part],
            sites=sites[name],
            patients=patients[name],
            numbers=None if labels.values is None else labels.values[part],
            origins=raw.rows,
            paths=raw.paths,
        )
        if labels.is_labelled[part].any():
            splits[name] = split.take(labels.is_labelled[part])
    if "train" not in splits:
        raise InputError(f"{data.name} has no training {noun[:-1]} with a label.")
    return Labelled(splits, labels.classes, [*found.notes, *labels.notes, *site_notes, *patient_notes])


def joined_labels(raws: Iterable[Raw], whose: str) -> np.ndarray:
    """Put labels one after another, as text if any are. A message says `whose` they are."""
    columns = [_flat_labels(raw) for raw in raws]
    if len({column.shape[1:] for column in columns}) > 1:
        raise InputError(f"{whose} labels have different numbers of columns.")
    if any(column.dtype.kind in "US" for column in columns):
        columns = [as_text(column) for column in columns]
    return np.concatenate(columns)


def _labels(raws: dict[str, Raw], names: Sequence[str] | None, data: Data, task: TaskKind, noun: str) -> Labels:
    values = joined_labels(raws.values(), f"{data.name}: the splits'")

    def where(place: int) -> str:
        for raw in raws.values():
            if place < len(raw.rows):
                return raw.images.where(int(raw.rows[place]))
            place -= len(raw.rows)
        raise IndexError(place)

    in_train = np.arange(len(values)) < len(raws["train"].rows)
    sites = raws["train"].sites
    if task == "regression" and data.test_sites and sites is not None:
        # The deciles decide cuts and partitions, in which a test site has no say. Classes come from all sites.
        is_tested = is_of_test_sites(sites, data)
        if not is_tested.all():
            in_train[: len(sites)] = ~is_tested
    reader = LabelReader(data, in_train, where, noun)
    return reader.read_numbers(values) if task == "regression" else reader.read(values, names)


def _flat_labels(raw: Raw) -> np.ndarray:
    labels = raw.labels[:, 0] if raw.labels.shape[1:] == (1,) else raw.labels
    is_text = labels.dtype.kind in "US" and labels.ndim == 1
    if not is_text and (labels.dtype.kind not in "biuf" or labels.ndim > 2):
        name = raw.images.where(int(raw.rows[0]))
        raise InputError(f"{name}: labels must be numbers or text, N or N × classes, not {labels.shape}.")
    return labels


def _check_sites(raw: Raw, data: Data) -> None:
    if raw.sites is None or data.is_verbatim:
        return
    sites = as_text(raw.sites)
    for site in filter(spelling.is_missing, np.unique(sites).tolist()):
        raise InputError(
            f"{raw.images.where(int(raw.rows[(sites == site).argmax()]))} has the site {site!r}, which usually means "
            "that it is missing. Fill it in, or set data.labels=verbatim if it is a site's name."
        )


def _patients(split: str, raw: Raw, data: Data) -> np.ndarray | None:
    """Give a split's patients, among whom each row whose patient is missing stands for one."""
    if raw.patients is None or data.is_verbatim:
        return raw.patients
    names = as_text(raw.patients)
    missing = set(filter(spelling.is_missing, np.unique(names).tolist()))
    if not missing:
        return raw.patients
    return np.array([f"({split} {place})" if name in missing else name for place, name in enumerate(names.tolist())])


def _spelt_once(
    columns: dict[str, np.ndarray | None], role: str, data: Data
) -> tuple[dict[str, np.ndarray | None], list[str]]:
    """Spell each site, or each patient, one way in all splits. Gives the columns, and notes."""
    if data.is_verbatim:
        return columns, []
    texts = {name: column for name, column in columns.items() if column is not None and column.dtype.kind == "U"}
    counts: Counter[str] = Counter()
    for column in texts.values():
        counts.update(column.tolist())
    spelt = spelling.commonest_spellings(counts)
    changes = [f"{name!r} as {usual!r}" for name, usual in spelt.items() if name != usual]
    if not changes:
        return columns, []
    respelt = {name: np.array([spelt[value] for value in column.tolist()]) for name, column in texts.items()}
    return columns | respelt, [f"Names with several spellings are one {role}: {spelling.listed(changes, 5)}."]
