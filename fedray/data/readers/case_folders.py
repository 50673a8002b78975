"""Cases on disk lie in a folder of images, beside a folder of masks with the same names."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedray.base.errors import InputError
from fedray.data import spelling
from fedray.data.readers import scans
from fedray.data.readers.found import SPLIT_NAMES, Found, Images, Raw
from fedray.data.readers.tree import Folder
from fedray.data.settings import Data

_IMAGES = re.compile(r"images?(tr|ts)?")
_MASKS = re.compile(r"(?:mask|label)s?(tr|ts)?")
"""The Medical Segmentation Decathlon's folders end in Tr for training, and in Ts for testing."""
_ROLE = r"masks?|labels?|seg|segmentation|gt|images?|img"
_AFFIXES = re.compile(rf"^({_ROLE})[-_. ]|[-_. ]({_ROLE}|0000)$")
_DEEPEST_PAIR = 4


class Pair(NamedTuple):
    """These two folders lie side by side."""

    images: Path
    masks: Path


def pairs_in(root: Path) -> list[Pair]:
    found = []
    for parent, names, _ in os.walk(root, followlinks=True):
        names[:] = sorted((name for name in names if name[0] != "." and name != "__MACOSX"), key=spelling.natural)
        images, masks = (
            {match[1]: Path(parent, name) for name in reversed(names) if (match := pattern.fullmatch(name.lower()))}
            for pattern in (_IMAGES, _MASKS)
        )
        beside = sorted(Pair(images[ending], masks[ending]) for ending in images.keys() & masks.keys())
        found += beside
        if beside or len(Path(parent).relative_to(root).parts) == _DEEPEST_PAIR:
            names.clear()
    return found


def masks_beside(folder: Path) -> Path | None:
    """Give the folder that holds the masks of a folder of images, if it has one."""
    if not _IMAGES.fullmatch(folder.name.lower()):
        return None
    return next((pair.masks for pair in pairs_in(folder.parent) if pair.images == folder), None)


def may_be_classes(root: Path, pairs: list[Pair]) -> bool:
    """Tell whether `images` and `masks` lie in folders that could be classes, as in the COVID-19 Radiography set."""
    above = {folder for pair in pairs for folder in pair.images.parents if root in folder.parents}
    parents = {folder.parent for folder in above if not _split(folder.name)}
    has_siblings = any(len(Folder(parent).folders) > 1 for parent in parents)
    return has_siblings and all(pair.masks.name.lower() == "masks" for pair in pairs)


def read(root: Path, data: Data) -> tuple[Found, list[Path], list[Path]]:
    """Give the cases' rows, with no labels yet, and then their images and their masks."""
    pairs = pairs_in(root)
    if not pairs:
        raise InputError(f"{root} has no folder images beside a folder masks or labels. Or list them in a table.")
    matched = [(pair, image, mask) for pair in pairs for image, mask in _matched(pair)]
    if not matched:
        raise InputError(f"{pairs[0].images} holds no images.")
    images = [image for _, image, _ in matched]
    folders = [
        [name for name in image.relative_to(root).parts[:-1] if name != pair.images.name] for pair, image, _ in matched
    ]
    splits = np.array([_split_of(pair, names) for (pair, _, _), names in zip(matched, folders)])
    columns, notes = _sites_and_patients(
        root, [[name for name in names if not _split(name)] for names in folders], data
    )
    paths = np.array([image.relative_to(root).as_posix() for image in images], object)
    store = Images(np.empty(0), lambda row: str(images[row]))

    def gather(rows: np.ndarray) -> Raw:
        sites, patients = (columns[role][rows] if role in columns else None for role in ("site", "patient"))
        return Raw(store, rows, np.zeros(len(rows), np.int64), sites, patients, paths[rows])

    raws = {str(split): gather(np.flatnonzero(splits == split)) for split in np.unique(splits)}
    return Found(raws, notes=[*notes, *_unused(root, pairs)]), images, [mask for _, _, mask in matched]


def _matched(pair: Pair) -> Iterator[tuple[Path, Path]]:
    """Give each image the mask of its own name or, failing that, of its name without an affix such as `_mask`."""

    def keys(file: Path, folder: Path) -> list[tuple[str, str, bool]]:
        inner = file.parent.relative_to(folder).as_posix().casefold()
        name = spelling.tidy(scans.stem(file)).casefold()
        return [(inner, name, True), (inner, _AFFIXES.sub("", name), False)]

    masks = list(Folder(pair.masks).all_images(volumes=True))
    volumes = all(map(scans.is_scan, masks))  # A picture is the mask of one slice, and not of a series.
    named = defaultdict(list)
    for mask in masks:
        for key in keys(mask, pair.masks):
            named[key].append(mask)
    owners: dict[Path, Path] = {}
    for image in Folder(pair.images).all_images(volumes):
        exact, loose = keys(image, pair.images)
        found = named[exact] or named[loose]
        if not found:
            raise InputError(f"{image} has no mask of its name in {pair.masks}. Add one, or list the cases in a table.")
        if len(found) > 1:
            raise InputError(f"{image} has two masks, {found[0]} and {found[1]}. Join them, or remove one.")
        if owners.setdefault(found[0], image) != image:
            raise InputError(f"{found[0]} could be the mask of {owners[found[0]]} or of {image}. Remove one.")
        yield image, found[0]
    for mask in masks:
        if mask not in owners:
            raise InputError(f"{mask} has no image of its name in {pair.images}. Add one, or remove the mask.")


def _split(name: str) -> str | None:
    words = (word for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES)
    splits = {SPLIT_NAMES[word] for word in words}
    return splits.pop() if len(splits) == 1 else None


def _split_of(pair: Pair, folders: list[str]) -> str:
    if pair.images.name.lower().endswith("ts"):
        return "test"
    return next(filter(None, map(_split, reversed(folders))), "train")


def _sites_and_patients(root: Path, folders: list[list[str]], data: Data) -> tuple[dict[str, np.ndarray], list[str]]:
    """Name the levels of folders that are not splits. Those that only wrap all the cases are passed through."""
    given = [role for role in (data.layout or "").split("/") if role not in ("", "split")]
    while all(len(names) > len(given) for names in folders) and len({names[0] for names in folders}) == 1:
        folders = [names[1:] for names in folders]
    depth = min(map(len, folders))
    if "class" in given:
        raise InputError("data.layout: a segmentation's folders have no classes. Call that level site or any.")
    if len(given) > depth:
        raise InputError(f"data.layout: it names {len(given)} levels, but some cases of {root} lie in only {depth}.")
    roles = given if data.layout else ["site", "patient"][:depth]
    columns = {role: np.array([spelling.tidy(names[level]) for names in folders]) for level, role in enumerate(roles)}
    notes = []
    if roles and not data.layout:
        notes.append(
            f"Folders such as {'/'.join(folders[0][: len(roles)])} are taken for {'/'.join(roles)}. If they are not, "
            "name their levels in data.layout, from site, patient and any."
        )
    if "site" in columns and "patient" in columns:  # Two sites may number their patients alike.
        columns["patient"] = np.array([f"{site}/{one}" for site, one in zip(columns["site"], columns["patient"])])
    return columns, notes


def _unused(root: Path, pairs: list[Pair]) -> list[str]:
    used = {folder for pair in pairs for folder in pair}
    above = {parent for folder in used for parent in folder.parents if parent.is_relative_to(root)}
    others = [
        str(inner.path)
        for parent in sorted(above)
        for inner in Folder(parent).folders
        if inner.path not in used | above
    ]
    return (
        [f"These folders have no images beside masks, and are not used: {spelling.listed(others, 5)}."]
        if others
        else []
    )
