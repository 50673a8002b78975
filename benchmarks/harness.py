"""Running fedray and its peers as users would, and measuring them from outside."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

from fedray.data.readers import sources
from fedray.settings import loading, yaml_files
from fedray.storage.folder import RunFolder

HERE = Path(__file__).resolve().parent
PEERS = HERE / ".peers"
PEER_PACKAGES = ("flwr[simulation]==1.47.0", "multiprocess", "prv-accountant", "absl-py", "dm-tree")
FOR_OLDER_PYTHONS = ("pfl==0.6.0", "dp-accounting<0.6")
"""These declare no support for this Python, but are pure Python. What they need is among the others."""
CORES = len(os.sched_getaffinity(0))
NO_REPORTING = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
}


@dataclass
class Timing:
    launched: float
    seconds: float = 0.0
    memory: list[tuple[float, int]] = field(default_factory=list)
    """The time and the proportional set size of the whole process tree, once a second."""
    round_ends: list[float] = field(default_factory=list)
    accuracy: float = float("nan")
    folder: Path | None = None
    spilled: int = 0

    @property
    def round(self):
        """The median round, the first left out."""
        return statistics.median(np.diff(self.round_ends))

    @property
    def peak_gb(self):
        return max(size for _, size in self.memory) / 1e9


def install_peers():
    """An environment of their own, since Flower pins another Ray. It borrows this one's PyTorch."""
    if not (PEERS / "bin/flwr").exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        (next(PEERS.glob("lib/*/site-packages")) / "shared.pth").write_text(sysconfig.get_path("purelib"))
        install = [PEERS / "bin/pip", "install", "--quiet"]
        subprocess.run([*install, "--no-deps", "--ignore-requires-python", *FOR_OLDER_PYTHONS], check=True)
        subprocess.run([*install, *PEER_PACKAGES], check=True)


def spilled_files(tree):
    folders = {member.environ().get("RAY_TMPDIR") for member in tree if member.name() == "raylet"} - {None}
    return sum(len(list(Path(folder).glob("ray/session_2*/ray_spilled_objects*/*"))) for folder in folders)


def timed(commands, scratch, environment=None):
    """Run commands side by side."""
    timing, over = Timing(time.time()), threading.Event()
    with tempfile.TemporaryFile("w+") as log:
        options = {"cwd": scratch, "env": {**os.environ, **(environment or {})}, "stdout": log, "stderr": log}
        processes = [psutil.Popen(list(map(str, command)), **options) for command in commands]

        def watch():
            while not over.wait(1 if timing.memory else 0.05):
                with contextlib.suppress(psutil.Error):
                    tree = [member for process in processes for member in (process, *process.children(recursive=True))]
                    timing.memory.append((time.time(), sum(member.memory_full_info().pss for member in tree)))
                    timing.spilled = max(timing.spilled, spilled_files(tree))

        threading.Thread(target=watch, daemon=True).start()
        statuses = [process.wait() for process in processes]
        timing.seconds = time.time() - timing.launched
        over.set()
        if any(statuses):
            log.seek(0)
            raise RuntimeError(f"{commands[0]} failed:\n{log.read()[-3000:]}")
    return timing


def fedray_command(settings, folder, only_last_evaluation=True):
    evaluation = {"evaluate.every": 10**6} if only_last_evaluation else {}
    (folder / "settings.yaml").write_text(yaml_files.dumps({**settings, **evaluation, "output": "run"}))
    return [sys.executable, "-m", "fedray", "run", folder / "settings.yaml"]


def run_fedray(settings, scratch, only_last_evaluation=True):
    folder = Path(tempfile.mkdtemp(dir=scratch))
    timing = timed([fedray_command(settings, folder, only_last_evaluation)], scratch)
    run = RunFolder(folder / "run")
    result, history = run.read("result.json"), run.history()
    # The model is written at result.json's wall_seconds, which ties the run's own clock to this one.
    zero = (run.path / "model.safetensors").stat().st_mtime - result["wall_seconds"]
    timing.round_ends = [zero + record["wall_seconds"] for record in history]
    timing.accuracy, timing.folder = result["test_accuracy"], run.path
    return timing


def peer_job(folder, scratch, split="test"):
    """Write down a finished run for the peers to repeat."""
    run, settings = RunFolder(folder), loading.load(folder / "config.yaml")
    data = Path(scratch) / f"data-{Path(settings.data.name).stem}"
    if not data.exists():
        data.mkdir()
        for name, part in sources.load(settings.data).splits.items():
            np.save(data / f"{name}_images.npy", part.pixels[part.rows])
            np.save(data / f"{name}_labels.npy", part.labels)
    cohorts = [[] for _ in run.history()]
    for event in run.events():
        cohorts[event["round"] - 1].append(event["client"])
    model = run.read("model.json")
    job = {
        **settings.local.model_dump(),
        "mu": getattr(settings.algorithm, "mu", 0),
        "model": settings.model.name,
        "channels": model["image_shape"][-1],
        "classes": len(model["classes"]),
        "data": str(data),
        "split": split,
        "partition": run.read("partition.json"),
        "cohorts": cohorts,
    }
    (folder / "job.json").write_text(json.dumps(job))
    return folder / "job.json"


def peer_environment(scratch):
    home = Path(scratch) / "home"
    home.mkdir(exist_ok=True)
    # Without this file, Ray asks cloud metadata addresses for its provider.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    paths = {"HOME": str(home), "PYTHONPATH": f"{HERE}{os.pathsep}{HERE.parent}"}
    return {**NO_REPORTING, **paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def run_peer(peer, job, scratch):
    """`peer` is a name, with `:` and a number of workers unless there is to be one for each core that has a client."""
    name, _, workers = peer.partition(":")
    workers = workers or str(min(CORES, len(json.loads(job.read_text())["cohorts"][0])))
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={workers}"]
    command = [PEERS / "bin/python", *(torchrun if name == "pfl" else []), HERE / f"peer_{name}.py", job]
    timing = timed([command], scratch, {**peer_environment(scratch), "PEER_WORKERS": workers})
    vars(timing).update(json.loads(job.with_suffix(".out").read_text()))
    return timing


def run_parts(description, *functions, fashion=None):
    """Call the parts that the command line names. A benchmark that gives no `fashion` must be given an .npz."""
    parts = {part.__name__: part for part in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    form = "a name or an .npz" if fashion else "Fashion-MNIST as an .npz"
    parser.add_argument("--fashion", default=fashion, required=not fashion, help=form)
    parser.add_argument("--blood", default="bloodmnist", help="a name or an .npz")
    options = parser.parse_args()
    data = [str(Path(name).resolve()) if Path(name).is_file() else name for name in (options.fashion, options.blood)]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["FEDRAY_CACHE"] = scratch
        for name in options.parts or parts:
            parts[name](*data, scratch)
