"""CSV files, split by commas, semicolons, tabs or bars."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from fedray.base.errors import InputError
from fedray.base.files import read_text
from fedray.data.readers.grids import TITLE_LINES, Grid, Line

MAX_BYTES = 512 * 2**20


def grids(path: Path) -> list[Grid]:
    """See a file once with each delimiter. Only the right one will show the header."""
    lines = io.StringIO(read_text(path, MAX_BYTES)).readlines()
    return [_grid(path, lines, delimiter) for delimiter in ",;\t|"]


def _grid(path: Path, lines: list[str], delimiter: str) -> Grid:
    def between(start: int, stop: int | None = None) -> Iterator[Line]:
        reader = csv.reader(lines[start:stop], delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                yield start + reader.line_num, cells
        except csv.Error as error:
            raise InputError(
                f"{path} is not a readable CSV: {error}. Look for a quote that is not closed, or save texts that are "
                "so long as JSON Lines."
            ) from None

    # Each of the first lines is split alone, so that a stray quote in a title cannot swallow the header.
    top = [line for start in range(TITLE_LINES) for line in between(start, start + 1)]
    return Grid(top, between, delimiter=delimiter)
