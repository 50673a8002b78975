"""The MLflow UI on the store that runs log to."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fedray.base import places
from fedray.base.errors import InputError, RunError
from fedray.tracking.mirror import QUIET_MLFLOW

_HOST = "127.0.0.1"


def serve(given: str | None, port: int) -> None:
    uri = places.tracking_uri(given)
    if uri.startswith(("http", "databricks")):
        print(f"Runs log to a server that has its own UI: {places.redact(uri)}")
        return
    if uri.startswith(places.SQLITE) and not Path(uri.removeprefix(places.SQLITE)).exists():
        raise InputError(f"tracking.uri: there is no store at {uri}. Start this where you ran fedray, or set the key.")
    if _answers(port):
        raise InputError(f"Port {port} is in use. Choose another with --port.")
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", _HOST, "--port", str(port), "--workers", "1"]
    options = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with tempfile.TemporaryFile("w+") as log:
        environment = {**os.environ, **QUIET_MLFLOW, **options}
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            while server.poll() is None and not _answers(port):
                time.sleep(0.2)
            if server.poll() is None:
                print(
                    f"The MLflow UI for {places.redact(uri)} is at http://{_HOST}:{port} (Ctrl-C ends it)", flush=True
                )
            server.wait()
            log.seek(0)
            raise RunError(f"The MLflow UI ended: {places.scrub(log.read()[-300:], uri)}")
        except KeyboardInterrupt:
            pass
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0
