import base64
import contextlib
import json
import os
import sys
from pathlib import Path

import mlflow
import numpy as np
from helpers import MODELS, QUICK, answers, background, blobs, cli, free_port, train, wait_for

import fedray

TRACKED = {"tracking.enabled": True}


def test_mlflow_has_every_setting_every_round_and_a_model_that_predicts():
    run = train({**TRACKED, "rounds": 3, "algorithm": "fedprox", "model": f"{MODELS}:noisy", "evaluate.every": 2})
    mlflow.set_tracking_uri(uri := f"sqlite:///{Path('runs/mlflow.db').absolute()}")
    client, run_id = mlflow.MlflowClient(uri), run["mlflow_run_id"]
    logged = client.get_run(run_id).data
    assert logged.params["algorithm.mu"] == "0.01" and logged.params["clients"] == "20"
    for key, column in run.history.items():
        assert [metric.value for metric in client.get_metric_history(run_id, key)] == column.dropna().tolist()
    assert logged.metrics["best_test_auc"] == run["best_test_auc"]
    images = blobs(5)[0]
    np.testing.assert_allclose(
        mlflow.pyfunc.load_model(f"runs:/{run_id}/model").predict(images), run.predict(images).iloc[:, 2:]
    )
    assert not Path("mlruns").exists()


@contextlib.contextmanager
def mlflow_server(port):
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
        "--backend-store-uri=sqlite:///served.db",
    ]
    with background(command, env={**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}):
        wait_for(lambda: answers(port))
        yield mlflow.MlflowClient(f"http://127.0.0.1:{port}")


def test_a_server_that_goes_away_is_caught_up_later_and_never_leaks_its_password(monkeypatch, capsys):
    port, server = free_port(), contextlib.ExitStack()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{port}")

    def on_round(record):
        if record["round"] == 2:
            wait_for(lambda: Path("run/mlflow.json").exists() and "run_id" in Path("run/mlflow.json").read_text())
            server.close()

    with server:
        server.enter_context(mlflow_server(port))
        run = fedray.run({**QUICK, **TRACKED, "rounds": 5, "output": "run", "tracking.model": False}, on_round=on_round)
    printed = capsys.readouterr()
    assert run["rounds"] == 5 and "fedray sync" in printed.err
    with mlflow_server(port) as client:
        cli("sync", "run")
        [logged] = client.search_runs(["1"])
        assert [metric.step for metric in client.get_metric_history(logged.info.run_id, "val_loss")] == [1, 2, 3, 4, 5]
    assert (
        logged.info.status == "FINISHED"
        and json.loads(Path("run/result.json").read_text())["mlflow_run_id"] == logged.info.run_id
    )
    everything = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file()) + str(printed).encode()
    assert b"hunter2" not in everything and base64.b64encode(b"me:hunter2") not in everything
