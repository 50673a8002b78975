"""What a run writes before its first round, and what a resumed run is held to."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fedray.base import files, places, references
from fedray.base.errors import InputError
from fedray.base.layout import Layout
from fedray.data.dataset import Dataset
from fedray.federation.experiment import Experiment
from fedray.settings import trees, yaml_files
from fedray.settings.schema import Settings
from fedray.storage.folder import FORMAT, RunFolder

_MANIFEST = "checkpoint/run.json"
# These change no number. Files named by path are held to their contents instead.
_FREE_SECTIONS = ("output", "tracking")
_FREE_KEYS = (
    *("data.name", "data.root", "partition.path", "model.weights", "weighting.data", "devices.path", "evaluate.test"),
    *("runtime.actors", "runtime.gpus_per_actor", "runtime.address"),
    *("runtime.replay", "runtime.hang_seconds", "runtime.checkpoint_seconds"),
)


def public(settings: Settings) -> dict[str, Any]:
    """The settings as they may be stored and shown."""
    tree = settings.model_dump()
    tree["tracking"]["uri"] = settings.tracking.uri and places.redact(settings.tracking.uri)
    return tree


def arithmetic(settings: Settings) -> dict[str, Any]:
    """The settings that decide a run's numbers, as dotted keys."""
    extendable = {"stop", "rounds"} if settings.local.lr_schedule == "constant" else {"stop"}
    return binding(settings.model_dump(exclude=extendable))


def binding(tree: dict[str, Any]) -> dict[str, Any]:
    """The keys of a tree that can change a result, as JSON would give them back."""
    flat = trees.flatten({name: value for name, value in tree.items() if name not in _FREE_SECTIONS})
    return json.loads(json.dumps({key: _unplaced(value) for key, value in flat.items() if key not in _FREE_KEYS}))


def create(folder: RunFolder, experiment: Experiment, dataset: Dataset) -> None:
    assert experiment.layout
    folder.checkpoint.mkdir(exist_ok=True)
    manifest = {
        "format": FORMAT,
        "settings": arithmetic(experiment.settings),
        "fingerprints": experiment.fingerprints(dataset),
        "layout": asdict(experiment.layout),
    }
    files.write(folder.path / _MANIFEST, json.dumps(manifest))
    client_rows, train = experiment.client_rows, dataset.train
    model = {"format": FORMAT, **dataset.about()}
    files.write_json(folder.path / "model.json", model)
    files.write(
        folder.path / "class_counts.json", json.dumps(client_rows.class_counts(train, len(dataset.classes)).tolist())
    )
    files.write(
        folder.path / "partition.json", json.dumps([client_rows[client].tolist() for client in range(len(client_rows))])
    )
    write_config(folder, experiment.settings)  # From here on the folder counts as a run.


def write_config(folder: RunFolder, settings: Settings) -> None:
    files.write(folder.config, yaml_files.dumps(public(settings)))


def check_settings(folder: RunFolder, settings: Settings) -> None:
    then, now = folder.read(_MANIFEST)["settings"], arithmetic(settings)
    if settings.rounds < (played := len(folder.history())):
        raise InputError(f"rounds: {folder.path} has already played {played}. A resume can only add to that.")
    for key, value in then.items():
        if now.get(key, "unset") != value:
            raise InputError(
                f"{key}: {folder.path} ran with {value!r}, and {now.get(key)!r} would change its arithmetic. "
                "Leave it as it was, or start a new run."
            )


def check_inputs(folder: RunFolder, experiment: Experiment, dataset: Dataset) -> Layout:
    """Returns the layout that the run's checkpoints are in."""
    manifest = folder.read(_MANIFEST)
    for name, fingerprint in experiment.fingerprints(dataset).items():
        if manifest["fingerprints"][name] != fingerprint:
            raise InputError(f"{name} has changed since {folder.path} began. Put it back, or start a new run.")
    return TypeAdapter(Layout).validate_python(manifest["layout"])


def _unplaced(value: Any) -> Any:
    """A user's module is the same one in another folder, as it is in each Ray job's copy."""
    return Path(value).name if isinstance(value, str) and references.is_reference(value) else value
