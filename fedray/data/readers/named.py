"""Data sets that have a name: scikit-learn's digits, MedMNIST, and torchvision's."""

import ast
import functools
import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np

from fedray.base.errors import InputError
from fedray.data.readers import npz
from fedray.data.readers.arrays import channels_last
from fedray.data.readers.found import Found, Images, Raw

TORCHVISION = {
    "mnist": "MNIST",
    "fashionmnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "stl10": "STL10",
}


def _package_file(package: str, *path: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin, f"{package} is not installed"
    return Path(spec.origin).parent.joinpath(*path)


@functools.cache
def medmnist_info() -> dict[str, dict[str, Any]]:
    """Read `medmnist.INFO` as a literal, since importing the package would load torch and write to the home folder."""
    module = ast.parse(_package_file("medmnist", "info.py").read_bytes())
    assigned = {ast.unparse(node.targets[0]): node.value for node in module.body if isinstance(node, ast.Assign)}
    return ast.literal_eval(assigned["INFO"])


def names() -> list[str]:
    return ["digits", *medmnist_info(), *TORCHVISION]


def is_named(name: str) -> bool:
    return name.lower() in names()


def folder(root: str | None) -> Path:
    return Path(root or os.environ.get("FEDRAY_DATA") or "~/.medmnist").expanduser().resolve()


def read(name: str, root: str | None, size: int | None) -> Found:
    if name == "digits":
        return _digits()
    return _torchvision(name, folder(root)) if name in TORCHVISION else _medmnist(name, folder(root), size or 28)


def _digits() -> Found:
    # The file is read directly, since importing scikit-learn takes longer than the default run's training.
    table = np.loadtxt(_package_file("sklearn", "datasets", "data", "digits.csv.gz"), delimiter=",")
    images = np.rint(table[:, :64] * (255 / 16)).astype(np.uint8).reshape(-1, 8, 8, 1)
    return Found({"train": _raw("digits,", images, table[:, 64])})


def _raw(name: str, images: np.ndarray, labels: np.ndarray) -> Raw:
    return Raw(Images(images, lambda row: f"{name} row {row}"), np.arange(len(labels)), labels)


def _medmnist(name: str, folder: Path, size: int) -> Found:
    from fedray.data.download import download

    info = medmnist_info()[name]
    suffix = "" if size == 28 else f"_{size}"
    if f"url{suffix}" not in info:
        sizes = ", ".join(key.removeprefix("url").lstrip("_") or "28" for key in info if key.startswith("url"))
        raise InputError(f"data.size: {name} comes in {sizes}. Choose one; model.input_size resizes to any other.")
    path = folder / f"{name}{suffix}.npz"
    if not path.exists():
        download(info[f"url{suffix}"], info[f"MD5{suffix}"], path)
    return npz.read(path, list(info["label"].values()))


def _torchvision(name: str, folder: Path) -> Found:
    import torchvision

    raws = {}
    loader = getattr(torchvision.datasets, TORCHVISION[name])
    for split in ("train", "test"):
        which = {"split": split} if name == "stl10" else {"train": split == "train"}
        try:
            found = loader(str(folder), download=True, **which)
        except (OSError, RuntimeError, AssertionError) as error:
            raise InputError(
                f"Could not get {name} ({' '.join(str(error).split())[:200]}). Put torchvision's files for it in "
                f"{folder}, or point data.root or FEDRAY_DATA at a folder that has them."
            ) from None
        images = np.ascontiguousarray(channels_last(np.asarray(found.data), name))
        labels = np.asarray(found.labels if name == "stl10" else found.targets)
        raws[split] = _raw(f"{name}, {split}", images, labels)
    return Found(raws, None if name == "mnist" else found.classes)
