"""A user's method must keep no state on its object.

Each actor has its own copy of the object, and no checkpoint holds it. Results would change with the number of actors.
"""

import functools
import inspect
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from fedray.base.errors import InputError
from fedray.base.parts import Part, is_built_in

_DEEPEST = 8
_SCALARS = (bool, int, float, complex, str, bytes, np.generic, type(None))


class Statelessness:
    """This notes what users' parts hold, and refuses the first that has changed since."""

    def __init__(self, parts: Mapping[str, Part]) -> None:
        self.parts = {section: part for section, part in parts.items() if not part.is_built_in}
        self.before = {section: _contents(part) for section, part in self.parts.items()}

    def check(self) -> None:
        for section, part in self.parts.items():
            before = self.before[section]
            now = _contents(part)
            for name in sorted(now.keys() | before.keys()):
                if name not in before and isinstance(getattr(type(part), name, None), functools.cached_property):
                    before[name] = now[name]
                if now.get(name) != before.get(name):
                    raise InputError(
                        f"{section}: {part.kind} changed its own {name}. Each actor has a copy of that, and no "
                        "checkpoint keeps it. Keep a client's state in step.state, and a server optimiser's in its "
                        "state; work out a constant in a functools.cached_property."
                    )


def _contents(part: Part) -> dict[str, Any]:
    """Sum up the attributes of the object, and of the user's own classes among its bases."""
    classes = type(part).__mro__
    own_classes = [kind for kind in reversed(classes) if not (is_built_in(kind) or kind in Part.__mro__)]
    shared = {name: value for kind in own_classes for name, value in vars(kind).items() if not _is_machinery(name)}
    ours = {name for kind in classes if is_built_in(kind) for name in getattr(kind, "__private_attributes__", ())}
    private = {name: value for name, value in (part.__pydantic_private__ or {}).items() if name not in ours}
    values = {name: value for name, value in shared.items() if not hasattr(value, "__get__")} | private | vars(part)
    return {name: _summary(value, _DEEPEST) for name, value in values.items()}


def _is_machinery(name: str) -> bool:
    return name.startswith("__") or name in ("_abc_impl", "model_config")


def _summary(value: Any, depth: int) -> Any:
    """Give something that compares equal for as long as the value stays the same."""
    if isinstance(value, _SCALARS):
        return repr(value)
    if not depth or inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return type(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.shape, xxhash.xxh3_64_digest(value.tobytes())
    if hasattr(value, "detach"):  # This is a tensor, known without importing PyTorch.
        return _summary(value.detach().cpu().to_dense().double().numpy(), depth)
    return [_summary(item, depth - 1) for item in _items(value)]


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state]
    if isinstance(value, random.Random):
        return value.getstate()
    if hasattr(value, "get_state"):  # NumPy's older generator and PyTorch's have this.
        return [value.get_state()]
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, Iterable) and hasattr(value, "__len__"):
        return value
    return getattr(value, "__dict__", {}).items()
