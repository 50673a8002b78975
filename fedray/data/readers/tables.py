"""Tables as people and spreadsheets save them, in any format that gives cells."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedray.base.errors import InputError
from fedray.data import spelling
from fedray.data.readers import delimited, workbooks
from fedray.data.readers.grids import Grid

FORMATS: dict[str, Callable[[Path], list[Grid]]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), delimited.grids),
    **dict.fromkeys((".xlsx", ".xlsm"), workbooks.grids),
}
"""For each suffix, the function that gives a file's cells. A file with any other suffix is read as a CSV."""

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class ColumnError(InputError):
    """A table's header lacks a column, or has one whose name is nearly that of another."""


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]

    def error(self, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {message}")


@dataclass(frozen=True)
class _Header:
    grid: Grid
    line: int
    titles: list[str]

    @cached_property
    def names(self) -> list[str]:
        return [_column_name(title) for title in self.titles]

    @property
    def words(self) -> int:
        """The number of cells with a letter in them. A header has the most."""
        return sum(any(map(str.isalpha, title)) for title in self.titles)


class Table:
    """The rows below the first line that names all the required columns, in any order and letter case.

    Args:
        required: The columns that the table must have, and that each row must fill.
        optional: The columns that it may have.
        titles: The table's own title for any of those columns. It must then have a column of that title.
        sheet: The sheet to read, if the file is a workbook.
    """

    def __init__(
        self,
        path: Path,
        required: tuple[str, ...],
        optional: tuple[str, ...] = (),
        titles: Mapping[str, str] | None = None,
        sheet: str | None = None,
    ) -> None:
        titles = titles or {}
        wanted = {column: _column_name(titles.get(column, column)) for column in (*required, *optional)}
        needed = [titles.get(column, column) for column in wanted if column in required or column in titles]
        header = _find_header(path, needed, sheet)
        _check_names(path, header, wanted)
        places = {column: header.names.index(name) for column, name in wanted.items() if name in header.names}
        self.delimiter = header.grid.delimiter
        self.columns = list(places)
        self.unused = [title for place, title in enumerate(header.titles) if title and place not in places.values()]
        self.rows = list(_rows(path, header, places, required))
        if not self.rows:
            raise InputError(f"{path} has no rows below its header.")

    def number(self, row: Row, column: str) -> float:
        """Give a cell's number, or 0 where an optional one is absent. A decimal comma and a percent sign are fine."""
        cell = row.cells.get(column) or "0"
        text = cell.removesuffix("%").strip()
        if not _NUMBER.fullmatch(text):
            raise row.error(f"{column} is {cell!r}. Write a plain number, without units or thousands separators.")
        if _MAY_BE_THOUSANDS.fullmatch(text) and text[-4] not in self._decimal_marks:
            raise row.error(f"{column} is {cell!r}, which may be thousands or decimals. Drop the mark, or add a 0.")
        return float(text.replace(",", ".")) / (100 if cell.endswith("%") else 1)

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The marks that this table certainly uses for decimals."""
        cells = (cell for row in self.rows for cell in row.cells.values())
        certain = "".join(cell for cell in cells if _NUMBER.fullmatch(cell) and not _MAY_BE_THOUSANDS.fullmatch(cell))
        usual = {"."} if self.delimiter in (",", None) else set()
        return (set(certain) & {".", ","}) or usual


def _column_name(title: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", title).strip().lower())


def _find_header(path: Path, needed: list[str], sheet: str | None) -> _Header:
    grids = FORMATS.get(path.suffix.lower(), delimited.grids)(path)
    sheets = [grid.sheet for grid in grids if grid.sheet is not None]
    if sheet is not None and sheets:
        if sheet not in sheets:
            raise InputError(f"data.sheet: {path} has no sheet {sheet!r}. It has {spelling.listed(sheets)}.")
        grids = [grids[sheets.index(sheet)]]

    def missing(header: _Header) -> list[str]:
        return [title for title in needed if _column_name(title) not in header.names]

    lines = [_Header(grid, number, [cell.strip() for cell in cells]) for grid in grids for number, cells in grid.top]
    headers = sorted((line for line in lines if not missing(line)), key=lambda header: header.line)
    if not headers:
        if not lines:
            raise InputError(f"{path} is empty.")
        nearest = min(lines, key=lambda line: (len(missing(line)), -line.words))
        found = spelling.listed(title[:40] for title in nearest.titles if title)
        raise ColumnError(
            f"{path} has no column named {missing(nearest)[0]}. Its header must name {', '.join(needed)}; "
            f"line {nearest.line} has {found}."
        )
    if len(with_header := list(dict.fromkeys(header.grid.sheet or "" for header in headers))) > 1:
        raise InputError(
            f"{path}: the sheets {spelling.listed(with_header)} all have these columns. Join them in one sheet or, "
            "for a table of images, choose one with data.sheet."
        )
    return headers[0]


def _check_names(path: Path, header: _Header, wanted: dict[str, str]) -> None:
    """Refuse a repeated column, and one that seems meant for an optional column but would be passed over."""
    where = f"{path}, line {header.line}"
    others = [name for name in header.names if name not in wanted.values()]
    for name in wanted.values():
        if header.names.count(name) > 1:
            raise InputError(f"{where}: two columns are named {name}. Keep one.")
        if name in header.names:
            continue
        stem = name.partition("_")[0]
        meant = [other for other in others if re.fullmatch(rf"{stem}(s|_?id|_(s|ms|sec|secs|rate|name))?", other)]
        if near := meant or difflib.get_close_matches(name, others, 1, 0.8):
            raise ColumnError(
                f"{where}: the column {near[0]} would be ignored. Name it {name}, or something unlike it."
            )


def _rows(path: Path, header: _Header, places: dict[str, int], required: tuple[str, ...]) -> Iterator[Row]:
    width = max(place for place, name in enumerate(header.names) if name) + 1
    for line, untrimmed in header.grid.below(header.line):
        cells = [cell.strip() for cell in untrimmed] + [""] * (width - len(untrimmed))
        repeats_header = all(_column_name(cells[place]) == header.names[place] for place in places.values())
        if repeats_header or not any(cells):
            continue
        row = Row(path, line, {column: cells[place] for column, place in places.items()})
        if header.grid.delimiter and any(cells[width:]):
            raise row.error(f"it has more cells than the header. Quote any that hold {header.grid.delimiter!r}.")
        if empty := [column for column in required if not row.cells[column]]:
            raise row.error(f"{empty[0]} is empty. Fill it in, or remove the row.")
        yield row
