"""The rule for black and white, on arrays and on files."""

import numpy as np
import pytest
from helpers import blobs
from image_files import archive, dataset, in_order, notes, refused, save, save_all, seen

import fedray

GREY, LABELS = blobs(60, (12, 12))
SCALES = {
    "unit": lambda x: (x / 255).astype(np.float32),
    "float bytes": lambda x: x.astype(np.float64),
    "10 bits": lambda x: x.astype(np.uint16) * 4,
    "14 bits": lambda x: x.astype(np.uint16) * 64,
    "12 bits": lambda x: x.astype(np.uint16) * 16,
    "16 bits": lambda x: x.astype(np.uint16) * 257,
    "CT": lambda x: x.astype(np.int16) * 8 - 1000,
    "centred": lambda x: x / 127.5 - 1,
    "less a half": lambda x: x / 255 - 0.5,
    "standardised": lambda x: (x - 100.0) / 50,
    "small floats": lambda x: x / 80,
}


@pytest.mark.parametrize(
    ("name", "value_range", "normalised"),
    [
        ("unit", (0, 1), False),
        ("float bytes", (0, 255), False),
        ("12 bits", (0, 4095), False),
        ("16 bits", (0, 65535), False),
        ("centred", (-1, 1), False),
        ("standardised", (-1, 1), True),
        ("less a half", (-1, 1), True),
    ],
)
def test_usual_scales_are_known(name, value_range, normalised):
    about = dataset((SCALES[name](GREY), LABELS)).about()
    assert (about["value_range"], about["normalised"]) == (value_range, normalised)


@pytest.mark.parametrize(("padding", "value"), [(0, 0), (1, -32768), (40, -32768), (40, -2250), (40, -3500)])
def test_ct_gets_its_own_range_whatever_padding_every_slice_has(padding, value):
    slices = np.tile(np.repeat([-1000, 40, 1500], 48), (60, 1)).astype(np.int16)
    slices[:, :padding] = value
    data = dataset((slices.reshape(60, 12, 12), LABELS))
    assert data.train.value_range == (-1000, 1500)
    assert seen(data.train).min() == {0: -1, -2250: -2}.get(value, -3)
    assert data.summary("")["Scale"] == "int16 pixels: -1000 is black and 1500 is white"


def test_a_hot_pixel_in_every_image_does_not_count():
    images = SCALES["12 bits"](GREY)
    images[:, 5, 5] = 65535
    assert dataset((images, LABELS)).train.value_range == (0, 4095)


def test_floats_that_overshoot_a_little_stay_on_their_scale():
    assert dataset((GREY / 230 - 0.03, LABELS)).train.value_range == (0, 1)


@pytest.mark.parametrize("name", SCALES)
def test_one_changed_pixel_or_image_never_moves_another_image(name):
    rng = np.random.default_rng(0)
    for seed in range(12):
        grey, labels = blobs(int(rng.integers(30, 90)), (12, 12), seed=seed)
        exposures = rng.uniform(0.7, 1, (len(grey), 1, 1))
        images = SCALES[name]((grey * exposures).astype(np.uint8))
        limits = np.iinfo(images.dtype) if images.dtype.kind != "f" else np.iinfo(np.int32)
        value = rng.choice([limits.min, limits.max, 0, images.max() + 1])
        row = rng.integers(len(images))
        changed = images.copy()
        changed[row].flat[: rng.choice([1, 30, 144])] = value
        before, after = (np.delete(in_order(dataset((x, labels)))[0], row, axis=0) for x in (images, changed))
        assert np.abs(after - before).max() < 0.03 * 2


@pytest.mark.parametrize("name", ["unit", "12 bits", "16 bits", "bytes"])
def test_one_file_of_another_depth_never_moves_another_image(name):
    forms = {**SCALES, "bytes": lambda x: x}
    paths = [f"scans/{row // 15}/{row}.tif" for row in range(30)]
    save_all(paths, forms[name](GREY))
    before = in_order(dataset("scans"))[0]
    for other in ("bytes", "unit", "12 bits", "16 bits"):
        save(paths[0], forms[other](GREY[0]))
        data = dataset("scans")
        after = in_order(data)[0]
        np.testing.assert_allclose(after[1:], before[1:], atol=1e-5)
        if {name, other} == {"12 bits", "16 bits"}:  # Both are stored in 16 bits, so the file cannot tell.
            assert "on another scale" in notes(data) and "0/0.tif" in notes(data)
        else:
            np.testing.assert_allclose(after[0], before[0], atol=0.01)


def test_padding_is_seen_before_files_are_resized():
    slices = np.tile(np.linspace(-1000, 1000, 32, dtype=np.int32), (30, 32, 1))
    slices[:, :5] = -32768
    save_all([f"ct/{row % 2}/{row}.tif" for row in range(30)], slices)
    assert [dataset("ct", size=8).train.value_range for _ in ("decoded", "cached")] == [(-1000, 1000)] * 2


def in_splits(train, test):
    return {"train": (train(GREY[:40]), LABELS[:40]), "test": (test(GREY[40:]), LABELS[40:])}


@pytest.mark.parametrize("name", ["unit", "12 bits", "16 bits", "centred"])
def test_an_8_bit_split_beside_a_deep_one_is_converted(name):
    for given in (in_splits(SCALES[name], np.array), in_splits(np.array, SCALES[name])):
        np.testing.assert_allclose(seen(dataset(given).splits["test"])[..., 0], GREY[40:] / 127.5 - 1, atol=0.01)


def test_a_split_whose_type_does_not_show_its_depth_is_refused_beside_8_bits():
    assert "test images are on another scale" in refused(in_splits(np.array, SCALES["10 bits"]))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("unit", "float bytes"),
        ("12 bits", "16 bits"),
        ("standardised", "unit"),
        ("centred", "unit"),
        ("centred", "standardised"),
        ("centred", "12 bits"),
        ("CT", "12 bits"),
        ("10 bits", "12 bits"),
        ("14 bits", "16 bits"),
    ],
)
def test_a_split_on_another_scale_is_refused(train, test):
    for one, other in ((train, test), (test, train)):
        message = refused(in_splits(SCALES[one], SCALES[other]))
        assert "test images are on another scale" in message and "data.scale" in message
    assert dataset(in_splits(SCALES[train], SCALES[test]), scale=[0, 9]).splits["test"].value_range == (0, 9)


@pytest.mark.parametrize(("dim", "bright"), [("12 bits", "16 bits"), ("unit", "float bytes")])
def test_training_images_on_two_scales_are_refused_but_a_dark_class_is_not(dim, bright):
    def mixed(is_dim):
        return np.where(is_dim[:, None, None], SCALES[dim](GREY), SCALES[bright](GREY)), LABELS

    assert "on two scales. 45 of them" in refused(mixed(np.arange(60) >= 15))
    assert dataset(mixed(LABELS == 0)).train.value_range == dataset(mixed(LABELS < 0)).train.value_range


def test_a_set_scale_is_a_window():
    images = np.tile([[-1000, -160], [140, 3000]], (60, 1, 1))
    assert seen(dataset((images, LABELS), scale=[-160, 240]).train)[0].ravel().tolist() == [-1, -1, 0.5, 1]
    untouched = dataset((images, LABELS), scale="normalised")
    assert untouched.normalised and seen(untouched.train)[0].ravel().tolist() == [-1000, -160, 140, 3000]


def test_bytes_are_scaled_to_the_bit():
    assert np.array_equal(in_order(dataset((GREY, LABELS)))[0][..., 0], GREY.astype(np.float32) / 127.5 - 1)


def test_a_run_that_recorded_only_its_range_keeps_it():
    data = dataset((SCALES["standardised"](GREY), LABELS))
    recorded = {key: data.about()[key] for key in ("classes", "multi_label", "image_shape", "dtype")}
    resumed = data.as_in_run({**recorded, "value_range": [0.0, 255.0]})
    assert {(split.value_range, split.clip) for split in resumed.splits.values()} == {((0, 255), None)}
    assert not resumed.normalised and resumed.fingerprint == data.fingerprint
    assert data.as_in_run(data.about()).scale == data.scale
    with pytest.raises(fedray.InputError, match=r"was 4, and is now 3.*data\.labels"):
        data.as_in_run({**data.about(), "classes": list("abcd")})


def test_the_shape_is_printed_and_can_be_set():
    images, labels = blobs(40, (9, 9, 6))
    path = archive(images=images, labels=labels)
    assert dataset(path).summary("")["Shape"].startswith("volumes of 9 × 9 × 6, grey")
    for source in (path, (np.moveaxis(images, -1, 1), labels), list(zip(images, labels))):
        data = dataset(source, shape=[9, 9, 6])
        assert data.summary("")["Shape"] == "images of 9 × 9, 6 channels"
        assert np.array_equal(data.train.pixels, images)
    assert dataset((images[..., :3], labels), shape=[9, 9, 3, 1]).train.shape == (9, 9, 3, 1)
    assert dataset(path, shape=[4, 5, 6]).train.shape == (4, 5, 6)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"scale": [5, 5]}, "data.scale: black must be less"),
        ({"scale": 255}, "data.scale: give the values"),
        ({"shape": [8, 8, 1], "size": 8}, "data.shape: size is set too"),
        ({"layout": "site/clas"}, "Did you mean class?"),
        ({"layout": "site"}, "which level holds the classes"),
        ({"columns": {"lable": "x"}}, "Did you mean data.columns.label?"),
    ],
)
def test_bad_data_settings_are_named(keys, cause):
    assert cause in refused("digits", **keys)
