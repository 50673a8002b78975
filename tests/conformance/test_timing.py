"""Every schedule, and every kind of devices, keeps these promises."""

import copy

import numpy as np
import pytest
from helpers import write_devices
from implementations import instances, name

from fedray.timing.devices import Devices
from fedray.timing.schedules import Schedule
from fedray.timing.timeline import Clock, Timeline

every_schedule = pytest.mark.parametrize("schedule", instances(Schedule, seconds=2.0), ids=name)


def timeline(seed, clock=None):
    durations = np.random.default_rng(seed).lognormal(size=12)
    return Timeline(seed, 5, durations, np.full(12, 0.2), clock or Clock())


def play(schedule, line, rounds):
    """Give the jobs that end, each with whether the server stepped after its turn."""
    ended = []
    for _ in range(rounds):
        line.clock.round += 1
        ended += [(copy.copy(job), turn.step) for turn in schedule.play(line) for job in turn.jobs]
    return ended


@every_schedule
@pytest.mark.parametrize("seed", range(5))
def test_every_job_ends_once_and_no_client_has_two_at_a_time(schedule, seed):
    line = timeline(seed)
    jobs = [job for job, _ in play(schedule, line, 8)]
    serials = [job.serial for job in (*jobs, *line.clock.in_flight)]
    assert len(set(serials)) == len(serials) == line.clock.jobs_started
    arrivals = [job for job in jobs if job.arrived]
    assert len(arrivals) == line.clock.arrivals
    assert [job.finished for job in arrivals] == sorted(job.finished for job in arrivals)
    for client in range(12):
        times = [time for job in arrivals if job.client == client for time in (job.started, job.finished)]
        assert times == sorted(times)


@every_schedule
def test_only_an_asynchronous_schedule_has_stale_updates(schedule):
    staleness = [job.staleness for job, _ in play(schedule, timeline(0), 8) if job.arrived]
    assert (max(staleness) > 0) == schedule.asynchronous
    assert schedule.discount(0) == 1 >= schedule.discount(3) >= schedule.discount(30) > 0


@every_schedule
def test_the_clock_is_all_that_a_resume_needs(schedule):
    unbroken = timeline(0)
    play(schedule, unbroken, 3)
    resumed = timeline(0, copy.deepcopy(unbroken.clock))
    assert repr(play(schedule, resumed, 3)) == repr(play(schedule, unbroken, 3))


@pytest.mark.parametrize("devices", instances(Devices, path="devices.csv"), ids=name)
def test_each_client_gets_a_device_that_follows_from_the_seed(devices):
    write_devices([1, 2, 3, 5], 60)
    fleet, again = (devices.fleet(4, np.random.default_rng(0)) for _ in range(2))
    assert all(values.shape == (4,) and np.array_equal(values, vars(again)[key]) for key, values in vars(fleet).items())
    short, long = (fleet.durations(np.full(4, samples), 1000, 1000) for samples in (10, 20))
    assert (short > 0).all() and (long > short).all()
