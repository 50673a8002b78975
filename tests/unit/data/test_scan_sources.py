"""Scans in class folders and in tables."""

from pathlib import Path

import numpy as np
import pytest
from image_files import dataset, notes, refused
from PIL import Image
from scan_files import ct, mri, save_dicom, save_nifti, save_series

from fedray.data.readers import scan_stacking

CASES = [(("well", "ill")[number % 2], number) for number in range(40)]


def stored(data, path):
    split = next(split for split in data.splits.values() if path in split.paths)
    return split.pixels[split.rows[split.paths == path][0]]


def write_table(rows, header="path,label"):
    Path("table.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return "table.csv"


def save_volumes(make):
    for label, number in CASES:
        save_nifti(f"scans/{label}/{number}.nii.gz", make(number))


def splits_of_series(data):
    pairs = {(path.rpartition("_")[0], name) for name, split in data.splits.items() for path in split.paths}
    return len(pairs) / len({series for series, _ in pairs})


def test_a_folder_of_slices_is_a_volume_unless_the_shape_is_an_images():
    for label, number in CASES:
        save_series(f"scans/{label}/{number // 2}", ct(number, (2, 8, 8)), suffix="", prefix="IM_")
    data = dataset("scans")
    assert data.train.shape == (2, 8, 8, 1) and "Each of the 40 folders of DICOM slices" in notes(data)
    assert np.allclose(stored(data, "well/0")[..., 0], ct(0, (2, 8, 8)) / 1000, atol=1e-6)
    assert "not used" not in notes(data)
    assert dataset("scans", layout="class/patient").train.shape == (2, 8, 8, 1)
    slices = dataset("scans", shape=(8, 8, 1))
    assert sum(map(len, slices.splits.values())) == 80 and splits_of_series(slices) == 1

    listed = dataset(write_table((f"scans/{label}/{number // 2}", label) for label, number in CASES))
    assert np.array_equal(stored(listed, "scans/well/0"), stored(data, "well/0"))
    save_series("scans/well/0", ct(99, (2, 8, 8)), suffix="", prefix="IM_")
    assert np.allclose(stored(dataset("scans"), "well/0")[..., 0], ct(99, (2, 8, 8)) / 1000, atol=1e-6)
    save_series("scans/well/0", ct(0, (2, 8, 8)), prefix="other")
    assert "scans/well/0: other0.dcm belongs to another series" in refused("scans")


def test_slices_of_a_series_stay_in_one_split_or_a_note_says_that_they_do_not():
    rows = []
    for label, number in CASES:
        paths = save_series(f"scans/{label}", ct(number, (2, 8, 8)), prefix=f"{number}_")
        rows += [(path, label) for path in paths]
    data = dataset("scans")
    assert splits_of_series(data) == 1 and "they come from 40 DICOM series" in notes(data)
    by_hand = [(*row, "test" if place == 0 else "train") for place, row in enumerate(rows)]
    assert f"in train too, so its scores will be too good: the series of {rows[0][0]}" in notes(
        dataset(write_table(by_hand, "path,label,split"))
    )
    own_patients = [(*row, f"p{place}") for place, row in enumerate(rows)]
    assert "of one series but not of one patient" in notes(dataset(write_table(own_patients, "path,label,patient")))


def test_too_few_series_to_keep_apart():
    for label in ("well", "ill"):
        save_series(f"scans/{label}", ct(shape=(12, 8, 8)))
    assert "slices of one series are both trained on and scored on" in notes(dataset("scans"))


def test_mri_of_any_gain_and_size_gets_one_shape_and_scale():
    save_volumes(lambda number: mri(number // 2, (4 + number // 14, 6, 8), gain=3000 ** (number % 2)))
    data = dataset("scans")
    assert data.train.shape == (8, 6, 5, 1) and data.about()["intensities"]["kind"] == "relative"
    assert np.allclose(stored(data, "well/0.nii.gz"), stored(data, "ill/1.nii.gz"), atol=1e-5)
    assert dataset("scans", size=4).train.shape == (4, 4, 4, 1)


def test_a_ct_with_no_air_follows_the_others_and_an_mri_among_them_is_refused():
    save_volumes(lambda number: ct(number) if number else np.full((4, 8, 8), -100, np.int16))
    data = dataset("scans")
    assert np.allclose(stored(data, "well/0.nii.gz"), -0.1) and "Hounsfield" in data.summary("")["Scale"]
    save_nifti("scans/ill/1.nii.gz", mri())
    assert "ill/1.nii.gz seems to be in arbitrary units" in refused("scans")
    assert np.allclose(stored(dataset("scans", scale=(-200, 200)), "well/0.nii.gz"), -0.5)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda: save_dicom("scans/ill/x.dcm", ct()[0]), "x.dcm is a single image, but the model takes volumes"),
        (lambda: save_nifti("scans/ill/x.nii", mri(shape=(4, 8, 8, 3))), "x.nii has another number of channels, 3"),
    ],
)
def test_scans_of_other_shapes_are_refused(save, message):
    save_volumes(lambda number: mri(number, (4, 8, 8, 2)))
    assert dataset("scans").train.shape == (8, 8, 4, 2)
    save()
    assert message in refused("scans")


def test_x_rays_of_any_depth_mix_with_8_bit_images_but_not_with_ct():
    for label, number in CASES:
        bits = (10, 12)[number % 2]
        save_dicom(f"scans/{label}/{number}.dcm", np.full((4, 4), 2**bits // 4, np.uint16), "DX", BitsStored=bits)
    Image.new("L", (4, 4), 64).save("scans/ill/1.png")
    data = dataset("scans")
    assert np.allclose(data.train.pixels, -0.5, atol=0.01) and len(data.train.pixels) == 40
    assert "1 scans are not used, since an image of the same name" in notes(data)
    assert len(dataset(write_table((number, label) for label, number in CASES)).train.pixels) == 40
    save_dicom("scans/ill/ct.dcm", ct()[0])
    assert "ct.dcm is CT in Hounsfield units, but" in refused("scans", scale=(0, 1000))


def test_shrinking_a_volume_averages_along_every_axis():
    for axis in range(3):
        stripes = np.moveaxis(np.resize(np.float32([-1, 1]), (12, 12, 12)), 2, axis)[..., None]
        assert np.abs(scan_stacking.fit(stripes, (3, 3, 3, 1), "it")).max() < 0.1
