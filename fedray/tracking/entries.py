"""What MLflow is told about a run, from its settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedray.settings import trees
from fedray.settings.schema import Settings
from fedray.settings.sections import Tracking
from fedray.storage import manifest
from fedray.storage.folder import RunFolder
from fedray.tasks.task import Task
from fedray.tracking.link import Link
from fedray.tracking.mirror import Entry, Status

# These say where and how fast a run goes, or are named in the summary's first words.
_NOT_IN_SUMMARY = ("output", "tracking.", "runtime.", "data.root", "data.name", "model.name", "algorithm.kind")


def run_entry(
    settings: Settings, name: str | None = None, parent: Path | None = None, params: Mapping[str, Any] | None = None
) -> Entry:
    """Describe a run whose settings have been placed. A study or a comparison gives the other arguments."""
    tracking = settings.tracking
    output = Path(str(settings.output))
    flat = trees.flatten(manifest.public(settings))
    return Entry(
        folder=str(output),
        uri=str(tracking.uri),
        experiment=tracking.experiment,
        name=name or output.name,
        params={**flat, **(params or {})},
        summary=_summary(flat, settings.task),
        parent=str(parent) if parent else None,
        error=RunFolder(output).why_it_failed(),
        log_model=parent is None if tracking.model is None else tracking.model,
    )


def parent_entry(folder: Path, tracking: Tracking, kind: str, params: Mapping[str, Any]) -> Entry:
    """Describe a study or a comparison, whose `params` say what it varies."""
    varied = "; ".join(f"{key}: {_in_words(value)}" for key, value in params.items() if value)
    summary = f"This {kind} has {varied}."
    return Entry(str(folder), str(tracking.uri), tracking.experiment, folder.name, dict(params), summary)


def end_status(folder: Path) -> Status:
    """Return how a run that is not live has ended. Only its link can tell that it crashed or was pruned."""
    linked = Link.read(folder).status
    run = RunFolder(folder)
    if run.result.exists():
        return "PRUNED" if linked == "PRUNED" else "FINISHED"
    return "FAILED" if linked == "FAILED" or run.failure.exists() else "KILLED"


def is_settled(folder: Path, status: Status) -> bool:
    """Say whether MLflow has been given this end state, and all that goes with it."""
    link = Link.read(folder)
    return link.status == status and link.complete


def _summary(flat: Mapping[str, Any], task: Task) -> str:
    """Name the method, the model and the data, and then every setting that is not at its default."""
    defaults = trees.flatten(Settings().model_dump())
    chosen = task.model_dump(exclude_defaults=True)
    defaults |= {f"task.{key}": flat.get(f"task.{key}") for key in type(task).model_fields if key not in chosen}
    changed = [
        f"{key.removesuffix('.kind')}={_in_words(value)}"
        for key, value in flat.items()
        if value != defaults.get(key) and not key.startswith(_NOT_IN_SUMMARY)
    ]
    text = f"{_short(flat['algorithm.kind'])} trains {_short(flat['model.name'])} on {_short(flat['data.name'])}"
    return f"{text}, with {', '.join(changed)}." if changed else f"{text}."


def _in_words(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_in_words(inner)}" for key, inner in value.items())
    return ", ".join(map(_short, value)) if isinstance(value, list) else _short(value)


def _short(value: Any) -> str:
    """Leave the folders out of a path, and most digits out of a number that was drawn at random."""
    if isinstance(value, float):
        return f"{value:g}"
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else str(value)
