"""Images on disk, labelled by the rows of a table."""

import math
import re
from pathlib import Path

from fedray.base.errors import InputError
from fedray.data import spelling
from fedray.data.readers import listed_files, samples
from fedray.data.readers.found import SPLIT_NAMES, Found
from fedray.data.readers.samples import Sample
from fedray.data.readers.tables import ColumnError, Row, Table
from fedray.data.settings import Columns, Data

_MARKS = {
    **dict.fromkeys(("true", "yes", "y", "x"), 1.0),
    **dict.fromkeys(("false", "no", "n", ""), 0.0),
}
"""The words that a cell in a class's own column can hold."""
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d+E\+\d+")


def read(path: Path, data: Data) -> Found:
    columns = data.columns or Columns()
    classes = _class_columns(columns)
    table = _open(path, columns, data.sheet)
    files = listed_files.find(table.rows)
    lines: dict[Path, int] = {}
    found = []
    for row, file in zip(table.rows, files):
        if lines.setdefault(file, row.line) != row.line:
            raise row.error(f"{row.cells['path']} is listed on line {lines[file]} too. Keep one row.")
        label = tuple(_mark(row, column, name) for column, name in classes.items()) or _name(row, "label") or ""
        patient = _name(row, "patient")
        if patient == "":
            patient = f"(line {row.line})"
        where = f"{path}, line {row.line}: {row.cells['path']}"
        found.append(Sample(file, label, _split(row), where, _name(row, "site"), patient))
    return samples.decode(path, found, data, _notes(table, classes), list(classes.values()) or None)


def listed_images(path: Path, data: Data) -> list[Path]:
    """Give the files of a table that needs no labels. Its column has the run's own name for it, or else `path`."""
    own_title = data.columns and data.columns.path
    sheet = data.sheet if path.resolve() == Path(data.name).resolve() else None
    try:
        table = Table(path, ("path",), titles={"path": own_title or "path"}, sheet=sheet)
    except ColumnError:
        if not own_title:
            raise
        table = Table(path, ("path",))
    return listed_files.find(table.rows)


def _class_columns(columns: Columns) -> dict[str, str]:
    """Give a key and the title of each column that belongs to one class. A list of one is an ordinary label."""
    titles = columns.label if isinstance(columns.label, tuple) and len(columns.label) > 1 else ()
    return {f"label {number}": title for number, title in enumerate(titles)}


def _open(path: Path, columns: Columns, sheet: str | None) -> Table:
    label = columns.label[0] if isinstance(columns.label, tuple) else columns.label
    given = {"path": columns.path, "site": columns.site, "split": columns.split, "patient": columns.patient}
    titles = {column: title for column, title in given.items() if title}
    titles |= _class_columns(columns) or {"label": label or "label"}
    usual = [column for column in ("site", "split", "patient") if given[column] is None]
    optional = [column for column in (*titles, *usual) if column != "path"]
    try:
        return Table(path, ("path",), tuple(optional), titles, sheet)
    except ColumnError as error:
        raise InputError(
            f"{error} Or give the table's own names in data.columns, such as {{path: File Name, label: Diagnosis, "
            "patient: ID}; label may be a list of columns, and '' reads no such column."
        ) from None


def _split(row: Row) -> str:
    split = SPLIT_NAMES.get(row.cells.get("split", "train").lower())
    if split is None:
        raise row.error(f"split is {row.cells['split']!r}. Write train, val or test.")
    return split


def _name(row: Row, column: str) -> str | None:
    """Give a label, a site or a patient without the spaces and decimals that a spreadsheet may have added."""
    if column not in row.cells:
        return None
    cell = row.cells[column]
    if _ROUNDED_NUMBER.fullmatch(cell):
        raise row.error(f"{column} is {cell}, a spreadsheet's rounding. Save the column as text.")
    return spelling.without_zero_decimals(" ".join(spelling.tidy(cell).split()))


def _mark(row: Row, column: str, title: str) -> float:
    """Give a cell of a class's own column as a number, or as NaN where it is missing."""
    cell = row.cells[column]
    if cell.lower() in _MARKS:
        return _MARKS[cell.lower()]
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        if spelling.is_missing(cell):
            return math.nan
        raise row.error(f"{title} is {cell!r}. In a class's own column, write 1 or 0.") from None


def _notes(table: Table, classes: dict[str, str]) -> list[str]:
    notes = []
    if table.unused:
        notes.append(
            f"These columns are not used: {spelling.listed(table.unused, 30)}. If one holds the patient, the site or "
            "the split, name it in data.columns."
        )
    if blanks := sum(not row.cells[column] for row in table.rows for column in classes):
        notes.append(f"{blanks:,} empty cells in the classes' columns are read as 0.")
    return notes
