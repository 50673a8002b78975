"""A reference names a user's own function or class in the settings, as `[folder/]module:attribute`."""

import importlib
import inspect
import io
import operator
import re
import sys
import sysconfig
import types
import weakref
from pathlib import Path
from typing import Any

from fedray.base.errors import InputError

_REFERENCE = re.compile(r"(?P<module>.+?)(\.py)?:(?P<attribute>(<|[^\W\d])[\w.<>#]*)")
_LIBRARIES = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
"""The code in these folders, which are Python's and fedray's, is not the user's."""
_objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""These functions and classes were passed as Python objects. Each is kept under the reference that it was given."""
_user_folders: set[Path] = set()
"""Users' code has come from these folders."""


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def anchor(reference: str, folder: Path) -> str:
    """Return the reference with its module's absolute path if the module lies in `folder`, and otherwise unchanged."""
    match = _REFERENCE.fullmatch(reference)
    if match is None or reference in _objects:
        return reference
    module = folder / Path(match["module"]).expanduser()
    top_level = module.with_name(module.name.partition(".")[0])
    is_in_package = top_level.is_dir() and top_level.name != module.name
    if top_level.with_suffix(".py").is_file() or is_in_package:
        return f"{module.resolve()}:{match['attribute']}"
    return reference


def name_of(code: Any) -> str:
    """Return a reference to a function or class that was passed as an object. It is valid while the object lives."""
    base = f"{code.__module__}:{getattr(code, '__qualname__', type(code).__qualname__)}"
    name = base
    count = 1
    while _objects.setdefault(name, code) is not code:
        count += 1
        name = f"{base}#{count}"
    _note_folder(code.__module__)
    return name


def resolve(reference: str) -> Any:
    """Import what a reference names."""
    if reference in _objects:
        return _objects[reference]
    match = _REFERENCE.fullmatch(reference)
    assert match, reference
    path = Path(match["module"])
    if path.is_absolute() and str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    try:
        module = importlib.import_module(path.name)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import {reference}: {error}. Put it beside the settings, or install it.") from None
    except SyntaxError as error:
        raise InputError(f"Cannot import {reference}: {error.filename}, line {error.lineno}: {error.msg}.") from None
    if path.is_absolute() and not Path(module.__file__ or "").is_relative_to(path.parent):
        raise InputError(f"{reference}: another module named {path.name} is already in use. Rename yours.")
    _note_folder(module.__name__)
    try:
        return operator.attrgetter(match["attribute"])(module)
    except AttributeError:
        raise InputError(
            f"{reference}: {path.name} has no {match['attribute']}. Name a top-level function or class; "
            "one that was passed as a Python object can only be passed again from Python."
        ) from None


def source_of(reference: str) -> str:
    """Return the source of a user's class or function without whitespace, or "" if Python has not kept it."""
    if not is_reference(reference):
        return ""
    try:
        return "".join(inspect.getsource(resolve(reference)).split())
    except (OSError, TypeError):
        return ""


def pack(value: Any) -> bytes:
    """Serialise a value for another process. Users' modules go with it, since other nodes lack their files."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if not isinstance(item, types.CodeType):
                return super().reducer_override(item)
            # cloudpickle blanks the file's name, which a traceback into the user's code needs.
            build, arguments = self.dispatch_table[types.CodeType](item)
            return _code_from, (item.co_filename, build, arguments)

    modules = _user_modules()
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        packed = io.BytesIO()
        Pickler(packed).dump(value)
        return packed.getvalue()
    finally:
        for module in set(modules):
            cloudpickle.unregister_pickle_by_value(module)


def _code_from(file: str, build: Any, arguments: tuple) -> types.CodeType:
    return build(*arguments).replace(co_filename=file)


def _user_modules() -> list[types.ModuleType]:
    """Return the imported modules that lie in a folder from which users' code has come."""
    if not _user_folders:
        return []
    return [
        module
        for name, module in list(sys.modules.items())
        if (file := _user_file(name)) and any(file.is_relative_to(folder) for folder in _user_folders)
    ]


def _user_file(module_name: str) -> Path | None:
    """Return the source file of an imported module, unless the module is part of an installed library."""
    # Asking a lazy module for an attribute could make it import more, so this reads its dictionary.
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    if not file or not file.endswith(".py"):
        return None
    is_installed = "-packages" in file or any(Path(file).is_relative_to(library) for library in _LIBRARIES)
    return None if is_installed else Path(file)


def _note_folder(module_name: str) -> None:
    """Remember the folder of a user's module, or of the package that the module is in."""
    top_level = module_name.partition(".")[0]
    if file := _user_file(top_level) or _user_file(module_name):
        _user_folders.add(file.parent)
