"""The few sentences that say, in MLflow's UI, what a run is and how it went."""

import re
from collections.abc import Mapping
from typing import Any

from fedray.tracking.mirror import Entry

_MAX_LENGTH = 2000


def describe(entry: Entry, result: Mapping[str, Any] | None) -> str:
    """Return Markdown, in which users' names and messages stay text."""
    text = f"{entry.summary} {_outcome(entry, result)}".strip()[:_MAX_LENGTH]
    return re.sub(r"[\\`*\[\]<>~]|(?<![^\W_])_", r"\\\g<0>", " ".join(text.split()))


def _outcome(entry: Entry, result: Mapping[str, Any] | None) -> str:
    if entry.status == "FAILED":
        cause = (entry.error or "").strip().rpartition("\n")[2]  # A traceback ends with its cause.
        return f"It failed: {cause}" if cause else "It failed."
    if entry.status == "KILLED":
        return "It was stopped, and can be continued."
    if result is None:
        return ""
    if entry.status == "PRUNED":
        return f"It was pruned after round {result['rounds']}, since it was behind the other trials."
    for split, prefix in (("test", "test_"), ("validation", "val_")):
        main = next((key for key in result if key.startswith(prefix)), "")  # A result lists the main metric first.
        if result.get(main) is not None:
            metric = main.removeprefix(prefix)
            score = format(result[main], ".1%" if metric == "accuracy" else ".4g")
            return f"Its {split} {metric} is {score} after round {result['rounds']}."
    return f"It ended after round {result['rounds']}."
