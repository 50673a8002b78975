"""CSV tables as people and spreadsheets save them."""

import csv
import difflib
import io
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from fedray.base.errors import InputError
from fedray.base.files import read_text

MAX_BYTES = 512 * 1024 * 1024
_TITLE_LINES = 30
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]

    def error(self, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {message}")


class Table:
    """The rows below the first line that names all the required columns, in any order and letter case."""

    def __init__(self, path: Path, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> None:
        lines = io.StringIO(read_text(path, MAX_BYTES)).readlines()
        try:
            start, self.delimiter, names = _find_header(path, lines, required)
            _check_names(Row(path, start + 1, {}), names, required, optional)
            reader = csv.reader(lines[start + 1 :], delimiter=self.delimiter, skipinitialspace=True)
            found = [(start + 1 + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise InputError(f"{path} is not a readable CSV: {error}. Look for a quote that is not closed.") from None
        self.columns = [name for name in (*required, *optional) if name in names]
        places = {name: names.index(name) for name in self.columns}
        width = max(place for place, name in enumerate(names) if name) + 1
        self.rows: list[Row] = []
        for line, cells in found:
            if not any(cells) or all(cells[i : i + 1] and _column_name(cells[i]) == name for name, i in places.items()):
                continue
            row = Row(path, line, {name: cells[i] if i < len(cells) else "" for name, i in places.items()})
            if any(cells[width:]):
                raise row.error(f"it has more cells than the header. Quote any that hold {self.delimiter!r}.")
            if empty := [name for name in required if not row.cells[name]]:
                raise row.error(f"{empty[0]} is empty. Fill it in, or remove the row.")
            self.rows.append(row)
        if not self.rows:
            raise InputError(f"{path} has no rows below its header.")
        self._decimal_marks: set[str] | None = None

    def number(self, row: Row, column: str) -> float:
        """A cell's number, or 0 where an optional one is absent. A decimal comma and a percent sign are understood."""
        cell = row.cells.get(column) or "0"
        text = cell.removesuffix("%").strip()
        if not _NUMBER.fullmatch(text):
            raise row.error(f"{column} is {cell!r}. Write a plain number, without units or thousands separators.")
        if _MAY_BE_THOUSANDS.fullmatch(text) and text[-4] not in self._marks():
            raise row.error(f"{column} is {cell!r}, which may be thousands or decimals. Drop the mark, or add a 0.")
        return float(text.replace(",", ".")) / (100 if cell.endswith("%") else 1)

    def _marks(self) -> set[str]:
        """The marks that this table certainly uses for decimals."""
        if self._decimal_marks is None:
            cells = (cell for row in self.rows for cell in row.cells.values())
            certain = "".join(c for c in cells if _NUMBER.fullmatch(c) and not _MAY_BE_THOUSANDS.fullmatch(c))
            self._decimal_marks = set(certain) & {".", ","} or ({"."} if self.delimiter == "," else set())
        return self._decimal_marks


def _column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", cell).strip().lower())


def _find_header(path: Path, lines: list[str], required: tuple[str, ...]) -> tuple[int, str, list[str]]:
    nearest = list(required)
    for number, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [_column_name(cell) for cell in cells]
            missing = [name for name in required if name not in names]
            if not missing:
                return number, delimiter, names
            nearest = min(nearest, missing, key=len)
    raise InputError(f"{path} has no column named {nearest[0]}. Its header must name {', '.join(required)}.")


def _check_names(header: Row, names: list[str], required: tuple[str, ...], optional: tuple[str, ...]) -> None:
    for wanted in (*required, *optional):
        if names.count(wanted) > 1:
            raise header.error(f"two columns are named {wanted}. Keep one.")
    # Other columns are the user's own business, but one that was meant for us must not be passed over.
    others = [name for name in names if name not in (*required, *optional)]
    for wanted in optional:
        stem = wanted.partition("_")[0]
        meant = [name for name in others if re.fullmatch(rf"{stem}(s|_?id|_(s|ms|sec|secs|rate|name))?", name)]
        if wanted not in names and (near := meant or difflib.get_close_matches(wanted, others, 1, 0.8)):
            raise header.error(f"the column {near[0]} would be ignored. Name it {wanted}, or something unlike it.")
