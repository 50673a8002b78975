"""The MLflow UI on the store that runs log to. It is served by this process, on loopback."""

import contextlib
import json
import logging
import os
import socket
import warnings
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from fedray.base import places
from fedray.base.errors import InputError, RunError
from fedray.base.terminal import console
from fedray.tracking.mirror import MLFLOW_ENVIRONMENT

if TYPE_CHECKING:
    from mlflow.entities import Run

    from fedray.tracking.store import Store

_HOST = "127.0.0.1"
_VIEW = "fedray"
_METRIC_COLUMNS = ("test_accuracy", "val_accuracy", "sim_seconds")
_MAX_PARAM_COLUMNS = 8
_NEWEST_RUNS = 200
# MLflow keeps in the browser whether it shows training runs or traces, and whether it has opened its chat panel once.
_LANDING_SCRIPT = """<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
if (!location.hash) location.replace(%s);
</script>"""


def serve(given: str | None, experiment: str, port: int) -> None:
    """Serve the UI until Ctrl-C. It opens on the experiment's table of runs."""
    uri = places.tracking_uri(given)
    places.check_store(uri)
    if places.is_server(uri):
        console().print(f"Runs log to a server that has its own UI: {places.redact(uri)}")
        return
    if (file := places.sqlite_file(uri)) and not file.exists():
        raise InputError(f"tracking.uri: there is no store at {uri}. Start this where you ran fedray, or set the key.")
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise InputError(
            f"Cannot use port {port}: {os.strerror(error.errno or 0)}. Choose another with --port."
        ) from None

    with listener, warnings.catch_warnings(action="ignore"):
        os.environ.update(MLFLOW_ENVIRONMENT, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
        logging.disable(logging.CRITICAL)  # MLflow's lines may quote the URI, with its password.
        import uvicorn

        server = uvicorn.Server(uvicorn.Config(_app(uri, experiment), timeout_graceful_shutdown=2))
        console().print(f"The MLflow UI for {places.redact(uri)} is at http://{_HOST}:{port} (Ctrl-C ends it)")
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listener])


def _app(uri: str, experiment: str) -> Any:
    """Return MLflow's own web application, with a first page that leads to the runs."""
    from mlflow.server import app as pages
    from mlflow.server.fastapi_app import app
    from mlflow.server.handlers import initialize_backend_stores

    from fedray.tracking.store import Store, cause_of

    try:
        store = Store(uri)
        runs_page = _prepare_runs_page(store, experiment)
        initialize_backend_stores(uri, uri, store.artifact_root() or uri)
    except Exception as error:  # Each kind of store has errors of its own.
        raise RunError(f"Cannot open {places.redact(uri)} ({cause_of(error, uri)}).") from None
    index = Path(pages.static_folder, "index.html").read_text()
    landing = index.replace("<head>", "<head>" + _LANDING_SCRIPT % json.dumps(runs_page), 1)
    pages.view_functions["serve"] = lambda: landing
    return app


def _prepare_runs_page(store: "Store", experiment_name: str) -> str:
    """Save a view of the runs with columns that tell them apart, and return the end of its address."""
    _, experiment = store.find_experiment(experiment_name)
    if experiment is None:
        newest = store.client.search_experiments(max_results=1)
        if not newest:
            return "#/experiments"
        experiment = newest[0]
    runs = store.client.search_runs([experiment.experiment_id], max_results=_NEWEST_RUNS)
    view = json.dumps({"selectedColumns": _columns(runs)})
    store.client.set_experiment_tag(experiment.experiment_id, f"mlflow.sharedViewState.{_VIEW}", view)
    return f"#/experiments/{quote(experiment.experiment_id)}/runs?viewStateShareKey={_VIEW}"


def _columns(runs: list["Run"]) -> list[str]:
    """Choose the main scores, and the settings in which the runs differ."""
    values = defaultdict(set)
    for run in runs:
        for key, value in run.data.params.items():
            if not key.startswith(("output", "tracking.", "runtime.", "data.root", "trial")):
                values[key].add(value)
    differing = [key for key in sorted(values) if len(values[key]) > 1]
    differing.sort(key=lambda key: not key.endswith((".kind", ".name")))  # Choices say more than their numbers.
    return [
        "attributes.`Description`",
        *(f"metrics.`{key}`" for key in _METRIC_COLUMNS),
        *(f"params.`{key}`" for key in differing[:_MAX_PARAM_COLUMNS]),
    ]
