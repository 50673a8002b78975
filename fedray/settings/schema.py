"""The sections are composed into the settings of one run, which refuse what does not go together."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Self, get_args

from pydantic import Field, model_validator

from fedray.base import hub
from fedray.base.parts import BadKey, Choice, Need, Part, Section
from fedray.data.partitions import PARTITIONS, Partition
from fedray.data.settings import Data, Reading
from fedray.methods.aggregator_kinds import AGGREGATORS
from fedray.methods.aggregators import Aggregator
from fedray.methods.algorithms import ALGORITHMS, Algorithm
from fedray.methods.attacks import ATTACKS, Attack
from fedray.methods.compression import COMPRESSORS, Compressor
from fedray.methods.optimisers import SERVER_OPTIMISERS, ServerOptimiser
from fedray.methods.privacy import PRIVACIES, ClientLevel, Privacy
from fedray.methods.robust import Robust
from fedray.methods.weighting import WEIGHTINGS, Weighting
from fedray.models.settings import Lora, Model
from fedray.settings.sections import Evaluate, Runtime, Stop, Tracking
from fedray.tasks.kinds import TASKS
from fedray.tasks.task import BY_CLIENT, Task, with_client_forms
from fedray.timing.availability import AVAILABILITIES, Availability
from fedray.timing.devices import DEVICES, Devices
from fedray.timing.schedules import SCHEDULES, FedBuff, Schedule
from fedray.timing.selection import SELECTIONS, Selection
from fedray.training.personal import PERSONALISATIONS, Personalisation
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
    task: Annotated[Task, TASKS] = _DEFAULT
    partition: Annotated[Partition, PARTITIONS] = _DEFAULT
    model: Model = _DEFAULT
    lora: Lora | None = None
    local: Local = _DEFAULT
    algorithm: Annotated[Algorithm, ALGORITHMS] = _DEFAULT
    personal: Annotated[Personalisation, PERSONALISATIONS] = _DEFAULT
    weighting: Annotated[Weighting, WEIGHTINGS] = _DEFAULT
    aggregator: Annotated[Aggregator, AGGREGATORS] = _DEFAULT
    privacy: Annotated[Privacy, PRIVACIES] = _DEFAULT
    attack: Annotated[Attack, ATTACKS] = _DEFAULT
    server: Annotated[ServerOptimiser, SERVER_OPTIMISERS] = _DEFAULT
    schedule: Annotated[Schedule, SCHEDULES] = _DEFAULT
    compression: Annotated[Compressor, COMPRESSORS] = _DEFAULT
    devices: Annotated[Devices, DEVICES] = _DEFAULT
    availability: Annotated[Availability, AVAILABILITIES] = _DEFAULT
    selection: Annotated[Selection, SELECTIONS] = _DEFAULT
    evaluate: Evaluate = _DEFAULT
    runtime: Runtime = _DEFAULT
    tracking: Tracking = _DEFAULT

    @property
    def cohort(self) -> int:
        assert self.clients_per_round, "set when the data is partitioned"
        return self.clients_per_round

    @property
    def reading(self) -> Reading:
        return Reading(
            self.task.reads, self.data.tokenizer or (self.model.name if hub.is_named(self.model.name) else None)
        )

    @property
    def keeps_residual(self) -> bool:
        return self.compression.error_feedback and not self.algorithm.corrects_compression

    @property
    def delivers_intact(self) -> bool:
        """Whether the server rebuilds the very update that was trained. A user's hooks may clip it, or add noise."""
        return not (self.compression.compresses or self.algorithm.changes_updates)

    @property
    def needs_single_updates(self) -> bool:
        """If no part reads or changes a single client's update, a stack can be summed on its device."""
        return any(Need.SINGLE_UPDATES in section.needs() for section in self._sections().values())

    @property
    def has_own_methods(self) -> bool:
        """Whether a user's own code is given the model's vectors."""
        methods = (self.algorithm, self.weighting, self.aggregator, self.server, self.compression, self.attack)
        return not all(method.is_built_in for method in methods)

    def parts(self) -> dict[str, Part]:
        return {name: value for name, value in self if isinstance(value, Part)}

    def spent(self, record: Mapping[str, Any]) -> float:
        """The share of the run's budget, in rounds or in simulated time, that is gone after this line of history."""
        seconds = record.get("sim_seconds", 0) / self.stop.sim_seconds if self.stop.sim_seconds else 0
        return min(1, max(record.get("round", 0) / self.rounds, seconds))

    def is_over(self, record: Mapping[str, Any]) -> bool:
        return self.spent(record) == 1 or self._is_on_target(record) or self.is_out_of_patience(record)

    def score(self, record: Mapping[str, Any]) -> float:
        """Give a round's value of `evaluate.best_by`, turned so that higher is better."""
        value = record.get(f"val_{self.evaluate.best_by}")
        return -sys.float_info.max if value is None else self._sign * value

    @property
    def _sign(self) -> int:
        return -1 if with_client_forms(self.task.directions())[self.evaluate.best_by] == "lower" else 1

    def _is_on_target(self, record: Mapping[str, Any]) -> bool:
        if self.stop.target is not None and self.score(record) >= self._sign * self.stop.target:
            return True
        accuracy = record.get(f"val_{BY_CLIENT}accuracy" if self.personal.personalises else "val_accuracy")
        return self.stop.val_accuracy is not None and (accuracy or 0) >= self.stop.val_accuracy

    def is_out_of_patience(self, record: Mapping[str, Any]) -> bool:
        if self.stop.patience is None or "best_round" not in record:
            return False
        return record["round"] - record["best_round"] >= self.stop.patience * self.evaluate.every

    @model_validator(mode="before")
    @classmethod
    def _uniform_default(cls, given: Any) -> Any:
        """Under some choices the default weighting is uniform."""
        weighting = given.get("weighting", {})
        chosen = (_chosen(given, name) for name in ("schedule", "aggregator", "privacy"))
        is_uniform = any(
            getattr(part, "asynchronous", False) or issubclass(part, Robust | ClientLevel) for part in chosen
        )
        if is_uniform and isinstance(weighting, Mapping):
            return {**given, "weighting": {"kind": "uniform", **weighting}}
        return given

    @model_validator(mode="after")
    def _combines(self) -> Self:
        self._check_counts()
        sections = self._sections()
        forbidden = {need: reason for section in sections.values() for need, reason in section.forbids().items()}
        # The weighting comes last, since the schedule may have chosen it.
        for name, section in sorted(sections.items(), key=lambda pair: pair[0] == "weighting"):
            for need in Need:
                if need in forbidden and need in section.needs():
                    label = section.kind if isinstance(section, Part) else "it"
                    raise BadKey(name, f"{label} needs {need.value}, but {forbidden[need]}")
        return self

    @model_validator(mode="after")
    def _default_rates(self) -> Self:
        """A learning rate that is not given follows the other choices."""
        lagging = self.schedule.asynchronous or self.algorithm.has_inertia
        if lagging and self.server.cautious_lr and "lr" not in self.server.model_fields_set:
            vars(self)["server"] = self.server.model_copy(update={"lr": self.server.cautious_lr})
        if "lr" not in self.local.model_fields_set:
            rate = self.local.default_rate(fine_tuning=self.model.is_pretrained and self.lora is None)
            vars(self)["local"] = self.local.model_copy(update={"lr": rate})
        return self

    def _sections(self) -> dict[str, Section]:
        return {name: value for name, value in self if isinstance(value, Section)}

    def _check_counts(self) -> None:
        if self.clients_per_round is None:
            return
        if self.clients and self.clients_per_round > self.clients:
            raise BadKey(
                "clients_per_round", f"it is more than the {self.clients} clients. Lower it, or raise clients."
            )
        arrivals = self.rounds * self.clients_per_round
        if isinstance(self.schedule, FedBuff) and self.schedule.buffer > arrivals:
            raise BadKey("schedule.buffer", f"the run has only {arrivals} arrivals, so it would never fill. Lower it.")


def _chosen(given: Mapping[str, Any], name: str) -> type[Part]:
    """Give the class that a section names. One that is wrong is refused later, with its own key."""
    choice = choices()[name]
    section = given.get(name)
    with contextlib.suppress(BadKey):
        if isinstance(section, Mapping):
            return choice.part(str(section.get("kind", choice.default)))
    return choice.base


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
