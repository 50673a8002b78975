"""A folder's images and inner folders, in an order that is the same on every system."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from fedray.base.errors import InputError
from fedray.data import spelling
from fedray.data.readers.images import SUFFIXES

MAX_DEPTH = 20

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}


class Folder:
    """A folder that is listed once, when it is first looked into. Hidden and system files are left out."""

    def __init__(self, path: Path, depth: int = 0) -> None:
        self.path = path
        self.name = spelling.tidy(path.name)
        self.depth = depth

    @cached_property
    def _listing(self) -> list[os.DirEntry[str]]:
        if self.depth > MAX_DEPTH:
            raise InputError(f"{self.path} is past the limit of {MAX_DEPTH} levels. Look for a link that loops.")
        try:
            with os.scandir(self.path) as found:
                kept = [entry for entry in found if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_FILES]
        except OSError as error:
            raise InputError(f"Cannot list {self.path}: {error.strerror}.") from None
        return sorted(kept, key=lambda entry: spelling.natural(spelling.tidy(entry.name)))

    @cached_property
    def contents(self) -> list["Folder | Path"]:
        """The inner folders and the image files, in natural order."""
        contents: list[Folder | Path] = []
        for entry in self._listing:
            if entry.is_dir():
                contents.append(Folder(self.path / entry.name, self.depth + 1))
            elif _suffix(entry.name) in SUFFIXES:
                if not entry.is_file():
                    raise InputError(f"{entry.path} is a link to nothing. Mend or remove it.")
                contents.append(self.path / entry.name)
        return contents

    @cached_property
    def folders(self) -> list["Folder"]:
        return [entry for entry in self.contents if isinstance(entry, Folder)]

    @cached_property
    def images(self) -> list[Path]:
        return [entry for entry in self.contents if isinstance(entry, Path)]

    @cached_property
    def sample_folders(self) -> list["Folder"]:
        """The inner folders that hold samples. Where `images` lies beside `masks`, the masks are not samples."""
        if {"images", "masks"} <= {folder.name.lower() for folder in self.folders}:
            return [folder for folder in self.folders if folder.name.lower() != "masks"]
        return self.folders

    def all_images(self) -> Iterator[Path]:
        """Give every image below this folder."""
        sample_folders = set(self.sample_folders)
        for entry in self.contents:
            if isinstance(entry, Path):
                yield entry
            elif entry in sample_folders:
                yield from entry.all_images()

    def other_files(self) -> Counter[str]:
        """Count the files in this very folder that are not images, by suffix."""
        if len(self.contents) == len(self._listing):
            return Counter()
        suffixes = (_suffix(entry.name) for entry in self._listing if not entry.is_dir())
        return Counter(suffix or "other" for suffix in suffixes if suffix not in SUFFIXES)

    def below(self) -> Iterator["Folder"]:
        """Give every folder of samples below this one."""
        for folder in self.sample_folders:
            yield folder
            yield from folder.below()


def _suffix(name: str) -> str:
    _, dot, ending = name.rpartition(".")
    return dot and f".{ending.lower()}"
