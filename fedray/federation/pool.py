"""The server's view of its client actors, whether they are Ray's or its own process."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fedray.base.vectors import Vector

_numbers = itertools.count()


@dataclass(eq=False)
class Call:
    """A call of one of `Host`'s methods, on whichever actor is free."""

    method: str
    args: tuple[Any, ...]
    priority: float = 0.0
    returns: Sequence[int] = ()
    """The bytes of each large array that its result is expected to hold."""
    number: int = field(default_factory=lambda: next(_numbers))
    done: bool = False
    result: Any = None
    deaths: int = 0

    def __lt__(self, other: "Call") -> bool:
        return (self.priority, self.number) < (other.priority, other.number)

    def complete(self, result: Any) -> None:
        self.result, self.done, self.args = result, True, ()


class Pool(ABC):
    def __init__(self) -> None:
        self.warnings: list[str] = []
        """What the driver should tell the user after this round."""

    @property
    def size(self) -> int:
        """The number of actors."""
        return 1

    def share(self, value: Any) -> Any:
        """A stand-in to pass to several calls, so that the value is sent once."""
        return value

    def detach(self, vector: Vector) -> Vector:
        """A part of a result, in a form that can be kept without keeping the rest."""
        return vector

    def submit(self, method: str, *args: Any, priority: float = 0.0, returns: Sequence[int] = ()) -> Call:
        """Calls with a lower priority start first."""
        return Call(method, args, priority, returns)

    @abstractmethod
    def result(self, call: Call) -> Any: ...

    def poll(self, seconds: float) -> None:
        """Wait until a call completes, or for this long. Only the wall clock needs this and `cancel`."""
        raise NotImplementedError

    def cancel(self, call: Call) -> None:
        raise NotImplementedError
