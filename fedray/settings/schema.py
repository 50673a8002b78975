"""All the settings of one run, and which of them go together."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self, get_args

from pydantic import Field, model_validator

from fedray.base.parts import BadKey, Choice, Section
from fedray.data.partitions import PARTITIONS, Partition
from fedray.data.settings import Data
from fedray.methods.algorithms import ALGORITHMS, Algorithm, Scaffold
from fedray.methods.compression import COMPRESSORS, Compressor, Dense
from fedray.methods.optimisers import SERVER_OPTIMISERS, ServerOptimiser, Sgd
from fedray.methods.weighting import WEIGHTINGS, Size, Uniform, Weighting
from fedray.models.settings import Lora, Model
from fedray.settings.sections import Evaluate, Runtime, Stop, Tracking
from fedray.timing.devices import DEVICES, Devices
from fedray.timing.schedules import SCHEDULES, Schedule
from fedray.training.settings import Local

Count = Annotated[int, Field(ge=1, le=10_000_000)]
_DEFAULT: Any = Field({}, validate_default=True)


class Settings(Section):
    """One run. The defaults are textbook FedAvg."""

    seed: int = Field(0, ge=0, lt=2**32, description="Every random choice is derived from it.")
    rounds: Count = Field(30, description="Under fedasync and fedbuff, a round is `clients_per_round` arrivals.")
    clients: Count | None = Field(None, description="20, or what a `site` or `file` partition has. 1 is centralised.")
    clients_per_round: Count | None = Field(None, description="10, or all if fewer. Asynchronous: jobs in flight.")
    output: str | None = Field(None, description="The run folder. Default: a new one under `runs/`.")
    stop: Stop = _DEFAULT
    data: Data = _DEFAULT
    partition: Annotated[Partition, PARTITIONS] = _DEFAULT
    model: Model = _DEFAULT
    lora: Lora | None = None
    local: Local = _DEFAULT
    algorithm: Annotated[Algorithm, ALGORITHMS] = _DEFAULT
    weighting: Annotated[Weighting, WEIGHTINGS] = _DEFAULT
    server: Annotated[ServerOptimiser, SERVER_OPTIMISERS] = _DEFAULT
    schedule: Annotated[Schedule, SCHEDULES] = _DEFAULT
    compression: Annotated[Compressor, COMPRESSORS] = _DEFAULT
    devices: Annotated[Devices, DEVICES] = _DEFAULT
    evaluate: Evaluate = _DEFAULT
    runtime: Runtime = _DEFAULT
    tracking: Tracking = _DEFAULT

    @property
    def cohort(self) -> int:
        assert self.clients_per_round, "set when the data is partitioned"
        return self.clients_per_round

    @property
    def keeps_residual(self) -> bool:
        return self.compression.error_feedback and not self.algorithm.corrects_compression

    @property
    def compresses(self) -> bool:
        return type(self.compression) is not Dense

    @property
    def delivers_intact(self) -> bool:
        """Whether the server rebuilds the very update that was trained. A user's hooks may clip it, or add noise."""
        hooks = [(kind.message, kind.rebuild) for kind in (type(self.algorithm), Algorithm, Scaffold)]
        return not self.compresses and hooks[0] in hooks[1:]

    @property
    def needs_only_sums(self) -> bool:
        """Whether no part reads or changes a single client's update."""
        return self.delivers_intact and not self.algorithm.remembers and type(self.weighting) in (Size, Uniform)

    def spent(self, record: Mapping[str, Any]) -> float:
        """The share of the run's budget, in rounds or in simulated time, that is gone after this line of history."""
        seconds = record.get("sim_seconds", 0) / self.stop.sim_seconds if self.stop.sim_seconds else 0
        return min(1, max(record.get("round", 0) / self.rounds, seconds))

    def is_over(self, record: Mapping[str, Any]) -> bool:
        return self.spent(record) == 1 or record.get("val_accuracy", 0) >= (self.stop.val_accuracy or 2)

    @model_validator(mode="before")
    @classmethod
    def _asynchronous_default(cls, given: Any) -> Any:
        schedule, weighting = given.get("schedule"), given.get("weighting", {})
        if isinstance(schedule, Mapping) and isinstance(weighting, Mapping):
            try:
                asynchronous = SCHEDULES.part(str(schedule.get("kind", "sync"))).asynchronous  # type: ignore[attr-defined]
            except BadKey:
                return given
            if asynchronous:
                return {**given, "weighting": {"kind": "uniform", **weighting}}
        return given

    @model_validator(mode="after")
    def _combines(self) -> Self:
        for key, message in self._conflicts():
            raise BadKey(key, message)
        server, lagging = self.server, self.schedule.asynchronous or self.algorithm.has_inertia
        if lagging and server.cautious_lr and "lr" not in server.model_fields_set:
            vars(self)["server"] = server.model_copy(update={"lr": server.cautious_lr})
        return self

    def _conflicts(self) -> Iterator[tuple[str, str]]:
        algorithm, schedule = self.algorithm, self.schedule
        if self.clients and self.clients_per_round and self.clients_per_round > self.clients:
            yield "clients_per_round", f"it is more than the {self.clients} clients. Lower it, or raise clients."
        if schedule.asynchronous and (algorithm.needs_rounds or algorithm.remembers):
            yield (
                "algorithm.kind",
                f"{algorithm.kind} needs every update of a step to start from one model, and {schedule.kind} has no "
                f"such rounds. Use fedprox with {schedule.kind}, or {algorithm.kind} with schedule.kind=quorum.",
            )
        if self.clients_per_round and getattr(schedule, "buffer", 0) > (
            arrivals := self.rounds * self.clients_per_round
        ):
            yield "schedule.buffer", f"the run has only {arrivals} arrivals, so it would never fill. Lower it."
        if schedule.mixing_rate() is not None and self.server != Sgd():
            yield (
                "server",
                f"{schedule.kind} mixes models and has no server optimiser, so it would ignore {self.server.kind} at "
                f"lr {self.server.lr:g}. Use schedule.kind=fedbuff, or set schedule.mixing instead.",
            )
        if algorithm.needs_sgd and self.local.optimizer != "sgd":
            yield (
                "local.optimizer",
                f"{algorithm.kind} reads an update as a sum of gradients, which adamw's is not. "
                "Use sgd with local.momentum, or adamw with fedprox.",
            )
        if algorithm.corrects_compression and self.compression.kind != "none" and not self.compression.error_feedback:
            yield (
                "compression.error_feedback",
                f"{algorithm.kind}'s control variates always feed the error back. Remove the key, or use fedavg.",
            )


def choices() -> dict[str, Choice]:
    """The sections that have a `kind`."""
    fields = Settings.model_fields.items()
    return {name: note for name, field in fields for note in field.metadata if isinstance(note, Choice)}


def sections() -> dict[str, tuple[type[Section], ...]]:
    """Every section, with the classes that it may be."""
    plain = {
        name: (kind,)
        for name, field in Settings.model_fields.items()
        for kind in (field.annotation, *get_args(field.annotation))
        if isinstance(kind, type) and issubclass(kind, Section)
    }
    return {**plain, **{name: choice.parts for name, choice in choices().items()}}
