"""A study's design decides which rows train, which validate and which test, for every kind of example."""

from collections.abc import Iterator, Mapping

import numpy as np

from fedray.base.errors import InputError, suggest
from fedray.data import leaks, spelling
from fedray.data.settings import Data
from fedray.data.split import Split

TEST_SHARE = 0.2
VAL_SHARE = 0.1


def designed[S: Split](given: Mapping[str, S], data: Data, noun: str) -> tuple[dict[str, S], list[str]]:
    """Give the three splits that a fold, test sites or a seed ask for, and notes. Without those, nothing is cut.

    The source's splits must lie in one store if the design `moves_rows`.
    """
    if data.folds:
        splits, notes = _with_test_fold(given, data, noun)
    elif data.test_sites:
        splits, notes = _with_test_sites(given, data, noun)
    elif data.split_seed:
        splits, notes = dict(given), []
    else:
        return dict(given), []
    if data.split_seed and {"val", "test"} <= splits.keys():
        raise InputError(
            f"data.split_seed: the validation and test {noun} of {data.name} are given, so there is nothing to draw. "
            "Remove the key, or set data.folds to split them all anew."
        )
    splits, about_cuts = _with_lacking_splits(splits, data, noun)
    return splits, [*notes, *about_cuts]


def completed[S: Split](given: Mapping[str, S], data: Data, noun: str) -> tuple[dict[str, S], list[str]]:
    """Cut the splits that are still lacking, and take the guide set from validation. Give all four, and notes."""
    splits, notes = _with_lacking_splits(given, data, noun)
    for name in ("val", "test"):
        notes += leaks.shared_patients(splits["train"].patients, splits[name].patients, name)
    if data.validation == "whole":
        splits["guide"] = splits["val"].take(np.arange(0))
        return splits, notes
    splits["guide"], splits["val"] = splits["val"].cut(0.5, "selection", spares_sites=not data.legacy)
    _check_filled(splits, data, noun)
    return splits, notes


def is_of_test_sites(sites: np.ndarray, data: Data) -> np.ndarray:
    """Tell for each row whether `data.test_sites` names its site."""
    wanted = set(map(data.plain_name, data.test_sites or ()))
    names, places = np.unique(sites, return_inverse=True)
    return np.array([data.plain_name(str(name)) in wanted for name in names.tolist()])[places]


def _with_lacking_splits[S: Split](given: Mapping[str, S], data: Data, noun: str) -> tuple[dict[str, S], list[str]]:
    splits = dict(given)
    notes = []
    for missing, share in (("test", TEST_SHARE), ("val", VAL_SHARE)):
        if missing not in splits:
            splits["train"], splits[missing] = splits["train"].cut(
                share, missing, data.split_seed or 0, not data.legacy
            )
            notes.append(f"No {missing} split was given, so {len(splits[missing]):,} training {noun} became one.")
    _check_filled(splits, data, noun)
    return splits, [*notes, *_emptied_sites(given["train"], splits["train"], noun)]


def _with_test_fold[S: Split](given: Mapping[str, S], data: Data, noun: str) -> tuple[dict[str, S], list[str]]:
    """Every row of the source is tested in exactly one fold, whichever split it came in."""
    assert data.folds is not None and data.fold is not None
    whole = _joined(given, "data.folds", data)
    count = len(whole) if whole.patients is None else len(np.unique(whole.patients))
    if count < data.folds:
        units = noun if whole.patients is None else "patients"
        raise InputError(f"data.folds: {data.name} has only {count:,} {units}, and each fold needs one. Lower it.")
    is_tested = whole.folds(data.folds, data.split_seed or 0) == data.fold
    train, test = whole.take(~is_tested), whole.take(is_tested)
    notes = [f"Fold {data.fold} of 0 to {data.folds - 1} is the test split: {len(test):,} of {len(whole):,} {noun}."]
    if len(given) > 1:
        notes.append(f"The source's own splits are joined, and the folds are cut from all of them: {', '.join(given)}.")
    return {"train": train, "test": test}, [*notes, *_emptied_sites(whole, train, noun)]


def _with_test_sites[S: Split](given: Mapping[str, S], data: Data, noun: str) -> tuple[dict[str, S], list[str]]:
    """The other sites keep their own training and validation rows. Their own test rows are left out."""
    _check_test_sites(given, data)
    is_tested = {name: is_of_test_sites(split.sites, data) for name, split in given.items() if split.sites is not None}
    tested = {name: given[name].take(marks) for name, marks in is_tested.items() if marks.any()}
    others = {name: split.take(~is_tested[name]) if name in tested else split for name, split in given.items()}
    if not len(others["train"]):
        raise InputError("data.test_sites: it names every site that could train. Leave at least one out.")
    test = _joined(tested, "data.test_sites", data)
    notes = [f"The test split is all {len(test):,} {noun} of {spelling.listed(_site_names(test))}."]
    if unused := len(others.get("test", ())):
        notes.append(f"The other {unused:,} {noun} of the source's own test split are not used.")
    return {name: split for name, split in others.items() if len(split)} | {"test": test}, notes


def _check_test_sites(given: Mapping[str, Split], data: Data) -> None:
    if given["train"].sites is None:
        raise InputError(
            f"data.test_sites: {data.name} has no sites. Add a site column, or name yours in data.columns or "
            "data.layout."
        )
    if "val" in given and given["val"].sites is None:
        raise InputError(
            f"data.test_sites: the val split of {data.name} has no sites, so it may hold theirs. Give it sites, or "
            "leave it out."
        )
    sites = sorted({site for split in given.values() for site in _site_names(split)})
    known = set(map(data.plain_name, sites))
    for site in data.test_sites or ():
        if data.plain_name(site) not in known:
            raise InputError(f"data.test_sites: {data.name} has no site {site!r}. {suggest(site, sites)}")


def _joined[S: Split](splits: Mapping[str, S], key: str, data: Data) -> S:
    for column in ("sites", "patients"):
        lacking = [name for name, split in splits.items() if getattr(split, column) is None]
        if 0 < len(lacking) < len(splits):
            raise InputError(
                f"{key}: it joins the splits of {data.name}, but {lacking[0]} has no {column} and another has. Give "
                f"every split its {column}."
            )
    first, *rest = splits.values()
    return first.joined(rest)


def _site_names(split: Split) -> list[str]:
    return [] if split.sites is None else list(map(str, np.unique(split.sites)))


def _emptied_sites(before: Split, after: Split, noun: str) -> Iterator[str]:
    if emptied := sorted(set(_site_names(before)) - set(_site_names(after))):
        yield f"These sites are so small that none of their {noun} are left to train: {spelling.listed(emptied)}."


def _check_filled(splits: Mapping[str, Split], data: Data, noun: str) -> None:
    if not all(map(len, splits.values())):
        validation = "a validation split" if data.validation == "whole" else "two halves of validation"
        raise InputError(f"{data.name} has too few {noun} or patients for a test split and {validation}.")
