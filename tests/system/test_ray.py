"""Real actors on one private Ray, which this module keeps warm."""

import gc
import os
import time
from pathlib import Path

import faults
import psutil
import pytest
import torch
from helpers import MODELS, UNTRACKED, actors, record_of, save_blobs, train, wait_for, write_devices
from sample_models import OWN_PARTS
from task_files import short_run

import fedray
from fedray.runs.session import shared_session

ON_RAY = {"runtime.actors": 2}
TASKS = ("table", "regression", "text", "language", "segmentation")
GUIDED = {"schedule": "fedasync", "weighting": "fedvg", "compression": "topq"}


@pytest.fixture(scope="module", autouse=True)
def warm_ray(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, fedray.warm():
        patch.setenv("HANG_MARKER", str(tmp_path_factory.mktemp("marker") / "hang"))
        yield


def smoothed(outputs, labels):
    return torch.nn.functional.cross_entropy(outputs, labels, label_smoothing=0.1, reduction="none")


def margin(labels, probabilities):
    return probabilities[range(len(labels)), labels].mean()


def noisy(rows):
    return rows + 0.1 * torch.randn_like(rows)


def test_the_number_of_actors_changes_no_byte():
    base = {"model": f"{MODELS}:noisy", "rounds": 3, "runtime.stack": 2, "compression": "topq", "devices.dropout": 0.1}
    cases = [
        {**base, "weighting": "fedvg", "local.flip": True},
        {**base, "schedule": "fedasync", "weighting": "fedvg"},
        {**base, "schedule": "fedbuff"},
        {**base, "model": f"{MODELS}:Jittery", "algorithm": "scaffold", "schedule": "quorum"},
        {**base, "model": "mlp", "compression": "none", "runtime.stack": "auto"},
        {"rounds": 3, **{section: f"{MODELS}:{name}" for section, name in OWN_PARTS.items()}},
    ]
    cases += [{**base, "compression": "none", **method} for method in PERSONAL]
    cases += [{**base, "compression": "none", **method} for method in GUARDED]
    cases += [{**short_run(task), **GUIDED} for task in TASKS]
    cases += [{**short_run("table"), "task.loss": smoothed, "task.metrics": [margin], "local.transform": noisy}]
    records = [[record_of(train({**case, "runtime.actors": count})) for case in cases] for count in (0, 1, 2)]
    assert records[0] == records[1] == records[2]


PERSONAL = [
    {"personal": "fedbn", "schedule": "fedasync", "selection": "oort", "compression": "topq"},
    {"personal": "fedper", "algorithm": "scaffold", "availability": {"kind": "daily", "day_seconds": 3}},
    {"personal": "fedrep", "local.sam": 0.05, "selection": "power_of_choice"},
    {"personal": "ditto", "schedule": "fedbuff", "partition.shift": 0.5},
    {"personal": "finetune", "lora": {"rank": 2, "aggregate": "exact"}},
    {"personal": "local"},
    {"personal": {"kind": "keep", "names": "5"}, "algorithm": "moon", "schedule": "fedasync"},
]

PRIVATE = {"noise": 1, "repeatable": True}
GUARDED = [
    {"privacy": {"kind": "client", "clip": "adaptive", **PRIVATE}, "aggregator": "secure", "model.norm": "group"},
    {"privacy": {"kind": "sample", **PRIVATE}, "aggregator": "clipped", "schedule": "fedbuff", "model.norm": "group"},
    {"aggregator": "secure", "attack": "backdoor"},
    {"aggregator": {"kind": "fltrust", "mix": "buckets"}, "attack": "alie"},
]


@pytest.mark.parametrize("method", PERSONAL + GUARDED, ids=str)
def test_neither_actors_nor_a_killed_server_change_a_byte_of_any_clients_model(method):
    import ray

    def kill(record):
        if record["round"] == 2:
            with shared_session() as session:
                ray.kill(session.pool[1][0].server)

    def all_of(run):
        return record_of(run), [path.read_bytes() for path in sorted(run.folder.glob("personal/**/*.safetensors"))]

    base = {"model": f"{MODELS}:noisy", "rounds": 4, "clients": 8, "clients_per_round": 4, "devices.dropout": 0.1}
    settings = {**base, **method, "runtime.stack": 2, "runtime.checkpoint_seconds": 0}
    wanted = all_of(train(settings))
    assert bool(wanted[1]) == ("personal" in method)
    assert all_of(train({**settings, **ON_RAY}, on_round=kill)) == wanted


@pytest.mark.parametrize("method", [{"algorithm": "feddyn"}, {"schedule": "fedasync"}], ids=str)
def test_an_actor_out_of_the_arenas_reach_changes_no_byte(method):
    import ray

    def on_server(function):
        with shared_session() as session:
            return ray.get(session.pool[1][0].server.__ray_call__.remote(function))

    def in_arena(actor):
        return {actor.pool.arena.holds(state) for state in actor.server.client_states.recent.values()}

    settings = {**method, "model": "mlp", "compression": "topq", "rounds": 3, "runtime.stack": 2}
    wait_for(lambda: train(ON_RAY) and on_server(lambda actor: all(member.near for member in actor.pool.members)))
    wanted = record_of(train(settings))
    assert record_of(train({**settings, **ON_RAY})) == wanted and on_server(in_arena) == {True}
    on_server(lambda actor: setattr(actor.pool.members[0], "near", False))
    assert record_of(train({**settings, **ON_RAY})) == wanted and on_server(in_arena) == {True, False}
    on_server(lambda actor: actor.pool.members[0].await_start())


@pytest.mark.parametrize("number", [0, 1, 3, 10])
def test_a_killed_actor_or_server_changes_no_byte(number):
    found, wanted = faults.trial(number)
    assert found == wanted


@pytest.mark.parametrize("task", TASKS)
def test_a_killed_server_changes_no_byte_of_any_task(task):
    import ray

    def kill(record):
        if record["round"] == 2:
            with shared_session() as session:
                ray.kill(session.pool[1][0].server)

    settings = {**short_run(task), **GUIDED, "rounds": 3, "runtime.checkpoint_seconds": 0}
    assert record_of(train({**settings, **ON_RAY}, on_round=kill)) == record_of(train(settings))


def test_what_a_dead_server_cancelled_does_not_hold_for_the_next():
    import ray

    def cancel_and_kill(record):
        if record["round"] == 1:
            with shared_session() as session:
                backend = session.pool[1][0]
            ray.get([actor.cancel.remote(1) for actor in backend.actors])  # Each server numbers its calls from 0.
            ray.kill(backend.server)

    assert record_of(train({**ON_RAY, "rounds": 3}, on_round=cancel_and_kill)) == record_of(train({"rounds": 3}))


def thirteen(model, **more):
    """Two clients have 13 images each. No trial before the first round has their last batch of 5."""
    data = {"data": save_blobs(counts=(26, 12, 12)), "clients": 2, "partition": "iid", "local.batch_size": 8}
    return {**ON_RAY, **data, "model": f"{MODELS}:{model}", **more}


def test_a_hung_actor_is_replaced(capsys):
    wanted = record_of(train(thirteen("HangsOnce")))
    Path(os.environ["HANG_MARKER"]).touch()
    settings = thirteen("HangsOnce", **{"runtime.hang_seconds": 2})
    assert record_of(train(settings)) == wanted and "hung" in capsys.readouterr().err


def test_a_job_that_kills_every_actor_ends_the_run_with_the_cause():
    with pytest.raises(fedray.RunError, match=r"4 actors in a row died on the same train job of clients \[\d"):
        train(thirteen("Lethal"))


@pytest.mark.parametrize(
    "schedule", [{"kind": "timeout", "seconds": 1.2}, {"kind": "quorum", "fraction": 0.5}, "fedasync"], ids=str
)
def test_the_wall_clock_accepts_the_same_clients_as_the_virtual_one(schedule):
    wait_for(lambda: train(ON_RAY) and len(actors("ClientActor")) == 2)
    settings = {
        **ON_RAY,
        **write_devices((0.9, 30, 0.6, 40), 15),
        "data": save_blobs(),
        "schedule": schedule,
        "clients_per_round": 4,
    }
    settings["rounds"] = 1 if schedule == "fedasync" else 2
    if schedule == "fedasync":
        write_devices((2.5, 30, 1.0, 40), 15)
    virtual, began = train(settings), time.monotonic()
    wall = train({**settings, "runtime.clock": "wall"})
    assert time.monotonic() - began >= wall["sim_seconds"] >= virtual["sim_seconds"]
    columns = ["round", "client", "staleness", "status"]
    assert wall.events[columns].equals(virtual.events[columns])
    assert wall["test_loss"] == pytest.approx(virtual["test_loss"], rel=1e-3)


def test_on_the_wall_clock_a_late_job_does_not_hold_up_the_next_round():
    """Client 1's real training would take 15 s, though its device is quick. Only cancelling it frees its actor."""
    Path("p.json").write_text(f"[{list(range(5))}, {list(range(5, 18))}]")
    settings = {
        **ON_RAY,
        **write_devices((0.001, 0.002), 1300),
        "data": save_blobs(counts=(18, 12, 12)),
        "model": f"{MODELS}:Slow",
        "runtime.replay": False,
    }
    settings |= {"partition.kind": "file", "partition.path": "p.json", "local.epochs": 300, "rounds": 4}
    run = train({**settings, "runtime.clock": "wall", "schedule": {"kind": "timeout", "seconds": 1.5}})
    assert run.events.groupby("client")["status"].agg(list).to_dict() == {0: ["accepted"] * 4, 1: ["late"] * 4}


def test_twenty_runs_some_failing_leave_resources_and_memory_where_they_began():
    import ray

    def memory():
        gc.collect()
        return sum(process.memory_full_info().uss for process in [psutil.Process(), *actors("")])

    def attempt(number):
        troubles = [{}, {"model": f"{MODELS}:Broken"}, {"local.lr": 1e12, "model": "mlp"}, {"compression": "topq"}]
        try:
            return bool(
                fedray.run({**UNTRACKED, **ON_RAY, "rounds": 4, "seed": number, **troubles[number % 4]}, quiet=True)
            )
        except fedray.RunError:
            return False

    assert list(map(attempt, range(8))) == [True, False, False, True] * 2
    before, free = memory(), ray.available_resources().get("CPU", 0)
    assert sum(map(attempt, range(20))) == 10
    assert memory() - before < 60e6 and ray.available_resources().get("CPU", 0) == free
