"""The driver claims a folder, opens a server on it, follows its rounds, and writes the result."""

import contextlib
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedray.base import files
from fedray.base.errors import TrainingFailed
from fedray.base.terminal import console, warn
from fedray.data.store import DividedStore
from fedray.federation.experiment import Experiment, Setup, prepare
from fedray.federation.messages import Inspect
from fedray.runs.progress import Display
from fedray.runs.session import Session
from fedray.runtime.backend import Backend
from fedray.server.loop import Finished, Progress
from fedray.settings.schema import Settings
from fedray.storage import manifest, migrations
from fedray.storage.folder import RunFolder, check_vacant, claimed
from fedray.storage.state import Record
from fedray.tracking.entries import run_entry
from fedray.tracking.mirror import Status

OnRound = Callable[[Record], bool | None]


@dataclass(frozen=True)
class Role:
    """How a run that belongs to a study or a comparison differs from one that stands alone."""

    name: str | None = None
    parent: Path | None = None
    params: dict[str, Any] = field(default_factory=dict)
    test: bool = True


def execute(
    settings: Settings,
    session: Session,
    display: Display,
    *,
    resuming: bool = False,
    on_round: OnRound | None = None,
    role: Role = Role(),
    backend: Backend | None = None,
) -> RunFolder:
    """Run settings that have been `placed`, to their end or until `on_round` returns True."""
    began = time.monotonic()
    folder = RunFolder(Path(str(settings.output)))
    with contextlib.ExitStack() as ending:
        if resuming:
            ending.enter_context(claimed(folder.path))
        else:
            check_vacant(folder.path)
        setup, store, request = _prepared(settings, session, folder if resuming else None)
        settings = setup.settings
        if settings.tracking.enabled:
            session.mirror.start()
        backend = backend or session.backends(settings.runtime, most_actors=max(2, settings.cohort))[0]
        reporting = role.parent is None if settings.tracking.report is None else settings.tracking.report
        if reporting:
            from fedray.reports.run import write_report  # Matplotlib loads while the actors start.
        inspection = backend.inspect(setup, store, request)
        experiment = setup.with_model(inspection.facts, manifest.noise(folder) if resuming else None)
        experiment.timeline()

        # All input is now known to be good, so this is the first moment at which anything is written.
        if resuming:
            manifest.reopen(folder, settings)
        else:
            ending.enter_context(claimed(folder.path))
            check_vacant(folder.path)
            manifest.create(folder, experiment, store)

        entry = run_entry(settings, role.name, role.parent, role.params)

        def post(status: Status, error: str | None = None) -> None:
            if settings.tracking.enabled:
                session.mirror.post(replace(entry, status=status, error=error))

        try:
            display.start(experiment, store.dataset, backend.description)
            progress = backend.open(experiment, store, inspection.first_model, folder.path, time.monotonic() - began)
            post("RUNNING")
            stopped = _follow(settings, backend, progress, display, on_round, role.name)
            _write_result(folder, backend.finish(role.test), experiment, store)
            if reporting:
                if settings.tracking.enabled:
                    session.mirror.hurry()
                write_report(folder)
        except KeyboardInterrupt:
            post("KILLED")
            if role.parent is None:
                console(stderr=True).print(f"Stopped. Continue with: fedray resume {shlex.quote(str(folder.path))}")
            raise
        except BaseException as error:
            try:
                if isinstance(error, TrainingFailed):
                    files.write(folder.failure, str(error))
                    if reporting:
                        write_report(folder)
            finally:
                post("FAILED", str(error))
            raise
        post("PRUNED" if stopped and role.parent else "FINISHED")
    return folder


def _write_result(folder: RunFolder, finished: Finished, experiment: Experiment, store: DividedStore) -> None:
    from fedray.reports.clients import Clients
    from fedray.reports.tables import as_csv
    from fedray.runs import row_files

    row_files.write_splits(folder, experiment, store)
    if finished.test_outputs is not None:
        row_files.write_predictions(folder, experiment, store, finished.test_outputs)
    details = {} if finished.test_outputs is None else folder.read("details.json")
    clients = Clients.of_run(folder)
    files.write(folder.path / "clients.csv", as_csv(clients.frame(details)))
    of_attack = {"bad_weight": clients.bad_weight} if clients.bad else {}
    files.write_json(folder.result, {**finished.result, **of_attack, "mlflow_run_id": None})


def _prepared(settings: Settings, session: Session, resumed: RunFolder | None) -> tuple[Setup, DividedStore, Inspect]:
    """Load and divide the data. A run that is resumed is held to what it began with."""
    if resumed is None:
        return *prepare(settings, session.dataset(settings.data, settings.reading)), Inspect()
    first_format = manifest.first_format(resumed)
    dataset = session.dataset(migrations.data_settings(settings.data, first_format), settings.reading)
    setup, store = prepare(settings, dataset.as_in_run(resumed.about()), first_format)
    manifest.check_settings(resumed, setup.settings)
    manifest.check_inputs(resumed, setup, store)
    if setup.is_private:
        setup = replace(setup, secret=manifest.secret(resumed))
    return setup, store, manifest.inspection_for_resume(resumed)


def _follow(
    settings: Settings,
    backend: Backend,
    progress: Progress,
    display: Display,
    on_round: OnRound | None,
    name: str | None,
) -> bool:
    """Play the rounds, and say whether the callback stopped the run early."""
    whose = f"{name}: " if name else ""  # The runs of a study or a comparison share one terminal.
    with display.rounds(settings, progress.record) as show:
        for warning in progress.warnings:
            warn(whose + warning)
        while not progress.done:
            progress = backend.play_round()
            for warning in progress.warnings:
                warn(whose + warning)
            show(progress.record)
            if on_round and on_round(dict(progress.record)) and not progress.done:
                return True
    return False
