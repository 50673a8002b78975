"""A model's code can read and change more than its weights: attributes, globals, closures and generators.

The objects that it can reach are found by walking them. They can then be compared and put back quickly.
"""

import contextlib
import dis
import functools
import gc
import logging
import operator
import random
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedray.base.parts import names_in

LIBRARIES = {
    "torch",
    "torchvision",
    "timm",
    "peft",
    "transformers",
    "monai",
    "numpy",
    "fedray",
    *sys.stdlib_module_names,
}
"""The layers of these libraries keep their state in their attributes, so their globals are not walked."""
MOST_OBJECTS = 300_000
MOST_ARRAY_ENTRIES = 2**16

_MISSING = object()
_PLAIN_VALUES = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


@dataclass(frozen=True, eq=False)
class Reading:
    """This is what some state held at one moment."""

    objects: list[Any]
    """These are compared by identity."""
    values: list[Any]

    def same_as(self, other: "Reading") -> bool:
        return self.values == other.values and all(map(operator.is_, self.objects, other.objects))


class Reachable:
    """These are the mutable objects that can be reached from some roots, with copies of what they held."""

    def __init__(
        self, roots: Iterable[Any], follows_code: bool, seen: set[int], follows_constructors: bool = False
    ) -> None:
        """Without `follows_code`, the walk stops at functions, classes and modules, and lists them in `code`."""
        self.follows_code = follows_code
        self.follows_constructors = follows_constructors
        self.code: list[Any] = []
        self.has_own_code = False
        """Whether any of the code comes from outside `LIBRARIES`."""
        self.unwatchable: str | None = None
        """This describes something that was reached, and whose changes would go unnoticed."""
        self.tensors: list[Tensor] = []
        self._containers: list[Any] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._attributes: list[tuple[Any, str]] = []
        self._classes: list[type] = []
        self._arrays: list[np.ndarray] = []
        self._generators: list[Any] = []
        self._modules: list[ModuleType] = []
        self._names: set[str] = set()
        self._walk(list(roots), seen)

        self._saved_containers = [dict(c) if isinstance(c, dict) else list(c) for c in self._containers]
        self._saved_globals = [names.get(name, _MISSING) for names, name in self._globals]
        self._saved_attributes = [getattr(owner, name, _MISSING) for owner, name in self._attributes]
        self._saved_classes = [dict(vars(kind)) for kind in self._classes]
        self._saved_arrays = [array.copy() for array in self._arrays]
        self._saved_generators = [_state_of(generator) for generator in self._generators]
        self._saved = self.read()

    def read(self) -> Reading:
        objects = gc.get_referents(*self._containers)  # One call lists the contents of them all.
        objects += [names.get(name, _MISSING) for names, name in self._globals]
        objects += [getattr(owner, name, _MISSING) for owner, name in self._attributes]
        objects += [value for kind in self._classes for value in vars(kind).values()]
        values = [len(objects), *map(len, self._containers)]
        values += [array.tobytes() for array in self._arrays]  # type: ignore[misc]
        values += [_comparable(_state_of(generator)) for generator in self._generators]
        return Reading(objects, values)

    def has_changed(self) -> bool:
        return not self.read().same_as(self._saved)

    def restore(self) -> None:
        """Put back what the walk found, but for the contents of tensors."""
        if not self.has_changed():
            return
        for container, saved in zip(self._containers, self._saved_containers):
            if container or saved:
                _refill(container, saved)
        for (names, name), value in zip(self._globals, self._saved_globals):
            if value is _MISSING:
                names.pop(name, None)
            else:
                names[name] = value
        for (owner, name), value in zip(self._attributes, self._saved_attributes):
            _put_attribute(owner, name, getattr(owner, name, _MISSING), value)
        for kind, attributes in zip(self._classes, self._saved_classes):
            for name in attributes.keys() | vars(kind).keys():
                _put_attribute(kind, name, vars(kind).get(name, _MISSING), attributes.get(name, _MISSING))
        for array, entries in zip(self._arrays, self._saved_arrays):
            array[...] = entries
        for generator, state in zip(self._generators, self._saved_generators):
            _set_state(generator, state)
        self._saved = self.read()

    def _walk(self, waiting: list[Any], seen: set[int]) -> None:
        module_variables: set[tuple[int, str]] = set()
        visits = 0
        while waiting:
            value = waiting.pop()
            visits += 1
            if visits > MOST_OBJECTS:
                self.unwatchable = f"more than {MOST_OBJECTS:,} Python objects"
                return
            if type(value) not in _PLAIN_VALUES and id(value) not in seen:
                waiting += self._visit(value, seen)
            if not waiting:
                # Any name that the code mentions may be read from any of the user's modules that it can reach.
                for module in self._modules:
                    for name in sorted(self._names):
                        if (id(module), name) not in module_variables:
                            module_variables.add((id(module), name))
                            waiting.append(self._watch_global(vars(module), name))

    def _visit(self, value: Any, seen: set[int]) -> list[Any]:
        """Note one object, and give those that it leads to."""
        if isinstance(value, FunctionType | type | ModuleType) and not self.follows_code:
            self.code.append(value)
            return []
        seen.add(id(value))
        if isinstance(value, FunctionType):
            return self._visit_function(value)
        if isinstance(value, type):
            return self._visit_class(value)
        if isinstance(value, ModuleType):
            if not _is_library(value.__name__):
                self._modules.append(value)
        elif isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, np.ndarray):
            if value.size > MOST_ARRAY_ENTRIES or value.dtype == object:
                self.unwatchable = "a large NumPy array"
            elif value.flags.writeable:
                self._arrays.append(value)
        elif isinstance(value, _GENERATORS):
            self._generators.append(value)
        elif isinstance(value, Iterator | torch.jit.ScriptFunction):  # type: ignore[attr-defined]
            self.unwatchable = f"an object of the type {type(value).__name__}"
        elif not isinstance(value, logging.Logger) and value is not _MISSING:
            return self._visit_instance(value)
        return []

    def _visit_instance(self, value: Any) -> list[Any]:
        found: list[Any] = []
        if isinstance(value, dict | list | set | deque):
            self._containers.append(value)
        if isinstance(value, dict):
            found += dict.values(value)
        elif isinstance(value, list | set | deque | tuple | frozenset):
            found += value
        elif isinstance(value, weakref.ref):
            found.append(value())
        elif isinstance(value, MethodType | functools.partial | property | staticmethod | classmethod):
            found += gc.get_referents(value)
        kind = type(value)
        if kind.__module__ == "builtins" or kind.__module__ == "collections":
            return found
        for ancestor in kind.__mro__ if hasattr(kind, "__slots__") and not _is_library(kind.__module__) else ():
            for name, member in vars(ancestor).items():
                if isinstance(member, MemberDescriptorType):
                    self._attributes.append((value, name))
                    found.append(getattr(value, name, None))
        return [*found, kind, getattr(value, "__dict__", None)]

    def _visit_class(self, kind: type) -> list[Any]:
        if _is_library(kind.__module__):
            return []
        self.has_own_code = True
        self._classes.append(kind)
        members = [value for name, value in vars(kind).items() if callable(value) or not name.startswith("__")]
        skipped = None if self.follows_constructors else vars(kind).get("__init__")
        return [*kind.__bases__, *(member for member in members if member is not skipped)]

    def _visit_function(self, function: FunctionType) -> list[Any]:
        found: list[Any] = [function.__defaults__, function.__kwdefaults__, vars(function)]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                found.append(cell.cell_contents)
                self._attributes.append((cell, "cell_contents"))
        if _is_library(function.__globals__.get("__name__", "__main__")):
            return found
        self.has_own_code = True
        self._names |= names_in(function.__code__)
        for instruction in _instructions(function.__code__):
            if instruction.opname.endswith("_GLOBAL"):
                found.append(self._watch_global(function.__globals__, instruction.argval))
            else:
                found.append(sys.modules.get(instruction.argval))
        return found

    def _watch_global(self, names: dict[str, Any], name: str) -> Any:
        self._globals.append((names, name))
        return names.get(name)


class PythonState:
    """The module's own attributes are `inside`. Its classes, and its code's globals and closures, are `outside`."""

    def __init__(self, module: torch.nn.Module) -> None:
        seen: set[int] = set()
        self.inside = Reachable([module], follows_code=False, seen=seen)
        self.outside = Reachable(self.inside.code, follows_code=True, seen=seen)

    @property
    def unwatchable(self) -> str | None:
        return self.inside.unwatchable or self.outside.unwatchable

    def has_changed(self) -> bool:
        return self.inside.has_changed() or self.outside.has_changed()


def _is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in LIBRARIES


@functools.lru_cache(1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    """List the instructions of some code, and of the code inside it, that use a global or import a module."""
    found = [one for one in dis.get_instructions(code) if one.opname.endswith(("_GLOBAL", "IMPORT_NAME"))]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found += _instructions(constant)
    return found


def _refill(container: Any, saved: Any) -> None:
    now, before = (container.values(), saved.values()) if isinstance(saved, dict) else (container, saved)
    if len(now) == len(before) and all(map(operator.is_, now, before)):
        return
    container.clear()
    if isinstance(container, list | deque):
        container.extend(saved)
    elif isinstance(container, set):
        container.update(saved)
    else:
        for key, value in saved.items():
            container[key] = value


def _put_attribute(owner: Any, name: str, now: Any, saved: Any) -> None:
    if now is saved:
        return
    if saved is _MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, saved)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _comparable(state: Any) -> Any:
    """A generator's state may hold arrays, which `==` does not compare as wholes."""
    if isinstance(state, Tensor | np.ndarray):
        return np.asarray(state).tobytes()
    if isinstance(state, dict):
        return [_comparable(part) for part in state.values()]
    return [_comparable(part) for part in state] if isinstance(state, tuple) and len(state) <= 5 else state


def global_draws() -> list[Any]:
    """Give the states of Python's and NumPy's global generators, in a form that can be compared."""
    return [random.getstate(), _comparable(np.random.get_state())]
