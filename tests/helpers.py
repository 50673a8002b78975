import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import fedray

ROOT = Path(__file__).resolve().parents[1]
MODELS = ROOT / "tests" / "sample_models.py"
NO_REPORTING = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
UNTRACKED = {"tracking.enabled": False, "tracking.report": False, "runtime.gpus_per_actor": 0}
QUICK = {**UNTRACKED, "runtime.actors": 0, "rounds": 2}
FEDRAY = [sys.executable, "-m", "fedray"]


def train(settings=None, **options):
    """A short run in this process."""
    return fedray.run(QUICK, settings, quiet=True, **options)


def refusal(settings=None, **options):
    with pytest.raises(fedray.InputError) as caught:
        train(settings, **options)
    assert not Path("runs").exists()
    return str(caught.value)


def model_bytes(run):
    return (Path(getattr(run, "folder", run)) / "model.safetensors").read_bytes()


def record_of(run):
    """All that must not depend on actors, faults or resumes."""
    folder = Path(getattr(run, "folder", run))
    history = [json.loads(line) | {"wall_seconds": 0} for line in (folder / "history.jsonl").read_text().splitlines()]
    return model_bytes(folder), history, (folder / "events.jsonl").read_text()


def words(settings):
    return [f"{key}={value if isinstance(value, str | Path) else json.dumps(value)}" for key, value in settings.items()]


def cli(*args, status=0, **options):
    done = subprocess.run([*FEDRAY, *map(str, args)], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def background(command, **options):
    with Path("background.log").open("a") as log:
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, start_new_session=True, **options)
    try:
        yield process
    finally:
        kill_tree(process)


def kill_tree(process):
    with contextlib.suppress(psutil.Error):
        process.suspend()
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.Error):
                member.kill()
    process.wait()


def alive(processes):
    def lives(process):
        with contextlib.suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(lives, processes))


def actors(name, parent=None):
    def is_named(process):
        with contextlib.suppress(psutil.Error):
            return "".join(process.cmdline()).startswith(f"ray::{name}")

    return list(filter(is_named, (parent or psutil.Process()).children(recursive=True)))


def wait_for(condition, seconds=120):
    until = time.monotonic() + seconds
    while not (value := condition()):
        log = Path("background.log")
        assert time.monotonic() < until, log.read_text()[-3000:] if log.exists() else "timed out"
        time.sleep(0.01)
    return value


def rounds_in(folder):
    path = Path(folder) / "history.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def real_data(name):
    path = Path(os.environ.get("FEDRAY_TEST_DATA", ROOT.parent / "shared" / "data")) / f"{name}.npz"
    if not path.exists():
        pytest.skip(f"{path.name} is absent: set FEDRAY_TEST_DATA")
    return path


def blobs(count, shape=(8, 8), classes=3, seed=0):
    """Noisy copies of one pattern a class."""
    patterns, labels = np.random.default_rng(0).integers(0, 200, (classes, *shape)), np.arange(count) % classes
    return (patterns[labels] + np.random.default_rng(seed).integers(0, 56, (count, *shape))).astype(np.uint8), labels


def save_blobs(path="blobs.npz", counts=(60, 24, 24), **options):
    arrays = {}
    for seed, (split, count) in enumerate(zip(("train", "val", "test"), counts)):
        images, labels = blobs(count, seed=seed, **options)
        arrays |= {f"{split}_images": images, f"{split}_labels": labels[:, None]}
    np.savez(path, **arrays)
    return Path(path).absolute()


def write_devices(seconds, samples, path="devices.csv", dropout=None):
    """Devices on which a job of `samples` takes these times, with transfers too quick to count."""
    rows = [f"{i},{samples / s!r},1e15,1e15,{dropout[i] if dropout else 0}\n" for i, s in enumerate(seconds)]
    Path(path).write_text("client,samples_per_second,upload_mbps,download_mbps,dropout\n" + "".join(rows))
    return {"devices.kind": "file", "devices.path": path, "clients": len(seconds), "partition.kind": "iid"}
