"""Availability and selection, on timelines that are worked out by hand."""

import copy
from pathlib import Path

import numpy as np
import pytest
from implementations import instances, name

import fedray
from fedray.timing.availability import Daily, Trace
from fedray.timing.schedules import FedAsync, Schedule, Sync
from fedray.timing.selection import Clients, Oort, PowerOfChoice, Selection
from fedray.timing.timeline import Timeline


def hours_of(rows, clients, names=None, **keys):
    Path("trace.csv").write_text("client,start,end\n" + "\n".join(rows))
    return Trace(path="trace.csv", **keys).hours(clients, names, np.random.default_rng(0))


def play(schedule, timeline, rounds):
    jobs = []
    for _ in range(rounds):
        timeline.clock.round += 1
        ended = [job for turn in schedule.play(timeline) for job in turn.jobs]
        for job in ended:
            if job.arrived:
                timeline.report(job, 1 / (1 + job.serial % 7), 1.0)
        jobs += ended
    return jobs


def summary(jobs):
    return [(job.client, job.started, job.finished, job.arrived) for job in jobs]


def test_a_job_is_lost_when_its_client_leaves_and_the_clock_waits_for_the_next():
    hours = hours_of(["0,0,3", "1,0,1.5", "2,10,20"], 3, repeat_seconds=100)
    timeline = Timeline(0, 3, np.array([2.0, 2.0, 5.0]), np.zeros(3), hours=hours)
    assert summary(play(Sync(), timeline, 5)) == [
        *[(0, 0, 2, True), (1, 0, 2, False)],
        (0, 2, 4, False),
        (2, 10, 15, True),
        (2, 15, 20, True),
        *[(0, 100, 102, True), (1, 100, 102, False)],
    ]


def test_an_asynchronous_schedule_starts_a_job_as_a_client_comes_online():
    timeline = Timeline(0, 2, np.array([4.0, 1.0]), np.zeros(2), hours=hours_of(["0,0,50", "1,2.5,3.5"], 2))
    assert summary(play(FedAsync(), timeline, 2)) == [(1, 2.5, 3.5, True), *[(0, t, t + 4, True) for t in (0, 4, 8)]]


def test_windows_join_and_wrap_and_sites_go_by_name():
    hours = hours_of(["oslo,0,2", "oslo,8,10", "oslo,1,3", "0,4,5"], 2, ["lyon", "oslo"])
    assert hours.longest_stays().tolist() == [1, 5] and hours.stays_online(1, 8, 5) and not hours.stays_online(1, 9, 5)


@pytest.mark.parametrize(
    ("row", "cause"),
    [("olso,0,1", "Did you mean oslo"), ("2,0,1", "not one of 0 to 1"), ("0,5,5", "end after the start")],
)
def test_a_bad_row_of_a_trace_is_named(row, cause):
    with pytest.raises(fedray.InputError, match=f"line 2.*{cause}"):
        hours_of([row], 2, ["lyon", "oslo"])


def test_each_client_is_online_for_its_share_of_the_day():
    hours = Daily(share=0.3, day_seconds=100).hours(50, None, np.random.default_rng(0))
    online = np.array([hours.online(second) for second in range(200)])
    assert (online.mean(axis=0) == 0.3).all() and online.sum(axis=1).min() > 5


def facts(losses, rounds, seconds=None, number=9, seed=0):
    count = len(losses)
    seconds = np.ones(count) if seconds is None else np.array(seconds, float)
    losses = np.array(losses, float)
    rng = np.random.default_rng(seed)
    return Clients(np.arange(count), np.full(count, 10), seconds, losses, losses, np.array(rounds), number, 2, rng)


def test_power_of_choice_takes_new_clients_and_then_the_highest_losses():
    assert sorted(PowerOfChoice(candidates=4).choose(facts([1, np.inf, 3, 2], [1, 0, 1, 1]), 2)) == [1, 2]
    chosen = [set(PowerOfChoice(candidates=3).choose(facts([1, 2, 3, 4], [1] * 4, seed=s), 2)) for s in range(40)]
    assert set().union(*chosen) == {1, 2, 3}


def test_oort_weighs_loss_waiting_and_slowness():
    clients = facts([1, 2, 3], [1, 4, 8], seconds=[1, 1, 3])
    waiting = np.sqrt(0.1 * np.log(9) / np.array([1, 4, 8]))
    np.testing.assert_allclose(Oort().utilities(clients, np.arange(3)), np.array([0, 10 / 19, 1]) + waiting)
    assert list(Oort().choose(clients, 2)) == [1, 0] and list(Oort(seconds=3).choose(clients, 2)) == [2, 1]


@pytest.mark.parametrize(("number", "share"), [(1, 0.9), (200, 0.2)])
def test_oort_explores_a_falling_share(number, share):
    chosen = Oort().choose(facts([1] * 40, [1] * 20 + [0] * 20, number=number), 10)
    assert sum(client >= 20 for client in chosen) == 10 * share


@pytest.mark.parametrize("schedule", instances(Schedule, seconds=2.0), ids=name)
@pytest.mark.parametrize("selection", instances(Selection), ids=name)
def test_only_idle_clients_that_are_online_start_and_the_clock_is_all_that_a_resume_needs(schedule, selection):
    rng = np.random.default_rng(0)
    hours = Daily(share=0.3, day_seconds=20).hours(12, None, rng)
    timeline = Timeline(0, 4, rng.lognormal(size=12), np.zeros(12), hours=hours, selection=selection, sizes=np.ones(12))
    jobs = play(schedule, timeline, 10)
    assert all(hours.online(job.started)[job.client] for job in jobs)
    assert all(hours.online(job.finished - 1e-5)[job.client] for job in jobs if job.arrived)
    for client in range(12):
        times = [time for job in jobs if job.client == client and job.arrived for time in (job.started, job.finished)]
        assert times == sorted(times)
    resumed = Timeline(**{**vars(timeline), "clock": copy.deepcopy(timeline.clock)})
    assert summary(play(schedule, resumed, 5)) == summary(play(schedule, timeline, 5))


def test_a_plan_says_that_it_cannot_foresee_a_policy(capsys):
    fedray.plan({"selection": "oort", "model": "linear"}).show()
    assert "cannot foresee selection oort" in capsys.readouterr().out
