"""What ships in pipelines/ and tuning/."""

import copy
import subprocess
import sys

import numpy as np
import pytest
from helpers import QUICK, ROOT, blobs, real_data
from task_files import short_run

import fedray
from fedray.settings import yaml_files


@pytest.mark.parametrize(
    ("name", "printed"),
    [("own_data_and_model", "test accuracy 1.0"), ("own_weighting", "Guide loss  6"), ("own_objective", "best {'lr'")],
)
def test_the_python_examples_run(name, printed):
    script = ROOT / "pipelines" / f"{name}.py"
    assert len(script.read_text().splitlines()) < 40
    assert printed in subprocess.check_output([sys.executable, script], text=True, timeout=300)


@pytest.mark.parametrize("schedule", ["sync", "timeout", "quorum", "fedasync"])
def test_pneumonia_is_learnt_under_each_schedule(schedule, monkeypatch):
    monkeypatch.setenv("FEDRAY_DATA", str(real_data("pneumoniamnist").parent))
    assert (
        fedray.run(ROOT / "pipelines" / f"pneumonia-{schedule}.yaml", {**QUICK, "rounds": 8}, quiet=True)["test_auc"]
        >= 0.85
    )


@pytest.mark.parametrize("path", sorted((ROOT / "tuning").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_ready_studies_run(path):
    assert len(fedray.tune(path, {**QUICK, "data": "digits", "trials": 2}, quiet=True).trials) == 2


FILES = {path: yaml_files.read(path) for path in sorted((ROOT / "pipelines").rglob("*.yaml"))}
PAPER = [path for path in FILES if path.parent.name == "paper"]
OF_OTHER_TASKS = {
    "heart": ("table", {}),
    "news": ("text", {"model.name": "lstm"}),
    "speeches": ("language", {"model.name": "lstm", "lora": None, "partition": "iid"}),
    "polyps": ("segmentation", {"partition": "iid", "data.columns": None}),
    "hippocampus": ("segmentation", {}),
}
BY_SITE = ("leave-one-site-out", "cross-validation")
"""`test_study_design.py` runs these."""
STAND_INS = {
    "cifar10": ["automobile", "cat", "dog", "truck"],
    "stl10": ["car", "cat", "monkey"],
    "cifar100": ["bus", "motorcycle", "leopard", "lion", "tiger", "wolf", "fox", "pickup_truck", "apple"],
}


def stand_in(name):
    images, labels = blobs(240, (8, 8, 3), len(STAND_INS[name]))
    np.savez(f"{name}.npz", images=images, labels=labels, classes=STAND_INS[name])
    return f"{name}.npz"


@pytest.mark.parametrize(
    "path",
    [path for path in FILES if path not in PAPER and path.stem not in (*OF_OTHER_TASKS, *BY_SITE)],
    ids=lambda path: path.stem,
)
def test_the_ready_files_run(path):
    tree, small = FILES[path], {**QUICK, "rounds": 1, "data": stand_in("cifar10")}
    small |= {"model.pretrained": False, "model.name": "cnn", "model.input_size": 8}
    if "methods" not in tree:
        assert fedray.run(path, small, quiet=True)["rounds"] == 1
        return
    grid = {key: values[-1:] for key, values in tree.get("grid", {}).items() if key != "data.name"}
    assert fedray.compare({**tree, "grid": grid, "seeds": [0]}, small, quiet=True).failed == 0


@pytest.mark.parametrize("name", OF_OTHER_TASKS)
def test_the_other_tasks_files_run_on_stand_ins(name):
    task, changes = OF_OTHER_TASKS[name]
    small = {**QUICK, **short_run(task), **changes, "rounds": 1, "clients_per_round": 2}
    assert fedray.run(ROOT / "pipelines" / f"{name}.yaml", small, quiet=True)["rounds"] == 1


@pytest.mark.parametrize("path", PAPER, ids=lambda path: path.stem)
def test_the_papers_set_ups_run_on_stand_ins(path):
    tree = copy.deepcopy(FILES[path])
    model, fedvg = tree["base"]["model"]["name"], tree["methods"]["FedVG"]
    if "data" in fedvg["weighting"]:
        fedvg["weighting"]["data"] = stand_in(fedvg["weighting"]["data"])
    first = next(other for other in PAPER if FILES[other]["base"]["model"]["name"] == model)
    small = {**QUICK, "rounds": 1, "clients_per_round": 1, "data": stand_in("cifar10"), "data.size": None}
    # Each architecture is built once.
    small |= {"model.name": model if path == first else "cnn", "model.pretrained": False, "model.input_size": 32}
    plan = {**tree, "methods": {"FedVG": fedvg}, "grid": {"partition.alpha": [1]}}
    assert fedray.compare(plan, {**small, "local.epochs": 1}, quiet=True).failed == 0


def test_the_straggler_script_finds_that_a_timeout_drops_the_slow():
    methods = {"Sync": {}, "Timeout": {"schedule": {"kind": "timeout", "seconds": 0.5}}}
    fedray.compare({"output": "out", "base": {**QUICK, "clients_per_round": 20}, "methods": methods}, quiet=True)
    printed = subprocess.check_output([sys.executable, ROOT / "pipelines/left_out.py", "out"], text=True)
    sync, timeout = (list(map(float, line.split()[1:])) for line in printed.splitlines()[-2:])
    assert (sync[0], sync[1], sync[3]) == (40, 0, 1) and timeout[1] > 0 and timeout[2] < sync[2]
