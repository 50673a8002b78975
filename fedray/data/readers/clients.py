"""From Python, data may come as one dataset a client. Each client then becomes a site of one source."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from fedray.base.errors import InputError, suggest
from fedray.data.readers.found import SPLIT_NAMES
from fedray.data.readers.tables import Sheets, column_name, is_frame
from fedray.data.settings import Columns, Data

KEY = "clients"


class Portion(NamedTuple):
    """One of a user's datasets is a whole split, or one client's part of a split."""

    split: str
    client: str | None = None

    def __str__(self) -> str:
        if self.client is None:
            return self.split
        return f"client {self.client}" if self.split == "train" else f"client {self.client} {self.split}"


def is_by_client(given: Any) -> bool:
    return isinstance(given, Mapping) and KEY in given


def portions_of(given: Mapping[str, Any], data: Data) -> dict[Portion, Any]:
    """Name each dataset of `{"clients": ..., "val": ..., "test": ...}`. The clients come first."""
    clients = given[KEY]
    if not (isinstance(clients, list | tuple | Mapping) and len(clients)):
        raise InputError(f"{data.name}: clients must be a list or a dictionary, with a dataset for each client.")
    names = _names(_keyed(clients), data)
    portions = {Portion("train", names[key]): one for key, one in _keyed(clients).items()}
    for key, scored in given.items():
        if key == KEY or scored is None:
            continue
        split = SPLIT_NAMES.get(str(key).lower())
        if split not in ("val", "test"):
            raise InputError(f"{data.name} has {key!r} beside clients, which are what trains. Add only val and test.")
        portions |= _scored_portions(split, scored, names, data)
    for portion, one in portions.items():
        if one is None or isinstance(one, Mapping | str | Path):
            raise InputError(
                f"{data.name}, {portion} must be a dataset, a pair (images, labels) or a DataFrame, not "
                f"{type(one).__name__}. Clients' own val and test sets go under those keys, beside clients."
            )
    return portions


def check_validating_sites(sites: Iterable[Any], portions: Iterable[Portion], data: Data) -> None:
    """Refuse validation rows that call their site otherwise than its client, since `data.test_sites` would miss it."""
    clients = [str(portion.client) for portion in portions if portion.split == "train"]
    known = set(map(data.plain_name, clients))
    for site in sorted(set(map(str, sites))):
        if data.plain_name(site) not in known:
            raise InputError(f"{data.name}: val has the site {site!r}, which is no client. {suggest(site, clients)}")


def check_one_site(sites: Iterable[Any], portion: Portion, data: Data) -> None:
    """The client's name takes the place of its rows' own site, which must not tell them apart."""
    if len({data.plain_name(str(site)) for site in sites}) > 1:
        raise InputError(
            f"{data.name}, {portion} has rows of several sites, but a client is one site. Make each site a client, or "
            "take the sites out of its rows."
        )


def as_one_table(frames: Mapping[Portion, Any], data: Data) -> Sheets:
    """Put DataFrames one below another, with columns for the site and the split."""
    import pandas as pd

    if others := [portion for portion, frame in frames.items() if not is_frame(frame)]:
        raise InputError(f"{data.name}, {others[0]} is no DataFrame, though another is. Give all in one form.")
    has_splits = any(portion.split != "train" for portion in frames)
    site = _title("site", data)
    split = _title("split", data) if has_splits else None
    marked = {portion: _marked(frame, portion, site, split, data) for portion, frame in frames.items()}
    _check_columns(marked, data)
    for portion, frame in marked.items():
        if portion.split == "val":
            check_validating_sites(filter(None, frame[site].dropna().map(str)), frames, data)
    joined = Sheets.of_frame(pd.concat(marked.values(), ignore_index=True))
    return replace(joined, path=Path("the joined DataFrames"), by_client=True)


def _keyed(datasets: Any) -> dict[Any, Any]:
    return dict(datasets if isinstance(datasets, Mapping) else enumerate(datasets))


def _names(keys: Iterable[Any], data: Data) -> dict[Any, str]:
    """Give each client's key a site's name. Numbers are padded with zeros, since sites go in alphabetical order."""
    names = {key: str(key) for key in keys}
    if all(isinstance(key, Integral) for key in names):
        width = max(map(len, names.values()))
        names = {key: name.zfill(width) for key, name in names.items()}
    first_keys: dict[str, Any] = {}
    for key, name in names.items():
        if (first := first_keys.setdefault(data.plain_name(name), key)) is not key:
            raise InputError(f"{data.name}: the clients {first!r} and {key!r} would be one site. Rename one.")
    return names


def _scored_portions(split: str, given: Any, names: Mapping[Any, str], data: Data) -> dict[Portion, Any]:
    """A validation or test split is one dataset, or has one for each client that it does not leave at None."""
    if not (isinstance(given, Mapping) or _is_list_of_datasets(given)):
        return {Portion(split): given}
    if not isinstance(given, Mapping):
        if len(given) != len(names):
            raise InputError(
                f"{data.name}: {split} lists {len(given)} datasets for {len(names)} clients. Give one for each, or "
                "None where a client has none."
            )
        given = dict(zip(names, given))
    return {Portion(split, names.get(key, str(key))): one for key, one in given.items() if one is not None}


def _is_list_of_datasets(given: Any) -> bool:
    """Tell such a list from one dataset, which may be a list of items or a pair (images, labels)."""
    first = next((one for one in given if one is not None), None) if isinstance(given, list | tuple) else None
    if not isinstance(first, list | tuple):
        is_array_or_item = hasattr(first, "ndim") or isinstance(first, Mapping)
        return is_frame(first) or (hasattr(first, "__getitem__") and not is_array_or_item)
    if first and isinstance(first[0], list | tuple | Mapping):
        return True
    if len(first) != 2 or getattr(first[0], "ndim", 0) < 3:
        return False
    images, labels = first
    are_many_labels = isinstance(labels, list | tuple) or getattr(labels, "ndim", 0) > 0
    return are_many_labels and len(labels) == len(images)


def _title(role: str, data: Data) -> str:
    title = getattr(data.columns or Columns(), role)
    if title == "":
        raise InputError(f"data.columns.{role}: the clients' rows are told apart by that column. Remove the key.")
    return title or role


def _marked(frame: Any, portion: Portion, site: str, split: str | None, data: Data) -> Any:
    """Give a copy of a DataFrame whose rows name their site and their split. A client's may name their own split."""
    added = {column_name(title): title for title in (site, split) if title}
    frame = frame.dropna(how="all").rename(columns=lambda title: added.get(column_name(str(title)), title))
    if frame.empty:
        raise InputError(f"{data.name}, {portion} has no rows. Leave it out.")
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"{data.name}, {portion}: two columns are named {repeated}. Keep one.")
    frame = frame.astype(object)
    if portion.client is not None:
        check_one_site(frame[site].dropna().unique() if site in frame else (), portion, data)
    if portion.client is not None or site not in frame:
        frame[site] = portion.client
    if split and (portion.split != "train" or split not in frame):
        frame[split] = portion.split
    return frame


def _check_columns(frames: Mapping[Portion, Any], data: Data) -> None:
    """A column that one client lacks would pass for a column of missing values."""
    owners = {title: portion for portion, frame in frames.items() for title in frame.columns}
    for portion, frame in frames.items():
        if lacking := [title for title in owners if title not in frame.columns]:
            raise InputError(
                f"{data.name}, {portion} has no column {lacking[0]}, which {owners[lacking[0]]} has. Give all the same "
                "columns; one may be empty."
            )
