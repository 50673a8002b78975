"""Before they are validated, settings are a tree of dictionaries. This resolves dotted keys, overrides and paths."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedray.base import hub, references
from fedray.base.errors import InputError
from fedray.base.parts import Part, Section
from fedray.base.places import SQLITE
from fedray.data.readers.named import is_named
from fedray.settings import yaml_files
from fedray.settings.schema import choices, sections

Tree = dict[str, Any]
_PATHS = ("output", "data.root", "partition.path", "model.weights", "devices.path", "availability.path")
"""The values of these keys are paths."""
_SOURCES = ("data.name", "weighting.data")
"""The values of these keys name data: a built-in data set, a path, or a reference to a user's code."""
_CODE = ("model.name", "task.loss", "task.metrics", "local.transform")
"""The values of these keys may be references to a user's code, as may any `kind`."""
_VERBATIM = (*_PATHS, *_SOURCES, "tracking.experiment", "tracking.uri")
"""On the command line, the values of these keys are text and not YAML."""


def normalise(given: Mapping[str, Any], folder: Path) -> Tree:
    """Return a tree of plain values, with shorthands written out and relative paths taken from `folder`."""
    tree: Tree = {}
    for key, value in flatten(given).items():
        if key in sections() and value is None and key != "lora":
            value = {}  # An empty section means its defaults, but an empty `lora` means no LoRA.
        elif isinstance(value, str):
            key = expand_shorthand(key)
        elif key == "lora" and isinstance(value, bool):
            value = {} if value else None
        put(tree, key, anchor(key, value, folder))
    return tree


def expand_shorthand(key: str) -> str:
    """Return the key that a section stands for when it is given one word. Any other key stands for itself."""
    if key in choices():
        return f"{key}.kind"
    if key in ("data", "model"):
        return f"{key}.name"
    return key


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """Return the values under dotted keys. Below the second level a mapping is one value, whose keys are the user's."""
    flat: Tree = {}
    for name, given in tree.items():
        key = f"{prefix}{name}"
        value = plain(given)
        is_section = isinstance(value, dict) and len(value) > 0 and "." not in key
        entries = flatten(value, f"{key}.") if is_section else {key: value}
        if repeated := entries.keys() & flat.keys():
            raise InputError(f"{min(repeated)} is set twice. Keep one.")
        flat.update(entries)
    return flat


def put(tree: Tree, key: str, value: Any) -> None:
    """Set a dotted key in a tree. An empty mapping leaves a section that is already there as it is."""
    *parents, last = key.split(".", maxsplit=2)
    for name in parents:
        if not isinstance(tree.get(name), dict):
            if tree.get(name) is not None:
                raise InputError(f"{key}: {name} already has the value {tree[name]!r}. Keep one of the two.")
            tree[name] = {}
        tree = tree[name]
    if value != {} or not isinstance(tree.get(last), dict):
        tree[last] = value


def merge(base: Tree, overrides: Tree) -> Tree:
    """Return the base with the overrides applied. Changing a section's `kind` drops the base's keys in that section."""
    merged = dict(base)
    for name, value in overrides.items():
        old = base.get(name)
        if isinstance(old, dict) and isinstance(value, dict):
            default_kind = choices()[name].default if name in choices() else None
            if "kind" not in value or value["kind"] == old.get("kind", default_kind):
                value = {**old, **value}
        merged[name] = value
    return merged


def parse_overrides(words: Iterable[str]) -> Tree:
    """Turn the `key=value` words of a command line into values under dotted keys."""
    overrides: Tree = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise InputError(f"{word!r} is not key=value. A settings file, if any, comes first.")
        if key.removeprefix("base.") in _VERBATIM and text not in ("", "null"):
            overrides[key] = text
        else:
            overrides[key] = yaml_files.parse(text, word)
    return overrides


def plain(value: Any) -> Any:
    """Return a Python caller's value as a YAML file would give it."""
    if isinstance(value, Section):
        dump = value.model_dump(exclude_unset=True)
        if isinstance(value, Part):
            built_in = type(value).__module__.startswith("fedray.")
            dump["kind"] = value.kind if built_in else references.name_of(type(value))
        return dump
    if isinstance(value, Mapping):
        return {str(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(inner) for inner in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return references.name_of(value) if callable(value) else value


def absolute(path: str, folder: Path) -> str:
    return os.path.normpath(folder.absolute() / Path(path).expanduser())


def anchor(key: str, text: Any, folder: Path) -> Any:
    """Return a key's value with any relative path in it taken from `folder`, and a built-in data set in lower case."""
    if key == "task.metrics" and isinstance(text, list):
        return [anchor(key, name, folder) for name in text]
    if not isinstance(text, str):
        return text
    if references.is_reference(text) and (key.endswith(".kind") or key in (*_CODE, *_SOURCES)):
        return references.anchor(text, folder)
    if key in ("model.name", "data.tokenizer") and hub.is_named(text):
        place = absolute(text.removeprefix(hub.PREFIX), folder)
        return hub.PREFIX + place if Path(place).is_dir() else text
    if key in _SOURCES and is_named(text):
        return text.lower()
    if key in _PATHS or key in _SOURCES:
        return absolute(text, folder)
    if key == "tracking.uri" and text.startswith(SQLITE):
        return SQLITE + absolute(text.removeprefix(SQLITE), folder)
    return text
