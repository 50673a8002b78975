"""Loading turns a file or a dictionary, and any overrides, into validated settings. An error names the faulty key."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedray.base.errors import InputError
from fedray.base.parts import BadKey, Section, UnknownKey
from fedray.settings import trees, yaml_files
from fedray.settings.schema import Settings, sections

SettingsSource = str | os.PathLike[str] | Mapping[str, Any] | None


def read(source: SettingsSource) -> tuple[Mapping[str, Any], Path]:
    """Return what a source holds, and the folder that its relative paths start from."""
    if source is None or isinstance(source, Mapping):
        return source or {}, Path.cwd()
    path = Path(source).expanduser()
    return yaml_files.read(path), path.absolute().parent


def load(source: SettingsSource = None, *overrides: Mapping[str, Any] | None) -> Settings:
    """Return a run's settings. The overrides apply in order, and their paths start from the working folder."""
    given, folder = read(source)
    tree = trees.normalise(given, folder)
    for layer in overrides:
        tree = trees.merge(tree, trees.normalise(layer or {}, Path.cwd()))
    return validate(Settings, tree)


def validate[S: Section](section: type[S], tree: Mapping[str, Any]) -> S:
    try:
        return section.model_validate(tree)
    except ValidationError as error:
        raise InputError(_explain(error.errors()[0], whole_run=section is Settings)) from None


def _explain(error: Any, whole_run: bool) -> str:
    """Turn one of pydantic's errors into a message that begins with the dotted key."""
    path = [str(step) for step in error["loc"]]
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, BadKey):
        path.append(cause.key)
    key = ".".join(path)
    if isinstance(cause, UnknownKey):
        has_suggestion = "Did you mean" in str(cause)
        if whole_run and (elsewhere := _keys_elsewhere(key, has_suggestion)):
            return f"{key}: unknown key. Did you mean {elsewhere}?"
        if len(path) > 1:
            # A section suggests its own keys without its name in front.
            section = ".".join(path[:-1])
            return f"{key}: " + str(cause).replace("mean ", f"mean {section}.")
    if cause is not None:
        return f"{key}: {cause}" if key else str(cause)
    if error["type"] == "missing":
        return f"{key} is needed here. Set it."
    if error["type"] == "model_type":
        return f"{key} is a section: give it keys and values, not {error['input']!r}."
    return f"{key}: {error['msg'].replace('Input should', 'it should')}, not {error['input']!r:.80}."


def _keys_elsewhere(key: str, has_suggestion: bool) -> str:
    """Return the keys of any section or kind that the user may have meant, joined by "or".

    Keys of the same name come first. A similar spelling counts only if the key's own section had none to suggest.
    """
    known = {f"{name}.{field}" for name, kinds in sections().items() for kind in kinds for field in kind.model_fields}
    last_name = key.rpartition(".")[2]
    same_name = sorted(other for other in known if other.endswith(f".{last_name}"))
    if same_name or has_suggestion:
        return " or ".join(same_name)
    return " or ".join(difflib.get_close_matches(key, known, n=1, cutoff=0.8))
