"""Tables as people and spreadsheets save them, in any format that gives cells."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedray.base.errors import InputError
from fedray.data import numbers, spelling
from fedray.data.readers import delimited, json_lines, workbooks
from fedray.data.readers.grids import Grid

FORMATS: dict[str, Callable[[Path], list[Grid]]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), delimited.grids),
    **dict.fromkeys((".xlsx", ".xlsm"), workbooks.grids),
    **dict.fromkeys((".jsonl", ".ndjson"), json_lines.grids),
}
"""For each suffix, the function that gives a file's cells. A file with any other suffix is read as a CSV."""
_KNOWN_TITLES = {"path", "mask", "text", "prompt", "response", "label", "site", "patient", "split"}
_UNLIKE_TITLES = {"inpatient", "in_patient", "outpatient", "out_patient", "splint"}
"""These are spelt nearly as a known title is, but mean something else."""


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
        return [column_name(title) for title in self.titles]

    @property
    def known_titles(self) -> int:
        return len(_KNOWN_TITLES.intersection(self.names))

    @property
    def words(self) -> int:
        """The number of cells with a letter in them. A header has the most."""
        return sum(any(map(str.isalpha, title)) for title in self.titles)


@dataclass(frozen=True)
class Sheets:
    """A table's cells are read once, and can then be searched for any header."""

    path: Path
    grids: list[Grid]
    by_client: bool = False
    """Whether it was given as one DataFrame a client."""

    @classmethod
    def of_file(cls, path: Path) -> Self:
        return cls(path, FORMATS.get(path.suffix.lower(), delimited.grids)(path))

    @classmethod
    def of_frame(cls, frame: Any) -> Self:
        """Take a pandas DataFrame, whose rows are numbered from 0. Its paths start from the working folder."""
        cells = frame.astype(object).where(frame.notna(), "").to_numpy().tolist()
        lines = [(number, list(map(str, row))) for number, row in enumerate(cells)]
        return cls(Path("DataFrame"), [Grid([(-1, list(map(str, frame.columns)))], lambda _: lines)])

    def has(self, title: str) -> bool:
        """Say whether the header has a title."""
        return any(column_name(title) in header.names for header in self._likeliest_headers)

    @cached_property
    def top_lines(self) -> list[_Header]:
        return [
            _Header(grid, line, [cell.strip() for cell in cells]) for grid in self.grids for line, cells in grid.top
        ]

    @cached_property
    def _likeliest_headers(self) -> list[_Header]:
        """Give each sheet's first line with the most known titles. A later line may be one such as `Path` too."""
        known = [header for header in self.top_lines if header.known_titles]
        likeliest: dict[str | None, _Header] = {}
        for header in sorted(known, key=lambda header: (-header.known_titles, header.line)):
            likeliest.setdefault(header.grid.sheet, header)
        return list(likeliest.values()) or self.top_lines


class Table:
    """The rows below the first line that names all the required columns, in any order and letter case.

    Args:
        required: The columns that the table must have, and that each row must fill.
        optional: The columns that it may have.
        titles: The table's own title for any of those columns. It must then have a column of that title.
        sheet: The sheet to read, if the file is a workbook.
        others: Whether to read all its other columns too, each under its `other_key`.
    """

    def __init__(
        self,
        source: Path | Sheets,
        required: tuple[str, ...],
        optional: tuple[str, ...] = (),
        titles: Mapping[str, str] | None = None,
        sheet: str | None = None,
        others: bool = False,
    ) -> None:
        sheets = source if isinstance(source, Sheets) else Sheets.of_file(source)
        titles = titles or {}
        wanted = {column: column_name(titles.get(column, column)) for column in (*required, *optional)}
        needed = [titles.get(column, column) for column in wanted if column in required or column in titles]
        header = _find_header(sheets, needed, sheet)
        _check_names(sheets.path, header, wanted)
        places = {column: header.names.index(name) for column, name in wanted.items() if name in header.names}
        rest = {title: place for place, title in enumerate(header.titles) if title and place not in places.values()}
        self.path = sheets.path
        self.delimiter = header.grid.delimiter
        self.columns = list(places)
        self.unused = [] if others else list(rest)
        self.others = list(rest) if others else []
        if others:
            _check_names(sheets.path, header, {title: column_name(title) for title in rest})
            places |= {other_key(title): place for title, place in rest.items()}
        self.titles = {column: header.titles[place] for column, place in places.items()}
        self.rows = list(_rows(self.path, header, places, required))
        if not self.rows:
            raise InputError(f"{self.path} has no rows below its header.")

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.rows[row].line}"

    def cells(self, column: str) -> list[str]:
        return [row.cells[column] for row in self.rows]

    def number(self, row: Row, column: str) -> float:
        """Give a cell's number, or 0 where an optional one is absent."""
        try:
            return numbers.parse_number(row.cells.get(column) or "0", self._decimal_marks)
        except ValueError as error:
            raise row.error(f"{column} is {error}") from None

    def numbers(self, column: str) -> np.ndarray:
        """Give a column's numbers, with NaN for a missing one."""
        title = self.titles.get(column, column)
        cells = self.cells(column)
        return numbers.parse_numbers(cells, lambda row: f"{self.where(row)}: {title}", self._marks_in(cells))

    def _marks_in(self, cells: list[str]) -> set[str]:
        """Give the mark that one column uses for decimals, if that is certain. Its own cells are the best evidence."""
        marks = numbers.decimal_marks(cells)
        if not marks and any(map(numbers.may_be_thousands, set(cells))):
            # Where points are usual, a comma in another column may only be that of a list, as in `1,2`.
            marks = self._decimal_marks & (self._usual_marks or self._decimal_marks)
        return marks if len(marks) == 1 else set()

    @property
    def _usual_marks(self) -> set[str]:
        return {"."} if self.delimiter in (",", None) else set()

    @cached_property
    def _decimal_marks(self) -> set[str]:
        return numbers.decimal_marks(cell for row in self.rows for cell in row.cells.values()) or self._usual_marks


def other_key(title: str) -> str:
    """A column that has no role is read under this key, which no role's can be."""
    return f"other {column_name(title)}"


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "iloc")


def column_name(title: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", title).strip().lower())


def _find_header(source: Sheets, needed: list[str], sheet: str | None) -> _Header:
    path = source.path
    lines = source.top_lines
    sheets = [grid.sheet for grid in source.grids if grid.sheet is not None]
    if sheet is not None and sheets:
        if sheet not in sheets:
            raise InputError(f"data.sheet: {path} has no sheet {sheet!r}. It has {spelling.listed(sheets)}.")
        lines = [line for line in lines if line.grid.sheet == sheet]

    def missing(header: _Header) -> list[str]:
        return [title for title in needed if column_name(title) not in header.names]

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
            "for a run's data, choose one with data.sheet."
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
        alike = difflib.get_close_matches(name, [other for other in others if other not in _UNLIKE_TITLES], 1, 0.8)
        if near := meant or alike:
            raise ColumnError(
                f"{where}: the column {near[0]} would be ignored. Name it {name}, or something unlike it."
            )


def _rows(path: Path, header: _Header, places: dict[str, int], required: tuple[str, ...]) -> Iterator[Row]:
    width = max(place for place, name in enumerate(header.names) if name) + 1
    may_repeat_header = header.line > 0  # The header of records or of a DataFrame is no line.
    for line, untrimmed in header.grid.below(header.line):
        cells = [cell.strip() for cell in untrimmed] + [""] * (width - len(untrimmed))
        repeats_header = all(column_name(cells[place]) == header.names[place] for place in places.values())
        if (may_repeat_header and repeats_header) or not any(cells):
            continue
        row = Row(path, line, {column: cells[place] for column, place in places.items()})
        if header.grid.delimiter and any(cells[width:]):
            raise row.error(f"it has more cells than the header. Quote any that hold {header.grid.delimiter!r}.")
        if empty := [column for column in required if not row.cells[column]]:
            raise row.error(f"{empty[0]} is empty. Fill it in, or remove the row.")
        yield row
