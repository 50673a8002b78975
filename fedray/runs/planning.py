"""A run's timeline, worked out without training."""

from dataclasses import dataclass, replace

from pathlib import Path

import numpy as np

from fedray.data.dataset import Dataset
from fedray.federation.experiment import Experiment
from fedray.storage.state import Event
from fedray.base.terminal import byte_size, console, show_pairs, show_table
from fedray.runs.progress import summary

_CLIENTS_SHOWN = 20


@dataclass(frozen=True)
class Plan:
    """What a run would do, if no update is rejected and no accuracy target ends it early."""

    experiment: Experiment
    dataset: Dataset
    events: list[Event]
    totals: dict[str, float]
    """`round`, `sim_seconds`, `bytes_up` and `bytes_down` at the end."""

    @classmethod
    def of(cls, experiment: Experiment, dataset: Dataset) -> "Plan":
        experiment, events, buffered = with_plain_layout(experiment), [], list[Event]()
        settings, timeline = experiment.settings, experiment.timeline()
        clock = timeline.clock
        while not settings.is_over(experiment.totals(clock)):
            clock.round += 1
            for turn in settings.schedule.play(timeline):
                ended = [Event.of(job, clock.round, experiment.job_bytes[1]) for job in turn.jobs]
                events += ended
                buffered = [] if turn.step else buffered + [event for event in ended if event.status == "accepted"]
        for event in buffered:
            event.status = "unused"
        return cls(experiment, dataset, events + Event.unfinished(clock), experiment.totals(clock))

    @property
    def class_counts(self) -> np.ndarray:
        return self.experiment.client_rows.class_counts(self.dataset.train, len(self.dataset.classes))

    def write_page(self, path: Path) -> Path:
        from fedray.reports.run import write_plan

        events = [vars(event) for event in self.events]
        return write_plan(path, self.totals, events, self.class_counts, self.dataset.classes, None)

    def show(self) -> None:
        experiment, totals, counts = self.experiment, self.totals, self.class_counts
        durations, statuses = experiment.timeline().durations, ("accepted", "late", "lost", "unused")
        jobs = np.zeros((len(durations), len(statuses)), int)
        for event in self.events:
            jobs[event.client, statuses.index(event.status)] += 1
        show_pairs(summary(experiment, self.dataset))
        for note in experiment.notes:
            console().print(f"Note: {note}")
        slowest = np.sort(np.argsort(-durations, kind="stable")[:_CLIENTS_SHOWN])
        console().print(
            f"\nThe {len(slowest)} slowest of {len(durations):,} clients:" if len(slowest) < len(durations) else ""
        )
        rows = [
            [c, experiment.sizes[c], self._main_classes(counts[c]), f"{durations[c]:.2f}", *jobs[c, :3]]
            for c in slowest
        ]
        show_table(["client", "images", "main classes", "job s", *statuses[:3]], [list(map(str, row)) for row in rows])
        left_out = np.flatnonzero((jobs[:, 0] == 0) & (jobs[:, 1:3].sum(axis=1) > 0))
        show_pairs(
            {
                "Job time": "fastest {:.2f} s, median {:.2f} s, slowest {:.2f} s".format(
                    *np.quantile(durations, [0, 0.5, 1])
                ),
                "Jobs": ", ".join(f"{count:,} {status}" for status, count in zip(statuses, jobs.sum(axis=0))),
                "Always dropped": ", ".join(map(str, left_out[:30])) + "…" * (len(left_out) > 30) or "nobody",
                "Time": f"{totals['round']} rounds, {totals['sim_seconds']:,.1f} simulated s",
                "Traffic": f"{byte_size(totals['bytes_up'])} up, {byte_size(totals['bytes_down'])} down",
            }
        )

    def _main_classes(self, counts: np.ndarray) -> str:
        main = [label for label in np.argsort(-counts, kind="stable")[:2] if counts[label]]
        return ", ".join(f"{self.dataset.classes[label][:14]} ({counts[label] / counts.sum():.0%})" for label in main)


def with_plain_layout(experiment: Experiment) -> Experiment:
    """Builds the model here, only to count what would travel."""
    from fedray.models import building
    from fedray.models import lora
    from fedray.accel.trial import plain_layout

    recipe = experiment.recipe
    module, _ = building.build(recipe)
    module = lora.adapt(module, recipe) if recipe.lora else module
    return replace(experiment, layout=plain_layout(module, recipe.lora is not None))
