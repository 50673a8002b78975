"""Each task gives on a GPU what it gives on the CPU, and repeats itself there."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
from helpers import record_of, save_blobs, train
from segmentation_files import case
from task_files import short_run

pytestmark = pytest.mark.cuda
METHODS = {
    "plain": {},
    "guided": {"schedule": "fedasync", "weighting": "fedvg", "compression": "topq"},
}


def check(settings):
    on_cpu, first, second = (train({**settings, "runtime.gpus_per_actor": gpus}) for gpus in (0, 1, 1))
    assert record_of(first) == record_of(second)
    assert first["test_loss"] == pytest.approx(on_cpu["test_loss"], rel=0.01)


@pytest.mark.parametrize("methods", METHODS)
@pytest.mark.parametrize("task", ["table", "regression", "text", "language", "segmentation"])
def test_a_task(task, methods):
    check({**short_run(task), **METHODS[methods]})


@pytest.mark.parametrize("loss", ["balanced", "focal", "calibrated"])
def test_a_loss(loss):
    check({"data": save_blobs(), "clients": 3, "task.loss": loss, "local.flip": True, "local.crop": 1})


def test_volumes_to_segment():
    for row in range(16):
        for folder, voxels in zip(("images", "labels"), case(row, (16, 12 + row, 20))):
            Path("set", folder).mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(f"set/{folder}/{row}.nii.gz")
    check({"data": "set", "clients": 2})


PRIVATE = {"noise": 1, "repeatable": True}


@pytest.mark.parametrize(
    "method",
    [
        {"personal": "fedbn", "partition.shift": 0.5},
        {"personal": "ditto", "attack": "backdoor", "aggregator": "fltrust"},
        {"personal": "fedrep", "local.sam": 0.05},
        {"personal": "finetune", "lora.aggregate": "exact"},
        {"algorithm": "moon", "aggregator": "secure"},
        {"privacy": {"kind": "client", **PRIVATE, "clip": 0.1}},
        {"privacy": {"kind": "sample", **PRIVATE}},
    ],
    ids=str,
)
def test_a_method(method):
    check({"data": save_blobs(), "clients": 3, **method})
