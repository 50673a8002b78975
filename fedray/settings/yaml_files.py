"""Settings files are read and written as YAML 1.2, in which `1e-3` is a number and `no` is text."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML, YAMLError, events

from fedray.base.errors import InputError
from fedray.base.files import read_text

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 50_000


def read(path: Path) -> dict[str, Any]:
    tree = parse(read_text(path, MAX_BYTES), str(path))
    if not isinstance(tree, dict):
        emptiness = "is empty, and " if tree is None else ""
        raise InputError(f"{path} {emptiness}must hold `key: value` lines, with a space after each colon.")
    return tree


def parse(text: str, source: str) -> Any:
    """Return the value of a YAML text. An error message begins with `source`."""
    try:
        _check_extent(text, source)
        return YAML(typ="safe", pure=True).load(text)
    except InputError:
        raise
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{source}, line {mark.line + 1}" if mark else source
        problem = " ".join(str(getattr(error, "problem", None) or error).split())
        advice = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        raise InputError(f"{where}: {problem}.{advice}") from None


def dumps(tree: Any) -> str:
    """Return a tree as YAML in block style, with its keys in their own order."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = 4096
    text = io.StringIO()
    yaml.dump(tree, text)
    return text.getvalue()


class _Extent(NamedTuple):
    """A node holds so many values, itself included, and so many levels of collections."""

    values: int
    depth: int


_SCALAR = _Extent(values=1, depth=0)


@dataclass
class _OpenCollection:
    """This is a mapping or a list whose end the parser has not yet reached."""

    anchor: str | None
    values_before: int
    deepest_child: int = 0


def _check_extent(text: str, source: str) -> None:
    """Refuse a document that would be too large or too deep with its aliases written out, without building it."""
    extents_by_anchor: dict[str | None, _Extent] = {}
    open_collections: list[_OpenCollection] = []
    values = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        depth = 0  # This is the depth of the node that the event completes.
        if isinstance(event, events.CollectionStartEvent):
            extents_by_anchor.pop(event.anchor, None)
            open_collections.append(_OpenCollection(event.anchor, values))
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            collection = open_collections.pop()
            depth = collection.deepest_child + 1
            extents_by_anchor[collection.anchor] = _Extent(values - collection.values_before, depth)
        elif isinstance(event, events.AliasEvent):
            if any(collection.anchor == event.anchor for collection in open_collections):
                raise InputError(f"{source}: the alias *{event.anchor} lies inside itself. Write it out.")
            extent = extents_by_anchor.get(event.anchor, _SCALAR)
            depth = extent.depth
            values += extent.values
        elif isinstance(event, events.ScalarEvent):
            values += 1
        if open_collections:
            parent = open_collections[-1]
            parent.deepest_child = max(parent.deepest_child, depth)
        if len(open_collections) + depth > MAX_DEPTH or values > MAX_VALUES:
            raise InputError(f"{source} is past the limit of {MAX_DEPTH} levels and {MAX_VALUES:,} values.")
