"""Images on disk are labelled by the rows of a table."""

from pathlib import Path

from fedray.data.readers import listed_files, row_columns, scan_stacking
from fedray.data.readers.found import Found
from fedray.data.readers.tables import ColumnError, Sheets, Table
from fedray.data.settings import Data, TaskKind


def read(sheets: Sheets, data: Data, task: TaskKind | None) -> Found:
    table = row_columns.open_table(sheets, data, ("path",))
    files = listed_files.find(table.rows)
    lines: dict[Path, int] = {}
    for row, file in zip(table.rows, files):
        if lines.setdefault(file, row.line) != row.line:
            raise row.error(f"{row.cells['path']} is listed on line {lines[file]} too. Keep one row.")
    labels = row_columns.labels_of(table, data, task)
    listed = [row.cells["path"] for row in table.rows]
    images = scan_stacking.decode_files(sheets.path, files, lambda row: f"{table.where(row)}: {listed[row]}", data)
    return row_columns.found_in(table, data, images, labels, listed)


def listed_images(path: Path, data: Data) -> list[Path]:
    """Give the files of a table that needs no labels. Its column has the run's own name for it, or else `path`."""
    own_title = data.columns and data.columns.path
    try:
        table = Table(path, ("path",), titles={"path": own_title or "path"}, sheet=data.sheet_of(path))
    except ColumnError:
        if not own_title:
            raise
        table = Table(path, ("path",))
    return listed_files.find(table.rows)
