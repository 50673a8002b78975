"""When two names, as people type them, are the same name, and when a name stands for a missing value."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping

_MISSING = re.compile(r"|na|n/a|n\.a\.|nan|null|<na>|\?+|#(n/a|nv|value!|ref!|div/0!|name\?|num!|null!)")
_DIGITS = re.compile(r"(\d+)")
_ZERO_DECIMALS = re.compile(r"^([+-]?\d+)[.,]0+$")
_LEADING_ZEROS = re.compile(r"(?<![\d.,])0+(?=\d)")
_STRAY_MARKS = re.compile(r"[\x00\u00ad\u200b\u200e\u200f\ufeff]|(?<=\w)\.$")
"""Characters that cannot be seen, and a full stop at the end."""
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([, ']\d{3})+")
_WORD_BREAKS = re.compile(r"(?<=[^\W_])(?![\s_]+-\d)[\s_-]+(?=[^\W_])")
"""Spaces, underscores and hyphens between words. In `grade -1` the hyphen is a sign."""
_SPACES_BETWEEN_LETTERS = re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])")
_PLUS_SIGN = re.compile(r"^\+(?=\d+$)")


def tidy(name: str) -> str:
    """Strip a name and compose its accents, which macOS stores apart from their letters."""
    return unicodedata.normalize("NFC", name.strip())


def without_zero_decimals(text: str) -> str:
    """Write `7.0` as `7`."""
    return _ZERO_DECIMALS.sub(r"\1", text)


def plain_form(name: str) -> str:
    """Give what a name's spellings have in common: `NoFinding` and `no_finding`, or `7`, `007` and `7.0`."""
    text = _STRAY_MARKS.sub("", unicodedata.normalize("NFKC", name).strip().casefold().replace("−", "-"))
    if _THOUSANDS.fullmatch(text):
        return re.sub(r"\D", "", text)
    text = _SPACES_BETWEEN_LETTERS.sub("", _WORD_BREAKS.sub(" ", text))
    return _LEADING_ZEROS.sub("", _PLUS_SIGN.sub("", without_zero_decimals(text)))


def is_missing(name: str) -> bool:
    """Tell whether a cell is empty, or holds what R, pandas, SQL or a spreadsheet writes for a missing value."""
    return _MISSING.fullmatch(name.strip().casefold()) is not None


def commonest_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each name to the most frequent of its spellings."""
    commonest: dict[str, str] = {}
    by_frequency = Counter(dict(sorted(counts.items()))).most_common()
    return {name: commonest.setdefault(plain_form(name), name) for name, _ in by_frequency}


def natural(name: str) -> list[str | int]:
    """Give a key that sorts `class2` before `class10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(_DIGITS.split(name))]


def listed(names: Iterable[str], most: int = 12) -> str:
    """Join the first few names for a message, and count the rest."""
    names = list(names)
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
