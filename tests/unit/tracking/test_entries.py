"""What MLflow is told about a run, and where a run finds its store."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from fedray.base import places
from fedray.base.errors import InputError
from fedray.runs.placing import placed, saved_settings
from fedray.settings import loading, yaml_files
from fedray.tracking import entries
from fedray.tracking.description import describe
from fedray.tracking.link import Link
from fedray.tracking.mirror import Entry


def test_the_summary_names_what_differs_from_the_defaults():
    settings = placed(loading.load({"data": "scans/all.npz", "model": "mlp", "seed": 3, "runtime.actors": 0}))
    assert entries.run_entry(settings).summary == "fedavg trains mlp on all.npz, with seed=3."


def test_a_description_keeps_users_text_from_becoming_markdown():
    entry = Entry("", "", "", "", summary="my_method on ![a](b) <i>\n_x_ *y*.")
    assert describe(entry, None) == r"my_method on !\[a\](b) \<i\> \_x_ \*y\*."
    assert describe(replace(entry, summary="A.", status="FAILED", error="Where.\nWhy.\n"), None) == "A. It failed: Why."


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"id": 3}', '{"id": "a\' OR 1"}'])
def test_a_damaged_link_links_to_nothing(content):
    Path("mlflow.json").write_text(content)
    assert Link.read(Path()) == Link()


@pytest.mark.parametrize(
    ("linked", "has_result", "status"),
    [("PRUNED", True, "PRUNED"), ("RUNNING", True, "FINISHED"), ("FAILED", False, "FAILED"), (None, False, "KILLED")],
)
def test_a_sync_keeps_how_a_run_ended(linked, has_result, status):
    Link(id="1", status=linked).write(Path())
    if has_result:
        Path("result.json").touch()
    assert entries.end_status(Path()) == status


def test_a_run_that_failed_with_tracking_off_is_synced_as_failed_and_says_why():
    Path("failure.txt").write_text("The run diverged.")
    entry = replace(entries.run_entry(placed(loading.load({"output": "."}))), status=entries.end_status(Path()))
    assert describe(entry, None).endswith("It failed: The run diverged.")


@pytest.mark.parametrize(
    "uri", ["arn:aws:sagemaker:eu-west-1:0:mlflow-tracking-server/x", "file:///a@b/mlruns", "databricks://profile"]
)
def test_a_store_that_mlflow_knows_is_passed_on(uri):
    stored = placed(loading.load({"tracking.uri": uri})).tracking.uri
    assert places.redact(stored) == stored == uri.replace("@", "%40")


def test_a_folder_is_a_file_store_only_if_it_exists():
    with pytest.raises(InputError, match="mlruns is not a store"):
        placed(loading.load({"tracking.uri": "mlruns"}))
    Path("mlruns").mkdir()
    assert placed(loading.load({"tracking.uri": "mlruns"})).tracking.uri == Path("mlruns").absolute().as_uri()


def test_paths_follow_a_folder_only_where_they_moved_with_it(tmp_path):
    old, new = tmp_path / "old", tmp_path / "deep/new"
    (old / "runs/first").mkdir(parents=True)
    for path in (old / "scans.npz", old / "mine.py", old / "runs/mlflow.db", tmp_path / "devices.csv"):
        path.touch()

    def paths(project, store):
        return {
            "data.name": f"{project}/scans.npz",
            "model.name": f"{project}/mine:network",
            "devices.path": f"{tmp_path}/devices.csv",
            "tracking.uri": store and f"sqlite:///{store}/runs/mlflow.db",
        }

    def found(folder):
        return {key: value for key, value in saved_settings(folder).items() if key != "output"}

    (old / "runs/first/config.yaml").write_text(yaml_files.dumps({**paths(old, old), "output": f"{old}/runs/first"}))
    shutil.copytree(old, new)
    alone = shutil.copytree(old / "runs/first", tmp_path / "a/b/alone")
    assert found(alone) == paths(old, old)
    assert found(new / "runs/first") == paths(old, new)
    shutil.rmtree(old)
    assert found(new / "runs/first") == paths(new, new)
    assert found(alone) == paths(old, None)
