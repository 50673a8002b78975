"""The release read some data otherwise. Its runs and comparisons on such data go on, and predict, as they began."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, blobs
from image_files import save_all
from test_released import release  # noqa: F401

import fedray

BASE = {**QUICK, "clients": 2, "model": "mlp", "rounds": 4}
SOURCES = ("hot", "mixed", "sites", "ct.npz", "floats.npz", "standardised.npz", "blank.npz")
COMPARISON = {"output": "comparison", "base": {**BASE, "data": "hot"}, "methods": {"A": {}}, "seeds": [0]}
WRITER = """
import json, sys
import fedray

base, sources, comparison = json.loads(sys.argv[1])
for name in sources:
    fedray.run(base, {"data": name, "output": f"whole-{name}"}, quiet=True)
    run = fedray.run(base, {"data": name, "output": f"half-{name}", "rounds": 2}, quiet=True)
    run.predict(name).iloc[:, 2:].to_json(f"{name}.json", orient="values")
fedray.compare(comparison, quiet=True)
"""


def write_sources():
    grey, labels = blobs(60)
    hot = grey.astype(np.uint16) * 16
    hot[:9, 0, 0] = 65535
    save_all([f"hot/{('ill', 'normal', 'Normal')[label]}/{row}.png" for row, label in enumerate(labels)], hot)
    mixed = [*grey[:5], *grey[5:].astype(np.uint16) * 16]
    save_all([f"mixed/{label}/{row}.png" for row, label in enumerate(labels)], mixed)
    save_all([f"sites/{label}/{'ab'[row % 2]}/{row}.png" for row, label in enumerate(labels)], grey)
    slices = grey.astype(np.int16) * 8 - 1000
    slices[:9, 0] = -32768
    np.savez("ct.npz", images=slices, labels=labels - 1)
    np.savez("floats.npz", images=grey / 240, labels=labels)
    np.savez("standardised.npz", images=(grey - 100.0) / 50, labels=labels)
    np.savez("blank.npz", images=grey, labels=np.eye(3)[labels] * (np.arange(60) > 0)[:, None])


@pytest.fixture(scope="module")
def written(release, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_sources()
    environment = {**os.environ, "PYTHONPATH": str(release), "ATEN_CPU_CAPABILITY": "default"}
    environment["FEDRAY_CACHE"] = str(folder / "cache")
    jobs = json.dumps([BASE, SOURCES, COMPARISON])
    subprocess.run([sys.executable, "-c", WRITER, jobs], cwd=folder, env=environment, check=True)
    return folder


@pytest.mark.parametrize("name", SOURCES)
def test_a_released_run_predicts_and_goes_on_as_it_began(name, written, monkeypatch):
    monkeypatch.chdir(written)
    predicted = fedray.Run(f"half-{name}").predict(name).iloc[:, 2:]
    np.testing.assert_allclose(predicted, json.loads(Path(f"{name}.json").read_text()), atol=1e-5)
    resumed = fedray.resume(f"half-{name}", {"rounds": 4}, quiet=True)
    assert resumed["test_loss"] == pytest.approx(fedray.Run(f"whole-{name}")["test_loss"], rel=1e-3)


def test_a_released_comparisons_new_runs_get_the_scale_and_classes_of_its_old_ones(written, monkeypatch):
    monkeypatch.chdir(written)
    assert fedray.compare(COMPARISON, {"seeds": [0, 1]}, quiet=True).failed == 0
    facts = [json.loads(path.read_text()) for path in Path("comparison").rglob("model.json")]
    assert [(about["value_range"], len(about["classes"])) for about in facts] == [([0, 65535], 3)] * 2
