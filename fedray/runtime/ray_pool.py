"""Calls are spread over Ray actors. A call whose actor dies or hangs is simply made again."""

import heapq
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from fedray.base.errors import InputError, RunError
from fedray.base.vectors import Vector
from fedray.federation.messages import Request, Train
from fedray.federation.pool import Call, Pool
from fedray.federation.stacks import items_of
from fedray.runtime.arena import Arena, beacon

MAX_DEATHS = 4
_WATCH_SECONDS = 0.5
_GLANCE_SECONDS = 0.002


def fetch(reference: Any) -> Any:
    """Do as `ray.get` does, but raise what the actor raised."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | RunError | ray.exceptions.RayError):
            raise error.cause from None
        raise RunError(str(error)) from None


def cause_of(error: Exception) -> str:
    """Ray's account of a death is cut down to one line."""
    return " ".join(str(error).split())[:700]


@dataclass(eq=False)
class _Member:
    actor: Any
    pending: Any = None
    """The actor is busy with this: a call's result or, with no call, its answer that it is up."""
    call: Call | None = None
    progress: int | None = None
    progress_asked: Any = None
    last_moved: float = 0.0
    near: bool = False
    """Whether it can reach the arena."""
    held: list[Any] = field(default_factory=list)
    """Its call may read or write these slots."""

    def await_start(self) -> None:
        self.call = None
        self.pending = self.actor.reaches.options(max_task_retries=-1).remote(beacon())


class RayPool(Pool):
    def __init__(self, patient: bool) -> None:
        super().__init__()
        self.patient = patient
        """On an autoscaling cluster, actors are worth waiting for however long they take."""
        self.members: list[_Member] = []
        self.queue: list[Call] = []
        self.last_poll = 0.0

        # `begin` sets these anew for each run.
        self.context: Any = None
        self.hang_seconds = 0.0
        self.last_staffed = 0.0
        self.broadcasts: list[tuple[Any, Any]] = []
        """These are the last two values that were broadcast, with their stand-ins."""
        self.arena = Arena()
        self.forfeited: list[Any] = []
        """An actor that was given up on may still write to its slots, so they are not used again."""

    @property
    def size(self) -> int:
        return len(self.members)

    def enlist(self, actors: list[Any]) -> None:
        for actor in actors:
            member = _Member(actor)
            member.await_start()
            self.members.append(member)

    def begin(self, context: Any, hang_seconds: float) -> None:
        """Turn to another run, dropping what is left of the last."""
        for call in [*self.queue, *(member.call for member in self.members if member.call)]:
            self.cancel(call)
        self.context = context
        self.hang_seconds = hang_seconds
        self.last_staffed = time.monotonic()
        self.broadcasts = []
        self.arena = Arena()
        self.forfeited = []
        self.warnings.clear()

    def broadcast(self, value: Any) -> Any:
        if not any(held is value for held, _ in self.broadcasts):
            put = self.arena.copy if all(member.near for member in self.members) else ray.put
            self.broadcasts = [*self.broadcasts[-1:], (value, put(value))]
        return next(stand_in for held, stand_in in self.broadcasts if held is value)

    def detach(self, vector: Vector) -> Vector:
        return vector if self.arena.holds(vector) else vector.copy()

    def submit(
        self, request: Request, *downloads: Any, priority: float = 0.0, result_bytes: Sequence[int] = ()
    ) -> Call:
        """A call starts at the next poll, so that the most urgent of several goes first."""
        call = Call(request, downloads, priority, result_bytes)
        heapq.heappush(self.queue, call)
        return call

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
        self._start_calls()
        seconds = min(max(seconds, 0), _WATCH_SECONDS)
        busy = {member.pending: member for member in self.members if member.pending}
        if not busy:
            time.sleep(seconds)
            return
        if len(busy) < self.size and self.arena.touch_ahead():  # An idle actor's core is free for that.
            seconds = 0
        for reference in ray.wait(list(busy), timeout=seconds)[0]:
            self._collect(busy[reference])
        self._start_calls()
        self._watch()
        self.last_poll = time.monotonic()

    def _start_calls(self) -> None:
        idle = [member for member in self.members if member.pending is None]
        while idle and self.queue:
            call = heapq.heappop(self.queue)
            if not call.done:
                self._start(call, idle.pop())

    def _start(self, call: Call, member: _Member) -> None:
        # Each is an argument of its own, since Ray fetches a broadcast value only where it is one.
        arguments: list[Any] = [call.request, *call.downloads]
        places = []
        if member.near:
            arguments = [
                one if isinstance(one, ray.ObjectRef) else self.arena.send(one, member.held) for one in arguments
            ]
            places = [self.arena.take(length, member.held) for length in call.result_bytes]
        member.pending = member.actor.call.remote(self.context, call.number, places, *arguments)
        member.call = call
        member.progress_asked = None
        member.last_moved = time.monotonic()

    def _collect(self, member: _Member) -> None:
        call, member.call = member.call, None
        reference, member.pending = member.pending, None
        try:
            result = fetch(reference)
        except ray.exceptions.RayError as error:
            if call is None:
                raise RunError(f"A client actor could not start: {error}") from None
            self._retry(member, call, "died", cause_of(error))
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
            job = f"{type(call.request).__name__.lower()} job"
            if isinstance(call.request, Train):
                job += f" of clients {[request.client for request in items_of(call.request.stacks)][:20]}"
            raise RunError(f"{MAX_DEATHS} actors in a row {fate} on the same {job}. {cause}")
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
                        member.progress = progress
                        member.last_moved = now
                except ray.exceptions.RayError:
                    continue  # Its call is about to fail too.
            if now - member.last_moved > self.hang_seconds:
                ray.kill(member.actor, no_restart=False)
                self._retry(member, member.call, "hung", "If a batch really takes so long, raise runtime.hang_seconds.")
        if self.patient or any(member.call or member.pending is None for member in self.members):
            self.last_staffed = now
        elif now - self.last_staffed > (limit := max(60, self.hang_seconds)):
            raise RunError(f"No client actor has been up for {limit:g} s. See `ray status` for what the cluster lacks.")
