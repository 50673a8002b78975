"""Reading and writing YAML 1.2, in which `1e-3` is a number and `no` is text."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events

from fedray.base.errors import InputError
from fedray.base.files import read_text

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 50_000


def read(path: Path) -> dict[str, Any]:
    tree = parse(read_text(path, MAX_BYTES), str(path))
    if not isinstance(tree, dict):
        raise InputError(
            f"{path} {'is empty, and ' * (tree is None)}must hold `key: value` lines, with a space after each colon."
        )
    return tree


def parse(text: str, source: str) -> Any:
    try:
        _check_extent(text, source)
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError, TypeError) as error:
        if isinstance(error, InputError):
            raise
        mark = getattr(error, "problem_mark", None)
        problem = " ".join(str(getattr(error, "problem", None) or error).split())
        advice = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        raise InputError(f"{source}{f', line {mark.line + 1}' if mark else ''}: {problem}.{advice}") from None


def dumps(tree: Any) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = 4096
    yaml.dump(tree, text)
    return text.getvalue()


def _check_extent(text: str, source: str) -> None:
    """Measure the document as it would be with its aliases written out, without building it."""
    anchored: dict[str, tuple[int, int]] = {}
    opened: list[list[Any]] = [[None, 0, 0]]
    total = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        height = 0
        if isinstance(event, events.CollectionStartEvent):
            anchored.pop(event.anchor, None)
            opened.append([event.anchor, total, 0])
            total += 1
        elif isinstance(event, events.CollectionEndEvent):
            name, before, inner = opened.pop()
            height = inner + 1
            anchored[name] = (total - before, height)
        elif isinstance(event, events.AliasEvent):
            if any(name == event.anchor for name, *_ in opened):
                raise InputError(f"{source}: the alias *{event.anchor} lies inside itself. Write it out.")
            count, height = anchored.get(event.anchor, (1, 0))
            total += count
        elif isinstance(event, events.ScalarEvent):
            total += 1
        opened[-1][2] = max(opened[-1][2], height)
        if len(opened) - 1 + height > MAX_DEPTH or total > MAX_VALUES:
            raise InputError(f"{source} is past the limit of {MAX_DEPTH} levels and {MAX_VALUES:,} values.")
