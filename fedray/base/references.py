"""Users' own code, named in the settings as `[folder/]module:attribute`."""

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
_objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_user_folders: set[Path] = set()


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def anchor(reference: str, folder: Path) -> str:
    """Spell out the folder of a module that lies in `folder`, so that it is found from anywhere."""
    match = _REFERENCE.fullmatch(reference)
    if match is None or reference in _objects:
        return reference
    module = folder / Path(match["module"]).expanduser()
    top = module.with_name(module.name.partition(".")[0])
    if top.with_suffix(".py").is_file() or (top.is_dir() and top.name != module.name):
        return f"{module.resolve()}:{match['attribute']}"
    return reference


def name_of(code: Any) -> str:
    """A reference to a function or class that was passed as an object. It holds while the object lives."""
    base = f"{code.__module__}:{getattr(code, '__qualname__', type(code).__qualname__)}"
    name, count = base, 1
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
    place = Path(match["module"])
    if place.is_absolute() and str(place.parent) not in sys.path:
        sys.path.insert(0, str(place.parent))
    try:
        module = importlib.import_module(place.name)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import {reference}: {error}. Put it beside the settings, or install it.") from None
    except SyntaxError as error:
        raise InputError(f"Cannot import {reference}: {error.filename}, line {error.lineno}: {error.msg}.") from None
    if place.is_absolute() and not Path(module.__file__ or "").is_relative_to(place.parent):
        raise InputError(f"{reference}: another module named {place.name} is already in use. Rename yours.")
    _note_folder(module.__name__)
    try:
        return operator.attrgetter(match["attribute"])(module)
    except AttributeError:
        raise InputError(
            f"{reference}: {place.name} has no {match['attribute']}. Name a top-level function or class; "
            "one that was passed as a Python object can only be passed again from Python."
        ) from None


def source_of(reference: str) -> str:
    """The text of a user's class or function without its spacing, or nothing where Python has not kept it."""
    try:
        return "".join(inspect.getsource(resolve(reference)).split()) if is_reference(reference) else ""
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

    modules = [
        module
        for name, module in (list(sys.modules.items()) if _user_folders else ())
        if (file := _user_file(name)) and any(file.is_relative_to(folder) for folder in _user_folders)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        Pickler(packed := io.BytesIO()).dump(value)
        return packed.getvalue()
    finally:
        for module in set(modules):
            cloudpickle.unregister_pickle_by_value(module)


def _code_from(file: str, build: Any, arguments: tuple) -> types.CodeType:
    return build(*arguments).replace(co_filename=file)


def _user_file(module_name: str) -> Path | None:
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    if not file or not file.endswith(".py") or "-packages" in file:
        return None
    return None if any(Path(file).is_relative_to(library) for library in _LIBRARIES) else Path(file)


def _note_folder(module_name: str) -> None:
    if file := _user_file(module_name.partition(".")[0]) or _user_file(module_name):
        _user_folders.add(file.parent)
