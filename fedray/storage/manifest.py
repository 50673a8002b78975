"""A run writes these files before its first round, and is held to them when it is resumed."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fedray.base import files, places, references
from fedray.base.errors import InputError
from fedray.base.layout import Layout
from fedray.base.secrecy import KEY_BYTES, Secret
from fedray.data.store import DividedStore
from fedray.federation.experiment import Experiment, Setup, fingerprints
from fedray.federation.messages import Inspect
from fedray.settings import trees, yaml_files
from fedray.settings.schema import Settings
from fedray.storage import migrations
from fedray.storage.folder import FORMAT, RunFolder

_MANIFEST = "checkpoint/run.json"
_KEY = "checkpoint/key"
# These change no number. Files named by path are held to their contents instead.
_FREE_SECTIONS = ("output", "tracking")
_FREE_KEYS = (
    *("data.name", "data.root", "partition.path", "model.weights", "weighting.data", "devices.path"),
    *("availability.path", "evaluate.test"),
    *("runtime.actors", "runtime.gpus_per_actor", "runtime.address"),
    *("runtime.replay", "runtime.hang_seconds", "runtime.checkpoint_seconds"),
)


def public(settings: Settings) -> dict[str, Any]:
    """Give the settings as they may be stored and shown."""
    tree = settings.model_dump()
    tree["tracking"]["uri"] = settings.tracking.uri and places.redact(settings.tracking.uri)
    return tree


def arithmetic(settings: Settings) -> dict[str, Any]:
    """Give the settings that decide a run's numbers, as dotted keys."""
    extendable = {"stop", "rounds"} if settings.local.lr_schedule == "constant" else {"stop"}
    keys = binding(settings.model_dump(exclude=extendable))
    keys.pop("privacy.epsilon", None)  # A resume keeps the run's noise, and may raise its budget.
    return keys


def binding(tree: dict[str, Any]) -> dict[str, Any]:
    """Give the keys of a tree that can change a result, as JSON would give them back."""
    flat = trees.flatten({name: value for name, value in tree.items() if name not in _FREE_SECTIONS})
    return json.loads(json.dumps({key: _unplaced(value) for key, value in flat.items() if key not in _FREE_KEYS}))


def create(folder: RunFolder, experiment: Experiment, store: DividedStore) -> None:
    folder.checkpoint.mkdir(exist_ok=True)
    manifest = {
        "format": FORMAT,
        "first_format": FORMAT,
        "settings": arithmetic(experiment.settings),
        "fingerprints": fingerprints(experiment, store),
        "layout": asdict(experiment.layout),
        "client_names": experiment.roster.client_names,
        "noise": experiment.accountant and experiment.accountant.noise,
    }
    if experiment.is_private:
        _write_secret(folder, experiment.secret)
    files.write(folder.path / _MANIFEST, json.dumps(manifest))
    model = experiment.model
    about = {"format": FORMAT, **store.dataset.about(), **model.preprocessing, "outputs": model.outputs}
    about["metrics"] = experiment.task.directions()
    personal = experiment.settings.personal
    if experiment.is_private:
        about["privacy"] = experiment.settings.privacy.kind
    if bad_clients := experiment.settings.attack.count(len(experiment.roster.sizes)):
        about["bad_clients"] = bad_clients
    if personal.personalises:
        about["local_tensors"] = sorted(personal.local_tensors(model))
        about["client_names"] = experiment.roster.client_names  # A folder may be handed on without its checkpoint.
    files.write_json(folder.path / "model.json", about)
    files.write(folder.path / "class_counts.json", json.dumps(experiment.roster.class_counts.as_json()))
    rows = [store.rows(client).tolist() for client in range(len(experiment.roster.sizes))]
    files.write(folder.path / "partition.json", json.dumps(rows))
    write_config(folder, experiment.settings)  # From here on the folder counts as a run.


def reopen(folder: RunFolder, settings: Settings) -> None:
    """A run that goes on writes checkpoints in today's format, which an older fedray must then refuse."""
    manifest = {**folder.read(_MANIFEST), "format": FORMAT, "first_format": first_format(folder)}
    files.write(folder.path / _MANIFEST, json.dumps(manifest))
    write_config(folder, settings)
    folder.result.unlink(missing_ok=True)
    folder.failure.unlink(missing_ok=True)


def noise(folder: RunFolder) -> float | None:
    return folder.read(_MANIFEST).get("noise")


def secret(folder: RunFolder) -> Secret:
    """Rounds that were played again with other noise would tell more than ε allows."""
    path = folder.path / _KEY
    key = path.read_bytes() if path.exists() else b""
    if len(key) != KEY_BYTES:
        raise InputError(f"{path} is missing or damaged, and a private run cannot go on without it. Put it back.")
    return Secret(key)


def _write_secret(folder: RunFolder, secret: Secret) -> None:
    with files.replacing(folder.path / _KEY) as partial:
        partial.touch(0o600)
        partial.chmod(0o600)
        partial.write_bytes(secret.key)


def first_format(folder: RunFolder) -> int:
    return folder.read(_MANIFEST).get("first_format", 1)


def write_config(folder: RunFolder, settings: Settings) -> None:
    files.write(folder.config, yaml_files.dumps(public(settings)))


def check_settings(folder: RunFolder, settings: Settings) -> None:
    then = migrations.settings(folder.read(_MANIFEST)["settings"])
    now = arithmetic(settings)
    if settings.rounds < (played := len(folder.history())):
        raise InputError(f"rounds: {folder.path} has already played {played}. A resume can only add to that.")
    for key, value in then.items():
        if now.get(key, "unset") != value:
            raise InputError(
                f"{key}: {folder.path} ran with {value!r}, and {now.get(key)!r} would change its arithmetic. "
                "Leave it as it was, or start a new run."
            )


def check_inputs(folder: RunFolder, setup: Setup, store: DividedStore) -> None:
    stored = migrations.fingerprints(folder.read(_MANIFEST)["fingerprints"])
    for name, fingerprint in fingerprints(setup, store).items():
        if stored[name] != fingerprint:
            raise InputError(f"{name} has changed since {folder.path} began. Put it back, or start a new run.")


def inspection_for_resume(folder: RunFolder) -> Inspect:
    """The run keeps the layout that its checkpoints are in, and reads its model's outputs as it did."""
    layout = TypeAdapter(Layout).validate_python(folder.read(_MANIFEST)["layout"])
    return Inspect(layout, folder.about()["outputs"])


def _unplaced(value: Any) -> Any:
    """A user's module is the same one in another folder, as it is in each Ray job's copy."""
    if isinstance(value, list):
        return list(map(_unplaced, value))
    return Path(value).name if isinstance(value, str) and references.is_reference(value) else value
