"""The few numbers that sum up a study or a comparison. They become the metrics of its parent run in MLflow."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from fedray.base import files

_MAX_NAME_LENGTH = 240


def write_headlines(folder: Path, numbers: Iterable[tuple[str, float | None]]) -> None:
    """Write `headlines.json`, with names that MLflow takes. Numbers that are undefined are left out."""
    headlines: dict[str, float] = {}
    for name, value in numbers:
        if value is None or not math.isfinite(value):
            continue
        safe = re.sub(r"[^\w.-]+", "_", name)[:_MAX_NAME_LENGTH].strip("._")
        unique = safe
        copies = 1
        while unique in headlines:  # Two methods' names can differ only in their punctuation.
            copies += 1
            unique = f"{safe}_{copies}"
        headlines[unique] = float(value)
    files.write_json(folder / "headlines.json", headlines)
