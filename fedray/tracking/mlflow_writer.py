"""The process that copies run folders into MLflow. Every step can be repeated, and logs nothing twice."""

import contextlib
import json
import os
import queue
import secrets
import shutil
import sys
import tempfile
import threading
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedray.base import files, places
from fedray.base.process import loading_for_good
from fedray.storage.folder import RunFolder
from fedray.tracking.mirror import Entry

SYNC_SECONDS = 3
_ROUNDS_IN_A_BATCH = 50
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}
_ARTIFACTS = (
    *("config.yaml", "result.json", "details.json", "report.html"),
    *("best.yaml", "trials.csv", "runs.csv", "summary.csv", "summary.md", "summary.tex"),
)


@cache
def connect(uri: str, experiment: str) -> tuple[Any, str]:
    """A client, and the experiment's id."""
    from mlflow import MlflowClient

    local = Path(uri.removeprefix(places.SQLITE)) if uri.startswith(places.SQLITE) else None
    with FileLock(f"{local}.lock") if local else contextlib.nullcontext():
        if local and not local.exists():
            # Making the tables takes seconds, and a kill half-way would leave a store that never opens.
            with files.replacing(local) as partial:
                MlflowClient(f"{places.SQLITE}{partial}").search_experiments()
        client = MlflowClient(uri)
        found = client.get_experiment_by_name(experiment)
        if found is None:
            # Left alone, a database's artifacts would go to ./mlruns, wherever the database is.
            served = uri.startswith(("http", "databricks"))
            artifacts = (local.parent if local else places.lasting("runs")) / "mlflow-artifacts"
            return client, client.create_experiment(experiment, None if served else artifacts.as_uri(), _TRAINING_VIEW)
    if found.lifecycle_stage == "deleted":
        client.restore_experiment(found.experiment_id)
    return client, found.experiment_id


def copy(entry: Entry) -> None:
    """Bring an entry's MLflow run up to date with its folder."""
    from mlflow.entities import Metric, Param, RunTag

    client, _ = connect(entry.uri, entry.experiment)
    folder = RunFolder(Path(entry.folder))
    with FileLock(folder.path / ".mlflow.lock"):
        run, link = _find_or_create(entry)
        run_id, logged = run.info.run_id, run.data.metrics
        params = {key: str(value)[:6000] for key, value in entry.params.items()}
        new = [Param(key, value) for key, value in params.items() if key not in run.data.params]
        # A param cannot change, so a resumed run's new values become tags.
        changed = {f"resumed.{k}": v for k, v in params.items() if run.data.params.get(k, v) != v}
        tags = [RunTag(key, value) for key, value in changed.items() if run.data.tags.get(key) != value]
        if new or tags:
            client.log_batch(run_id, params=new, tags=tags)

        def log(records: list[dict[str, Any]], step_key: str) -> None:
            now = int(1000 * time.time())  # MLflow orders a metric by time, and a resume can set wall_seconds back.
            metrics = [
                Metric(key, value, now, record[step_key])
                for record in records
                for key, value in record.items()
                if isinstance(value, int | float) and (step_key == "round" or key not in logged)
            ]
            client.log_batch(run_id, metrics=metrics)

        ended, history = folder.result.exists(), folder.history(after=int(logged.get("round", 0)))
        for start in range(0, len(history), _ROUNDS_IN_A_BATCH):
            log(history[start : start + _ROUNDS_IN_A_BATCH], "round")
        if ended:
            result = {**folder.read("result.json"), "mlflow_run_id": run_id}
            files.write_json(folder.result, result)
            if logged.get("rounds") != result["rounds"]:
                logged = folder.history(after=result["rounds"] - 1)[0]
                if entry.log_model:
                    _log_model(entry, run.info.experiment_id, run_id)
                log([result], "rounds")
        if entry.status == "RUNNING":
            if run.info.status != "RUNNING":
                client.update_run(run_id, "RUNNING")
        else:
            for name in _ARTIFACTS:
                if (folder.path / name).exists():
                    client.log_artifact(run_id, str(folder.path / name))
            client.set_terminated(run_id, entry.status, int(1000 * entry.posted))
        if link.get("status") != entry.status:
            files.write_json(folder.path / "mlflow.json", {**link, "run_id": run_id, "status": entry.status})


def _find_or_create(entry: Entry) -> tuple[Any, dict[str, str]]:
    client, experiment_id = connect(entry.uri, entry.experiment)
    path, store = Path(entry.folder) / "mlflow.json", {"uri": places.redact(entry.uri), "experiment": experiment_id}
    link = files.read_json(path) if path.exists() else {}
    if store.items() <= link.items():
        # By tag, which also finds a run that was created just before a crash.
        found = client.search_runs([experiment_id], f"tags.`fedray.id` = '{int(link['id'], 16):x}'", 3, 1)
        if found:
            if found[0].info.lifecycle_stage == "deleted":
                client.restore_run(found[0].info.run_id)
            return found[0], link
    link = {**store, "id": f"{secrets.randbits(96):x}"}
    files.write_json(path, link)
    tags = {"fedray.id": link["id"], "fedray.folder": entry.folder, "mlflow.source.name": "fedray"}
    if entry.parent:
        tags["mlflow.parentRunId"] = files.read_json(Path(entry.parent) / "mlflow.json")["run_id"]
    return client.create_run(experiment_id, int(1000 * entry.started), tags=tags, run_name=entry.name), link


def _log_model(entry: Entry, experiment_id: str, run_id: str) -> None:
    import mlflow

    mlflow.set_tracking_uri(entry.uri)
    mlflow.set_experiment(experiment_id=experiment_id)
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "run"
        data.mkdir()
        for name in ("config.yaml", "model.json", "model.safetensors"):
            shutil.copy(Path(entry.folder) / name, data)
        # fedray is not listed as a requirement: that name on the package index is someone else's.
        options = {"loader_module": "fedray.prediction", "data_path": str(data), "pip_requirements": ["torch"]}
        mlflow.models.Model.log(artifact_path=None, flavor=mlflow.pyfunc, name="model", run_id=run_id, **options)


def main() -> None:
    os.nice(5)  # Training comes first.
    replies, sys.stdout = sys.stdout, sys.stderr
    inbox: queue.Queue[dict[str, Any] | None] = queue.Queue()

    def read() -> None:
        for line in sys.stdin:
            inbox.put(json.loads(line))
        inbox.put(None)

    def reply(**message: Any) -> None:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(message), file=replies, flush=True)

    threading.Thread(target=read, daemon=True).start()
    with loading_for_good():
        import mlflow.store.tracking.sqlalchemy_store  # noqa: F401

    entries: dict[str, Entry] = {}
    failing: set[str] = set()
    while True:
        messages, until = list[Any](), time.monotonic() + SYNC_SECONDS
        with contextlib.suppress(queue.Empty):
            while not messages or not inbox.empty() or (messages[-1] and "flush" not in messages[-1]):
                messages.append(inbox.get(timeout=max(0, until - time.monotonic())))
        entries |= {message["folder"]: Entry(**message) for message in messages if message and "folder" in message}
        orphaned, down = None in messages, set()
        for entry in list(entries.values()):
            try:
                if entry.uri not in down and Path(entry.folder).exists():
                    copy(
                        replace(entry, status="KILLED", posted=time.time())
                        if orphaned and entry.status == "RUNNING"
                        else entry
                    )
                    reply(stored=entry.folder)
                if entry.uri not in down and entry.status != "RUNNING":
                    del entries[entry.folder]
            except Exception as error:  # No failure of the store may end the logging: the next pass tries again.
                down.add(entry.uri)
                if entry.uri not in failing:
                    cause = places.scrub(str(error), entry.uri)
                    reply(warning=f"Cannot log to {places.redact(entry.uri)} ({cause}). Training goes on.")
        failing = down
        if any(message and message.get("flush") for message in messages):
            reply(behind=bool(down))
        if orphaned:
            os._exit(0)


if __name__ == "__main__":
    main()
