"""One run, as the driver sees it: claim a folder, open a server on it, follow its rounds, write the result."""

import contextlib
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedray.base import files
from fedray.data.readers import named
from fedray.federation.experiment import Experiment
from fedray.runtime.backend import Backend
from fedray.runs.session import Session
from fedray.settings import trees
from fedray.settings.schema import Settings
from fedray.storage.state import Record
from fedray.base.terminal import console, warn
from fedray.storage import manifest
from fedray.base import places
from fedray.storage.folder import RunFolder, check_vacant, claimed
from fedray.tracking.mirror import Entry
from fedray.runs.progress import Display

OnRound = Callable[[Record], bool | None]


@dataclass(frozen=True)
class Role:
    """How a run that belongs to a study or a comparison differs from one that stands alone."""

    name: str | None = None
    parent: Path | None = None
    params: dict[str, Any] = field(default_factory=dict)
    test: bool = True


def placed(settings: Settings) -> Settings:
    """The settings with their output, store and data folder spelt out."""
    data = settings.data
    if named.is_named(data.name) and data.name != "digits":
        data = data.model_copy(update={"root": str(named.folder(data.root))})
    tracking = settings.tracking.model_copy(update={"uri": places.tracking_uri(settings.tracking.uri)})
    output = places.lasting(settings.output) if settings.output else places.new_output()
    return settings.model_copy(update={"output": str(output), "tracking": tracking, "data": data})


def mlflow_entry(settings: Settings, role: Role, status: str = "RUNNING") -> Entry:
    tracking, output = settings.tracking, Path(str(settings.output))
    return Entry(
        folder=str(output),
        uri=str(tracking.uri),
        experiment=tracking.experiment,
        name=role.name or output.name,
        params={**trees.flatten(manifest.public(settings)), **role.params},
        parent=str(role.parent) if role.parent else None,
        status=status,
        log_model=role.parent is None if tracking.model is None else tracking.model,
    )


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
    began, folder = time.monotonic(), RunFolder(Path(str(settings.output)))
    with contextlib.ExitStack() as ending:
        if resuming:
            ending.enter_context(claimed(folder.path))
        else:
            check_vacant(folder.path)
        dataset = session.dataset(settings.data)
        if resuming:
            dataset = dataset.as_in_run(folder.read("model.json"))
        experiment = Experiment.prepare(settings, dataset)
        settings = experiment.settings
        if resuming:
            manifest.check_settings(folder, settings)
            experiment = replace(experiment, layout=manifest.check_inputs(folder, experiment, dataset))
        if settings.tracking.enabled:
            session.mirror.start()
        backend = backend or session.backends(settings.runtime, most_actors=max(2, settings.cohort))[0]
        if reporting := role.parent is None if settings.tracking.report is None else settings.tracking.report:
            from fedray.reports.run import write_report  # Matplotlib loads while the actors start.
        blueprint = backend.inspect(experiment, dataset)
        experiment = replace(experiment, layout=blueprint.layout)
        experiment.timeline()

        # All input is now known to be good, so this is the first moment at which anything is written.
        if resuming:
            manifest.write_config(folder, settings)
            folder.result.unlink(missing_ok=True)
        else:
            ending.enter_context(claimed(folder.path))
            check_vacant(folder.path)
            manifest.create(folder, experiment, dataset)

        entry = mlflow_entry(settings, role)

        def post(status: str) -> None:
            if settings.tracking.enabled:
                session.mirror.post(replace(entry, status=status))

        try:
            display.start(experiment, dataset, backend.description)
            backend.open(experiment, dataset, blueprint, folder.path, time.monotonic() - began)
            post("RUNNING")
            stopped = _follow(settings, backend, display, on_round)
            files.write_json(folder.result, {**backend.call("finish", role.test), "mlflow_run_id": None})
            if reporting:
                if settings.tracking.enabled:
                    session.mirror.hurry()
                write_report(folder)
        except BaseException as error:
            interrupted = isinstance(error, KeyboardInterrupt)
            post("KILLED" if interrupted else "FAILED")
            if interrupted and role.parent is None:
                console(stderr=True).print(f"Stopped. Continue with: fedray resume {shlex.quote(str(folder.path))}")
            raise
        post("KILLED" if stopped and role.parent else "FINISHED")
    return folder


def _follow(settings: Settings, backend: Backend, display: Display, on_round: OnRound | None) -> bool:
    """Returns whether the callback stopped the run early."""
    progress, fresh = backend.call("progress"), False
    with display.rounds(settings, progress.record) as show:
        while True:
            for warning in progress.warnings:
                warn(warning)
            if fresh:
                show(progress.record)
                if on_round and on_round(dict(progress.record)) and not progress.done:
                    return True
            if progress.done:
                return False
            progress, fresh = backend.call("play_round"), True
