"""The driver's end of MLflow logging.

A process of its own copies run folders into MLflow, so a slow or absent store never holds training up, and
MLflow's imports, logging and telemetry switches stay out of the user's process.
"""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
import time
from dataclasses import asdict, dataclass, field
from typing import Any

from fedray.base.terminal import warn

PATIENCE_SECONDS = 60
QUIET_MLFLOW = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_DISABLE_AGENT_HINT": "1"}
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "8", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}


@dataclass(frozen=True)
class Entry:
    """A folder, and the MLflow run that should stand for it."""

    folder: str
    uri: str
    experiment: str
    name: str
    params: dict[str, Any] = field(default_factory=dict)
    parent: str | None = None
    """The folder of the study or comparison, which is posted first."""
    status: str = "RUNNING"
    log_model: bool = False
    started: float = field(default_factory=time.time)
    posted: float = 0.0


class Mirror:
    def __init__(self) -> None:
        self.process: subprocess.Popen[str] | None = None
        self.replies: queue.Queue[dict[str, Any] | None] = queue.Queue()
        self.lock = threading.Lock()

    def start(self) -> None:
        """Optional: lets MLflow load while other things do. Nothing is stored before the first post."""
        if self.process is None or self.process.poll() is not None:
            self.replies = queue.Queue()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fedray.tracking.mlflow_writer"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env={**_IMPATIENT, **os.environ, **QUIET_MLFLOW, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                # It outlives Ctrl-C for long enough to mark its runs as killed. In a session of its own, Linux would
                # give it as much time as all the actors together, however nice it was.
                process_group=0,
            )
            self.posted = False
            threading.Thread(target=self._listen, args=(self.process, self.replies), daemon=True).start()

    def post(self, entry: Entry) -> None:
        """While its status is RUNNING, a folder's new rounds are logged every few seconds."""
        self._send({**asdict(entry), "posted": time.time()})

    def hurry(self) -> None:
        """Start storing what was posted, without waiting for it."""
        self._send({"flush": False})

    def flush(self) -> bool:
        """Wait until all that was posted is stored, or the store has failed once more. Returns which."""
        if self.process is None or not self.posted:
            return True
        self._send({"flush": True})
        try:
            while (reply := self.replies.get(timeout=PATIENCE_SECONDS)) and "behind" not in reply:
                pass
        except queue.Empty:
            reply = None
        if reply is None or reply["behind"]:
            warn("MLflow is behind. The run folder has everything: `fedray sync FOLDER` catches MLflow up.")
            return False
        return True

    def close(self) -> None:
        if self.process is not None:
            assert self.process.stdin
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                self.process.stdin.close()
                self.process.wait(15 if self.posted else 0)
            self.process.kill()
            self.process.wait()
            self.process = None

    def _send(self, message: dict[str, Any]) -> None:
        with self.lock, contextlib.suppress(BrokenPipeError):
            self.start()
            assert self.process and self.process.stdin
            self.posted = True
            print(json.dumps(message), file=self.process.stdin, flush=True)

    @staticmethod
    def _listen(process: subprocess.Popen[str], replies: queue.Queue[dict[str, Any] | None]) -> None:
        assert process.stdout
        with process.stdout:
            for reply in map(json.loads, process.stdout):
                if "warning" in reply:
                    warn(reply["warning"])
                replies.put(reply)
        replies.put(None)
