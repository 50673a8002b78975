"""In a JSON Lines file each line is an object, whose keys are the columns."""

import json
import math
from pathlib import Path
from typing import Any

from fedray.base.errors import InputError
from fedray.base.files import read_text
from fedray.data.readers.delimited import MAX_BYTES
from fedray.data.readers.grids import Grid, grid_of_records


def grids(path: Path) -> list[Grid]:
    records = {}
    for number, line in enumerate(read_text(path, MAX_BYTES).split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: it is not JSON ({error}). Put one object on each line.") from None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number}: it must be an object, with a key for each column.")
        records[number] = {key: _text(value) for key, value in record.items()}
    return [grid_of_records(records)]


def _text(value: Any) -> str:
    """A list of names becomes a label of several classes."""
    if isinstance(value, list):
        return "".join(f"{name}|" for name in value) or "|"
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    return "" if is_missing else str(value)
