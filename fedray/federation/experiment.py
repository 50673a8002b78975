"""Settings → data, partition, devices and model: all that is fixed before the first round."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xxhash

from fedray.base import references
from fedray.base.layout import Layout
from fedray.base.randomness import stream
from fedray.data.dataset import Dataset, Split
from fedray.data.partitions import ClientRows
from fedray.methods.weighting import Guided
from fedray.models.recipe import Recipe
from fedray.settings.loading import validate
from fedray.settings.schema import Settings, choices
from fedray.timing.devices import Fleet
from fedray.timing.timeline import Clock, Timeline

DEFAULT_COHORT = 10


@dataclass(frozen=True)
class Experiment:
    """A run without its images, which many runs share."""

    settings: Settings
    recipe: Recipe
    client_rows: ClientRows
    labels: np.ndarray
    """The training labels as the clients have them."""
    fleet: Fleet
    guide: Split | None
    notes: list[str]
    layout: Layout | None = None
    """Set once an actor has looked at the model."""

    @classmethod
    def prepare(cls, settings: Settings, dataset: Dataset) -> "Experiment":
        from fedray.methods.guide import special_guide

        seed, classes = settings.seed, len(dataset.classes)
        client_rows = settings.partition.divide(dataset.train, settings.clients, stream(seed, "partition"))
        cohort = settings.clients_per_round or min(DEFAULT_COHORT, len(client_rows))
        settings = validate(Settings, {**dict(settings), "clients": len(client_rows), "clients_per_round": cohort})
        guided = isinstance(settings.weighting, Guided)
        guide, notes = special_guide(settings.weighting, dataset, settings.data.root) if guided else (None, [])  # type: ignore[arg-type]
        return cls(
            settings,
            Recipe.of(settings.model, settings.lora, seed, dataset.train.shape, classes, dataset.normalised),
            client_rows,
            settings.partition.labels(dataset.train, client_rows, classes, stream(seed, "label noise")),
            settings.devices.fleet(len(client_rows), stream(seed, "devices")),
            guide,
            [*dataset.notes, *client_rows.notes, *notes],
        )

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.client_rows.sizes

    @cached_property
    def job_bytes(self) -> tuple[int, int]:
        """One job's download and upload."""
        assert self.layout
        algorithm, dense, buffers = self.settings.algorithm, 4 * self.layout.trainable, 4 * self.layout.buffer_size
        message = self.settings.compression.length(self.layout.trainable)
        return (
            dense * (1 + algorithm.downloads_memory) + buffers,
            message + dense * algorithm.measures_sensitivity + buffers,
        )

    def timeline(self, clock: Clock | None = None) -> Timeline:
        settings = self.settings
        samples = settings.local.samples(self.sizes) + self.sizes * settings.algorithm.measures_sensitivity
        durations = self.fleet.durations(samples, *self.job_bytes)
        timeline = Timeline(settings.seed, settings.cohort, durations, self.fleet.dropout, clock or Clock())
        settings.schedule.check(replace(timeline, clock=Clock(round=1)))
        return timeline

    def totals(self, clock: Clock) -> dict[str, float]:
        """Every job that starts downloads, and every arrival has uploaded."""
        down, up = self.job_bytes
        sent = {"bytes_up": up * clock.arrivals, "bytes_down": down * clock.jobs_started}
        return {"round": clock.round, "sim_seconds": clock.now, **sent}

    def fingerprints(self, dataset: Dataset) -> dict[str, str]:
        """What the settings only name, by its contents."""
        devices = np.array(list(vars(self.fleet).values()), np.float32)
        contents = {
            "partition": self.client_rows.order.tobytes() + self.client_rows.bounds.tobytes(),
            "devices": devices.tobytes(),
            "model.weights": self.recipe.start or b"",
            **{
                f"the code of {name}": references.source_of(getattr(self.settings, name).kind).encode()
                for name in choices()
            },
        }
        return {
            "data": dataset.fingerprint,
            "weighting.data": self.guide.fingerprint if self.guide else "",
            **{name: xxhash.xxh3_64_hexdigest(content) for name, content in contents.items()},
        }
