"""Datasets from Python give what the same files give by path, and archives are checked."""

import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, save_blobs
from image_files import dataset, in_order, notes, refused, save_all, seen
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

CLASSES = ("cyst", "normal", "tumour")


def image_folder(root, classes=CLASSES, count=36, **options):
    save_all([f"{root}/{classes[row % len(classes)]}/{row}.png" for row in range(count)])
    return ImageFolder(root, **options)


def test_a_test_folder_that_lacks_a_class_keeps_its_labels():
    train = image_folder("train")
    test = image_folder("test", CLASSES[1:], 4)
    for given in (test, Subset(test, range(4)), ConcatDataset([test])):
        assert dataset({"train": train, "test": given}).splits["test"].labels.tolist() == [1, 1, 2, 2]
    assert dataset((train, test), labels="numbers").splits["test"].labels.tolist() == [0, 0, 1, 1]
    mended = ImageFolder("test", target_transform=lambda number: number + 1)
    assert dataset({"train": train, "test": mended}).splits["test"].labels.tolist() == [1, 1, 2, 2]
    assert "'rare', which the training split lacks" in refused((train, image_folder("other", ("cyst", "rare"), 2)))


def test_parts_and_joins_keep_their_class_names():
    whole = image_folder("lyon", count=60)
    assert dataset(Subset(whole, range(20, 60))).classes == CLASSES[1:]
    joined = dataset(ConcatDataset([image_folder("oslo", CLASSES[2:], 5), whole]))
    assert joined.classes == CLASSES and np.bincount(in_order(joined)[1]).tolist() == [20, 20, 25]


def test_shape_and_mode_follow_all_items_and_not_the_first():
    grey, labels = blobs(40, (6, 6))
    colour = blobs(40, (10, 12, 3))[0]
    pictures = [*grey[:18], *colour[18:]]
    pictures[30] = grey[30].astype(np.uint16) * 257
    save_all([f"s/{row // 20}/{row}.png" for row in range(40)], pictures)
    items = dataset([(Image.fromarray(picture), row // 20) for row, picture in enumerate(pictures)])
    assert items.train.shape == (12, 12, 3) and items.fingerprint == dataset("s").fingerprint
    assert dataset((list(zip(grey, labels)), list(zip(colour, labels)))).train.shape == (6, 6, 3)


def test_dictionary_items_with_their_own_keys_and_names():
    class Scans(list):
        features = {"dx": SimpleNamespace(names=["well", "ill", "cyst"])}

    images, labels = blobs(36)
    scans = Scans({"scan": x, "dx": y, "site": "AB"[y % 2], "age": 3} for x, y in zip(images, labels))
    assert "it has scan, dx, site, age" in refused(scans)
    data = dataset(scans, columns={"path": "scan", "label": "dx"})
    assert data.classes == ("well", "ill", "cyst") and np.array_equal(in_order(data)[1], labels)
    assert set(data.train.sites) == {"A", "B"} and "not used: age" in notes(data)


def test_a_transforms_statistics_are_recorded_and_not_applied_again():
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5, 0.4, 0.3], [1, 2, 4])])
    folder = image_folder("s", transform=transform)
    data = dataset(Subset(folder, range(36)))
    assert data.normalised and data.about()["normalisation"] == {"mean": (0.5, 0.4, 0.3), "std": (1, 2, 4)}
    np.testing.assert_allclose(seen(data.train)[0], folder[data.train.rows[0]][0].movedim(0, -1), atol=1e-6)


def test_bad_archives_are_named(monkeypatch):
    images, labels = blobs(30)
    Path("cut.npz").write_bytes(save_blobs().read_bytes()[:-300])
    np.savez("pickled.npz", images=images, labels=labels.astype(object))
    np.savez("short.npz", images=images, labels=labels[1:])
    np.savez("nan.npz", images=np.where(np.arange(30)[:, None, None] == 4, np.nan, images), labels=labels)
    np.savez("keys.npz", pictures=images)
    with zipfile.ZipFile("boastful.npz", "w") as archive:
        for name in ("images", "labels"):
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(
                    member, {"descr": "|u1", "fortran_order": False, "shape": (10**13, 8, 8)}
                )
    causes = {
        "cut": "cut off",
        "pickled": "pickle",
        "short": "29 rows",
        "nan": "row 4",
        "keys": "pictures",
        "boastful": "cut off",
    }
    for name, cause in causes.items():
        message = refused(f"{name}.npz")
        assert f"{name}.npz" in message and cause in message
    monkeypatch.setattr("fedray.data.cache.MAX_UNPACKED_BYTES", 100)
    assert "limit" in refused("blobs.npz")


@pytest.mark.parametrize("seed", range(8))
def test_one_data_set_is_the_same_as_a_folder_a_table_an_archive_and_a_dataset(seed):
    rng = np.random.default_rng(seed)
    shape = (*rng.integers(5, 12, 2), 3) if seed % 4 == 0 else tuple(rng.integers(5, 12, 2))
    images, numbers = blobs(int(rng.integers(40, 60)), shape, seed=seed)
    images = [images, images.astype(np.uint16) * 16, (images / 255).astype(np.float32), images][seed % 4]
    names = np.array(["Cyst", "class 10", "class 9"])[np.sort(numbers)]
    order = np.argsort([["Cyst", "class 9", "class 10"].index(name) for name in names], kind="stable")
    images, names = images[order], names[order]
    paths = [f"s/{name}/{row}.tif" for row, name in enumerate(names)]
    save_all(paths, images)
    Path("t.csv").write_text("path,label\n" + "".join(f"{path},{name}\n" for path, name in zip(paths, names)))
    np.savez("a.npz", images=images, labels=names)
    pictures = [(Image.fromarray(image), str(name)) for image, name in zip(images, names)]
    pd.read_csv("t.csv").to_excel("t.xlsx", index=False)
    dictionaries = [{"image": image, "label": name} for image, name in zip(images, names)]
    sources = ("s", "t.csv", "t.xlsx", "a.npz", pictures, dictionaries, (images, pd.Series(names)))
    first, *others = map(dataset, sources)
    for other in others:
        assert (other.classes, other.scale) == (first.classes, first.scale)
        for name, split in first.splits.items():
            assert np.array_equal(seen(other.splits[name]), seen(split))
            assert np.array_equal(other.splits[name].labels, split.labels)


class Wrapper(Dataset):
    def __init__(self, inner, relabel=int):
        self.inner = inner
        self.relabel = relabel

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, row):
        image, label = self.inner[row]
        return image, self.relabel(label), "a remark"


def test_a_wrapper_keeps_the_class_names_unless_it_changes_the_labels():
    train = image_folder("train")
    test = image_folder("test", CLASSES[1:], 4)
    data = dataset((Wrapper(Subset(train, range(36))), Wrapper(test)))
    assert data.classes == CLASSES and data.splits["test"].labels.tolist() == [1, 1, 2, 2]
    assert "test split has no image of these classes: cyst" in notes(data) and "not used: item[2]" in notes(data)
    assert dataset(Wrapper(train, lambda label: min(label, 1))).classes == ("0", "1")


def test_medmnists_datasets_name_their_classes():
    class Scans(list):
        info = {"label": {"0": "well", "1": "ill", "2": "cyst"}}

    images, labels = blobs(36)
    assert dataset(Scans(zip(images, labels[:, None]))).classes == ("well", "ill", "cyst")


def test_a_transform_that_differs_in_test_or_in_predict_is_named():
    def folder(mean):
        steps = [
            transforms.ToTensor(),
            transforms.CenterCrop(6),
            transforms.RandomCrop(6),
            transforms.Normalize(mean, 0.25),
        ]
        return image_folder("s", transform=transforms.Compose(steps))

    data = dataset((folder(0.5), folder(0.501)))
    assert data.scale.normalisation.mean == (0.5,) and "cannot repeat CenterCrop on" in notes(data)
    assert "test images are normalised with mean (0.4,)" in refused((folder(0.5), folder(0.4)))
