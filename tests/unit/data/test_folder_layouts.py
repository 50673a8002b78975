"""Folders of classes, sites, patients and splits."""

from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, refusal
from image_files import NAMES, dataset, notes, refused, save, save_all, write_folders


def sizes(data):
    return [len(data.splits[name]) for name in ("train", "guide", "val", "test")]


@pytest.mark.parametrize(
    ("pattern", "layout"),
    [
        ("{site}/{name}/{split}{row}.png", "site/class"),
        ("{split}/{site}/{name}/{row}.png", "site/class"),
        ("{site}/{split}/{name}/{row}.png", "site/split/class"),
        ("wrapper/{site}/images/{name}/{split}{row}.png", "site/any/class"),
    ],
)
def test_sites_with_the_same_classes_are_asked_about_and_then_read(pattern, layout):
    write_folders(pattern=pattern)
    assert f"data.layout={layout}," in refused("scans")
    data = dataset("scans", layout=layout)
    assert data.classes == NAMES and set(data.train.sites) == {"A", "B"}
    assert sizes(data) == ([60, 12, 12, 24] if "{split}/" in pattern else [77, 4, 5, 22])


def test_classes_with_the_same_magnifications():
    write_folders(pattern="{name}/{site}/{split}{row}.png")
    assert refused("scans").endswith("data.layout=class.")
    assert dataset("scans", layout="class").classes == NAMES


def test_a_site_that_lacks_a_class_is_still_asked_about():
    save_all(["s/lyon/ill/0.png", "s/lyon/well/0.png", "s/lyon/cyst/0.png", "s/oslo/Well/0.png"])
    assert "data.layout=site/class" in refused("s")


def test_folders_of_patients():
    save_all([f"s/{'ab'[row // 30]}/p{row // 3}/{row}.png" for row in range(60)])
    assert "data.layout=class/patient" in notes(dataset("s"))
    for split in dataset("s", layout="class/patient").splits.values():
        assert set(np.unique(split.patients, return_counts=True)[1]) == {3}


@pytest.mark.parametrize(
    "pattern",
    [
        "xray/xray/{split}/{name}/{row}.png",
        "train_and_test/{split}/{name}/{row}.png",
        "seg_{split}/seg_{split}/{name}/{row}.png",
        "{name}/{split}/{row}.png",
    ],
)
def test_wrappers_and_splits_inside_classes_need_no_setting(pattern):
    write_folders(pattern=pattern)
    Path("scans/__MACOSX").mkdir()
    data = dataset("scans")
    assert data.classes == NAMES and sizes(data) == [60, 12, 12, 24]


def test_images_beside_masks_are_not_two_classes():
    save_all(["s/images/0.png", "s/masks/0.png"])
    assert "beside masks" in refusal({"data.name": "s", "task": "classification"})


def test_a_link_that_loops_or_leads_nowhere_is_named():
    save_all(["s/a/0.png", "s/b/0.png"])
    Path("s/a/lost.png").symlink_to("nowhere.png")
    assert "lost.png is a link to nothing" in refused("s")
    Path("s/a/lost.png").unlink()
    Path("s/a/again").symlink_to(".")
    assert "link that loops" in refused("s")


def test_folders_with_and_without_splits_and_with_strays():
    write_folders()
    for stray in (
        "scans/.DS_Store",
        "scans/train/Thumbs.db",
        "scans/train/bénin/._0.png",
        "scans/train/bénin/notes.txt",
    ):
        Path(stray).write_text("x")
    Path("scans/val").rename("scans/Validation")
    Path("scans/test/bénin").rename("scans/test/be\u0301nin")
    whole, cut = dataset("scans"), dataset("scans/train")
    assert whole.classes == cut.classes == NAMES
    assert [len(whole.splits[name]) for name in ("train", "guide", "val", "test")] == [60, 12, 12, 24]
    assert [len(cut.splits[name]) for name in ("train", "guide", "val", "test")] == [43, 2, 3, 12]


def test_the_fedvg_papers_folder_layouts():
    write_folders("covid", "{name}/images/{split}{row}.png")
    write_folders("covid", "{name}/masks/{split}{row}.png")
    Path("covid/README.md.txt").write_text("x")
    assert sum(map(len, dataset("covid").splits.values())) == 108

    images, labels = blobs(30)
    for row, (image, label) in enumerate(zip(images, labels)):
        for path in (f"train/n{label}/images/{row}.JPEG", f"val/images/val_{row}.JPEG", f"test/images/{row}.JPEG"):
            save(f"tiny/{path}", image)
    Path("tiny/train/n0/n0_boxes.txt").write_text("x")
    Path("tiny/val/val_annotations.txt").write_text(
        "".join(f"val_{r}.JPEG\tn{c}\t0\t0\t7\t7\n" for r, c in enumerate(labels))
    )
    tiny = dataset("tiny")
    assert tiny.classes == ("n0", "n1", "n2") and np.bincount(tiny.splits["val"].labels).tolist() == [5, 5, 5]


def test_split_folders_are_told_from_classes():
    write_folders("kaggle", "{split}_set/{name}/{row}.png")
    assert dataset("kaggle").classes == NAMES
    Path("kaggle/train_set/class 2").rename("kaggle/train_set/train")
    assert "train" in dataset("kaggle/train_set").classes
    Path("kaggle/validation").mkdir()
    assert "could both be the val split" in refused("kaggle")


@pytest.mark.parametrize("others", [["oslo"], ["oslo", "turin"]])
def test_a_site_with_an_extra_level_is_not_taken_for_a_class(others):
    sites = ["lyon/export", *others]
    save_all([f"s/{site}/{name}/{row}.png" for site in sites for name in ("ill", "well") for row in range(9)])
    assert "data.layout=" in refused("s")
    assert "is named as a class, but lies inside the class export" in refused("s", layout="site/class")


def test_a_site_whose_name_has_a_splits_word_is_a_site():
    sites = ("Oslo", "Val de Grâce")
    save_all([f"s/{site}/{name}/{row}.png" for site in sites for name in ("ill", "well") for row in range(9)])
    assert tuple(np.unique(dataset("s", layout="site/class").train.sites)) == sites


def test_a_table_beside_the_folders_is_pointed_to():
    save_all([f"s/images_{row % 2}/{row}.png" for row in range(36)])
    Path("s/labels.csv").write_text("path,label")
    assert "If a table there holds the labels" in notes(dataset("s"))
