"""Clusters that someone else started: jobs, several nodes, logical GPUs. All are on loopback."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import (
    MODELS,
    ROOT,
    UNTRACKED,
    answers,
    background,
    cli,
    free_port,
    record_of,
    rounds_in,
    train,
    wait_for,
    words,
)

from fedray.runtime.cluster import Needs
from fedray.settings import yaml_files
from fedray.settings.sections import Runtime

RAY = [sys.executable, "-m", "ray.scripts.scripts"]


@pytest.fixture
def environment():
    """A private home, whose one file keeps Ray from asking cloud metadata addresses for its provider."""
    home = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    yield {
        **os.environ,
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    shutil.rmtree(home, ignore_errors=True)


def test_a_submitted_job_that_is_stopped_and_resumed_gives_a_local_runs_bytes(environment):
    port, dashboard, agent = free_port(), free_port(), free_port()
    head = [
        "start",
        "--head",
        "--block",
        "--num-cpus=2",
        f"--port={port}",
        f"--dashboard-port={dashboard}",
        f"--dashboard-agent-listen-port={agent}",
    ]
    Path("work").mkdir()
    shutil.copy(MODELS, "work/mine.py")

    def job(verb, *args):
        command = [*RAY, "job", verb, f"--address=http://127.0.0.1:{dashboard}", *args]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200, check=True).stdout

    with background([*RAY, *head], env=environment):
        wait_for(lambda: "--block" in Path("background.log").read_text() and answers(dashboard) and answers(agent))
        run = ["fedray", "run", "model=mine:noisy", "rounds=100000", "output=runs/first", "tracking.report=false"]
        job("submit", "--working-dir=work", "--no-wait", "--submission-id=first", "--", *run)
        lasting = Path(environment["HOME"], "fedray/runs/first")
        wait_for(lambda: rounds_in(lasting) > 3)
        job("stop", "first")
        assert f"fedray resume {lasting}" in job("logs", "first")
        rounds = rounds_in(lasting) + 2
        assert str(lasting) in job(
            "submit", "--working-dir=work", "--", "fedray", "resume", "runs/first", f"rounds={rounds}"
        )
        refused = cli(
            "run",
            *words({**UNTRACKED, "runtime.gpus_per_actor": 1}),
            f"runtime.address=127.0.0.1:{port}",
            status=2,
            env=environment,
        )
        assert "0 GPU" in refused.stderr
    assert record_of(lasting) == record_of(train({"model": f"{MODELS}:noisy", "rounds": rounds}))
    assert (lasting.parent / "mlflow.db").exists() and json.loads((lasting / "result.json").read_text())[
        "mlflow_run_id"
    ]


NODES = """
import json, sys, time, ray, fedray
from ray.cluster_utils import Cluster
from fedray.runs.session import shared_session

cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
nodes = [cluster.add_node(num_cpus=1, num_gpus=1) for _ in range(2)]
ray.init(address=cluster.address)
free, placements = ray.available_resources(), []

def placement(actor):
    return {"node": ray.get_runtime_context().get_node_id(), "gpus": ray.get_gpu_ids()}

def on_round(record):
    backend = session.pool[1][0]
    if record["round"] == 2:
        placements.extend(ray.get([actor.__ray_call__.remote(placement) for actor in backend.actors]))
        cluster.remove_node(nodes[0], allow_graceful=False)
    if record["round"] == 5:
        for _ in range(2):
            cluster.add_node(num_cpus=1, num_gpus=1)
        time.sleep(2.5)
    if record["round"] == 7:
        placements.append(len(backend.actors))

with shared_session() as session:
    fedray.run(json.loads(sys.argv[1]), on_round=on_round)
until = time.time() + 30
while ray.available_resources().get("GPU") != 3 and time.time() < until:
    time.sleep(0.2)
json.dump([*placements, ray.available_resources().get("GPU")], open("seen.json", "w"))
ray.shutdown()
cluster.shutdown()
"""


def test_three_nodes_with_logical_gpus_lose_one_gain_two_and_change_no_byte(environment):
    settings = {"rounds": 8, "compression": "topq", "weighting": "fedvg", "model": f"{MODELS}:noisy"}
    remote = {**UNTRACKED, **settings, "runtime.gpus_per_actor": "auto", "output": "run"}
    with background(
        [sys.executable, "-c", NODES, json.dumps(remote)], env={**environment, "CUDA_VISIBLE_DEVICES": "98,99"}
    ) as script:
        assert script.wait(280) == 0, Path("background.log").read_text()
    first, second, grown, freed = json.loads(Path("seen.json").read_text())
    assert first["node"] != second["node"] and len(first["gpus"]) == len(second["gpus"]) == 1
    assert grown >= 3 and freed == 3  # For some seconds Ray still counts the lost node.
    assert record_of("run") == record_of(train(settings))


@pytest.mark.parametrize(
    ("runtime", "gpus", "each", "fitting"),
    [
        ({}, 0, 0, 8),
        ({}, 2, 1, 2),
        ({"actors": 5}, 2, 0.333, 6),
        ({"gpus_per_actor": 0.4}, 2, 0.4, 4),
        ({"gpus_per_actor": 0}, 2, 0, 8),
    ],
)
def test_gpus_are_shared_whole_or_in_fractions(runtime, gpus, each, fitting):
    needs = Needs.of(Runtime(**runtime), gpus)
    assert (needs.gpus, needs.fitting({"CPU": 8, "GPU": gpus})) == (each, fitting)


def test_the_cluster_file_passes_rays_validator_and_is_closed_to_the_world():
    import ray
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml_files.read(ROOT / "ray_cluster.yaml"))
    validate_config(config)
    text = json.dumps(config)
    assert "0.0.0.0" not in text and "RAY_AUTH_MODE=token" in text and config["provider"]["use_internal_ips"]
    assert all(node["node_config"]["SecurityGroupIds"] for node in config["available_node_types"].values())
    assert ray.__version__.rpartition(".")[0] in config["docker"]["image"]
