"""Segmentation from files to masks, against a plain PyTorch loop and scores worked by hand."""

import base64
import copy
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, record_of, refusal, train
from PIL import Image
from safetensors.torch import save_file
from segmentation_files import case, save, write_cases
from torch import nn
from torch.nn import functional

import fedray
from fedray.base import references
from fedray.base.monai_loading import monai
from fedray.prediction import _load_pyfunc
from fedray.reports.run import write_report
from fedray.storage.folder import RunFolder
from fedray.tasks.segmentation import Segmentation
from fedray.tasks.task import Labels

SMALL = {"clients": 2, "partition": "iid"}
LEARNING = {**SMALL, "local.lr": 0.5, "local.epochs": 8, "local.batch_size": 4}


def small(channels, classes):
    return nn.Sequential(nn.Conv2d(channels, 8, 1), nn.Tanh(), nn.Conv2d(8, classes, 3, padding=1))


def small_3d(channels, classes):
    return nn.Sequential(nn.Conv3d(channels, 8, 1), nn.Tanh(), nn.Conv3d(8, classes, 1))


def one_channel(channels, classes):
    return nn.Sequential(nn.Conv2d(channels, 1, 1), nn.Sigmoid())


def uneven(row):
    return (12 + row, 36 - row)


def pixels(path):
    return np.array(Image.open(path))


def dice(predicted, true):
    classes = np.setdiff1d(np.union1d(predicted, true), [0])
    return np.mean(
        [2 * ((predicted == c) & (true == c)).sum() / ((predicted == c).sum() + (true == c).sum()) for c in classes]
    )


def focal(logits, masks):
    right = logits.softmax(1).gather(1, masks)
    return (-((1 - right) ** 2) * right.log()).mean()


LOSSES = {
    "dice_ce": monai().losses.DiceCELoss(include_background=False, to_onehot_y=True, softmax=True),
    "cross_entropy": lambda logits, masks: functional.cross_entropy(logits, masks[:, 0]),
    "focal": focal,
}


@pytest.mark.parametrize("loss", LOSSES)
def test_it_matches_a_plain_loop(loss):
    table = write_cases("set", 24, values=(0, 1, 2))
    torch.manual_seed(0)
    is_default = loss == "dice_ce"
    model = (
        monai().networks.nets.UNet(2, 1, 3, (16, 32, 64, 128), (2, 2, 2), num_res_units=2)
        if is_default
        else small(1, 3)
    )
    save_file(model.state_dict(), "start.safetensors")
    settings = {"data": table, "partition": "site", "model.weights": "start.safetensors", "local.lr": 0.01}
    run = train(settings) if is_default else train({**settings, "task.loss": loss}, model=small)

    images, masks = (
        torch.tensor(np.array([pixels(f"set/{folder}/{row}.png") for row in range(24)]))[:, None]
        for folder in ("images", "masks")
    )
    images, masks = images / 127.5 - 1, masks.long()
    splits = pd.read_csv(run.folder / "splits.csv")
    clients = splits.query("split == 'train'").groupby("client")["row"].agg(list)
    for _ in range(run["rounds"]):
        gradients = []
        for rows in clients:  # Each has one batch.
            own = copy.deepcopy(model)
            (LOSSES[loss](own(images[rows]), masks[rows]) * len(rows) / clients.map(len).sum()).backward()
            gradients.append([parameter.grad for parameter in own.parameters()])
        for parameter, *parts in zip(model.parameters(), *gradients):
            parameter.data -= 0.01 * sum(parts)
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), rtol=1e-4, atol=2e-6)

    tested = splits.query("split == 'test'")["row"].tolist()
    logits = model(images[tested]).detach()
    assert run["test_loss"] == pytest.approx(LOSSES["dice_ce"](logits, masks[tested]).item(), rel=1e-4)
    assert run["test_dice"] == pytest.approx(
        np.mean(list(map(dice, logits.argmax(1).numpy(), masks[tested, 0].numpy()))), abs=2e-3
    )


def test_dice_and_iou_by_hand():
    task = Segmentation().bound(Labels(("a", "b")))
    pairs = [
        ([1, 1, 1, 0, 2, 0], [1, 1, 0, 0, 2, 2]),  # Dice is 4/5 and 2/3, and IoU 2/3 and 1/2.
        ([1, 1, 0, 0, 0, 0], [1, 1, 0, 0, 0, 0]),  # The class that is in neither is left out.
        ([1, 1, 0, 0, 0, 2], [1, 1, 0, 0, 0, 0]),  # A class that is only predicted scores 0.
        ([0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0]),
    ]
    observed = np.stack(
        [
            task.observe_case(
                functional.one_hot(torch.tensor([[predicted]]), 3).movedim(-1, 1).float(), np.array([true])
            )
            for predicted, true in pairs
        ]
    )
    statistics = task.measure(observed, None)
    results = task.results(statistics)
    assert results["dice"] == pytest.approx(((4 / 5 + 2 / 3) / 2 + 1 + 1 / 2 + 1) / 4)
    assert results["iou"] == pytest.approx(((2 / 3 + 1 / 2) / 2 + 1 + 1 / 2 + 1) / 4)
    assert task.details(statistics, task.labels)["test_dice"] == pytest.approx({"a": 2.8 / 3, "b": 1 / 3})


def test_a_resume_gives_the_same_bytes():
    table = write_cases("set", 24, uneven)
    settings = {**SMALL, "data": table, "data.patch": 16, "local.flip": True, "local.crop": 2}
    resumed = fedray.resume(train({**settings, "rounds": 1}).folder, {"rounds": 2}, quiet=True)
    assert record_of(resumed) == record_of(train(settings))


def wrong_pixels(labels, probabilities):
    return (probabilities.argmax(1) != labels).mean()


def upside_down(images, masks):
    return images.flip(-2), masks.flip(-2)


def test_it_learns_under_fedasync_with_an_outside_guide_and_top_q():
    settings = {
        **LEARNING,
        "data": write_cases("set", 24, uneven),
        "schedule": "fedasync",
        "weighting": {"kind": "fedvg", "data": str(write_cases("outside", 5).parent)},
        "compression": {"kind": "topq", "q": 0.5},
        "task.metrics": [references.name_of(wrong_pixels)],
        "local.transform": references.name_of(upside_down),
        "rounds": 4,
    }
    run = train(settings, model=small)
    assert run["test_dice"] > 0.9 and run["test_wrong_pixels"] < 0.01
    write_cases("outside", 5, values=(0, 7))
    with pytest.raises(fedray.InputError, match="has the value 7, which is not among the run's classes"):
        train(settings, model=small)


def test_predict_writes_a_turned_volumes_mask_in_its_own_geometry_with_the_tests_dice():
    affine = np.array([[0, -2, 0, 9], [0, 0, 1.5, -4], [1, 0, 0, 3], [0, 0, 0, 1]])
    for row in range(24):
        image, mask = case(row, (9 + row % 5, 12, 8 + row % 3), classes=2)
        noisy = image + np.random.default_rng(row).normal(0, 20, image.shape)
        for folder, voxels in (("images", noisy * (1 + row)), ("labels", mask * 3.0)):
            Path("set", folder).mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(voxels.astype(np.float32), affine).to_filename(f"set/{folder}/{row}.nii.gz")
    run = train({**LEARNING, "data": Path("set").absolute(), "data.patch": 10}, model=small_3d)
    run.predict("set", output="out")
    scores = []
    for row in pd.read_csv(run.folder / "predictions.csv")["row"]:
        predicted, true = (nibabel.load(f"{folder}/{row}.nii.gz") for folder in ("out", "set/labels"))
        assert predicted.shape == true.shape and np.allclose(predicted.affine, affine)
        scores.append(dice(predicted.get_fdata(), true.get_fdata()))
    assert 0.3 < run["test_dice"] < 1 and np.mean(scores) == pytest.approx(run["test_dice"])
    assert run.details["test_dice"].keys() == {"3", "6"}


def test_resized_pictures_get_masks_of_their_own_size_and_values_and_a_report_without_the_data():
    table = write_cases("set", 24, uneven)
    run = train({**LEARNING, "data": table, "data.size": 16}, model=one_channel)
    predicted = run.predict(table, output="out")
    by_hand = [dice(pixels(f"out/{row}.png"), pixels(f"set/masks/{row}.png")) for row in range(24)]
    tested = pd.read_csv(run.folder / "predictions.csv")["row"]
    assert predicted["dice"].tolist() == pytest.approx(by_hand)
    assert run["test_dice"] > 0.5 and predicted["dice"][tested].mean() == pytest.approx(run["test_dice"])
    logged = _load_pyfunc(str(run.folder))
    assert np.array_equal(logged.predict(np.stack([pixels("set/images/3.png")] * 2)), [pixels("out/3.png")] * 2)

    for name in ("a/1.png", "b/1.png", "b/1.jpg"):
        save(case(0)[0], f"new/{name}")
    assert run.predict("new", output="apart")["prediction"].tolist() == [
        "apart/a/1.png",
        "apart/b/1.jpg.png",
        "apart/b/1.png.png",
    ]
    for source, output in (("set/images", "set/images"), (table, "set/masks"), ("set/images/1.png", "set/masks")):
        with pytest.raises(fedray.InputError, match="would take the place of"):
            run.predict(source, output=output)
    with pytest.raises(fedray.InputError, match="--output"):
        run.predict("new")

    shutil.rmtree("set")
    shutil.rmtree(".cache")
    page = write_report(RunFolder(run.folder)).read_text()
    figure = (run.folder / "figures/outlines.svg").read_bytes()
    assert base64.b64encode(figure).decode() in page and figure.count(b": Dice ") == len(tested)


def test_keys_that_do_not_suit_masks_are_refused():
    settings = {**SMALL, "data": write_cases("set", 24)}
    assert "multiples of 8" in refusal({**settings, "data.patch": 20})
    assert "the cases have 2" in refusal({**settings, "data.patch": [16, 16, 16]})
    assert "Use unet" in refusal({**settings, "model": "cnn"})
    assert "data.shape" in refusal({**settings, "data.shape": [16, 16, 1]})
    assert "whose task is" in refusal({"task": "segmentation"})
    assert fedray.plan({**QUICK, **settings}).dataset.task == "segmentation"


def test_the_server_needs_no_torch_and_loading_monai_neither_reports_nor_draws():
    script = """
import os, random, sys
import fedray.server.loop, fedray.tasks.segmentation
assert "torch" not in sys.modules
from fedray.base.monai_loading import monai
state = random.getstate()
monai()
assert random.getstate() == state and os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
"""
    environment = {**os.environ, "DO_NOT_TRACK": "true"}  # MLflow heeds this too, so a failure sends nothing.
    del environment["MLFLOW_DISABLE_TELEMETRY"]
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=200)
