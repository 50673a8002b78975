"""The server sees its workers as a pool, whether they are Ray actors or its own process."""

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedray.base.vectors import Vector
from fedray.federation.messages import Downloads, Request

_numbers = itertools.count()


@dataclass(eq=False)
class Call:
    """A call carries one request to whichever worker is free, and later holds its result."""

    request: Request | None
    """It is dropped, with its downloads, once the call is done."""
    downloads: Downloads = ()
    priority: float = 0.0
    result_bytes: Sequence[int] = ()
    """The result is expected to hold large arrays of these sizes."""
    number: int = field(default_factory=lambda: next(_numbers))
    result: Any = None
    deaths: int = 0

    def __lt__(self, other: "Call") -> bool:
        return (self.priority, self.number) < (other.priority, other.number)

    @property
    def done(self) -> bool:
        return self.request is None

    def complete(self, result: Any) -> None:
        self.result = result
        self.request = None
        self.downloads = ()


class Pool(ABC):
    def __init__(self) -> None:
        self.warnings: list[str] = []
        """The driver tells the user these after the round."""

    @property
    def size(self) -> int:
        """This is the number of workers."""
        return 1

    def broadcast(self, value: Any) -> Any:
        """Give a stand-in to pass among the downloads of several calls, so that the value is sent once."""
        return value

    def detach(self, vector: Vector) -> Vector:
        """Give a part of a result in a form that can be kept without keeping the rest."""
        return vector

    def submit(
        self, request: Request, *downloads: Any, priority: float = 0.0, result_bytes: Sequence[int] = ()
    ) -> Call:
        """Calls with a lower priority start first."""
        return Call(request, downloads, priority, result_bytes)

    @abstractmethod
    def result(self, call: Call) -> Any: ...

    def in_turn(self, calls: Iterable[Call]) -> Iterator[Any]:
        """Give the results of calls that are submitted only as workers come free, so that few are in memory."""
        waiting = deque[Call]()
        for call in calls:
            waiting.append(call)
            if len(waiting) > self.size:
                yield self.result(waiting.popleft())
        while waiting:
            yield self.result(waiting.popleft())

    def poll(self, seconds: float) -> None:
        """Wait until a call completes, or for this long. Only the wall clock needs this and `cancel`."""
        raise NotImplementedError

    def cancel(self, call: Call) -> None:
        raise NotImplementedError
