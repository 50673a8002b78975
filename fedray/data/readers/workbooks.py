"""Excel workbooks, with each cell as the sheet shows it."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedray.base.errors import InputError
from fedray.data.readers.grids import TITLE_LINES, Grid, Line

MAX_UNPACKED_BYTES = 128 * 2**20
MAX_CELLS = 10_000_000


def grids(path: Path) -> list[Grid]:
    """See each visible sheet as a grid."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_UNPACKED_BYTES:
            raise InputError(f"{path} unpacks past the limit of {MAX_UNPACKED_BYTES // 2**20} MiB. Save it as a CSV.")
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(path, data_only=True, keep_links=False)
    except InputError:
        raise
    except (OSError, zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError) as error:
        raise InputError(f"{path} is not a readable workbook ({error}). Save it again as .xlsx, or as a CSV.") from None
    return [_grid(path, sheet) for sheet in workbook.worksheets if sheet.sheet_state == "visible"]


def _grid(path: Path, sheet: Any) -> Grid:
    last_row = sheet.max_row
    last_column = sheet.max_column

    def between(start: int, stop: int = last_row) -> Iterator[Line]:
        if (stop - start) * last_column > MAX_CELLS:
            raise InputError(f"{path}: {sheet.title} is past the limit of {MAX_CELLS:,} cells. Save it as a CSV.")
        merged = {
            (row, area.min_col): area.start_cell
            for area in sheet.merged_cells.ranges
            for row in range(max(start + 1, area.min_row), min(stop, area.max_row) + 1)
        }
        for number, cells in enumerate(sheet.iter_rows(start + 1, stop, 1, last_column), start + 1):
            yield number, [_text(merged.get((number, cell.column), cell)) for cell in cells]

    return Grid(list(between(0, min(TITLE_LINES, last_row))), between, sheet=sheet.title)


def _text(cell: Any) -> str:
    """Give a cell's text. A whole number keeps the leading zeros that its format shows, as ids often do."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, int | float) or not float(value).is_integer():
        return str(value)
    is_padded = re.fullmatch("0+", cell.number_format)
    return str(int(value)).zfill(len(cell.number_format) if is_padded else 0)
