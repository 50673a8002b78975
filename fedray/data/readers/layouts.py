"""What each level of a tree of folders stands for: a split, a site, a class, a patient, or nothing."""

import re
from collections import Counter

from fedray.base.errors import InputError
from fedray.data import spelling
from fedray.data.readers import series
from fedray.data.readers.found import SPLIT_NAMES
from fedray.data.readers.tree import Folder


def levels_of(root: Folder, layout: str | None) -> list[str]:
    """Name the levels from the root down. Wrappers and split folders at the top are found without `data.layout`."""
    levels: list[str] = []
    folder = root
    while True:
        splits = {} if "split" in levels or _is_wrapper(folder) else split_folders(folder)
        if splits:
            levels.append("split")
            folder = splits.get("train", next(iter(splits.values())))
        elif len(folder.folders) == 1 and not folder.images and folder.folders[0].folders:
            levels.append("any")
            folder = folder.folders[0]
        else:
            break
    if layout is None:
        return [*levels, *_inferred(folder, "split" in levels)]
    given = layout.split("/")
    return [*levels, *(level for level in given if level != "split" or "split" not in levels)]


def split_folders(parent: Folder) -> dict[str, Folder]:
    """Find folders such as `train`, `Testing` or `training_set`. A lone one must be `train`, with folders in it."""
    named = [(split, folder) for folder in parent.folders for split in _splits_named(folder)]
    is_lone = len({split for split, _ in named}) < 2
    if is_lone and not any(split == "train" and folder.folders for split, folder in named):
        return {}
    return _one_each(named)


def required_split_folders(parent: Folder) -> dict[str, Folder]:
    """Find the split folders at a level that is known to hold them."""
    splits = _one_each([(split, folder) for folder in parent.folders for split in _splits_named(folder)])
    if not splits:
        raise InputError(f"{parent.path} must hold folders named train, val or test. Check data.layout.")
    return splits


def _splits_named(folder: Folder) -> list[str]:
    return [SPLIT_NAMES[word] for word in re.findall("[a-z]+", folder.name.lower()) if word in SPLIT_NAMES]


def _one_each(named: list[tuple[str, Folder]]) -> dict[str, Folder]:
    splits: dict[str, Folder] = {}
    for split, folder in named:
        if splits.setdefault(split, folder) is not folder:
            raise InputError(f"{folder.path} and {splits[split].name} could both be the {split} split. Move one away.")
    return splits


def _has_splits(parent: Folder) -> bool:
    return len({split for folder in parent.folders for split in _splits_named(folder)}) > 1


def _is_wrapper(folder: Folder) -> bool:
    """Tell whether a folder holds just one other, which holds the splits, whatever its own name."""
    return len(folder.folders) == 1 and _has_splits(folder.folders[0])


def _inferred(parent: Folder, has_splits: bool) -> list[str]:
    """Take the folders in `parent` for classes, unless names repeat below them, as classes do below sites."""
    if parent.sample_folders != parent.folders:
        raise InputError(
            f"{parent.path} holds images beside masks, and no classes. List the images with their labels in a table, "
            "or set data.layout=class if these two are the classes."
        )
    branches = [[folder] for folder in parent.folders]
    between: list[str] = []
    while len(branches) > 1:
        folders = [folder for branch in branches for folder in branch]
        holds_splits = not has_splits and "split" not in between and all(map(_has_splits, folders))
        branches = [[inner for folder in branch for inner in folder.sample_folders] for branch in branches]
        if not holds_splits and (shared := _shared_names(branches)):
            raise InputError(_question(parent, shared, between))
        between.append("split" if holds_splits else "any")
        branches = [branch for branch in branches if branch]
    if "split" not in between and (shared := _shared_names([_innermost(folder) for folder in parent.folders])):
        raise InputError(
            f"{parent.path}: the folders {spelling.listed(shared, 4)} recur at several depths, so they could be the "
            "classes. If they are, put them at one depth or list the images in a table. If the outer folders are, set "
            "data.layout=class."
        )
    return ["class", *_up_to_split(between)]


def _innermost(parent: Folder) -> list[Folder]:
    """Give the folders below one that hold no further folders."""
    return [folder for folder in parent.below() if not folder.folders]


def _shared_names(branches: list[list[Folder]]) -> list[str]:
    """Give the names that several branches have at one level, if at least half of the folders there have such names."""
    names = [{spelling.plain_form(folder.name): folder.name for folder in branch} for branch in branches]
    counts = Counter(form for branch in names for form in branch)
    shared = {form: name for branch in names for form, name in branch.items() if counts[form] > 1}
    is_repeated = len(counts) > 1 and sum(counts[form] for form in shared) >= counts.total() / 2
    return list(shared.values()) if is_repeated and not _are_series(branches) else []


def _are_series(branches: list[list[Folder]]) -> bool:
    """Folders that each hold one DICOM series are examples, however alike they are named."""
    return any(branch[0].holds_slices and series.is_one(branch[0].path) for branch in branches if branch)


def _up_to_split(levels: list[str]) -> list[str]:
    return levels[: levels.index("split") + 1] if "split" in levels else []


def _question(parent: Folder, shared: list[str], between: list[str]) -> str:
    outer = spelling.listed((folder.name for folder in parent.folders), 4)
    inner = spelling.listed(shared, 4)
    below_sites = "/".join([*between, "class"])
    outer_classes = "/".join(["class", *_up_to_split(between)])
    return (
        f"{parent.path}: the folders {outer} hold folders of the same names ({inner}), so either could be the classes. "
        f"If the inner ones are, set data.layout=site/{below_sites}, with patient or any for site where that fits. "
        f"If the outer ones are, set data.layout={outer_classes}."
    )
