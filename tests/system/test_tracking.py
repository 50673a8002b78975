"""Logging to real MLflow stores: a SQLite file, and a server behind a proxy that refuses or holds requests."""

import base64
import http.client
import http.server
import json
import os
import re
import shutil
import sys
import threading
import time
from pathlib import Path

import mlflow
import numpy as np
import pytest
from helpers import (
    MODELS,
    QUICK,
    ROOT,
    answers,
    background,
    blobs,
    free_port,
    refusal,
    save_blobs,
    train,
    wait_for,
)
from task_files import notes, short_run, stays

import fedray
from fedray.runs.session import shared_session
from fedray.tasks.regression import Regression
from fedray.tracking import link, mirror

TRACKED = {"tracking.enabled": True, "model": "mlp"}
NO_MODEL = {"tracking.model": False}


@pytest.fixture(scope="module", autouse=True)
def one_writer():
    with fedray.warm():
        yield


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("empty") / "mlflow.db"
    mlflow.MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def local(empty_database):
    """A client of the default store."""
    Path("runs").mkdir()
    shutil.copy(empty_database, "runs")
    return client_of("runs")


@pytest.fixture(scope="module")
def server_port(tmp_path_factory, empty_database):
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    shutil.copy(empty_database, folder)
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        with background([*command, "--backend-store-uri=sqlite:///mlflow.db"], env=environment):
            wait_for(lambda: answers(port))
            patch.undo()
            yield port


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests on to the server, unless its `rule` gives a status to answer with, or "drop"."""

    def __init__(self, upstream, experiment):
        super().__init__(("127.0.0.1", 0), Forwarding)
        self.upstream = upstream
        self.rule = lambda method, path, body: None
        self.uploads = []
        self.uri = f"http://127.0.0.1:{self.server_port}"
        self.settings = {**TRACKED, "tracking.uri": self.uri, "tracking.experiment": experiment}
        self.client = mlflow.MlflowClient(f"http://127.0.0.1:{upstream}")

    def allow_all(self):
        self.rule = lambda method, path, body: None

    def runs(self):
        experiment = self.client.get_experiment_by_name(self.settings["tracking.experiment"])
        runs = self.client.search_runs([experiment.experiment_id]) if experiment else []
        return {run.info.run_name: run for run in runs}


class Forwarding(http.server.BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content = self.server.rule(self.command, self.path, body), b"<html>No.</html>"
        if status == "drop":
            return
        if status is None:
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            upstream.request(self.command, self.path, body, dict(self.headers))
            with upstream.getresponse() as response:
                status, content = response.status, response.read()
            upstream.close()
            if self.command == "PUT":
                self.server.uploads.append(self.path)
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    def log_message(self, *arguments):
        pass


@pytest.fixture
def proxy(server_port, request):
    with Proxy(server_port, request.node.name) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy
        proxy.shutdown()


def client_of(folder):
    return mlflow.MlflowClient(f"sqlite:///{Path(folder, 'mlflow.db').absolute()}")


def steps(client, run_id, key="train_loss"):
    return [point.step for point in client.get_metric_history(run_id, key)]


def artifacts(client, run_id):
    return {artifact.path for artifact in client.list_artifacts(run_id)}


def logged_models(client, run):
    return client.search_logged_models([run.info.experiment_id], f"source_run_id = '{run.info.run_id}'")


def load_model(client, address):
    mlflow.set_tracking_uri(client.tracking_uri)
    return mlflow.pyfunc.load_model(address)


@pytest.fixture(autouse=True)
def no_store_is_left_set():
    """`mlflow.set_tracking_uri` also sets the environment variable that fedray reads."""
    yield
    mlflow.set_tracking_uri(None)


def test_a_run_has_every_setting_and_round_and_says_what_it_is(local):
    settings = {"rounds": 3, "algorithm": "fedprox", "local.lr": 0.02, "evaluate.every": 2, "output": "runs/first"}
    before = time.time()
    run = train({**TRACKED, **NO_MODEL, **settings})
    logged = local.get_run(run["mlflow_run_id"])
    assert logged.data.params["algorithm.mu"] == "0.01" and logged.data.params["clients"] == "20"
    for key, column in run.history.items():
        assert [point.value for point in local.get_metric_history(logged.info.run_id, key)] == column.dropna().tolist()
    assert logged.data.metrics["best_test_auc"] == run["best_test_auc"]

    description = logged.data.tags["mlflow.note.content"]
    assert description.startswith("fedprox trains mlp on digits, with ") and "local.lr=0.02" in description
    assert description.endswith(f"Its test accuracy is {run['test_accuracy']:.1%} after round 3.")
    assert "batch_size" not in description

    times = [point.timestamp for point in local.get_metric_history(logged.info.run_id, "train_loss")]
    np.testing.assert_allclose(np.subtract(times, logged.info.start_time), 1000 * run.history["wall_seconds"], atol=3)
    assert 1000 * (before - 1) < logged.info.start_time < times[0] < times[1] < times[2] <= logged.info.end_time
    assert not Path("mlruns").exists()


def test_runs_on_the_same_data_share_a_data_set(local):
    save_blobs()
    runs = [train({**TRACKED, **NO_MODEL, **own}) for own in ({}, {"seed": 1}, {"data": "blobs.npz", "clients": 2})]
    first, second, other = (local.get_run(run["mlflow_run_id"]).inputs.dataset_inputs[0].dataset for run in runs)
    assert (first.name, other.name) == ("digits", "blobs.npz")
    assert first.digest == second.digest != other.digest
    assert json.loads(other.profile)["image_shape"] == [8, 8, 1]


def test_a_model_has_its_runs_name_and_scores_and_a_signature_that_refuses_nothing(local):
    run = train({**TRACKED, "model": f"{MODELS}:noisy", "output": "runs/lr-0.05"})
    [listed] = logged_models(local, local.get_run(run["mlflow_run_id"]))
    assert listed.name == "lr-0-05"
    assert {metric.key: metric.value for metric in listed.metrics}["test_accuracy"] == run["test_accuracy"]
    assert steps(local, run["mlflow_run_id"], "test_accuracy") == [2]
    images = blobs(5)[0]
    for address in (f"runs:/{run['mlflow_run_id']}/model", listed.model_uri):
        model = load_model(local, address)
        [given], [returned] = model.metadata.signature.inputs.inputs, model.metadata.signature.outputs.inputs
        assert (given.shape, given.type, returned.shape) == ((-1, 8, 8, 1), np.uint8, (-1, 10))
        for other in (images, images[0], list(images), images.astype(np.float32), blobs(2, (20, 20, 3))[0]):
            np.testing.assert_allclose(model.predict(other), run.predict(other).iloc[:, 2:])


class OddlyMeasured(Regression):
    def measures(self):
        measures = super().measures()
        return {**measures, "error (days)": measures["mae"]}


def test_a_table_model_predicts_on_a_frame_and_no_row_is_uploaded(local):
    run = train({**TRACKED, **short_run("regression"), "task": OddlyMeasured})
    run_id = run["mlflow_run_id"]
    logged = local.get_run(run_id)
    description = logged.data.tags["mlflow.note.content"]
    assert description.endswith(f"Its test rmse is {run['test_rmse']:.4g} after round 2.")
    assert "task.loss" not in description
    assert logged.data.metrics["test_error_days"] == run["test_error (days)"]
    assert steps(local, run_id, "val_error_days") == [1, 2]
    profile = json.loads(logged.inputs.dataset_inputs[0].dataset.profile)
    assert profile == {"task": "regression", "inputs": "table", "columns": ["age", "dose", "ward"]}
    assert (run.folder / "predictions.csv").exists()
    assert [path.name for path in Path("runs/mlflow-artifacts").rglob("*.csv")] == ["clients.csv"]

    model = load_model(local, f"runs:/{run_id}/model")
    columns = [(column.name, column.type.name) for column in model.metadata.signature.inputs]
    assert columns == [("age", "double"), ("dose", "double"), ("ward", "string")]
    frame = stays(5)[["ward", "dose", "age"]]
    np.testing.assert_allclose(model.predict(frame), run.predict(frame)["prediction"])


def test_a_text_model_predicts_on_a_list_of_texts(local):
    run = train({"tracking.enabled": True, **short_run("text"), "rounds": 1})
    model = load_model(local, f"runs:/{run['mlflow_run_id']}/model")
    texts = notes(4)["text"].tolist()
    assert model.metadata.signature.inputs.input_names() == ["text"]
    np.testing.assert_allclose(model.predict(texts), run.predict(texts)[model.metadata.metadata["classes"]])


@pytest.mark.parametrize("earlier_name", [None, "model"])
def test_an_extended_run_offers_its_newest_model(local, earlier_name):
    run_id = train({**TRACKED, "output": "runs/first"})["mlflow_run_id"]
    if earlier_name:  # Such a model would hide the run's artifact.
        earlier = local.create_logged_model("1", earlier_name, run_id)
        local.log_model_artifacts(earlier.model_id, local.download_artifacts(run_id, "model"))
        local.finalize_logged_model(earlier.model_id, "READY")
    local.set_tag(run_id, "mlflow.note.content", "My own words.")
    extended, images = fedray.resume("runs/first", {"rounds": 4}, quiet=True), blobs(5)[0]
    found = load_model(local, f"runs:/{run_id}/model").predict(images)
    np.testing.assert_allclose(found, extended.predict(images).iloc[:, 2:])
    assert local.get_run(run_id).data.tags["mlflow.note.content"] == "My own words."


def test_the_manuals_snippet_runs():
    [snippet] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/mlflow.md").read_text(), re.DOTALL)
    names = {}
    exec(snippet, names)
    assert names["classes"] == list("0123456789")
    np.testing.assert_allclose(names["probabilities"], names["run"].predict(names["images"]).iloc[:, 2:])


def test_a_failed_run_says_why(local):
    with pytest.raises(fedray.RunError):
        train({**TRACKED, "local.lr": 1e30})
    [run] = wait_for(lambda: local.search_runs(["1"], "status = 'FAILED'"))
    assert "It failed: The run diverged" in run.data.tags["mlflow.note.content"]


def test_pruned_trials_do_not_look_like_crashes(local):
    base = {**QUICK, **TRACKED, "rounds": 5, "clients": 4, "clients_per_round": 2}
    study = {"output": "study", "base": base, "space": {"local.lr": {"low": 1e-4, "high": 0.3, "log": True}}}
    trials = fedray.tune(study, {"trials": 9}, quiet=True).trials
    pruned = {f"trial {number} (pruned)" for number in trials["number"][trials["state"] == "PRUNED"]}
    runs = {run.info.run_name: run for run in local.search_runs(["1"])}
    assert pruned and pruned == {name for name, run in runs.items() if run.data.tags["fedray.state"] == "pruned"}
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    assert all("It was pruned after round" in runs[name].data.tags["mlflow.note.content"] for name in pruned)
    parent = runs["study"].data
    assert parent.tags["mlflow.note.content"].startswith(
        f"Trial {parent.metrics['winner_trial']:.0f} wins, with local.lr"
    )

    # A trial that is deleted stays so, even when its study has to give it its end state again.
    deleted = runs[min(pruned)]
    local.delete_run(deleted.info.run_id)
    with link.editing(Path(deleted.data.tags["fedray.folder"])) as saved:
        saved.status = "RUNNING"
    fedray.tune(study, {"trials": 9}, quiet=True)
    assert {run.info.run_name for run in local.search_runs(["1"])} == runs.keys() - {min(pruned)}


def test_a_parent_has_its_newest_headlines_as_metrics(local):
    Path("study").mkdir()
    with shared_session() as session:
        for headlines in ({"val_accuracy": 0.75, "trials": 2}, {"val_accuracy": 0.5, "trials": 2}):
            Path("study/headlines.json").write_text(json.dumps(headlines))
            folder = str(Path("study").absolute())
            session.mirror.post(mirror.Entry(folder, local.tracking_uri, "fedray", "study", status="FINISHED"))
            assert session.mirror.flush()
    [parent] = local.search_runs(["1"])
    assert parent.data.metrics == {"val_accuracy": 0.5, "trials": 2}
    assert steps(local, parent.info.run_id, "trials") == [0]


REFUSALS = {
    "404": (lambda method, path, body: 404 if "logged-models" in path else None, "the logged model"),
    "413": (lambda method, path, body: 413 if len(body) > 50_000 else None, "the run's model"),
    "403": (lambda method, path, body: 403 if "mlflow-artifacts" in path else None, "config.yaml"),
}


@pytest.mark.parametrize("status", REFUSALS)
def test_a_refused_upload_costs_only_itself_and_sync_sends_it_later(proxy, capsys, status):
    proxy.rule, refused = REFUSALS[status]
    results = {name: train({**proxy.settings, "output": name}) for name in ("first", "second")}
    warnings = capsys.readouterr().err
    assert f"did not take {refused} (the server answered {status})" in warnings and "fedray sync" in warnings
    for name, result in results.items():
        run = proxy.runs()[name]
        assert (run.info.status, run.data.metrics["test_accuracy"]) == ("FINISHED", result["test_accuracy"])
        assert ("result.json" in artifacts(proxy.client, run.info.run_id)) == (status != "403")
        assert not logged_models(proxy.client, run) and run.inputs.dataset_inputs
    if status == "404":
        assert load_model(proxy.client, f"runs:/{run.info.run_id}/model").predict(blobs(2)[0]).shape == (2, 10)

    with pytest.raises(fedray.RunError, match="MLflow still lacks"):
        fedray.sync("second")
    proxy.allow_all()
    fedray.sync("second")
    files = {"config.yaml", "result.json", "details.json", "clients.csv"}
    assert artifacts(proxy.client, run.info.run_id) == {*files, "model"}
    proxy.uploads.clear()
    fedray.sync("second")
    assert proxy.uploads == [] and len(logged_models(proxy.client, run)) == 1
    assert steps(proxy.client, run.info.run_id) == [1, 2]


def test_a_server_that_is_busy_for_a_moment_gets_everything(proxy, capsys):
    asked = set()

    def refuse_each_once(method, path, body):
        if (path, body) not in asked:
            asked.add((path, body))
            return 429 if method == "POST" else 503  # After a 503, MLflow will not ask again to create something.
        return None

    proxy.rule = refuse_each_once
    result = train({**proxy.settings, "output": "run"})
    run = proxy.runs()["run"]
    assert capsys.readouterr().err == ""
    assert (run.info.status, steps(proxy.client, run.info.run_id)) == ("FINISHED", [1, 2])
    images = blobs(2)[0]
    found = load_model(proxy.client, f"runs:/{run.info.run_id}/model").predict(images)
    np.testing.assert_allclose(found, result.predict(images).iloc[:, 2:])


def test_a_damaged_store_is_named_in_a_few_words_and_fails_no_other_runs_sync(local, capsys):
    Path("damaged.db").write_bytes(b"x" * 5000)
    assert train({**TRACKED, "tracking.uri": "sqlite:///damaged.db", "output": "run"})["rounds"] == 2
    assert "damaged.db (file is not a database)." in capsys.readouterr().err
    train({"model": "mlp", **NO_MODEL, "output": "other"})
    fedray.sync("other")
    assert [run.info.run_name for run in local.search_runs(["1"])] == ["other"]
    shutil.rmtree("run")  # The writer, which other tests share, would go on trying.


def test_refused_metrics_end_their_own_run_and_block_no_other(proxy):
    proxy.rule = lambda method, path, body: 400 if "log-batch" in path and b"first" in body else None
    for name in ("first", "second"):
        result = train({**proxy.settings, **NO_MODEL, "output": name})
    assert [run.info.status for run in proxy.runs().values()] == ["FINISHED", "FINISHED"]
    assert proxy.runs()["second"].data.metrics["test_accuracy"] == result["test_accuracy"]
    proxy.allow_all()
    fedray.sync("first")
    assert steps(proxy.client, proxy.runs()["first"].info.run_id) == [1, 2]


def test_a_slow_upload_holds_up_no_metric_and_sync_waits_for_it(proxy, monkeypatch, capsys):
    holding, released = threading.Event(), threading.Event()

    def hold_models(method, path, body):
        if path.endswith(".safetensors"):
            holding.set()
            released.wait(120)

    proxy.rule = hold_models
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 0.5)
    train({**proxy.settings, "output": "first"})
    wait_for(holding.is_set)
    train({**proxy.settings, **NO_MODEL, "output": "second"})
    wait_for(lambda: [run.info.status for run in proxy.runs().values()] == ["FINISHED", "FINISHED"])
    assert all("test_accuracy" in run.data.metrics for run in proxy.runs().values())
    assert "MLflow is behind" in capsys.readouterr().err

    threading.Timer(3, released.set).start()
    fedray.sync("first")
    assert released.is_set() and len(logged_models(proxy.client, proxy.runs()["first"])) == 1


def test_a_server_that_goes_away_is_caught_up_later_and_never_leaks_its_password(proxy, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.uri.replace("//", "//me:hunter2@"))

    def on_round(record):
        if record["round"] == 2:
            wait_for(lambda: any(run.data.metrics for run in proxy.runs().values()))
            proxy.rule = lambda method, path, body: "drop"

    settings = {**QUICK, **proxy.settings, **NO_MODEL, "tracking.uri": None, "rounds": 5, "output": "run"}
    assert fedray.run(settings, on_round=on_round)["rounds"] == 5
    printed = capsys.readouterr()
    assert "Cannot log to" in printed.err and "fedray sync" in printed.err
    proxy.allow_all()
    fedray.sync("run")
    [logged] = proxy.runs().values()
    assert steps(proxy.client, logged.info.run_id, "val_loss") == [1, 2, 3, 4, 5]
    assert (logged.info.status, logged.info.run_id) == ("FINISHED", fedray.Run("run")["mlflow_run_id"])
    everything = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    everything += f"{printed} {logged}".encode()
    assert b"hunter2" not in everything and base64.b64encode(b"me:hunter2") not in everything


def test_a_copied_folder_gets_a_run_of_its_own_and_a_moved_one_keeps_its_run(local):
    original = train({**TRACKED, **NO_MODEL, "output": "runs/original"})
    run_id = original["mlflow_run_id"]
    for name in ("copy", "backup"):
        shutil.copytree("runs/original", f"runs/{name}")
    copy_id = fedray.resume("runs/copy", {"rounds": 4}, quiet=True)["mlflow_run_id"]
    assert (steps(local, run_id), steps(local, copy_id)) == ([1, 2], [1, 2, 3, 4])
    assert local.get_run(run_id).data.metrics["test_loss"] == original["test_loss"]
    assert artifacts(local, copy_id) == artifacts(local, run_id)

    Path("runs/original").rename("moved")
    assert fedray.resume("moved", {"rounds": 5}, quiet=True)["mlflow_run_id"] == run_id
    shutil.rmtree("moved")  # The backup is now the only folder left, but the run has gone on without it.
    backup_id = fedray.resume("runs/backup", {"rounds": 3}, quiet=True)["mlflow_run_id"]
    assert (steps(local, run_id), steps(local, backup_id)) == ([1, 2, 3, 4, 5], [1, 2, 3])


def test_a_folder_from_another_machine_counts_as_a_copy(proxy):
    run_id = train({**proxy.settings, **NO_MODEL, "output": "there"})["mlflow_run_id"]
    proxy.client.set_tag(run_id, "fedray.host", "another machine")
    Path("there").rename("here")
    assert fedray.resume("here", {"rounds": 3}, quiet=True)["mlflow_run_id"] != run_id


def test_what_is_deleted_stays_deleted(local, capsys):
    def delete_it(record):
        if record["round"] == 1:
            [live] = wait_for(lambda: local.search_runs(["1"], "status = 'RUNNING'"))
            local.delete_run(live.info.run_id)

    train({**TRACKED, **NO_MODEL, "output": "first"}, on_round=delete_it)
    assert local.search_runs(["1"]) == []
    fedray.resume("first", {"rounds": 3}, quiet=True)
    [new] = local.search_runs(["1"])
    assert steps(local, new.info.run_id) == [1, 2, 3]

    local.delete_experiment("1")
    run = local.get_run(train({**TRACKED, **NO_MODEL})["mlflow_run_id"])
    assert local.get_experiment(run.info.experiment_id).name == "fedray (2)"
    assert local.get_experiment("1").lifecycle_stage == "deleted" and local.search_runs(["1"]) == []
    assert "fedray is deleted, so runs go to fedray (2)" in capsys.readouterr().err


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_project_that_is_moved_or_copied_goes_on_in_its_own_store(empty_database, monkeypatch, carry):
    old, new = Path("old project").absolute(), Path("elsewhere/new").absolute()
    (old / "runs").mkdir(parents=True)
    shutil.copy(empty_database, old / "runs")
    monkeypatch.chdir(old)
    save_blobs()
    settings = {**TRACKED, "data": "blobs.npz", "clients": 2}
    finished, extended = (train({**settings, "output": f"runs/{name}"}) for name in ("finished", "extended"))
    images = blobs(3)[0]
    wanted = finished.predict(images).iloc[:, 2:]
    new.parent.mkdir()
    carry(old, new)
    monkeypatch.chdir(new)
    left_behind = sorted(old.rglob("*"))

    run_id = fedray.resume("runs/extended", {"rounds": 3}, quiet=True)["mlflow_run_id"]
    fresh_id = train(settings)["mlflow_run_id"]
    client = client_of("runs")
    assert run_id == extended["mlflow_run_id"] and steps(client, run_id) == [1, 2, 3]
    assert "result.json" in artifacts(client, fresh_id) and sorted(old.rglob("*")) == left_behind
    shutil.rmtree(old, ignore_errors=True)
    [listed] = logged_models(client, client.get_run(finished["mlflow_run_id"]))
    for address in (f"runs:/{finished['mlflow_run_id']}/model", listed.model_uri):
        np.testing.assert_allclose(load_model(client, address).predict(images), wanted)


@pytest.mark.parametrize("uri", ["arn:aws:sagemaker:eu-west-1:0:mlflow-tracking-server/x", "file:./mlruns", "nowhere"])
def test_with_tracking_off_the_store_does_not_matter(monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert train({"model": "mlp"})["mlflow_run_id"] is None


def test_a_file_store_works_and_an_address_without_a_scheme_is_refused(monkeypatch):
    assert "is not a store" in refusal({**TRACKED, "tracking.uri": "127.0.0.1:5000"})
    run = train({**TRACKED, "tracking.uri": "file:./store"})
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = mlflow.MlflowClient(Path("store").absolute().as_uri())
    assert client.get_run(run["mlflow_run_id"]).data.metrics["test_accuracy"] == run["test_accuracy"]
    assert "model" in artifacts(client, run["mlflow_run_id"])


def test_a_run_that_is_logged_later_keeps_its_own_time(local):
    run = train({"model": "mlp", **NO_MODEL, "output": "run"})
    os.utime("run/history.jsonl", (1e9, 1e9))
    fedray.sync("run")
    [logged] = local.search_runs(["1"])
    assert logged.info.start_time == pytest.approx(1e12 - 1000 * run.history["wall_seconds"].iloc[-1], abs=1)
    assert logged.info.end_time - logged.info.start_time == pytest.approx(1000 * run["wall_seconds"], abs=5)
