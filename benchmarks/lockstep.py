"""Several `fedray run` commands that take turns round by round, so that a machine's drift touches them alike."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from harness import HERE, fedray_command

_GLANCE_SECONDS = 0.002


class Held:
    """A run whose processes are all stopped, except while it plays a round."""

    def __init__(self, settings, folder, source):
        self.history = folder / "run/history.jsonl"
        self.log = folder / "log"
        command = fedray_command(settings, folder)
        environment = {**os.environ, "PYTHONPATH": str(source)}
        with self.log.open("w") as log:
            self.command = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        self.tree = []

    def size(self):
        if self.command.poll() is not None:
            raise RuntimeError(f"fedray run ended early ({self.command.returncode}):\n{self.log.read_text()[-3000:]}")
        return self.history.stat().st_size if self.history.exists() else 0

    def hold(self):
        self.tree = self.tree or [self.command, *self.command.children(recursive=True)]
        self._each(psutil.Process.suspend)

    def play(self):
        """The seconds until its history has another line."""
        before, began = self.size(), time.perf_counter()
        self._each(psutil.Process.resume)
        while self.size() == before:
            time.sleep(_GLANCE_SECONDS)
        self.hold()
        return time.perf_counter() - began

    def release(self):
        self._each(psutil.Process.resume)

    def _each(self, act):
        for process in self.tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                act(process)


def rounds(runs, sources=None):
    """Give seconds, as runs × rounds. The first round is left out, and so is the last, which evaluates.

    `sources` has the tree of fedray that each run uses, if it is not this one.
    """
    # All are released before any is waited for, since one may have been stopped holding MLflow's database.
    with contextlib.ExitStack() as ending, contextlib.ExitStack() as holding:
        held = []
        for settings, source in zip(runs, sources or [HERE.parent] * len(runs)):
            folder = Path(ending.enter_context(tempfile.TemporaryDirectory(dir=Path.cwd())))
            held.append(run := Held(settings, folder, source))
            ending.callback(run.command.wait)
            holding.callback(run.release)
            while not run.size():
                time.sleep(_GLANCE_SECONDS)
            run.hold()
        return np.transpose([[run.play() for run in held] for _ in range(runs[0]["rounds"] - 2)])
