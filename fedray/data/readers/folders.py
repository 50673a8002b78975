"""Images on disk, labelled by the folders that they lie in."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fedray.base.errors import InputError
from fedray.base.files import read_text
from fedray.data import spelling
from fedray.data.readers import layouts, samples, tables
from fedray.data.readers.found import Found
from fedray.data.readers.samples import Sample
from fedray.data.readers.tree import ALL_SUFFIXES, Folder
from fedray.data.settings import Data

_ANNOTATIONS = "val_annotations.txt"
_MAX_ANNOTATION_BYTES = 2**26


def read(root: Path, data: Data) -> Found:
    folder = Folder(root, with_scans=not data.legacy)
    walk = _Walk(volumes=not data.shape or len(data.shape) == 4)
    layout = data.layout or ("class" if data.legacy else None)
    walk.visit(folder, layouts.levels_of(folder, layout), {})
    if layout is None or "site" in layout:
        _check_inner_names(walk)
    notes = [*walk.notes, *_skipped_files(walk.skipped), *_about_scans(walk)]
    if walk.unnamed_folders and layout is None:
        notes.append(
            f"The names of the folders inside the classes, such as {walk.unnamed_folders[0].path}, are not used. If "
            "they are patients, set data.layout=class/patient to keep each patient in one split; if they are the "
            "classes, set data.layout=site/class."
        )
    return samples.decode(root, walk.samples, data, notes)


def _check_inner_names(walk: "_Walk") -> None:
    """Refuse a class's folder that holds folders named as other classes, as when one site has an extra level."""
    classes = {spelling.plain_form(name) for name in walk.classes}
    for inner in walk.unnamed_folders:
        if spelling.plain_form(inner.name) in classes - {spelling.plain_form(inner.path.parent.name)}:
            raise InputError(
                f"{inner.path} is named as a class, but lies inside the class {inner.path.parent.name}. Put all class "
                "folders at one depth, or list the images in a table."
            )


def _skipped_files(skipped: Counter[str]) -> list[str]:
    notes = [f"{count:,} {suffix} files are not images, and are not used." for suffix, count in skipped.items()]
    if skipped.keys() & (tables.FORMATS.keys() - {".txt"}):
        notes.append("The classes are the folders' names. If a table there holds the labels, set data to that table.")
    return notes


def _about_scans(walk: "_Walk") -> Iterator[str]:
    if walk.converted_scans:
        yield f"{walk.converted_scans:,} scans are not used, since an image of the same name lies beside each."
    if walk.series:
        yield (
            f"Each of the {len(walk.series):,} folders of DICOM slices, such as {walk.series[0]}, is one example: a "
            "volume. To make each slice an example, give an image's shape, as in data.shape=[128,128,1]."
        )


class _Walk:
    """Goes down a tree of folders level by level, and collects its samples."""

    def __init__(self, volumes: bool) -> None:
        self.volumes = volumes
        """Whether a folder of DICOM slices inside a class is one example."""
        self.series: list[Path] = []
        self.converted_scans = 0
        self.samples: list[Sample] = []
        self.notes: list[str] = []
        self.skipped: Counter[str] = Counter()
        self.classes: set[str] = set()
        self.unnamed_folders: list[Folder] = []

    def visit(self, folder: Folder, levels: list[str], names: dict[str, str]) -> None:
        """Collect below a folder, given the levels that are left and the names that the levels above it gave."""
        self.skipped += folder.other_files()
        if not levels:
            self._collect(folder, names)
        elif levels[0] == "split":
            self._visit_splits(folder, levels[1:], names)
        elif (folder.path / _ANNOTATIONS).is_file():
            self.samples += _annotated(folder.path, names.get("split", "train"))
        elif "class" in levels and names.get("split") == "test" and _is_unlabelled(folder):
            self.notes.append(f"{folder.path} has no class folders, so it is not used.")
        else:
            role = "class" if levels[0] == "any" else levels[0]
            if not folder.folders:
                raise InputError(
                    f"{folder.path} must hold a folder for each {role}. Check data.layout, or list loose images in a "
                    "table."
                )
            if folder.images:
                raise InputError(f"{folder.images[0]} lies beside the {role} folders, so it has no {role}. Move it.")
            for inner in folder.sample_folders if levels[0] == "any" else folder.folders:
                self.visit(inner, levels[1:], {**names, levels[0]: inner.name})

    def _visit_splits(self, folder: Folder, levels: list[str], names: dict[str, str]) -> None:
        splits = layouts.required_split_folders(folder)
        for other in folder.folders:
            if other not in splits.values():
                self.notes.append(f"{other.path} is not named as a split, so it is not used.")
        if folder.images:
            self.notes.append(
                f"{len(folder.images):,} images lie beside the splits in {folder.path}, and are not used."
            )
        for split, inner in splits.items():
            self.visit(inner, levels, {**names, "split": split})

    def _collect(self, folder: Folder, names: dict[str, str]) -> None:
        split = names.get("split", "train")
        site = names.get("site")
        patient = names.get("patient")
        if site and patient:  # Two sites may number their patients alike.
            patient = f"{site}/{patient}"
        is_patients_folder = list(names)[-1] == "patient"
        paths = list(folder.all_volumes() if self.volumes and is_patients_folder else folder.all_images(self.volumes))
        found = [Sample(path, names["class"], split, str(path), site, patient) for path in paths]
        if not found and split == "train" and not (site or patient):
            raise InputError(f"{folder.path} holds no images ({ALL_SUFFIXES}). Remove it.")
        self.samples += found
        self.classes.add(names["class"])
        for inner in folder.below():
            self.skipped += inner.other_files()
        with_scans = [inner for inner in (folder, *folder.below()) if inner.scan_files or inner.converted_scans]
        self.converted_scans += sum(len(inner.converted_scans) for inner in with_scans)
        series = {inner.path for inner in with_scans}.intersection(paths) if with_scans else set()
        self.series += sorted(series)
        unnamed = (inner for inner in folder.sample_folders if inner.name.lower() != "images")
        self.unnamed_folders += [inner for inner in unnamed if inner.path not in series]


def _is_unlabelled(folder: Folder) -> bool:
    return [inner.name for inner in folder.folders] in ([], ["images"])


def _annotated(folder: Path, split: str) -> list[Sample]:
    """Read Tiny-ImageNet's validation folder, whose list has a file name and a class on each line."""
    found = []
    path = folder / _ANNOTATIONS
    for number, line in enumerate(read_text(path, _MAX_ANNOTATION_BYTES).splitlines(), 1):
        words = line.split()
        if not words:
            continue
        where = f"{path}, line {number}"
        image = folder / "images" / words[0]
        if len(words) < 2 or not image.is_file():
            raise InputError(f"{where}: it must name a file in {image.parent}, and then a class.")
        found.append(Sample(image, words[1], split, where))
    return found
