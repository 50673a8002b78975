"""Small data sets on disk, and loading them with no training."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blobs, save_blobs
from PIL import Image

import fedray
from fedray.data.readers import sources
from fedray.settings import loading

NAMES = ("bénin", "class 2", "class 10")
_archives = itertools.count()


def dataset(source, **keys):
    """Load a path, or anything that `data=` takes."""

    def given():
        return source

    name = source if isinstance(source, str | Path) else given
    return sources.load(loading.load({"data": {"name": name, **keys}}).data)


def refused(source, **keys):
    with pytest.raises(fedray.InputError) as caught:
        dataset(source, **keys)
    return str(caught.value)


def seen(split):
    """A split's images as a model gets them, with their channels last."""
    return split.scaled(torch.from_numpy(split.pixels[split.rows].astype(np.float32))).numpy()


def in_order(data):
    """The images and labels of a source with no splits of its own, in the order of its image store."""
    splits = data.splits.values()
    order = np.argsort(np.concatenate([split.rows for split in splits]))
    return np.concatenate(list(map(seen, splits)))[order], np.concatenate([split.labels for split in splits])[order]


def notes(data):
    return "\n".join(data.notes)


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def save_all(paths, images=None):
    for path, image in zip(paths, blobs(len(paths))[0] if images is None else images):
        save(path, image)


def archive(**arrays):
    path = f"archive{next(_archives)}.npz"
    np.savez(path, **arrays)
    return path


def write_folders(root="scans", pattern="{split}/{name}/{row}.png"):
    """Write the images of `save_blobs` as files, and give a table of them."""
    arrays = np.load(save_blobs())
    rows = []
    for split in ("train", "val", "test"):
        for row, (image, [label]) in enumerate(zip(arrays[f"{split}_images"], arrays[f"{split}_labels"])):
            site = "AB"[row % 2]
            path = pattern.format(split=split, name=NAMES[label], row=row, site=site)
            save(Path(root, path), image)
            rows.append({"path": path, "label": NAMES[label], "site": site, "split": split})
    return pd.DataFrame(rows)
