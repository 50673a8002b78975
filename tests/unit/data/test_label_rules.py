"""One rule for labels, whichever source they come from."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs
from image_files import archive, dataset, in_order, notes, refused, save_all

IMAGES = blobs(36)[0]


def as_folder(labels):
    save_all([f"scans/{label}/{row}.png" for row, label in enumerate(labels)], IMAGES)
    return "scans"


def as_table(labels):
    paths = [f"{row}.png" for row in range(len(labels))]
    save_all(paths, IMAGES)
    pd.DataFrame({"path": paths, "label": labels}).to_csv("labels.csv", index=False)
    return "labels.csv"


def as_archive(labels):
    return archive(images=IMAGES, labels=labels)


def as_pandas(labels):
    return IMAGES, pd.Series(labels)


def as_items(labels):
    return [{"image": image, "label": label} for image, label in zip(IMAGES, labels)]


every_source = pytest.mark.parametrize("form", [as_folder, as_table, as_archive, as_pandas, as_items])


def class_counts(data):
    labels = in_order(data)[1]
    counts = labels.sum(axis=0) if data.multi_label else np.bincount(labels)
    return dict(zip(data.classes, counts.tolist()))


@every_source
def test_spellings_of_one_label_are_one_class(form):
    source = form(["No Finding", "No Finding", "no_finding", "1", "1", "01"] * 6)
    data = dataset(source)
    assert class_counts(data) == {"1": 18, "No Finding": 18}
    assert "'01' as '1'" in notes(data)
    assert dataset(source, labels="verbatim").classes == ("01", "1", "No Finding", "no_finding")


@every_source
@pytest.mark.parametrize("marker", ["NA", "-1"])
def test_a_missing_label_is_refused_or_left_out(form, marker):
    source = form(["0", "1", "1", marker] * 9)
    message = refused(source)
    assert repr(marker) in message and "data.skip_unlabelled" in message and "data.labels=verbatim" in message
    assert class_counts(dataset(source, skip_unlabelled=True)) == {"0": 9, "1": 18}
    assert dataset(source, labels="verbatim").classes == ("0", "1", marker)


@pytest.mark.parametrize("marker", ["#N/A", "nan", "NULL", "", "?", "-99", "999", "None", None, np.nan, pd.NA, -1])
def test_other_ways_to_write_a_missing_label(marker):
    labels = pd.Series([0, 1, marker] * 12, dtype=object)
    assert class_counts(dataset((IMAGES, labels), skip_unlabelled=True)) == {"0": 12, "1": 12}


@pytest.mark.parametrize(
    "classes",
    [
        ("1", "-1"),
        ("mild", "none"),
        ("+", "-"),
        ("1.1", "1.10"),
        ("3+4", "4+3"),
        ("ER", "ER-"),
        ("0", "255"),
        ("+", "++", "-"),
        ("stage 1", "stage -1"),
        ("a, b", "c"),
    ],
)
def test_real_classes_that_look_missing_or_alike_stay(classes):
    assert dataset(as_pandas(classes * (36 // len(classes)))).classes == classes


@pytest.mark.parametrize(
    ("usual", "other"),
    [("ill", "Ill."), ("ill", "ill\u200b"), ("1200", "1,200"), ("no", "NO"), ("1", "+1"), ("no cyst", "NoCyst")],
)
def test_stray_marks_make_no_new_class(usual, other):
    assert class_counts(dataset(as_pandas([usual, usual, other, "well"] * 9))) == {usual: 27, "well": 9}


def test_a_mistyped_label_is_named():
    assert "check their spelling: 'wel'." in notes(dataset(as_table(["ill", "well"] * 17 + ["ill", "wel"])))


def test_letters_that_differ_by_case_are_asked_about():
    assert "data.labels=verbatim" in refused(as_pandas(["AA", "Aa", "b"] * 12))


@every_source
def test_bars_list_several_findings(form):
    source = form(["Mass|Effusion", "Effusion", "No Finding", "Effusion|Mass"] * 9)
    data = dataset(source)
    assert data.multi_label and class_counts(data) == {"Effusion": 27, "Mass": 18}
    assert data.summary("")["Task"].startswith("multi-label")
    assert len(dataset(source, labels="single").classes) == 4


@pytest.mark.parametrize("both", ["a;b", "a, b", "a+b", "a b", "['a', 'b']"])
def test_other_lists_are_asked_about(both):
    source = as_pandas(["a", "b", both] * 12)
    assert "data.labels=multi" in refused(source)
    assert in_order(dataset(source, labels="multi"))[1][:3].tolist() == [[1, 0], [0, 1], [1, 1]]
    assert len(dataset(source, labels="single").classes) == 3


def test_python_lists_are_several_findings():
    assert class_counts(dataset(as_items([["a"], ["a", "b"], ["b"]] * 12))) == {"a": 24, "b": 24}


def test_one_odd_row_does_not_change_a_one_hot_task():
    marks = np.eye(3)[np.arange(36) % 3]
    marks[5] = 0
    assert "item 5 is marked for no class" in refused((IMAGES, marks))
    assert class_counts(dataset((IMAGES, marks), skip_unlabelled=True)) == {"0": 12, "1": 12, "2": 11}
    assert dataset((IMAGES, marks), labels="multi").multi_label
    marks[5] = 1
    assert "item 5 is marked for 3 classes" in refused((IMAGES, marks))
    marks[6:12] = 1
    assert dataset((IMAGES, marks)).multi_label


def test_a_dataframes_columns_name_the_classes():
    marks = pd.get_dummies(pd.Series(["mel", "nv", "nv"] * 12))
    assert class_counts(dataset((IMAGES, marks))) == {"mel": 12, "nv": 24}
    assert dataset(((IMAGES, marks), (IMAGES[:3], marks[["nv", "mel"]][:3]))).splits["test"].labels.tolist() == [
        0,
        1,
        1,
    ]


@pytest.mark.parametrize("marker", ["-", "-1"])
def test_a_dash_or_a_negative_number_among_names_is_missing(marker):
    source = as_pandas(["ill", "well", marker] * 12)
    assert class_counts(dataset(source, skip_unlabelled=True)) == {"ill": 12, "well": 12}


def test_labels_in_bytes_and_images_in_a_list():
    names = ["bénin".encode(), b"cyst"] * 18
    for source in (as_archive(names), as_items(names), (list(IMAGES), names)):
        assert class_counts(dataset(source)) == {"bénin": 18, "cyst": 18}


def test_identical_images_and_shared_patients_are_counted_and_named():
    test = blobs(6, seed=1)[0]
    test[4] = IMAGES[7]
    path = archive(
        **{"train_images": IMAGES, "train_labels": np.arange(36) % 2, "train_patients": np.arange(36)},
        **{"val_images": blobs(6, seed=2)[0], "val_labels": np.arange(6) % 2},
        **{"test_images": test, "test_labels": np.arange(6) % 2, "test_patients": ["0007", *"abcde"]},
        subject_ids=np.arange(36),
    )
    unused, images, patients = dataset(path).notes
    assert "not used: subject_ids" in unused
    assert images.startswith("1 of 6 test images") and f"test row 4 is {Path(path).absolute()}, train row 7" in images
    assert patients.startswith("1 of 6 test patients") and patients.endswith("0007.")


def test_spellings_of_a_patient_stay_on_one_side_of_a_cut():
    patients = [f"{row // 2:0{1 + 3 * (row % 2)}}" for row in range(80)]
    data = dataset(archive(images=blobs(80)[0], labels=np.arange(80) // 40, patients=patients))
    for split in data.splits.values():
        assert set(np.unique(split.rows // 2, return_counts=True)[1]) == {2}


@pytest.mark.parametrize("marker", ["NA", np.nan])
def test_images_with_no_patient_are_not_one_patient(marker):
    data = dataset(archive(images=blobs(80)[0], labels=np.arange(80) % 2, patients=[*range(20), *[marker] * 60]))
    assert len(data.splits["test"]) == 16


def test_the_summary_says_what_was_understood():
    given = {"labels": ["ill", "well", "well"] * 12, "sites": ["Oslo", "Oslo", "oslo", "Lyon"] * 9, "images": IMAGES}
    path = archive(**{f"{split}_{key}": value for key, value in given.items() for split in ("train", "val", "test")})
    assert dataset(path).summary("scans") == {
        "Data": "scans: 36 train, 18 guide, 18 val, 36 test",
        "Task": "classification: one of 2 classes an image",
        "Classes": "ill (12), well (24) in train",
        "Sites": "Lyon (9), Oslo (27) in train",
        "Shape": "images of 8 × 8, grey",
        "Scale": "uint8 pixels: 0 is black and 255 is white",
    }


@pytest.mark.parametrize("labels", [("a;b", "b;c"), ("a, b", "a"), (["a", "b"], ["c"])])
def test_lists_whose_parts_never_stand_alone_are_asked_about(labels):
    source = as_pandas(list(map(str, labels)) * 18)
    assert "data.labels=multi" in refused(source)
    assert dataset(source, labels="multi").classes[:2] == ("a", "b")
