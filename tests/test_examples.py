"""What ships in pipelines/ and tuning/."""

import subprocess
import sys

import pytest
from helpers import QUICK, ROOT, real_data

import fedray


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


@pytest.mark.parametrize("name", ["quick-comparison", "skew"])
def test_the_ready_comparisons_run(name):
    overrides = {**QUICK, "data": "digits", "seeds": [0]}
    assert fedray.compare(ROOT / "pipelines" / f"{name}.yaml", overrides, quiet=True).failed == 0
