"""NumPy archives, in MedMNIST's layout or a near one. Nothing is ever unpickled."""

import contextlib
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fedray.base.errors import InputError
from fedray.data import cache
from fedray.data.dataset import Source
from fedray.data.readers.assembly import SPLIT_NAMES, Raw, assemble

IN_MEMORY_BYTES = 256 * 2**20
_ROLES = {
    "images": "images",
    "x": "images",
    "labels": "labels",
    "y": "labels",
    "sites": "sites",
    "patients": "patients",
}


def read(path: Path, classes: Sequence[str] | None = None) -> Source:
    with _opened(path) as archive:
        raws = {}
        for split, keys in _keys(archive, path).items():
            if "labels" not in keys:
                raise InputError(f"{path} has {keys['images']} but no labels for them. Add {split}_labels.")
            columns = {role: np.atleast_1d(_load(archive, key)) for role, key in keys.items() if role != "images"}
            array, count = _images(archive, keys["images"], path)
            if wrong := [role for role, column in columns.items() if len(column) != count]:
                raise InputError(f"{path}: {keys[wrong[0]]} has {len(columns[wrong[0]])} rows for {count} images.")
            if count:
                raws[split] = Raw(array, where=f"{_escaped(path)}, {split} row {{}}".format, **columns)
        if classes is None and "classes.npy" in archive.namelist():
            classes = _load(archive, "classes").astype(str).tolist()
    return assemble(str(path), raws, classes)


def read_images(path: Path) -> np.ndarray | Path:
    """The test images, or the only ones, with or without labels."""
    with _opened(path) as archive:
        keys = _keys(archive, path)
        return _images(archive, keys.get("test", next(iter(keys.values())))["images"], path)[0]


def channels_last(images: np.ndarray, source: str) -> np.ndarray:
    """Images × (depth ×) height × width × channels. An axis of four entries or fewer is taken for the channels."""
    if not 3 <= images.ndim <= 5 or images.dtype.kind not in "biuf" or 0 in images.shape[1:]:
        raise InputError(
            f"{source} must be numbers, N × height × width (× channels), not {images.dtype} {images.shape}."
        )
    if images.ndim > 3 and images.shape[-1] <= 4:
        return images
    if images.ndim == 5 or (images.ndim == 4 and images.shape[1] <= 4):
        return np.moveaxis(images, 1, -1)
    return images[..., None]


def _escaped(path: Path) -> str:
    return str(path).replace("{", "{{").replace("}", "}}")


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


def _keys(archive: zipfile.ZipFile, path: Path) -> dict[str, dict[str, str]]:
    """For each split, the key of each role: `train_images`, `x_train` and plain `images` are all understood."""
    found: dict[str, dict[str, str]] = {}
    names = [name.removesuffix(".npy") for name in archive.namelist()]
    for name in names:
        words = name.lower().split("_")
        roles = [_ROLES[word] for word in words if word in _ROLES]
        splits = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES]
        if len(roles) == 1 and len(splits) == len(words) - 1 <= 1:
            keys = found.setdefault(splits[0] if splits else "train", {})
            if keys.setdefault(roles[0], name) != name:
                raise InputError(f"{path}: {name} and {keys[roles[0]]} mean the same. Keep one.")
    if not found or any("images" not in keys for keys in found.values()):
        raise InputError(f"{path} holds {', '.join(names[:12])}. It needs pairs such as train_images, train_labels.")
    return found


def _load(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    if archive.getinfo(f"{key}.npy").file_size > 4 * IN_MEMORY_BYTES:
        raise InputError(f"{archive.filename}: {key} is past the limit of 1 GiB for anything but images.")
    with archive.open(f"{key}.npy") as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def _images(archive: zipfile.ZipFile, key: str, path: Path) -> tuple[np.ndarray | Path, int]:
    source, size = f"{path}: {key}", archive.getinfo(f"{key}.npy").file_size
    if size <= IN_MEMORY_BYTES:
        images = np.ascontiguousarray(channels_last(_load(archive, key), source))
        return images, len(images)

    def unpack(target: Path) -> None:
        cache.check_room(source, 2 * size, target)
        raw = target.with_suffix(".raw")
        try:
            with archive.open(f"{key}.npy") as member, raw.open("wb") as file:
                shutil.copyfileobj(member, file, 2**22)
            images = channels_last(np.load(raw, mmap_mode="r"), source)
            np.lib.format.open_memmap(target, "w+", images.dtype, images.shape)[:] = images
        finally:
            raw.unlink(missing_ok=True)

    array = cache.cached(source, [path], unpack)
    return array, len(np.load(array, mmap_mode="r"))
