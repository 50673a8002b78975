"""Schedules against traces worked by hand. Jobs take 1, 2, 3 and 5 seconds on clients 0 to 3."""

import pytest
from helpers import QUICK, refusal, save_blobs, train, write_devices

import fedray


def trace(schedule, rounds=1, seconds=(1, 2, 3, 5), dropout=None, **more):
    devices = write_devices(seconds, 60 / len(seconds), dropout=dropout)
    settings = {"data": save_blobs(), "model": "mlp", "rounds": rounds, "schedule": schedule, **devices, **more}
    run, plan = train(settings), fedray.plan(QUICK, settings)
    columns = ["client", "started", "finished", "staleness", "status"]
    events = sorted(map(tuple, run.events[columns].to_numpy()), key=lambda event: (event[2], event[0]))
    assert sorted(events) == sorted(tuple(vars(event)[key] for key in columns) for event in plan.events)
    assert all(plan.totals[key] == run[key] for key in ("sim_seconds", "bytes_up", "bytes_down"))
    assert run.events["bytes_up"].sum() == run["bytes_up"]
    return run, events


def statuses(events):
    return [event[4] for event in events]


def test_sync_waits_for_the_last_job_even_if_it_is_lost():
    run, events = trace("sync", rounds=2, dropout=(0, 0, 0, 1))
    assert statuses(events[:4]) == ["accepted"] * 3 + ["lost"]
    assert run.history["sim_seconds"].tolist() == [5, 10]
    assert run["bytes_up"] * 4 == run["bytes_down"] * 3


def test_arriving_on_the_deadline_counts():
    run, events = trace({"kind": "timeout", "seconds": 2})
    assert statuses(events) == ["accepted", "accepted", "late", "late"]
    assert run.events["weight"].tolist() == [0.5, 0.5, 0, 0]
    assert run.history[["sim_seconds", "accepted", "dropped"]].to_numpy().tolist() == [[2, 2, 2]]
    assert trace({"kind": "timeout", "seconds": 9})[0]["sim_seconds"] == 5


def test_a_quorum_counts_arrivals_and_orders_ties_by_client():
    run, events = trace({"kind": "quorum", "fraction": 0.3}, seconds=(1, 2, 2, 2), dropout=(1, 0, 0, 0))
    assert statuses(events) == ["lost", "accepted", "accepted", "late"]
    assert run["sim_seconds"] == 2


def test_fedasync_steps_at_every_arrival():
    run, events = trace("fedasync")
    assert events[:4] == [
        (0, 0, 1, 0, "accepted"),
        (0, 1, 2, 0, "accepted"),
        (1, 0, 2, 2, "accepted"),
        (0, 2, 3, 1, "accepted"),
    ]
    assert statuses(events[4:]) == ["unused"] * 4
    assert run.events["weight"][:4].tolist() == pytest.approx([0.6, 0.6, 0.6 / 3**0.5, 0.6 / 2**0.5])


def test_fedbuff_lets_a_client_in_twice_and_leaves_a_part_filled_buffer_unused():
    run, events = trace({"kind": "fedbuff", "buffer": 3}, rounds=2)
    arrivals = [(0, 1, 0), (0, 2, 0), (1, 2, 0), (0, 3, 1), (2, 3, 1), (0, 4, 0), (1, 4, 1), (0, 5, 0)]
    assert [(client, finished, age) for client, _, finished, age, _ in events[:8]] == arrivals
    assert statuses(events) == ["accepted"] * 6 + ["unused"] * 6
    assert run.events["weight"][:6].tolist() == pytest.approx([1 / 3] * 3 + [2**-0.5 / 3] * 2 + [1 / 3])


def test_a_job_takes_latency_download_compute_and_upload():
    speeds = {"samples_per_second": 40, "download_mbps": 2, "upload_mbps": 1, "latency_seconds": 0.25}
    run = train(
        {"data": save_blobs(), "clients": 1, "rounds": 1, "local.epochs": 2, "devices": {"kind": "equal", **speeds}}
    )
    assert run["sim_seconds"] == pytest.approx(0.25 + run["bytes_down"] * 4e-6 + 3 + run["bytes_up"] * 8e-6)


def test_the_first_stop_condition_ends_the_run():
    assert trace("sync", rounds=9, **{"stop.sim_seconds": 11})[0]["rounds"] == 3
    accuracies = train({"rounds": 30, "stop.val_accuracy": 0.6}).history["val_accuracy"].tolist()
    assert max(accuracies[:-1]) < 0.6 <= accuracies[-1]


def test_a_deadline_that_nobody_meets_is_refused():
    assert "schedule.seconds" in refusal({"schedule": {"kind": "timeout", "seconds": 0.01}})


def test_a_run_that_accepts_nothing_says_why():
    with pytest.raises(fedray.RunError, match="late or lost"):
        train({"devices.dropout": 0.99999})


def test_methods_share_their_partition_devices_and_cohorts():
    first, second = train(), train({"algorithm": "feddyn", "weighting": "fedvg", "server": "adam"})
    assert (first.folder / "partition.json").read_text() == (second.folder / "partition.json").read_text()
    assert first.events[["client", "finished"]].equals(second.events[["client", "finished"]])
