"""A run's timeline is worked out without training."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedray.base.terminal import byte_size, console, show_pairs, show_table
from fedray.data.dataset import Dataset
from fedray.federation.experiment import Experiment, Setup
from fedray.methods.secure.aggregator import Secure
from fedray.reports.wording import unforeseeable
from fedray.runs.progress import summary
from fedray.server.secure import SecureRound
from fedray.storage.state import Event

_CLIENTS_SHOWN = 20
_CLIENTS_NAMED = 30
_STATUSES = ("accepted", "late", "lost", "unused")


@dataclass(frozen=True)
class Plan:
    """This is what a run would do, if no update is rejected and no target ends it early."""

    experiment: Experiment
    dataset: Dataset
    events: list[Event]
    totals: dict[str, float]
    """These are `round`, `sim_seconds`, `bytes_up` and `bytes_down` at the end, and any `epsilon`."""

    @classmethod
    def of(cls, setup: Setup, dataset: Dataset) -> "Plan":
        experiment = _with_model_built_here(setup)
        settings = experiment.settings
        timeline = experiment.timeline()
        clock = timeline.clock
        events: list[Event] = []
        buffered: list[Event] = []
        while not settings.is_over(experiment.totals(clock)):
            clock.round += 1
            for turn in settings.schedule.play(timeline):
                ended = [Event.of(job, clock.round, experiment.job_bytes.up) for job in turn.jobs]
                events += ended
                if isinstance(settings.aggregator, Secure) and SecureRound(experiment, turn, clock.round).is_void:
                    for event in ended:
                        event.status = "unused" if event.status == "accepted" else event.status
                buffered = [] if turn.step else buffered + [event for event in ended if event.status == "accepted"]
        for event in buffered:
            event.status = "unused"
        return cls(experiment, dataset, events + Event.unfinished(clock), experiment.totals(clock))

    @property
    def class_counts(self) -> np.ndarray:
        """This is clients × classes."""
        return self.experiment.roster.class_counts.dense()

    def write_page(self, path: Path) -> Path:
        from fedray.reports.clients import Clients
        from fedray.reports.run import write_plan

        roster = self.experiment.roster
        events = [vars(event) for event in self.events]
        clients = Clients(events, roster.class_counts.sparse(), roster.client_names, self.dataset.about(), roster.sizes)
        return write_plan(path, self.totals, clients, self.experiment.settings)

    def show(self) -> None:
        experiment = self.experiment
        totals = self.totals
        durations = experiment.timeline().durations
        jobs = np.zeros((len(durations), len(_STATUSES)), int)
        for event in self.events:
            jobs[event.client, _STATUSES.index(event.status)] += 1
        show_pairs(summary(experiment, self.dataset))
        for note in experiment.notes:
            console().print(f"Note: {note}")
        if caveat := unforeseeable(experiment.settings):
            console().print(f"Note: {caveat}")
        self._show_slowest(durations, jobs)
        accepted, late, lost, _ = jobs.T
        always_dropped = np.flatnonzero((accepted == 0) & (late + lost > 0))
        fastest, median, slowest = np.quantile(durations, [0, 0.5, 1])
        show_pairs(
            {
                "Job time": f"fastest {fastest:.2f} s, median {median:.2f} s, slowest {slowest:.2f} s",
                "Jobs": ", ".join(f"{count:,} {status}" for status, count in zip(_STATUSES, jobs.sum(axis=0))),
                "Always dropped": _listed(experiment, always_dropped),
                "Never picked": _listed(experiment, np.flatnonzero(jobs.sum(axis=1) == 0)),
                "Time": f"{totals['round']} rounds, {totals['sim_seconds']:,.1f} simulated s",
                "Traffic": f"{byte_size(totals['bytes_up'])} up, {byte_size(totals['bytes_down'])} down",
            }
        )

    def _show_slowest(self, durations: np.ndarray, jobs: np.ndarray) -> None:
        roster = self.experiment.roster
        slowest = np.sort(np.argsort(-durations, kind="stable")[:_CLIENTS_SHOWN])
        some_are_left_out = len(slowest) < len(durations)
        console().print(f"\nThe {len(slowest)} slowest of {len(durations):,} clients:" if some_are_left_out else "")
        columns = {
            "client": list(map(roster.name_of, slowest)),
            self.dataset.noun: list(map(str, roster.sizes[slowest])),
        }
        if np.count_nonzero(roster.class_counts.totals) > 1:
            mixes = roster.class_counts.sparse()[slowest].toarray()
            title = "main deciles" if self.dataset.task == "regression" else "main classes"
            columns[title] = list(map(self._main_classes, mixes))
        columns["job s"] = [f"{seconds:.2f}" for seconds in durations[slowest]]
        columns |= {status: list(map(str, counts)) for status, counts in zip(_STATUSES[:3], jobs[slowest].T)}
        show_table(list(columns), list(zip(*columns.values())))

    def _main_classes(self, counts: np.ndarray) -> str:
        main = [label for label in np.argsort(-counts, kind="stable")[:2] if counts[label]]
        return ", ".join(f"{self.dataset.classes[label][:14]} ({counts[label] / counts.sum():.0%})" for label in main)


def _listed(experiment: Experiment, clients: np.ndarray) -> str:
    names = ", ".join(map(experiment.roster.name_of, clients[:_CLIENTS_NAMED]))
    return names + ("…" if len(clients) > _CLIENTS_NAMED else "") or "nobody"


def _with_model_built_here(setup: Setup) -> Experiment:
    """The model is built only to check it, and to count what would travel."""
    from fedray.base.determinism import CPU
    from fedray.training.inspection import BuiltModel, inspect

    return setup.with_model(inspect(BuiltModel.of(setup.recipe, CPU)))
