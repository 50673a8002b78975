"""A folder's images and inner folders, in an order that is the same on every system."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from fedray.base.errors import InputError
from fedray.data import spelling
from fedray.data.readers import scans, series
from fedray.data.readers.images import SUFFIXES

MAX_DEPTH = 20
ALL_SUFFIXES = ", ".join([*sorted(SUFFIXES), *scans.SUFFIXES])

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}


class Folder:
    """A folder that is listed once, when it is first looked into. Hidden and system files are left out."""

    def __init__(self, path: Path, depth: int = 0, *, with_scans: bool = True) -> None:
        self.path = path
        self.name = spelling.tidy(path.name)
        self.depth = depth
        self.with_scans = with_scans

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
    def _scan_names(self) -> set[str]:
        others = (entry for entry in self._listing if _suffix(entry.name) not in SUFFIXES and not entry.is_dir())
        return {entry.name for entry in others if scans.is_scan_file(Path(entry.path))} if self.with_scans else set()

    @cached_property
    def converted_scans(self) -> set[str]:
        """These scans lie beside an image file of the same name, which is used in their place."""
        if not self._scan_names:
            return set()
        stems = {entry.name.rpartition(".")[0] for entry in self._listing if _suffix(entry.name) in SUFFIXES}
        return {name for name in self._scan_names if scans.stem(self.path / name) in stems}

    @cached_property
    def scan_files(self) -> set[str]:
        """These are the names of the scans that are used in this very folder."""
        return self._scan_names - self.converted_scans

    @cached_property
    def holds_slices(self) -> bool:
        return len(self.scan_files) > 1 and series.holds_slices(self.path)

    @cached_property
    def contents(self) -> list["Folder | Path"]:
        """The inner folders and the files of images and scans, in natural order."""
        contents: list[Folder | Path] = []
        for entry in self._listing:
            if entry.is_dir():
                contents.append(Folder(self.path / entry.name, self.depth + 1, with_scans=self.with_scans))
            elif _suffix(entry.name) in SUFFIXES or entry.name in self.scan_files:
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

    def all_images(self, volumes: bool = False) -> Iterator[Path]:
        """Give every image below this folder. With `volumes`, an inner folder of DICOM slices stands for them all."""
        sample_folders = set(self.sample_folders)
        for entry in self.contents:
            if isinstance(entry, Path):
                yield entry
            elif entry in sample_folders:
                yield from entry.all_volumes() if volumes else entry.all_images()

    def all_volumes(self) -> Iterator[Path]:
        """Do as `all_images` does with `volumes`, but let this folder, too, stand for its slices."""
        if not self.holds_slices:
            return self.all_images(volumes=True)
        slices = set(series.files_in(self.path))
        return iter([self.path, *(path for path in self.all_images(volumes=True) if path not in slices)])

    def other_files(self) -> Counter[str]:
        """Count the files in this very folder that are not images, by suffix."""
        if len(self.contents) == len(self._listing):
            return Counter()
        others = (entry for entry in self._listing if not entry.is_dir() and entry.name not in self._scan_names)
        suffixes = (_suffix(entry.name) for entry in others)
        return Counter(suffix or "other" for suffix in suffixes if suffix not in SUFFIXES)

    def below(self) -> Iterator["Folder"]:
        """Give every folder of samples below this one."""
        for folder in self.sample_folders:
            yield folder
            yield from folder.below()


def _suffix(name: str) -> str:
    _, dot, ending = name.rpartition(".")
    return dot and f".{ending.lower()}"
