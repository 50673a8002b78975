"""An experiment is all that is fixed before the first round, but for the examples themselves."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash

from fedray.base import references
from fedray.base.errors import InputError
from fedray.base.layout import Layout
from fedray.base.portions import Portion
from fedray.base.randomness import stream
from fedray.base.secrecy import Secret
from fedray.data.dataset import Dataset
from fedray.data.store import DividedStore, Roster
from fedray.federation import budget
from fedray.federation.division import division_of
from fedray.federation.fitting import check_own_rows, fitted, own_row_notes
from fedray.methods.accounting import Accountant
from fedray.methods.aggregators import Aggregator, Mixing, Terms
from fedray.methods.exact_lora import ExactLora
from fedray.methods.privacy import ClientLevel, Private, SampleLevel
from fedray.methods.secure.aggregator import Overhead, Secure
from fedray.methods.weighting import Guided
from fedray.models.recipe import Recipe
from fedray.settings.loading import validate
from fedray.settings.schema import Settings, choices
from fedray.tasks.task import Task
from fedray.timing.availability import Hours
from fedray.timing.devices import Fleet
from fedray.timing.schedules import FedBuff
from fedray.timing.timeline import Clock, Timeline
from fedray.training.facts import ModelFacts
from fedray.training.personal import LocalOnly
from fedray.training.transforms import Transform

DEFAULT_COHORT = 10


@dataclass(frozen=True)
class Setup:
    """This follows from the settings and the data, before any worker has built the model."""

    settings: Settings
    roster: Roster
    recipe: Recipe
    fleet: Fleet
    hours: Hours | None
    notes: list[str]
    transform: Transform | None
    secret: Secret
    """Noise and masks come from this. It is kept with the checkpoint, and nowhere else."""

    @property
    def task(self) -> Task:
        return self.settings.task

    @property
    def is_private(self) -> bool:
        return isinstance(self.settings.privacy, Private)

    @cached_property
    def job_seed(self) -> int:
        """Under privacy, what a job draws is secret too."""
        return self.secret.seed if self.is_private else self.settings.seed

    def with_model(self, model: ModelFacts, noise: float | None = None) -> "Experiment":
        """A private run that is resumed keeps the `noise` that it began with."""
        shared = {field.name: getattr(self, field.name) for field in fields(Setup)}
        experiment = Experiment(**shared, model=model, accountant=None)
        return replace(experiment, accountant=budget.accountant(experiment, noise)) if self.is_private else experiment


def prepare(settings: Settings, dataset: Dataset, first_format: int | None = None) -> tuple[Setup, DividedStore]:
    """Divide the data among the clients, and deal them their devices."""
    from fedray.methods.guide import special_guide

    settings = fitted(settings, dataset)
    seed = settings.seed
    client_rows = settings.partition.divide(dataset.train, settings.clients, stream(seed, "partition"))
    clients = len(client_rows)
    cohort = settings.clients_per_round or min(DEFAULT_COHORT, clients)
    settings = validate(Settings, {**dict(settings), "clients": clients, "clients_per_round": cohort})

    guide = None
    guide_notes: list[str] = []
    if isinstance(settings.weighting, Guided):
        guide, guide_notes = special_guide(settings.weighting, dataset, settings.data.root)
    store = DividedStore(dataset, division_of(settings, dataset, client_rows, guide))
    check_own_rows(settings, store)
    roster = store.describe()

    recipe = Recipe.of(settings.model, settings.lora, seed, dataset.train.shape, settings.task, dataset.about())
    transform = settings.local.transform
    keeps_labels_aligned = dataset.task in ("segmentation", "language")
    setup = Setup(
        settings=settings,
        roster=roster,
        recipe=replace(recipe, from_format_1=first_format == 1),
        fleet=settings.devices.fleet(clients, stream(seed, "devices")),
        hours=settings.availability.hours(clients, client_rows.names, stream(seed, "availability")),
        notes=[*dataset.notes, *client_rows.notes, *guide_notes, *own_row_notes(roster)],
        transform=Transform.of(transform, keeps_labels_aligned) if transform else None,
        secret=Secret.of_seed(seed) if getattr(settings.privacy, "repeatable", False) else Secret.drawn(),
    )
    return setup, store


def fingerprints(setup: Setup, store: DividedStore) -> dict[str, str]:
    """Whatever the settings only name is summed up here by its contents."""
    client_rows = store.division.client_rows
    hours = setup.hours
    contents = {
        "partition": client_rows.order.tobytes() + client_rows.bounds.tobytes(),
        "devices": np.array(list(vars(setup.fleet).values()), np.float32).tobytes(),
        "availability": np.array([hours.owners, hours.starts, hours.lengths]).tobytes() if hours else b"",
        "model.weights": setup.recipe.start or b"",
    }
    for name in choices():
        contents[f"the code of {name}"] = references.source_of(getattr(setup.settings, name).kind).encode()
    functions = [setup.task.loss, *setup.task.metrics, setup.settings.local.transform]
    contents["the code of a loss, metric or transform"] = "".join(
        map(references.source_of, filter(None, functions))
    ).encode()
    return {
        "data": store.dataset.fingerprint,
        "weighting.data": store.division.guide.fingerprint if store.division.guide else "",
        **{name: xxhash.xxh3_64_hexdigest(content) for name, content in contents.items()},
    }


class JobBytes(NamedTuple):
    down: int
    up: int


@dataclass(frozen=True)
class Experiment(Setup):
    model: ModelFacts
    accountant: Accountant | None

    @property
    def layout(self) -> Layout:
        return self.model.layout

    @cached_property
    def aggregator(self) -> Aggregator:
        rate = self.settings.schedule.mixing_rate()
        return self.settings.aggregator if rate is None else Mixing(rate=rate, window=self.settings.cohort)

    @cached_property
    def terms(self) -> Terms:
        return Terms(self.layout, self.settings.weighting.size_share)

    @cached_property
    def client_state(self) -> dict[str, int]:
        """Each client keeps vectors of these names and lengths."""
        kept = {"memory": self.settings.algorithm.remembers, "residual": self.settings.keeps_residual}
        lengths = {name: self.layout.size for name, is_kept in kept.items() if is_kept}
        return lengths | ({"personal": self.personal.size} if self.personal.size else {})

    @cached_property
    def personal(self) -> Portion:
        """Each client keeps values of its own for these tensors."""
        return Portion.of(self.layout, self.settings.personal.kept_tensors(self.model))

    @cached_property
    def local(self) -> Portion:
        """These tensors never travel. The server's vectors keep their first values."""
        return Portion.of(self.layout, self.settings.personal.local_tensors(self.model))

    @cached_property
    def travelling(self) -> Portion:
        personal = self.settings.personal
        portion = Portion.of(self.layout, self.layout.names - personal.local_tensors(self.model))
        if not portion.trainable and not isinstance(personal, LocalOnly):
            raise InputError(f"personal: {personal.kind} would keep all of this model local. Use personal=local.")
        if self.exact_lora and self.local.size:
            adapters = {
                name for adapter in self.model.anatomy.adapters for name in (adapter.a, adapter.b, adapter.base)
            }
            if adapters & personal.local_tensors(self.model):
                raise InputError(
                    "personal: lora.aggregate exact needs every adapter to travel. Use lora.aggregate=mean."
                )
        return portion

    @cached_property
    def exact_lora(self) -> ExactLora | None:
        return ExactLora(self.layout, self.model.anatomy.adapters) if self.recipe.moves_base else None

    @cached_property
    def memory_shares(self) -> np.ndarray:
        """Each client's memory has this part in the server's."""
        return self.settings.weighting.population_shares(self.roster.sizes)

    @cached_property
    def job_bytes(self) -> JobBytes:
        algorithm = self.settings.algorithm
        dense = 4 * self.travelling.trainable
        buffers = 0 if self.exact_lora else 4 * self.travelling.buffers.size
        down = dense + buffers + (dense if algorithm.downloads_memory else 0)
        if self.exact_lora:
            down += 4 * self.exact_lora.download_entries(self.settings.cohort, len(self.roster.sizes))
        up = self.settings.compression.length(self.travelling.trainable) + buffers
        up += dense if algorithm.measures_sensitivity else 0
        return JobBytes(down + self._overhead.bytes_down, up + self._overhead.bytes_up)

    @cached_property
    def summed(self) -> dict[str, int]:
        """An update has vectors of these names and lengths."""
        privacy = self.settings.privacy
        lengths = {
            "delta": self.layout.size,
            "buffers": self.layout.buffer_size,
            "sensitivity": self.layout.size if self.settings.algorithm.measures_sensitivity else 0,
            "unclipped": int(isinstance(privacy, ClientLevel) and privacy.is_adaptive),
        }
        return {name: length for name, length in lengths.items() if length}

    @cached_property
    def _overhead(self) -> Overhead:
        aggregator = self.settings.aggregator
        if not isinstance(aggregator, Secure):
            return Overhead(0, 0, exchanges=1)
        finds_scale = not isinstance(self.settings.privacy, ClientLevel)
        return aggregator.overhead(self.settings.cohort, len(self.summed), finds_scale)

    def timeline(self, clock: Clock | None = None) -> Timeline:
        settings = self.settings
        sizes = self.roster.sizes
        samples = settings.local.samples(sizes) * settings.algorithm.passes
        samples = samples + settings.personal.further_samples(settings.local, sizes)
        if settings.local.sam:
            samples = 2 * samples
        if settings.algorithm.measures_sensitivity:
            samples = samples + sizes
        durations = self.fleet.durations(samples, *self.job_bytes, self._overhead.exchanges)
        is_poisson = isinstance(settings.privacy, ClientLevel)
        timeline = Timeline(
            seed=self.job_seed if is_poisson else settings.seed,
            cohort=settings.cohort,
            durations=durations,
            dropout=self.fleet.dropout,
            clock=clock or Clock(),
            hours=self.hours,
            selection=settings.selection,
            sizes=sizes,
            is_poisson=is_poisson,
            keeps_ledger=isinstance(settings.privacy, SampleLevel),
        )
        schedule = settings.schedule
        settings.aggregator.check(schedule.buffer if isinstance(schedule, FedBuff) else settings.cohort)
        settings.schedule.check(replace(timeline, clock=Clock(round=1)))
        return timeline

    def totals(self, clock: Clock) -> dict[str, float]:
        """Every job that starts downloads, and every arrival has uploaded."""
        totals = {
            "round": clock.round,
            "sim_seconds": clock.now,
            "bytes_up": self.job_bytes.up * clock.arrivals,
            "bytes_down": self.job_bytes.down * clock.jobs_started,
        }
        if self.accountant:
            totals["epsilon"] = self.accountant.epsilon(budget.steps_taken(self, clock))
        return totals
