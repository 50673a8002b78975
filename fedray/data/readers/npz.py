"""NumPy archives, in MedMNIST's layout or a near one. Nothing is ever unpickled."""

import contextlib
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fedray.base.errors import InputError
from fedray.data import cache, spelling
from fedray.data.labels import as_text
from fedray.data.readers.arrays import Shape, channels_last
from fedray.data.readers.found import SPLIT_NAMES, Found, Images, Raw
from fedray.data.settings import Data
from fedray.data.split import opened

IN_MEMORY_BYTES = 256 * 2**20
_ROLES = {
    "images": "images",
    "x": "images",
    "labels": "labels",
    "y": "labels",
    "sites": "sites",
    "patients": "patients",
}


def read_own(path: Path, data: Data) -> Found:
    """Read a user's archive, which may name its classes itself."""
    return read(path, None, data.shape)


def read(path: Path, classes: Sequence[str] | None, shape: Shape | None = None) -> Found:
    with _opened(path) as archive:
        keys = _keys(archive, path)
        raws = {split: _raw(archive, path, split, roles, shape) for split, roles in keys.items()}
        raws = {split: raw for split, raw in raws.items() if len(raw.rows)}
        used = {key for roles in keys.values() for key in roles.values()}
        has_text_labels = any(raw.labels.dtype.kind in "US" for raw in raws.values())
        if classes is None and "classes" in _names(archive) and not has_text_labels:
            classes = as_text(_load(archive, "classes").ravel()).tolist()
            used.add("classes")
        unused = [name for name in _names(archive) if name not in used]
    notes = [
        f"These arrays are not used: {spelling.listed(unused, 30)}. Patients and sites are read from keys such as "
        "train_patients and train_sites."
    ]
    return Found(raws, classes, notes if unused else [])


def read_images(path: Path, shape: Shape) -> np.ndarray:
    """Give the test images, or the only ones, with or without labels."""
    with _opened(path) as archive:
        keys = _keys(archive, path)
        roles = keys.get("test", next(iter(keys.values())))
        return opened(_images(archive, roles["images"], path, shape))


def _raw(archive: zipfile.ZipFile, path: Path, split: str, keys: dict[str, str], shape: Shape | None) -> Raw:
    if "labels" not in keys:
        raise InputError(f"{path} has {keys['images']} but no labels for them. Add {split}_labels.")
    columns = {role: np.atleast_1d(_load(archive, key)) for role, key in keys.items() if role != "images"}
    array = _images(archive, keys["images"], path, shape)
    count = len(opened(array))
    for role, column in columns.items():
        if len(column) != count or (role != "labels" and column.size != count):
            raise InputError(f"{path}: {keys[role]} has {len(column)} rows of {column.shape[1:]} for {count} images.")
    images = Images(array, lambda row: f"{path}, {split} row {row}")
    return Raw(images, np.arange(count), columns["labels"], _flat(columns.get("sites")), _flat(columns.get("patients")))


def _flat(column: np.ndarray | None) -> np.ndarray | None:
    if column is None:
        return None
    return as_text(column).ravel() if column.dtype.kind == "S" else column.ravel()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            cache.check_room(str(path), sum(member.file_size for member in archive.infolist()))
            yield archive
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError, OSError) as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise InputError(f"{path} holds Python objects, which need pickle. Save plain arrays instead.") from None
        raise InputError(f"{path} is cut off or is not an .npz ({error}). Copy or download it again.") from None


def _names(archive: zipfile.ZipFile) -> list[str]:
    return [name.removesuffix(".npy") for name in archive.namelist()]


def _keys(archive: zipfile.ZipFile, path: Path) -> dict[str, dict[str, str]]:
    """Find each split's key for each role: `train_images`, `x_train` and plain `images` are all understood."""
    found: dict[str, dict[str, str]] = {}
    for name in _names(archive):
        words = name.lower().split("_")
        roles = [_ROLES[word] for word in words if word in _ROLES]
        splits = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES]
        if len(roles) == 1 and len(splits) == len(words) - 1 <= 1:
            keys = found.setdefault(splits[0] if splits else "train", {})
            if keys.setdefault(roles[0], name) != name:
                raise InputError(f"{path}: {name} and {keys[roles[0]]} mean the same. Keep one.")
    if not found or any("images" not in keys for keys in found.values()):
        names = spelling.listed(_names(archive))
        raise InputError(f"{path} holds {names}. It needs pairs such as train_images, train_labels.")
    return found


def _load(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    if archive.getinfo(f"{key}.npy").file_size > 4 * IN_MEMORY_BYTES:
        raise InputError(f"{archive.filename}: {key} is past the limit of 1 GiB for anything but images.")
    with archive.open(f"{key}.npy") as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def _images(archive: zipfile.ZipFile, key: str, path: Path, shape: Shape | None) -> np.ndarray | Path:
    """Load an array of images, or unpack a large one into the cache."""
    source = f"{path}: {key}"
    size = archive.getinfo(f"{key}.npy").file_size
    if size <= IN_MEMORY_BYTES:
        return np.ascontiguousarray(channels_last(_load(archive, key), source, shape))

    def unpack(target: Path) -> None:
        cache.check_room(source, 2 * size, target)
        raw = target.with_suffix(".raw")
        try:
            with archive.open(f"{key}.npy") as member, raw.open("wb") as file:
                shutil.copyfileobj(member, file, 2**22)
            images = channels_last(np.load(raw, mmap_mode="r"), source, shape)
            np.lib.format.open_memmap(target, "w+", images.dtype, images.shape)[:] = images
        finally:
            raw.unlink(missing_ok=True)

    return cache.cached(source if shape is None else f"{source} as {shape}", [path], unpack)
