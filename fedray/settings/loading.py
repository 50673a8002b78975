"""From a file, a dictionary and overrides to validated settings, or a message that names the key."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from fedray.base.errors import InputError
from fedray.base.parts import BadKey, Section, UnknownKey
from fedray.settings import trees, yaml_files
from fedray.settings.schema import Settings, sections

SettingsSource = str | os.PathLike[str] | Mapping[str, Any] | None
S = TypeVar("S", bound=Section)


def read(source: SettingsSource) -> tuple[Mapping[str, Any], Path]:
    """What a source holds, and the folder that its paths start from."""
    if source is None or isinstance(source, Mapping):
        return source or {}, Path.cwd()
    return yaml_files.read(Path(source).expanduser()), Path(source).expanduser().absolute().parent


def load(source: SettingsSource = None, *overrides: Mapping[str, Any] | None) -> Settings:
    tree = trees.normalise(*read(source))
    for layer in overrides:
        tree = trees.merge(tree, trees.normalise(layer or {}, Path.cwd()))
    return validate(Settings, tree)


def validate(section: type[S], tree: Mapping[str, Any]) -> S:
    try:
        return section.model_validate(tree)
    except ValidationError as error:
        raise InputError(_explain(error.errors()[0], section is Settings)) from None


def _explain(error: Any, whole_run: bool) -> str:
    path = [str(step) for step in error["loc"]]
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, BadKey):
        path.append(cause.key)
    key = ".".join(path)
    if isinstance(cause, UnknownKey) and whole_run and (elsewhere := _elsewhere(key, "Did you mean" in str(cause))):
        return f"{key}: unknown key. Did you mean {elsewhere}?"
    if isinstance(cause, UnknownKey) and len(path) > 1:
        return f"{key}: {str(cause).replace('mean ', 'mean ' + '.'.join(path[:-1]) + '.')}"
    if cause is not None:
        return f"{key}: {cause}" if key else str(cause)
    if error["type"] == "missing":
        return f"{key} is needed here. Set it."
    if error["type"] == "model_type":
        return f"{key} is a section: give it keys and values, not {error['input']!r}."
    return f"{key}: {error['msg'].replace('Input should', 'it should')}, not {error['input']!r:.80}."


def _elsewhere(key: str, near_in_section: bool) -> str:
    """Keys of other sections or kinds that the user may have meant."""
    known = {f"{name}.{field}" for name, kinds in sections().items() for kind in kinds for field in kind.model_fields}
    same_name = sorted(other for other in known if other.endswith("." + key.rpartition(".")[2]))
    if same_name or near_in_section:
        return " or ".join(same_name)
    return "".join(difflib.get_close_matches(key, known, n=1, cutoff=0.8))
