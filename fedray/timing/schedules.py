"""A schedule says who trains, when the server steps, and who is late."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from fedray.base.errors import InputError, TrainingFailed
from fedray.base.parts import BadKey, Choice, Need, Part, Share, names_in
from fedray.base.vectors import share_of
from fedray.timing.timeline import Timeline, Turn

_DISCOUNT_DEFAULTS: dict[str, dict[str, float]] = {"constant": {}, "polynomial": {"a": 0.5}, "hinge": {"a": 10, "b": 4}}
_MOST_LOST_IN_A_ROW = 20_000


class Schedule(Part):
    """A schedule works in synchronous rounds unless `play` is replaced. Override `choose`, `deadline` or `needed`."""

    asynchronous: ClassVar[bool] = False

    def choose(self, timeline: Timeline) -> list[int]:
        """The clients that start this round."""
        return timeline.sample_cohort()

    def deadline(self, timeline: Timeline) -> float:
        """The seconds after which the round closes."""
        return math.inf

    def needed(self, cohort: int) -> int:
        """The number of arrivals that closes the round."""
        return cohort

    def discount(self, staleness: int) -> float:
        return 1.0

    def mixing_rate(self) -> float | None:
        """A schedule with a rate mixes each arrival into the model at once, rather than averaging it with others."""
        return None

    def needs(self) -> set[Need]:
        needs = set() if type(self) in (Sync, Timeout) else {Need.MORE_THAN_A_SUM}
        return needs | {Need.SHARED_MODEL} if self.asynchronous else needs

    def forbids(self) -> dict[Need, str]:
        forbidden = {}
        if self.asynchronous:
            forbidden[Need.ROUNDS] = f"{self.kind} has no such rounds. Use fedprox with it, or schedule.kind=quorum."
        if not {"sample_cohort", "super"} & names_in(type(self).choose.__code__):
            forbidden[Need.SELECTION] = f"{self.kind} chooses for itself. Use timeline.sample_cohort() in its choose."
        return forbidden

    def check(self, timeline: Timeline) -> None:
        """Refuse a run in which nothing could ever arrive."""
        timeline.selection.check(len(timeline.durations), timeline.cohort)
        if timeline.hours and (timeline.hours.longest_stays() < timeline.durations).all():
            raise InputError(
                f"availability: no client stays online for as long as its job takes. The fastest needs "
                f"{timeline.durations.min():.3g} s: lengthen the windows, or give clients less work."
            )
        self._cohort(timeline)
        fastest = round(float(timeline.durations[timeline.dropout < 1].min()), 9)
        if fastest > self.deadline(timeline):
            typical = float(sorted(timeline.durations)[len(timeline.durations) // 2])
            raise InputError(
                f"schedule.seconds: no client can meet a deadline of {self.deadline(timeline):g} s. The fastest "
                f"needs {fastest:.3g} s and the median {typical:.3g} s: raise it, or give clients less work."
            )

    def _cohort(self, timeline: Timeline) -> list[int]:
        cohort = list(self.choose(timeline))
        clients = range(len(timeline.durations))
        all_known = all(client == int(client) and int(client) in clients for client in cohort)
        if len(set(cohort)) < len(cohort) or not all_known:
            raise InputError(
                f"{self.kind} chose {cohort[:20]}. It must choose distinct clients from 0 to {clients[-1]}."
            )
        return [int(client) for client in cohort]

    def play(self, timeline: Timeline) -> Iterator[Turn]:
        """Play one round."""
        cohort = self._cohort(timeline)
        deadline = timeline.after(self.deadline(timeline))
        for client in cohort:
            timeline.start(client)
        ended = []
        missing = self.needed(len(cohort))
        while missing and timeline.clock.in_flight and (job := timeline.next_ending(deadline)):
            ended.append(job)
            if job.arrived:
                missing -= 1
        yield timeline.turn(ended + timeline.cancel_rest(), step=True)


class Sync(Schedule):
    """Step when the last job ends."""

    kind: str = "sync"


class Timeout(Schedule):
    """Step at a deadline, or earlier if all jobs have ended."""

    kind: str = "timeout"
    seconds: PositiveFloat = Field(description="The deadline, in simulated seconds; `fedray plan` shows job times.")

    def deadline(self, timeline: Timeline) -> float:
        return self.seconds


class Quorum(Schedule):
    """Step when X% of the cohort has arrived."""

    kind: str = "quorum"
    fraction: Share = Field(0.8, description="The share of the cohort to wait for.")

    def needed(self, cohort: int) -> int:
        return max(1, share_of(self.fraction, cohort))


class Asynchronous(Schedule):
    """The server keeps `clients_per_round` jobs in flight. A round is that many arrivals."""

    asynchronous = True
    staleness: Literal["polynomial", "constant", "hinge"] = Field("polynomial", description="How age is discounted.")
    a: NonNegativeFloat | None = Field(None, description="The exponent (polynomial, 0.5) or the slope (hinge, 10).")
    b: NonNegativeFloat | None = Field(None, description="The staleness up to which hinge discounts nothing (4).")

    @model_validator(mode="before")
    @classmethod
    def _fill_discount(cls, given: Any) -> Any:
        staleness = given.get("staleness", "polynomial")
        used = _DISCOUNT_DEFAULTS.get(str(staleness), _DISCOUNT_DEFAULTS["hinge"])
        for key in "ab":
            if key not in used and given.get(key) is not None:
                raise BadKey(key, f"staleness {staleness} would ignore this key. Remove it, or choose hinge.")
        return {**given, **{key: value for key, value in used.items() if given.get(key) is None}}

    @abstractmethod
    def arrivals_per_step(self) -> int: ...

    def discount(self, staleness: int) -> float:
        if self.a is None:
            return 1.0
        if self.b is None:
            return (1 + staleness) ** -self.a
        return 1 / (self.a * max(0, staleness - self.b) + 1)

    def play(self, timeline: Timeline) -> Iterator[Turn]:
        clock = timeline.clock
        if not clock.jobs_started:
            for client in self._cohort(timeline):
                timeline.start(client)
            clock.vacancies = max(0, timeline.cohort - len(clock.in_flight)) if timeline.is_selective else 0
        lost_in_a_row = 0
        while clock.arrivals < clock.round * timeline.cohort:
            if job := timeline.next_ending(timeline.next_chance()):
                lost_in_a_row = 0 if job.arrived else lost_in_a_row + 1
                if lost_in_a_row > _MOST_LOST_IN_A_ROW + timeline.cohort * 100:
                    raise TrainingFailed(
                        f"{lost_in_a_row:,} jobs in a row were lost. Lower the devices' dropout, or keep clients "
                        "online for longer."
                    )
                yield timeline.turn([job], step=job.arrived and clock.arrivals % self.arrivals_per_step() == 0)
                clock.vacancies += 1
            timeline.fill_vacancies()


class FedAsync(Asynchronous):
    """Mix each arriving model into the global one (Xie et al., 2019)."""

    kind: str = "fedasync"
    mixing: Share = Field(0.6, description="The share of a fresh arrival in the next model.")

    def arrivals_per_step(self) -> int:
        return 1

    def mixing_rate(self) -> float:
        return self.mixing

    def forbids(self) -> dict[Need, str]:
        reason = (
            f"{self.kind} mixes models, and would ignore that section. "
            "Use schedule.kind=fedbuff, or set schedule.mixing instead."
        )
        return super().forbids() | {Need.SERVER_STEP: reason}


class FedBuff(Asynchronous):
    """Step each time a buffer of arrivals is full (Nguyen et al., 2022)."""

    kind: str = "fedbuff"
    buffer: PositiveInt = Field(5, description="Arrivals in a server step.")

    def arrivals_per_step(self) -> int:
        return self.buffer


SCHEDULES = Choice(Schedule, (Sync, Timeout, Quorum, FedAsync, FedBuff))
