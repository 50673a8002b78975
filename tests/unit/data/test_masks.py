"""Masks as people save them, and the tables and folders that list them."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image
from segmentation_files import case, save, write_cases

from fedray.base.errors import InputError
from fedray.data.readers import sources
from fedray.data.settings import Data, Reading
from fedray.data.split import Draws
from fedray.settings.loading import validate

CPU = torch.device("cpu")
COUNT = 24
SIDES = (24, 24)
COLOURS = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0)], np.uint8)


def loaded(name, task=None, **keys):
    return sources.load(validate(Data, {"name": str(Path(name).absolute()), **keys}), Reading(task))


def refused(name, task=None, **keys):
    with pytest.raises(InputError) as caught:
        loaded(name, task, **keys)
    return str(caught.value)


def true_mask(row, classes):
    mask = np.zeros(SIDES, np.uint8)
    mask[2 + row % 3 : 16, :8] = 1
    mask[8:, 16:] = classes
    return mask


def write(picture_of, classes=1, suffix=".png"):
    """`picture_of` turns a row and its class numbers into the mask's picture."""
    Path("set/masks").mkdir(parents=True)
    for row in range(COUNT):
        save(case(row, SIDES)[0], f"set/images/{row}.png")
        picture_of(row, true_mask(row, classes)).save(f"set/masks/{row}{suffix}")
    return "set"


def with_values(*values, dtype=np.uint8):
    return lambda row, mask: Image.fromarray(np.array(values, dtype)[mask])


def with_palette(row, mask, colours=COLOURS):
    picture = Image.fromarray(mask)
    picture.putpalette(colours.ravel().tolist())
    return picture


def with_own_palette(row, mask):
    order = np.roll(np.arange(3, dtype=np.uint8), row)
    return with_palette(row, order[mask], COLOURS[np.argsort(order)])


def smoothed(*values):
    def picture_of(row, mask):
        large = with_values(*values)(row, mask).resize((53, 53), Image.Resampling.BILINEAR)
        return large.resize(SIDES, Image.Resampling.BILINEAR)

    return picture_of


def assert_masks_are_true(dataset, classes):
    for split in dataset.splits.values():
        for place, row in enumerate(split.origins):
            assert np.array_equal(split.whole(place)[1], true_mask(row, classes))


SAVED = {
    "0 and 1": (with_values(0, 1), ".png", ("1",)),
    "0 and 255": (with_values(0, 255), ".png", ("255",)),
    "1 bit": (with_values(0, 1, dtype=bool), ".png", ("255",)),
    "1 here and 255 there": (lambda row, mask: with_values(0, (1, 255)[row % 2])(row, mask), ".png", ("255",)),
    "JPEG": (with_values(0, 255), ".jpg", ("255",)),
    "antialiased": (smoothed(0, 255), ".png", ("255",)),
    "floats": (with_values(0, 1, dtype=np.float32), ".tif", ("1",)),
    "gaps": (with_values(0, 85, 170), ".png", ("85", "170")),
    "16 bits": (with_values(0, 7, 2035, dtype=np.uint16), ".png", ("7", "2035")),
    "palette": (with_palette, ".png", ("1", "2")),
    "colours": (with_values((0, 0, 0), (0, 255, 0), (255, 0, 0)), ".png", ("#00ff00", "#ff0000")),
}


@pytest.mark.parametrize(("picture_of", "suffix", "classes"), SAVED.values(), ids=SAVED)
def test_masks_are_read_as_people_save_them(picture_of, suffix, classes):
    dataset = loaded(write(picture_of, len(classes), suffix))
    assert (dataset.task, dataset.classes) == ("segmentation", classes)
    assert_masks_are_true(dataset, len(classes))


def test_palettes_in_each_files_own_order_go_by_colour():
    dataset = loaded(write(with_own_palette, 2), masks=["#ff0000", "#00ff00"])
    assert_masks_are_true(dataset, 2)
    assert loaded("set").classes == ("#00ff00", "#ff0000")


@pytest.mark.parametrize(
    ("picture_of", "suffix", "advice", "setting", "classes"),
    [
        (with_values(0, 1, 255), ".png", "data.masks=[1]", "classes", 2),
        (with_values(0, 1, 255), ".png", "data.masks=binary", "binary", 1),
        (with_values(3, 1, 2), ".png", "no 0 or black", [1, 2], 2),
        (smoothed(0, 128, 255), ".png", "data.masks=soft", None, 2),
        (with_values(0, 128, 255), ".jpg", "data.masks=soft", None, 2),
        (with_values(*COLOURS), ".jpg", "data.masks=soft", None, 2),
        (with_values(0, 0, 0), ".png", "every mask is empty", None, 2),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_setting(picture_of, suffix, advice, setting, classes):
    assert advice in refused(write(picture_of, 2, suffix))
    if setting:
        assert_masks_are_true(loaded("set", masks=setting), classes)


def test_a_bad_pair_is_named_by_its_row():
    table = write_cases("set", COUNT)
    save(np.zeros((16, 17), np.uint8), "set/masks/3.png")
    assert "line 5" in refused(table) and "3.png is 16 × 17, but its image is 16 × 16" in refused(table)
    Path("set/masks/3.png").unlink()
    assert "line 5: there is no file" in refused(table)
    assert "3.png has no mask" in refused("set")


def test_a_mask_on_another_grid_is_refused_and_one_that_is_only_stored_turned_is_not():
    for folder in ("imagesTr", "labelsTr", "imagesTs"):
        Path("set", folder).mkdir(parents=True)
    for row in range(COUNT):
        image, mask = case(row, (9, 10, 11))
        nibabel.Nifti1Image(image, np.eye(4)).to_filename(f"set/imagesTr/{row}_0000.nii.gz")
        turned = nibabel.Nifti1Image(mask.astype(np.float32), np.eye(4)).as_reoriented([[2, -1], [0, 1], [1, -1]])
        turned.to_filename(f"set/labelsTr/{row}.nii.gz")
    dataset = loaded("set")
    image, mask = dataset.train.whole(0)
    assert np.array_equal(image[0] > 0, mask) and any("imagesTs" in note for note in dataset.notes)
    assert "are not resized" in refused("set", size=16)
    nibabel.Nifti1Image(case(5, (9, 10, 11))[1], np.diag([1, 1, 2, 1])).to_filename("set/labelsTr/5.nii.gz")
    assert "5.nii.gz lies elsewhere in space" in refused("set")


def write_tree(image_name, mask_name):
    for row in range(2 * COUNT):
        names = {"site": ("lyon", "oslo")[row % 2], "split": "test" if row < 6 else "train", "row": row}
        image, mask = case(row)
        save(image, "set/" + image_name.format(**names))
        save(mask, "set/" + mask_name.format(**names))


@pytest.mark.parametrize(
    ("image", "mask", "has_sites", "tested"),
    [
        ("wrapper/images/{row}.jpg", "wrapper/labels/{row}_mask.png", False, 10),
        ("images/{site}/{row}.png", "masks/{site}/{row}.png", True, 10),
        ("{split}/images/img_{row}.png", "{split}/masks/mask_{row}.png", False, 6),
        ("{site}/images/{split}/{row}.png", "{site}/labels/{split}/{row}.png", True, 6),
    ],
)
def test_folders_give_sites_and_splits(image, mask, has_sites, tested):
    write_tree(image, mask)
    dataset = loaded("set")
    assert len(dataset.splits["test"]) == tested
    assert set(dataset.train.sites) == {"lyon", "oslo"} if has_sites else dataset.train.sites is None


def test_masks_beside_classes_or_labels_count_only_when_asked_for():
    write_tree("{site}/images/{row}.png", "{site}/masks/{row}.png")
    assert loaded("set").task == "classification" and any("task=segmentation" in note for note in loaded("set").notes)
    assert (
        set(loaded("set", "segmentation").train.sites)
        == set(loaded("set", layout="site").train.sites)
        == {"lyon", "oslo"}
    )
    table = write_cases("other", COUNT)
    table.write_text(table.read_text().replace("site", "label"))
    assert (loaded(table).task, loaded(table, "segmentation").task) == ("classification", "segmentation")
    table.write_text(table.read_text().replace("mask,", "Outline,"))
    assert loaded(table, columns={"mask": "Outline"}).task == "segmentation"


def test_image_and_mask_stay_aligned_in_patches_that_are_cut_padded_shifted_and_mirrored():
    train = loaded(write_cases("set", COUNT, lambda row: (10 + 2 * row, 60 - 2 * row)), patch=[24, 16]).train
    rng = np.random.default_rng(0)
    rows = np.arange(len(train)).repeat(8)
    moves = np.hstack([rng.integers(-3, 4, (len(rows), 2)), rng.integers(2, size=(len(rows), 1))])
    images, masks = train.batch(train.values, rows, Draws(moves, np.arange(len(rows))), CPU)
    assert images.shape == (len(rows), 1, 24, 16) and torch.equal(images[:, 0] > 0.2, masks == 1)
    assert 0.4 < masks.flatten(1).any(1).float().mean() < 1
    assert train.batch(train.values, rows, Draws(), CPU).targets.flatten(1).any(1).all()


def test_resizing_makes_no_new_class_and_keeps_the_mask_that_is_scored():
    dataset = loaded(write(with_values(0, 85, 170), 2), size=16)
    train = dataset.train
    _, masks = train.batch(train.values, np.arange(len(train)), Draws(), CPU)
    assert masks.shape[1:] == (16, 16) and not (masks[..., 8:] == 1).any() and (masks == 2).any()
    assert_masks_are_true(dataset, 2)


def test_a_changed_mask_is_another_dataset():
    table = write_cases("set", COUNT)
    before = loaded(table).fingerprint
    assert loaded(table).fingerprint == before
    save(255 * case(99)[1], "set/masks/3.png")
    assert loaded(table).fingerprint != before
