"""The two promises to users of a release: their programs keep working, and what they stored opens and goes on.

The release is taken from the git history, and writes its folders with its own code.
"""

import io
import json
import os
import re
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
from helpers import QUICK, ROOT, cli, record_of, save_blobs
from safetensors.torch import load_file

import fedray

FORMAT_1 = "274d810"
BASE = {**QUICK, "data": "blobs.npz", "clients": 6, "clients_per_round": 4, "local.batch_size": 8}
OWN_PARTS = {"weighting": "Closeness", "compression": "Halves", "algorithm": "Damped", "server": "Signs"}
STOPPED = {
    "plain": {},
    "buffered": {"schedule": {"kind": "fedbuff", "buffer": 5}, "compression": "topq", "server": "yogi"},
    "mixed": {"schedule": "fedasync", "weighting": "fedvg"},
    "remembering": {"algorithm": "feddyn", "compression": "topq", "schedule": "quorum"},
    "adapted": {"algorithm": "scaffold", "lora.rank": 2},
    "own": {
        "model": "released_models:tiny_images",
        **{section: f"released_models:{name}" for section, name in OWN_PARTS.items()},
    },
}
STUDY = {"output": "study", "base": BASE, "space": {"local.lr": {"low": 0.01, "high": 0.1}}, "trials": 2}
COMPARISON = {"output": "comparison", "base": BASE, "methods": {"A": {}, "B": {"algorithm": "fedprox"}}, "seeds": [0]}
WRITER = """
import json, sys
import fedray

base, stopped, study, comparison = json.loads(sys.argv[1])
assert fedray.__file__.startswith(sys.argv[2])

def interrupt(record):
    if record["round"] == 2:
        raise KeyboardInterrupt

for name, own in stopped.items():
    settings = {**base, **own, "rounds": 4, "runtime.checkpoint_seconds": 0}
    fedray.run(settings, {"output": f"whole-{name}"}, quiet=True)
    try:
        fedray.run(settings, {"output": f"stopped-{name}"}, on_round=interrupt, quiet=True)
    except KeyboardInterrupt:
        pass
run = fedray.run(base, {"output": "finished", "tracking.enabled": True}, quiet=True)
run.predict("blobs.npz").to_json("predictions.json", orient="values")
fedray.tune(study, quiet=True)
fedray.compare(comparison, quiet=True)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The released source tree."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", FORMAT_1], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy has no commit {FORMAT_1}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def written(release, tmp_path_factory):
    """A project folder in which the release has run."""
    folder = tmp_path_factory.mktemp("project")
    save_blobs(folder / "blobs.npz", counts=(120, 24, 24))
    (folder / "released_models.py").write_text((release / "tests/sample_models.py").read_text())
    # The release compiles no kernels for a processor that it takes to lack AVX2, which saves a minute.
    environment = {**os.environ, "PYTHONPATH": str(release), "ATEN_CPU_CAPABILITY": "default"}
    jobs = json.dumps([BASE, STOPPED, STUDY, COMPARISON])
    subprocess.run([sys.executable, "-c", WRITER, jobs, release], cwd=folder, env=environment, check=True)
    return folder


@pytest.fixture
def project(written, monkeypatch):
    monkeypatch.chdir(written)


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_ends_where_the_releases_own_unbroken_run_did(name, project, capsys):
    resumed, whole = fedray.resume(f"stopped-{name}"), fedray.Run(f"whole-{name}")
    assert "Continuing after round 2" in capsys.readouterr().out
    found, wanted = (load_file(run.folder / "model.safetensors") for run in (resumed, whole))
    torch.testing.assert_close(found, wanted, rtol=1e-2, atol=1e-3)
    assert resumed.events.drop(columns="weight").equals(whole.events.drop(columns="weight"))
    np.testing.assert_allclose(resumed.events["weight"], whole.events["weight"], atol=1e-3)


def released_predictions():
    return [row[2:] for row in json.loads(Path("predictions.json").read_text())]


def test_a_finished_run_predicts_reports_and_is_extended(project):
    run = fedray.Run("finished")
    np.testing.assert_allclose(run.predict("blobs.npz").iloc[:, 2:], released_predictions(), atol=1e-5)
    cli("report", "finished")
    history = record_of(run)[1]
    extended = fedray.resume("finished", {"rounds": 4}, quiet=True)
    assert record_of(extended)[1][:2] == history
    assert (extended["rounds"], extended["mlflow_run_id"]) == (4, run["mlflow_run_id"])
    assert fedray.run("whole-plain/config.yaml", {"output": "again"}, quiet=True)["rounds"] == 4


def test_a_logged_model_predicts(project):
    oldest = min(Path("runs").rglob("MLmodel"), key=lambda path: path.stat().st_mtime_ns)
    model = mlflow.pyfunc.load_model(str(oldest.parent))
    np.testing.assert_allclose(model.predict(np.load("blobs.npz")["test_images"]), released_predictions(), atol=1e-5)


def test_a_study_goes_on(project):
    before = Path("study/trials.csv").read_text().splitlines()
    assert len(fedray.tune(STUDY, {"trials": 3}, quiet=True).trials) == 3
    assert Path("study/trials.csv").read_text().splitlines()[:3] == before


def test_a_comparison_goes_on(project):
    finished = {path: path.stat().st_mtime_ns for path in Path("comparison").rglob("model.safetensors")}
    comparison = fedray.compare(COMPARISON, {"seeds": [0, 1]}, quiet=True)
    assert (len(comparison.runs), comparison.failed, len(finished)) == (4, 0, 2)
    assert finished == {path: path.stat().st_mtime_ns for path in finished}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_released_commands_run(release):
    for line in blocks(release / "docs/running.md", "sh")[0].splitlines():
        _, verb, *arguments = shlex.split(line)
        cli(verb, *arguments, *(["runtime.actors=0", "tracking.report=false"] if verb == "run" else []))
    assert fedray.Run("runs/again")["rounds"] == 5


def test_the_released_python_runs(release):
    program = "\n".join(blocks(release / "docs/python.md", "python"))
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
    for name in ("own_data_and_model", "own_weighting", "own_objective"):
        example = Path("pipelines", f"{name}.py")
        if (release / example).read_text() != (ROOT / example).read_text():  # Today's examples have their own test.
            subprocess.run([sys.executable, release / example], check=True, timeout=300)


def test_every_released_setting_is_still_known(release):
    def keys(page):
        sections = page.read_text().split("\n## ")
        return {(text.split("\n")[0], key) for text in sections for key in re.findall(r"^\| `(\w+)`", text, re.M)}

    assert keys(release / "docs/settings.md") <= keys(ROOT / "docs/settings.md")
