"""The image files that a table's rows name: by a path, or by an id with no folder or no extension."""

import itertools
import os
import re
from collections import defaultdict
from pathlib import Path

from fedray.data import spelling
from fedray.data.readers import images
from fedray.data.readers.tables import Row
from fedray.data.readers.tree import Folder


def find(rows: list[Row]) -> list[Path]:
    """Find each row's file, starting from the table's own folder.

    Inner folders are searched only if no row's file lies where the row says. Otherwise a file that is missing could
    be taken from a folder of thumbnails.
    """
    root = rows[0].path.parent
    listed = [row.cells["path"].replace("\\", "/") for row in rows]
    in_place = _InPlace()
    matches = [in_place.matches(Path(os.path.normpath(root / name))) for name in listed]
    if not any(matches):
        below = _Index(list(Folder(root).all_images()))
        matches = [[file for file in below.matches(name) if _lies_in(file, name)] for name in listed]
    for row, name, files in zip(rows, listed, matches):
        if not files:
            raise row.error(f"there is no file {os.path.normpath(root / name)}. Paths start from the table's folder.")
        if len(files) > 1:
            raise row.error(f"{name} could be {files[0]} or {files[1]}. Write its whole path.")
    return [files[0] for files in matches]


def names_a_file(root: Path, name: str) -> bool:
    """Say whether an id is the name of an image in a table's folder, or in a folder in that."""
    if not re.fullmatch(r"[\w./-]+", name):
        return False
    places = [root, *itertools.islice((path for path in root.iterdir() if path.is_dir()), 50)]
    return any(os.path.isfile(f"{place / name}{suffix}") for place in places for suffix in images.SUFFIXES)  # noqa: PTH113


class _Index:
    """Looks files up by name, then by name without the extension, and then by either however it is spelt."""

    def __init__(self, files: list[Path]) -> None:
        self.exact: dict[str, list[Path]] = defaultdict(list)
        self.loose: dict[str, list[Path]] = defaultdict(list)
        for file in files:
            for name in (file.name, file.stem):
                self.exact[name].append(file)
                self.loose[_loosely(name)].append(file)

    def matches(self, listed: str) -> list[Path]:
        name = listed.rpartition("/")[2]
        return self.exact.get(name) or self.loose.get(_loosely(name), [])


class _InPlace:
    """Finds files in the very folders that rows name. A folder is listed only if a path in it is not a file."""

    def __init__(self) -> None:
        self.indices: dict[Path, _Index] = {}

    def matches(self, path: Path) -> list[Path]:
        if os.path.isfile(path):  # noqa: PTH113  Unlike Path.is_file, it accepts a cell that is too long for a name.
            return [path]
        if path.parent not in self.indices:
            is_folder = os.path.isdir(path.parent)  # noqa: PTH112
            self.indices[path.parent] = _Index(Folder(path.parent).images if is_folder else [])
        return self.indices[path.parent].matches(path.name)


def _loosely(name: str) -> str:
    """Drop what Windows and spreadsheets lose: the letter case, and the leading zeros of an id that is a number."""
    name = spelling.without_zero_decimals(spelling.tidy(name).casefold())
    return name.lstrip("0") if name.isdigit() else name


def _lies_in(file: Path, listed: str) -> bool:
    """Tell whether a file's folders end with those that a row names."""
    folders = [_loosely(name) for name in Path(listed).parent.parts]
    return not folders or [_loosely(name) for name in file.parent.parts[-len(folders) :]] == folders
