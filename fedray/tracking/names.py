"""MLflow refuses a whole batch of metrics for one name that is too long, or has a letter that it does not take."""

import re
from collections.abc import Iterable

_MAX_LENGTH = 240


def safely_named(numbers: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Give the numbers under names that MLflow takes. Names that then read alike are numbered."""
    named: dict[str, float] = {}
    for name, value in numbers:
        safe = re.sub(r"[^\w.-]+", "_", name)[:_MAX_LENGTH].strip("._")
        unique = safe
        copies = 1
        while unique in named:
            copies += 1
            unique = f"{safe}_{copies}"
        named[unique] = value
    return named
