"""Numbers are read as people type them: with a decimal point or comma, and perhaps a percent sign."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from fedray.base.errors import InputError
from fedray.data import spelling

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_AMOUNT = re.compile(r"[<>≤≥$€£]?\s*[+-]?\d[\d.,'’\s]*(/\d+\s*)?(?P<unit>([^\W\d]|[%°$€£/])[^\s\d]{0,11}\d?)?")
_NO_NUMBER = re.compile(r"[-.–—]+|none|unknown|missing", re.IGNORECASE)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(_bare(cell)) is not None


def unit_of(cell: str) -> str | None:
    """Give the unit of an amount such as `72 kg`, "" for one such as `$1,200` or `120/80`, and None for other text."""
    amount = _AMOUNT.fullmatch(cell)
    return None if amount is None else (amount["unit"] or "").casefold()


def may_be_thousands(cell: str) -> bool:
    return _MAY_BE_THOUSANDS.fullmatch(_bare(cell)) is not None


def is_missing_number(cell: str) -> bool:
    """Among numbers, a dash and a few words stand for a missing value too."""
    return spelling.is_missing(cell) or _NO_NUMBER.fullmatch(cell) is not None


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Give the marks that some cells certainly use for decimals."""
    distinct = set(cells)
    return {
        mark
        for mark in ".,"
        if any(mark in cell and is_number(cell) and not may_be_thousands(cell) for cell in distinct)
    }


def parse_number(cell: str, marks: Collection[str]) -> float:
    """Read a number, given the marks that are known to be decimal ones. The error completes "… is …"."""
    text = _bare(cell)
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"{cell!r}. Write a plain number, without units or thousands separators.")
    if _MAY_BE_THOUSANDS.fullmatch(text) and text[-4] not in marks:
        raise ValueError(f"{cell!r}, which may be thousands or decimals. Drop the mark, or add a 0.")
    return float(text.replace(",", ".")) / (100 if cell.endswith("%") else 1)


def parse_numbers(cells: Sequence[str], where: Callable[[int], str], marks: Collection[str] = ".") -> np.ndarray:
    """Read a column of numbers, with NaN for a missing one. `where` names a cell in a message."""
    values = {}
    for cell in dict.fromkeys(cells):
        try:
            values[cell] = np.nan if is_missing_number(cell) else parse_number(cell, marks)
        except ValueError as error:
            raise InputError(f"{where(cells.index(cell))} is {error}") from None
    return np.fromiter(map(values.get, cells), np.float64, len(cells))


def _bare(cell: str) -> str:
    return cell.removesuffix("%").strip().replace("−", "-")
