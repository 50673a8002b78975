"""What a format of table gives: cells of text, before any header has been found."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

TITLE_LINES = 30
"""The header must be among this many first lines."""

Line = tuple[int, list[str]]
"""A line's number from 1, and its cells."""


@dataclass(frozen=True)
class Grid:
    """One way to see a file as cells: a CSV split at one delimiter, or one sheet of a workbook."""

    top: list[Line]
    """The lines that may be the header."""
    below: Callable[[int], Iterable[Line]]
    """This function gives the lines after the one with the given number."""
    delimiter: str | None = None
    sheet: str | None = None


def grid_of_records(records: dict[int, dict[str, str]]) -> Grid:
    """See records, each under its line's number, as a table whose header is line 0."""
    titles = list(dict.fromkeys(title for record in records.values() for title in record))
    lines = [(number, [record.get(title, "") for title in titles]) for number, record in records.items()]
    return Grid([(0, titles)] if titles else [], lambda _: lines)
