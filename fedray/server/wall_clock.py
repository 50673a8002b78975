"""On the wall clock, jobs train as they start, and take at least as long as their device says."""

import heapq
import math
import time
from collections.abc import Callable

from fedray.federation.pool import Call, Pool
from fedray.timing.timeline import Job, Timeline


class WallTimeline(Timeline):
    """A job ends once its device's time has really passed and its training has really finished.

    The clock stands still while the server works, as the virtual one does.
    """

    def __init__(self, virtual: Timeline, pool: Pool, calls: dict[int, Call], launch: Callable[[Job], Call]) -> None:
        super().__init__(**vars(virtual))
        self.pool = pool
        self.launch = launch
        self.calls = calls
        calls.update({job.serial: launch(job) for job in self.clock.in_flight if not job.lost})

    def start(self, client: int) -> Job:
        job = super().start(client)
        if not job.lost:
            self.calls[job.serial] = self.launch(job)
        return job

    def _wait(self, deadline: float) -> Job | None:
        in_flight = self.clock.in_flight
        zero = time.monotonic() - self.clock.now
        self.pool.poll(0)
        now = self.clock.now
        while True:
            ready = [job for job in in_flight if job.lost or self.calls[job.serial].done]
            first = min(ready, default=None)
            if first and first.finished <= min(now, deadline):
                in_flight.remove(first)
                heapq.heapify(in_flight)
                first.finished = min(now, deadline)
                return first
            if now >= deadline:
                return None
            self.pool.poll(min(deadline, first.finished if first else math.inf) - now)
            now = time.monotonic() - zero

    def cancel_rest(self) -> list[Job]:
        late = super().cancel_rest()
        for job in late:
            if not job.lost:
                self.pool.cancel(self.calls.pop(job.serial))
        return late
