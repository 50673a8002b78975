"""Every kind of table has the same columns for a row's label, site, patient and split."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from fedray.base.errors import InputError
from fedray.data import numbers, spelling
from fedray.data.readers.found import SPLIT_NAMES, Found, Images, Raw
from fedray.data.readers.tables import ColumnError, Row, Sheets, Table
from fedray.data.settings import Columns, Data, TaskKind

_MARKS = {
    **dict.fromkeys(("true", "yes", "y", "x"), 1.0),
    **dict.fromkeys(("false", "no", "n", ""), 0.0),
}
"""The words that a cell in a class's own column can hold."""
_MOST_PLAIN_CLASSES = 10
"""Up to this many different numbers are taken for classes."""
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d+E\+\d+")


def open_table(
    sheets: Sheets, data: Data, required: tuple[str, ...], *, labelled: bool = True, others: bool = False
) -> Table:
    """Open a table whose rows must fill the `required` columns. With `others`, it keeps all its further columns."""
    columns = data.columns or Columns()
    roles = (*required, "site", "split", "patient")
    titles = {role: title for role in roles if (title := getattr(columns, role))}
    if labelled:
        titles |= _class_columns(columns) or {"label": columns.label_titles[0]}
    usual = [role for role in roles if getattr(columns, role) is None]
    optional = tuple(column for column in (*titles, *usual) if column not in required)
    try:
        return Table(sheets, required, optional, titles, data.sheet, others)
    except ColumnError as error:
        raise InputError(
            f"{error} Or give the table's own names in data.columns, such as {{path: File Name, label: Diagnosis, "
            "patient: ID}; label may be a list of columns, and '' reads no such column."
        ) from None


def task_of_labels(table: Table) -> TaskKind:
    """Tell a regression from a classification by the labels, where they leave no doubt."""
    if "label" not in table.columns:  # Each class has a column of its own.
        return "classification"
    cells = {cell for cell in set(table.cells("label")) if not numbers.is_missing_number(cell)}
    if len(cells) <= _MOST_PLAIN_CLASSES or 2 * sum(map(numbers.is_number, cells)) < len(cells):
        return "classification"
    if (table.numbers("label") % 1 > 0).any():
        return "regression"
    raise InputError(
        f"task.kind: the labels of {table.path} are {len(cells):,} different whole numbers. Set task=regression if "
        "they are amounts, or task=classification if they are classes."
    )


def labels_of(table: Table, data: Data, task: TaskKind | None) -> np.ndarray:
    """Give each row's label as a name, as a value for each class or, in a regression, as a number."""
    if classes := _class_columns(data.columns or Columns()):
        return np.array([[_mark(row, column, name) for column, name in classes.items()] for row in table.rows])
    if task == "regression":
        return table.numbers("label")
    return np.array([_name(row, "label") for row in table.rows])


def found_in(
    table: Table, data: Data, store: Images, labels: np.ndarray, paths: Sequence[object] | None = None
) -> Found:
    """Deal a table's rows, which are also the rows of the store, to their splits."""
    splits = np.array([_split(row) for row in table.rows])
    sites = _names(table, "site")
    patients = _names(table, "patient")
    if patients is not None:
        patients = np.array([patient or f"(line {row.line})" for patient, row in zip(patients.tolist(), table.rows)])
    listed = None if paths is None else np.array(list(map(str, paths)), object)

    def gather(rows: np.ndarray) -> Raw:
        site, patient, path = (None if column is None else column[rows] for column in (sites, patients, listed))
        if site is not None and splits[rows[0]] != "train" and (site == "").all():
            site = None  # A validation or test split may belong to no site.
        return Raw(store, rows, labels[rows], site, patient, path)

    classes = _class_columns(data.columns or Columns())
    raws = {str(split): gather(np.flatnonzero(splits == split)) for split in np.unique(splits)}
    return Found(raws, list(classes.values()) or None, _notes(table, classes))


def _class_columns(columns: Columns) -> dict[str, str]:
    """Give a key and the title of each column that belongs to one class. A list of one is an ordinary label."""
    titles = columns.label_titles if len(columns.label_titles) > 1 else ()
    return {f"label {number}": title for number, title in enumerate(titles)}


def _split(row: Row) -> str:
    split = SPLIT_NAMES.get(row.cells.get("split", "train").lower())
    if split is None:
        raise row.error(f"split is {row.cells['split']!r}. Write train, val or test.")
    return split


def _names(table: Table, column: str) -> np.ndarray | None:
    return np.array([_name(row, column) for row in table.rows]) if column in table.columns else None


def _name(row: Row, column: str) -> str:
    """Give a label, a site or a patient without the spaces and decimals that a spreadsheet may have added."""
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


def _notes(table: Table, classes: Mapping[str, str]) -> list[str]:
    notes = []
    if table.unused:
        notes.append(
            f"These columns are not used: {spelling.listed(table.unused, 30)}. If one holds the patient, the site or "
            "the split, name it in data.columns."
        )
    if blanks := sum(not row.cells[column] for row in table.rows for column in classes if column in table.columns):
        notes.append(f"{blanks:,} empty cells in the classes' columns are read as 0.")
    return notes
