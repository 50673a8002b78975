"""Settings as nested dictionaries, before they are validated: dotted keys, overrides and relative paths."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedray.base import references
from fedray.base.errors import InputError
from fedray.base.parts import Part, Section
from fedray.base.places import SQLITE
from fedray.data.readers.named import is_named
from fedray.settings import yaml_files
from fedray.settings.schema import choices, sections

Tree = dict[str, Any]
_PATHS = ("output", "data.root", "partition.path", "model.weights", "devices.path")
_SOURCES = ("data.name", "weighting.data")


def normalise(given: Mapping[str, Any], folder: Path) -> Tree:
    """Plain nested values, with shorthands written out and paths taken from `folder`."""
    tree: Tree = {}
    for key, value in flatten(given).items():
        if key in sections() and value is None and key != "lora":
            value = {}
        elif isinstance(value, str):
            key = in_full(key)
        elif key == "lora" and isinstance(value, bool):
            value = {} if value else None
        put(tree, key, anchor(key, value, folder))
    return tree


def in_full(key: str) -> str:
    """The key that a section stands for when it is given one word."""
    return f"{key}.kind" if key in choices() else f"{key}.name" if key in ("data", "model") else key


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """Dotted keys. Below the second level a mapping is one value, whose own keys are the user's text."""
    flat: Tree = {}
    for name, given in tree.items():
        key, value = f"{prefix}{name}", plain(given)
        inner = flatten(value, f"{key}.") if isinstance(value, dict) and value and "." not in key else {key: value}
        if repeated := inner.keys() & flat.keys():
            raise InputError(f"{min(repeated)} is set twice. Keep one.")
        flat.update(inner)
    return flat


def put(tree: Tree, key: str, value: Any) -> None:
    *parents, last = key.split(".", 2)
    for name in parents:
        if not isinstance(tree.get(name), dict):
            if tree.get(name) is not None:
                raise InputError(f"{key}: {name} already has the value {tree[name]!r}. Keep one of the two.")
            tree[name] = {}
        tree = tree[name]
    if value != {} or not isinstance(tree.get(last), dict):
        tree[last] = value


def merge(base: Tree, overrides: Tree) -> Tree:
    """Overrides win. One that changes a section's `kind` drops the base's keys in that section."""
    merged = dict(base)
    for name, value in overrides.items():
        old = base.get(name)
        if isinstance(old, dict) and isinstance(value, dict):
            usual = choices()[name].default if name in choices() else None
            if "kind" not in value or value["kind"] == old.get("kind", usual):
                value = {**old, **value}
        merged[name] = value
    return merged


def parse_overrides(words: Iterable[str]) -> Tree:
    """`key=value` words as dotted keys."""
    overrides: Tree = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise InputError(f"{word!r} is not key=value. A settings file, if any, comes first.")
        verbatim = key.removeprefix("base.") in (*_PATHS, *_SOURCES, "tracking.experiment", "tracking.uri")
        overrides[key] = text if verbatim and text not in ("", "null") else yaml_files.parse(text, word)
    return overrides


def plain(value: Any) -> Any:
    """A Python caller's value as YAML would give it."""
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
    """A key's value, taken from `folder` if it is a path."""
    if not isinstance(text, str):
        return text
    if references.is_reference(text) and (key.endswith(".kind") or key in ("model.name", *_SOURCES)):
        return references.anchor(text, folder)
    if key in _SOURCES and is_named(text):
        return text.lower()
    if key in _PATHS or key in _SOURCES:
        return absolute(text, folder)
    if key == "tracking.uri" and text.startswith(SQLITE):
        return SQLITE + absolute(text.removeprefix(SQLITE), folder)
    return text
