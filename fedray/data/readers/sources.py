"""From `data.name` to a reader. A new format of file is listed here, in `READERS`."""

from collections.abc import Callable
from pathlib import Path

from fedray.base import references
from fedray.base.errors import InputError, suggest
from fedray.data.dataset import Dataset, Source
from fedray.data.readers import folders, label_tables, named, npz, objects, tables
from fedray.data.readers.assembly import assemble
from fedray.data.readers.found import Found
from fedray.data.settings import Data

READERS: dict[str, Callable[[Path, Data], Found]] = {
    ".npz": npz.read_own,
    **dict.fromkeys(tables.FORMATS, label_tables.read),
}
"""The reader of each file suffix."""


def load(data: Data) -> Dataset:
    """Read a run's data, and cut the splits that it lacks."""
    return Dataset.complete(assemble(find("data.name", data), data), data)


def read(key: str, name: str, root: str | None, size: int | None) -> Source:
    """Read a source with only the splits that it has. `key` is the setting that a message names."""
    data = Data(name=name, root=root, size=size)
    return assemble(find(key, data), data)


def find(key: str, data: Data) -> Found:
    """Hand a source to the reader of its format."""
    path = Path(data.name)
    if named.is_named(data.name):
        return named.read(data.name, data.root, data.size)
    if references.is_reference(data.name) and not path.exists():
        return objects.read(references.resolve(data.name)(), data)
    if path.is_dir():
        return folders.read(path, data)
    if not path.exists():
        advice = "Check the path." if path.suffix else suggest(path.name, named.names())
        raise InputError(f"{key}: {path.name} is not a known data set, and there is no {path}. {advice}")
    if path.suffix.lower() not in READERS:
        raise InputError(f"{key}: cannot read {path}. Give a folder, module:function, or one of {', '.join(READERS)}.")
    return READERS[path.suffix.lower()](path, data)
