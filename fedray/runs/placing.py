"""Where a run's folder, store and data lie, also after its project has been moved."""

from pathlib import Path
from typing import Any

from fedray.base import places, references
from fedray.settings import trees, yaml_files
from fedray.settings.schema import Settings


def placed(settings: Settings) -> Settings:
    """Return the settings with their output, store and data folder spelt out."""
    from fedray.data.readers import named

    data = settings.data
    if named.is_named(data.name) and data.name != "digits":
        data = data.model_copy(update={"root": str(named.folder(data.root))})
    uri = places.tracking_uri(settings.tracking.uri)
    if settings.tracking.enabled:
        places.check_store(uri)
    tracking = settings.tracking.model_copy(update={"uri": uri})
    output = places.lasting(settings.output) if settings.output else places.new_output()
    return settings.model_copy(update={"output": str(output), "tracking": tracking, "data": data})


def saved_settings(folder: Path) -> dict[str, Any]:
    """Read a run folder's `config.yaml`, with the paths that have moved together with the folder brought up to date."""
    saved = trees.flatten(trees.normalise(yaml_files.read(folder / "config.yaml"), folder))
    old_folder = Path(saved.get("output") or folder)
    if old_folder == folder:
        return saved
    followed = {key: _followed(value, old_folder, folder) for key, value in saved.items()}
    if store := places.sqlite_file(saved.get("tracking.uri") or ""):
        followed["tracking.uri"] = _followed_store(store, old_folder, folder)
    return followed


def _followed(value: Any, old_folder: Path, folder: Path) -> Any:
    """Return where a file or a user's module lies now, if it is gone from where it was. Other values stay."""
    if not isinstance(value, str) or not Path(value).is_absolute() or Path(value).exists():
        return value
    moved = places.moved_along(Path(value), old_folder, folder)
    if references.is_reference(value):
        found = references.anchor(moved.name, moved.parent)
        still_there = references.anchor(moved.name, Path(value).parent) != moved.name
        return value if still_there or found == moved.name else found
    return str(moved) if moved.exists() else value


def _followed_store(store: Path, old_folder: Path, folder: Path) -> str | None:
    """A copied project logs to its own copy of the store. A folder from another machine logs to the default one."""
    moved = places.moved_along(store, old_folder, folder)
    if moved.exists():
        return f"{places.SQLITE}{moved}"
    return f"{places.SQLITE}{store}" if store.parent.exists() else None
