"""Availability says when each client is online."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import Field

from fedray.base.parts import Choice, Need, Part
from fedray.data.client_names import ClientFinder
from fedray.data.readers.tables import Row, Table

MOST_SECONDS = 1e8
_TICKS = 1_000_000
"""Windows are counted in whole microseconds, so that a client is online at the very time at which its window opens."""


@dataclass(frozen=True)
class Hours:
    """Each client is online in some windows of time, which repeat with one period. All times here are in ticks."""

    clients: int
    period: int
    owners: np.ndarray
    """Each window is this client's. They are in order."""
    starts: np.ndarray
    lengths: np.ndarray

    def online(self, now: float) -> np.ndarray:
        """Say for each client whether it is online."""
        is_online = np.zeros(self.clients, bool)
        is_online[self.owners[self._ticks_left(now, slice(None)) > 0]] = True
        return is_online

    def stays_online(self, client: int, now: float, seconds: float) -> bool:
        """Say whether a client is online now, and for so many seconds more."""
        own = slice(*np.searchsorted(self.owners, [client, client + 1]))
        is_endless = self.lengths[own] >= self.period
        return bool((is_endless | (self._ticks_left(now, own) >= max(1, round(seconds * _TICKS)))).any())

    def _ticks_left(self, now: float, windows: slice) -> np.ndarray:
        return self.lengths[windows] - (round(now * _TICKS) - self.starts[windows]) % self.period

    def next_opening(self, now: float) -> float:
        """Give the first second after now at which a window opens."""
        soonest = round(now * _TICKS) + 1
        return (soonest + int(((self.starts - soonest) % self.period).min())) / _TICKS

    def longest_stays(self) -> np.ndarray:
        """Give the most seconds for which each client stays online."""
        stays = np.zeros(self.clients)
        np.maximum.at(stays, self.owners, np.where(self.lengths < self.period, self.lengths / _TICKS, math.inf))
        return stays


class Availability(Part):
    """This is the base of the ways to say when clients are online."""

    @abstractmethod
    def hours(self, clients: int, names: Sequence[str] | None, rng: np.random.Generator) -> Hours | None:
        """None means that every client is always online. Clients that are sites have `names`."""

    def needs(self) -> set[Need]:
        return set() if type(self) is Always else {Need.MORE_THAN_A_SUM}


class Always(Availability):
    """Every client is always online."""

    kind: str = "always"

    def hours(self, clients: int, names: Sequence[str] | None, rng: np.random.Generator) -> None:
        return None


class Daily(Availability):
    """Each client is online once a day, from a time of its own."""

    kind: str = "daily"
    share: float = Field(0.5, gt=0, le=1, description="The share of the day for which a client is online.")
    day_seconds: float = Field(
        86400.0, ge=1e-3, le=MOST_SECONDS, description="The length of a day. Shorten it for a run that lasts minutes."
    )

    def hours(self, clients: int, names: Sequence[str] | None, rng: np.random.Generator) -> Hours:
        day = round(self.day_seconds * _TICKS)
        starts = (rng.random(clients) * day).astype(np.int64)
        return Hours(clients, day, np.arange(clients), starts, np.full(clients, round(self.share * day)))


class Trace(Availability):
    """Read the clients' windows from a table. A client that has no row is never online."""

    kind: str = "file"
    path: str = Field(description="A CSV: client (a number, or a site's name), start, end, in seconds from the start.")
    repeat_seconds: float | None = Field(
        None, ge=1e-3, le=MOST_SECONDS, description="The trace begins again after this time. Default: its last end."
    )

    def hours(self, clients: int, names: Sequence[str] | None, rng: np.random.Generator) -> Hours:
        table = Table(Path(self.path), ("client", "start", "end"), ())
        finder = ClientFinder(clients, names)
        windows = defaultdict[int, list[tuple[int, int]]](list)
        for row in table.rows:
            try:
                client = finder.number_of(row.cells["client"].strip().removesuffix(".0"))
            except LookupError as error:
                raise row.error(str(error)) from None
            windows[client].append(self._window(table, row))
        last_end = max(end for own in windows.values() for _, end in own)
        period = round(self.repeat_seconds * _TICKS) if self.repeat_seconds else last_end
        joined = [(client, *window) for client in sorted(windows) for window in _joined(windows[client], period)]
        owners, starts, ends = np.array(joined, np.int64).T
        return Hours(clients, period, owners, starts, ends - starts)

    def _window(self, table: Table, row: Row) -> tuple[int, int]:
        start, end = (table.number(row, name) for name in ("start", "end"))
        if self.repeat_seconds and end > self.repeat_seconds:
            raise row.error(f"end is {end:g}, after availability.repeat_seconds. Raise that, or cut the window in two.")
        if not 0 <= start < start + 1 / _TICKS <= end <= MOST_SECONDS:
            raise row.error(
                f"the window is from {start:g} to {end:g}. Count seconds from the run's start, from 0 to "
                f"{MOST_SECONDS:g}, and end after the start."
            )
        return round(start * _TICKS), round(end * _TICKS)


def _joined(windows: list[tuple[int, int]], period: int) -> list[tuple[int, int]]:
    """Join one client's windows that touch or overlap, across the end of the period too."""
    joined: list[tuple[int, int]] = []
    for start, end in sorted(windows):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    if len(joined) > 1 and joined[0][0] == 0 and joined[-1][1] == period:
        _, first_end = joined.pop(0)
        joined[-1] = (joined[-1][0], period + first_end)
    return joined


AVAILABILITIES = Choice(Availability, (Always, Daily, Trace))
