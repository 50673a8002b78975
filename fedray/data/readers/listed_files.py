"""The images and scans that a table's rows name: by a path, or by an id with no folder or no extension."""

import itertools
import os
import re
from collections import defaultdict
from pathlib import Path

from fedray.data import spelling
from fedray.data.readers import images, scans
from fedray.data.readers.tables import Row
from fedray.data.readers.tree import Folder

SUFFIXES = (*images.SUFFIXES, *scans.SUFFIXES)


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
        below = _Index.below(Folder(root))
        matches = [[file for file in below.matches(name) if _lies_in(file, name)] for name in listed]
        matches = list(map(_images_first, matches))
    for row, name, files in zip(rows, listed, matches):
        if not files and os.path.isdir(root / name):  # noqa: PTH112
            raise row.error(
                f"{name} is a folder with no DICOM files. Name a file, or the folder that holds the slices."
            )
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
    return any(os.path.isfile(f"{place / name}{suffix}") for place in places for suffix in SUFFIXES)  # noqa: PTH113


class _Index:
    """Looks files up by name, then by name without the extension, and then by either however it is spelt."""

    def __init__(self, files: list[Path]) -> None:
        self.exact: dict[str, list[Path]] = defaultdict(list)
        self.loose: dict[str, list[Path]] = defaultdict(list)
        for file in files:
            for name in {file.name, file.stem if _is_image(file) else scans.stem(file)}:
                self.exact[name].append(file)
                self.loose[_loosely(name)].append(file)

    @classmethod
    def below(cls, root: Folder) -> "_Index":
        """A folder of scans may be a series, so a row can name it too."""
        return cls([*root.all_images(), *(folder.path for folder in root.below() if folder.scan_files)])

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
        files = self.indices[path.parent].matches(path.name)
        return files or ([path] if os.path.isdir(path) and Folder(path).scan_files else [])  # noqa: PTH112


def _is_image(file: Path) -> bool:
    return file.suffix.lower() in images.SUFFIXES


def _images_first(files: list[Path]) -> list[Path]:
    """An id that fits both an image and the scan that it was converted from means the image."""
    return (len(files) > 1 and list(filter(_is_image, files))) or files


def _loosely(name: str) -> str:
    """Drop what Windows and spreadsheets lose: the letter case, and the leading zeros of an id that is a number."""
    name = spelling.without_zero_decimals(spelling.tidy(name).casefold())
    return name.lstrip("0") if name.isdigit() else name


def _lies_in(file: Path, listed: str) -> bool:
    """Tell whether a file's folders end with those that a row names."""
    folders = [_loosely(name) for name in Path(listed).parent.parts]
    return not folders or [_loosely(name) for name in file.parent.parts[-len(folders) :]] == folders
