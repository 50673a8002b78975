"""The few numbers that sum up a study or a comparison. They become the metrics of its parent run in MLflow."""

import math
from collections.abc import Iterable
from pathlib import Path

from fedray.base import files
from fedray.tracking.names import safely_named


def write_headlines(folder: Path, numbers: Iterable[tuple[str, float | None]]) -> None:
    """Write `headlines.json`, with names that MLflow takes. Numbers that are undefined are left out."""
    defined = ((name, float(value)) for name, value in numbers if value is not None and math.isfinite(value))
    files.write_json(folder / "headlines.json", safely_named(defined))
