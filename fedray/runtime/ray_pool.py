"""Calls spread over Ray actors. A call whose actor dies or hangs is simply made again."""

import heapq
import operator
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from fedray.base.errors import InputError, RunError
from fedray.base.vectors import Vector
from fedray.federation.pool import Call, Pool
from fedray.federation.stacks import fold
from fedray.runtime.arena import Arena, beacon

MAX_DEATHS = 4
_WATCH_SECONDS, _GLANCE_SECONDS = 0.5, 0.002


def fetch(reference: Any) -> Any:
    """`ray.get`, raising what the actor raised."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | RunError | ray.exceptions.RayError):
            raise error.cause from None
        raise RunError(str(error)) from None


@dataclass(eq=False)
class _Member:
    actor: Any
    pending: Any = None
    """What it is busy with: a call's result or, with no call, its answer that it is up."""
    call: Call | None = None
    progress: int | None = None
    progress_asked: Any = None
    last_moved: float = 0.0
    near: bool = False
    """Whether it can reach the arena."""
    held: list[Any] = field(default_factory=list)
    """The slots that its call may read or write."""

    def await_start(self) -> None:
        self.call, self.pending = None, self.actor.reaches.options(max_task_retries=-1).remote(beacon())


class RayPool(Pool):
    def __init__(self, patient: bool) -> None:
        super().__init__()
        self.patient = patient
        """On an autoscaling cluster, actors are worth waiting for however long they take."""
        self.members: list[_Member] = []
        self.queue: list[Call] = []
        self.last_poll = 0.0
        self.forfeited: list[Any] = []
        """An actor that was given up on may still write to its slots, so they are not used again."""

    @property
    def size(self) -> int:
        return len(self.members)

    def enlist(self, actors: list[Any]) -> None:
        for actor in actors:
            self.members.append(member := _Member(actor))
            member.await_start()

    def begin(self, context: Any, hang_seconds: float) -> None:
        """Turn to another run, dropping what is left of the last."""
        for call in [*self.queue, *(member.call for member in self.members if member.call)]:
            self.cancel(call)
        self.context, self.hang_seconds, self.last_staffed = context, hang_seconds, time.monotonic()
        self.shared: list[tuple[Any, Any]] = []
        self.arena, self.forfeited = Arena(), []
        self.warnings.clear()

    def share(self, value: Any) -> Any:
        if not any(held is value for held, _ in self.shared):
            put = self.arena.copy if all(member.near for member in self.members) else ray.put
            self.shared = [*self.shared[-1:], (value, put(value))]
        return next(reference for held, reference in self.shared if held is value)

    def detach(self, vector: Vector) -> Vector:
        return vector if self.arena.holds(vector) else vector.copy()

    def submit(self, method: str, *args: Any, priority: float = 0.0, returns: Sequence[int] = ()) -> Call:
        heapq.heappush(self.queue, call := Call(method, args, priority, returns))
        return call  # It starts at the next poll, so that the most urgent of several goes first.

    def result(self, call: Call) -> Any:
        if self.queue and call.done and time.monotonic() > self.last_poll + _GLANCE_SECONDS:
            self.poll(0)
        while not call.done:
            self.poll(_WATCH_SECONDS)
        return call.result

    def cancel(self, call: Call) -> None:
        call.complete(None)
        for member in self.members:
            if member.call is call:
                member.actor.cancel.remote(call.number)

    def poll(self, seconds: float) -> None:
        self._start()
        seconds, busy = min(max(seconds, 0), _WATCH_SECONDS), {m.pending: m for m in self.members if m.pending}
        if not busy:
            time.sleep(seconds)
            return
        if len(busy) < self.size and self.arena.touch_ahead():  # An idle actor's core is free for that.
            seconds = 0
        for reference in ray.wait(list(busy), timeout=seconds)[0]:
            self._collect(busy[reference])
        self._start()
        self._watch()
        self.last_poll = time.monotonic()

    def _start(self) -> None:
        idle = [member for member in self.members if member.pending is None]
        while idle and self.queue:
            if not (call := heapq.heappop(self.queue)).done:
                member, args, rooms = idle.pop(), list(call.args), []
                if member.near:
                    args = [a if isinstance(a, ray.ObjectRef) else self.arena.send(a, member.held) for a in args]
                    rooms = [self.arena.take(length, member.held) for length in call.returns]
                member.pending = member.actor.call.remote(self.context, call.number, call.method, rooms, *args)
                member.call, member.progress_asked, member.last_moved = call, None, time.monotonic()

    def _collect(self, member: _Member) -> None:
        call, reference, member.call, member.pending = member.call, member.pending, None, None
        try:
            result = fetch(reference)
        except ray.exceptions.RayError as error:
            if call is None:
                raise RunError(f"A client actor could not start: {error}") from None
            self._retry(member, call, "died", " ".join(str(error).split())[:700])
        except (InputError, RunError):
            if call is None or not call.done:
                raise
        else:
            if call is None:
                member.near = result
            elif not call.done:
                call.complete(result)
        member.held = []

    def _retry(self, member: _Member, call: Call, fate: str, cause: str) -> None:
        self.forfeited.append(member.held)
        member.await_start()
        call.deaths += 1
        if call.deaths == MAX_DEATHS:
            orders = fold(call.args[0], list, operator.add) if call.method == "train" else []
            clients = f" of clients {[order.client for order in orders][:20]}" if orders else ""
            raise RunError(f"{MAX_DEATHS} actors in a row {fate} on the same {call.method} job{clients}. {cause}")
        self.warnings.append(f"A client actor {fate}. Its work was done again.")
        heapq.heappush(self.queue, call)

    def _watch(self) -> None:
        now = time.monotonic()
        for member in self.members:
            if member.call is None or now - member.last_moved < min(5, self.hang_seconds / 4):
                continue
            if member.progress_asked is None:
                member.progress_asked = member.actor.progress.remote()
            if ray.wait([member.progress_asked], timeout=0.05)[0]:
                asked, member.progress_asked = member.progress_asked, None
                try:
                    if (progress := ray.get(asked)) != member.progress:
                        member.progress, member.last_moved = progress, now
                except ray.exceptions.RayError:
                    continue  # Its call is about to fail too.
            if now - member.last_moved > self.hang_seconds:
                ray.kill(member.actor, no_restart=False)
                self._retry(member, member.call, "hung", "If a batch really takes so long, raise runtime.hang_seconds.")
        if self.patient or any(member.call or member.pending is None for member in self.members):
            self.last_staffed = now
        elif now - self.last_staffed > (limit := max(60, self.hang_seconds)):
            raise RunError(f"No client actor has been up for {limit:g} s. See `ray status` for what the cluster lacks.")
