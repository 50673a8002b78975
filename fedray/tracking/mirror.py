"""The driver's end of MLflow logging.

A process of its own, the writer, copies run folders into MLflow. So a slow or absent store never holds training up,
and MLflow's imports, logging and telemetry switches stay out of the user's process. The two speak in lines of JSON.
"""

import contextlib
import itertools
import json
import os
import queue
import subprocess
import sys
import threading
import time
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from fedray.base.terminal import warn

PATIENCE_SECONDS = 60
"""How long an ended run waits for a store that makes no progress."""
MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
_REQUEST_DEFAULTS = {
    # A server may be silent for long while it passes a model on to its storage.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "3600",
    # These tries bridge a busy moment. After a longer outage the writer tries again by itself.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
}
_EXIT_SECONDS = 15

Status = Literal["RUNNING", "FINISHED", "PRUNED", "KILLED", "FAILED"]
Reply = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """A folder, and the MLflow run that should stand for it."""

    folder: str
    uri: str
    experiment: str
    name: str
    params: dict[str, Any] = field(default_factory=dict)
    summary: str = ""
    """A sentence on what is run, with which the run's description begins."""
    parent: str | None = None
    """The folder of the study or comparison, which is posted first."""
    status: Status = "RUNNING"
    error: str | None = None
    log_model: bool = False
    started: float = field(default_factory=time.time)
    """When the work on this folder began. The posts of one sitting share it."""
    posted: float = 0.0


class Mirror:
    """Starts the writer when it is first needed, and hands it entries."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[str] | None = None
        self.replies: queue.Queue[Reply | None] = queue.Queue()
        self.lock = threading.Lock()
        self.has_posted = False
        self.flush_numbers = itertools.count(1)

    def start(self) -> None:
        """Let MLflow load while other things do. This is optional, and nothing is stored before the first post."""
        if self.process is not None and self.process.poll() is None:
            return
        search_path = os.pathsep.join(filter(None, sys.path))
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fedray.tracking.mlflow_writer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env={**_REQUEST_DEFAULTS, **os.environ, **MLFLOW_ENVIRONMENT, "PYTHONPATH": search_path},
            # It outlives Ctrl-C for long enough to mark its runs as killed. In a session of its own, Linux would
            # give it as much time as all the actors together, however nice it was.
            process_group=0,
        )
        self.replies = queue.Queue()
        self.has_posted = False
        threading.Thread(target=_listen, args=(self.process, self.replies), daemon=True).start()

    def post(self, entry: Entry) -> None:
        """Have a folder logged. While its status is RUNNING, its new rounds are logged every few seconds."""
        self._send({"entry": {**asdict(entry), "posted": time.time()}})

    def hurry(self) -> None:
        """Start storing what was posted, without waiting for it."""
        self._send({"hurry": True})

    def flush(self, *, patient: bool = False) -> bool:
        """Wait until all that was posted is stored or has failed once more, and return whether all is stored.

        What an earlier flush has reported is tried again, but does not count in the answer.
        Unless it is `patient`, the wait also ends when the store has made no progress for `PATIENCE_SECONDS`.
        """
        if self.process is None or not self.has_posted:
            return True
        number = next(self.flush_numbers)
        self._send({"flush": number})
        with contextlib.suppress(queue.Empty):
            while reply := self.replies.get(timeout=None if patient else PATIENCE_SECONDS):
                if reply.get("flushed") == number:
                    if reply["complete"]:
                        return True
                    break
        if not patient:
            warn(
                "MLflow is behind, but the folder has everything. To catch MLflow up, use `fedray sync RUN_DIR`, "
                "or run a study or a comparison again."
            )
        return False

    def close(self) -> None:
        """End the writer, which first marks the runs that are still going as killed."""
        if self.process is None:
            return
        assert self.process.stdin
        try:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                self.process.stdin.close()
                self.process.wait(_EXIT_SECONDS if self.has_posted else 0)
        finally:
            self.process.kill()
            self.process.wait()
            self.process = None

    def _send(self, message: dict[str, Any]) -> None:
        with self.lock, contextlib.suppress(BrokenPipeError):
            self.start()
            assert self.process and self.process.stdin
            self.has_posted = True
            print(json.dumps(message), file=self.process.stdin, flush=True)


def _listen(process: subprocess.Popen[str], replies: queue.Queue[Reply | None]) -> None:
    """Pass on the writer's replies, and then None when it has ended."""
    assert process.stdout
    try:
        with process.stdout:
            for reply in map(json.loads, process.stdout):
                if "warning" in reply:
                    warn(reply["warning"])
                else:
                    replies.put(reply)
    finally:
        replies.put(None)
