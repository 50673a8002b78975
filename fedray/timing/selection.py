"""A selection policy chooses who trains, among the clients that are online and idle."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from fedray.base.errors import InputError
from fedray.base.parts import Choice, Need, Part


@dataclass(frozen=True)
class Clients:
    """A policy knows this. But for `available`, each array has an entry for every client."""

    available: np.ndarray
    """These are the numbers of the clients that may be chosen."""
    sizes: np.ndarray
    job_seconds: np.ndarray
    losses: np.ndarray
    """This is the mean loss of a client's last accepted job, and is infinite before the first.

    After a job whose update did not come, it is the lowest of any client's.
    """
    rms_losses: np.ndarray
    """This is the root mean square of the losses of that job's examples."""
    last_rounds: np.ndarray
    """That job began in this round. It is 0 before the first."""
    round: int
    cohort: int
    rng: np.random.Generator


class Selection(Part):
    """This is the base of the policies."""

    @abstractmethod
    def choose(self, clients: Clients, count: int) -> Iterable[int]:
        """Give from one to `count` of `clients.available`, which has at least that many."""

    @property
    def reads_losses(self) -> bool:
        return True

    def needs(self) -> set[Need]:
        return {Need.SELECTION, Need.UNNOISED}

    def check(self, clients: int, cohort: int) -> None:
        """Refuse a run in which the policy could change nothing."""


class Uniform(Selection):
    """Every client is as likely as any other."""

    kind: str = "uniform"

    def choose(self, clients: Clients, count: int) -> Iterable[int]:
        return clients.rng.choice(clients.available, count, replace=False)

    @property
    def reads_losses(self) -> bool:
        return False

    def needs(self) -> set[Need]:
        return set()


class _FullCohort(Selection):
    """These policies always choose as many clients as they may."""

    def check(self, clients: int, cohort: int) -> None:
        if cohort == clients:
            raise InputError(f"selection: {self.kind} has no choice, since all train at once. Lower clients_per_round.")


class PowerOfChoice(_FullCohort):
    """Draw candidates in proportion to size, and train those with the highest last loss (Cho et al., 2022)."""

    kind: str = "power_of_choice"
    candidates: PositiveInt | None = Field(None, description="d, the candidates for a whole cohort. Default: twice it.")

    def check(self, clients: int, cohort: int) -> None:
        super().check(clients, cohort)
        if self.candidates and not cohort <= self.candidates <= clients:
            raise InputError(f"selection.candidates: it must be from the cohort's {cohort} to the {clients} clients.")

    def choose(self, clients: Clients, count: int) -> Iterable[int]:
        wanted = math.ceil((self.candidates or 2 * clients.cohort) * count / clients.cohort)
        drawn = _draw(clients, clients.available, clients.sizes, min(wanted, len(clients.available)))
        return _highest(clients, drawn, clients.losses[drawn], count)


class Oort(_FullCohort):
    """Prefer clients whose losses are high and whose jobs are quick, and explore the rest (Lai et al., 2021)."""

    kind: str = "oort"
    seconds: PositiveFloat | None = Field(None, description="T, the preferred job time. Default: the median client's.")

    def choose(self, clients: Clients, count: int) -> Iterable[int]:
        is_tried = clients.last_rounds[clients.available] > 0
        tried = clients.available[is_tried]
        untried = clients.available[~is_tried]
        share = max(0.2, 0.9 * 0.98 ** (clients.round - 1))
        # Rounding at random keeps the share even where one client is chosen at a time.
        explored = math.floor(share * count + clients.rng.random())
        explored = min(max(explored, count - len(tried)), len(untried))
        preferred = self.seconds or np.median(clients.job_seconds)
        penalties = np.minimum(1, preferred / clients.job_seconds) ** 2
        new = _draw(clients, untried, clients.sizes * penalties, explored)
        if explored == count:
            return new
        return [*new, *_highest(clients, tried, self.utilities(clients, tried) * penalties[tried], count - explored)]

    def utilities(self, clients: Clients, tried: np.ndarray) -> np.ndarray:
        """Statistical utility is capped at its 95th percentile and scaled from 0 to 1. Waiting adds to it."""
        statistical = clients.sizes[tried] * clients.rms_losses[tried]
        statistical = np.minimum(statistical, np.quantile(statistical, 0.95))
        scaled = (statistical - statistical.min()) / (np.ptp(statistical) or 1)
        return scaled + np.sqrt(0.1 * math.log(clients.round) / clients.last_rounds[tried])


def _draw(clients: Clients, among: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    if not count:
        return among[:0]
    return clients.rng.choice(among, count, replace=False, p=weights[among] / weights[among].sum())


def _highest(clients: Clients, among: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Ties are broken at random."""
    return among[np.lexsort((clients.rng.random(len(among)), -values))[:count]]


SELECTIONS = Choice(Selection, (Uniform, PowerOfChoice, Oort))
