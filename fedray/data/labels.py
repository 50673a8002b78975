"""The one rule that turns any source's labels into numbered classes, or into a 0 or 1 for each class."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedray.base.errors import InputError
from fedray.data import spelling
from fedray.data.numbers import parse_numbers
from fedray.data.settings import Data

MAX_CLASSES = 25_000

_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
_MISSING_AMONG_ANY = re.compile(r"-\d+|[-.–—]+")
_MISSING_AMONG_NUMBERS = ("none", "unknown", "missing")
_MISSING_AMONG_DIGITS = ("99", "255", "999", "9999")
_CASE_MAY_MATTER = re.compile(r"([^\W\d_])\1?", re.IGNORECASE)
"""Letters such as `a` and `A`, and genotypes such as `Aa` and `AA`, can be different classes."""
_NO_FINDING = ("nofinding", "nofindings", "none")
_CERTAIN_SEPARATOR = "|"
_POSSIBLE_SEPARATORS = (";", ",", "+", "&", "/", " ")
_LIST_MARKS = " []'\""


@dataclass(frozen=True)
class Labels:
    numbers: np.ndarray
    """A class for each image, or a 0 or 1 for each class."""
    classes: tuple[str, ...]
    is_labelled: np.ndarray
    """False for the rows that are left out."""
    notes: list[str]
    values: np.ndarray | None = None
    """In a regression these are the labels themselves, and the classes are their deciles."""


class LabelReader:
    """Reads the labels of all of a source's splits at once."""

    def __init__(self, data: Data, in_train: np.ndarray, where: Callable[[int], str], noun: str = "images") -> None:
        self.data = data
        self.noun = noun
        self.in_train = in_train
        self.where = where
        self.is_labelled = np.ones(len(in_train), bool)
        self.notes: list[str] = []

    def read(self, values: np.ndarray, names: Sequence[str] | None) -> Labels:
        """Number the labels. `names` are those of the columns or of the numbers from 0; for text, their order."""
        if values.ndim == 2:
            numbers, classes = self._from_columns(values, names)
        elif values.dtype.kind == "U":
            numbers, classes = self._from_text(values, names or ())
        elif names:
            numbers, classes = self._from_named_numbers(values, names)
        else:
            self._check_whole(values)
            numbers, classes = self._from_text(as_text(values), ())
        return Labels(numbers, tuple(classes), self.is_labelled, self.notes)

    def read_numbers(self, labels: np.ndarray) -> Labels:
        """Read the labels of a regression."""
        if labels.ndim == 2:
            raise InputError(f"task.kind: a regression predicts one number, but {self.data.name} has several labels.")
        values = (
            parse_numbers(labels.tolist(), lambda row: f"The label of {self.where(row)}")
            if labels.dtype.kind == "U"
            else labels.astype(np.float64)
        )
        self._leave_out(~np.isfinite(values), lambda _: "has no number as its label.")
        trained = values[self.in_train & self.is_labelled]
        if len(np.unique(trained)) < 2:
            raise InputError(f"{self.data.name} needs training labels of two values at least.")
        deciles = np.unique(np.quantile(trained, np.arange(10) / 10, method="lower"))
        classes = tuple(f"from {lowest:.6g}" for lowest in deciles)
        return Labels(np.searchsorted(deciles[1:], values, "right"), classes, self.is_labelled, self.notes, values)

    def _from_named_numbers(self, values: np.ndarray, names: Sequence[str]) -> tuple[np.ndarray, Sequence[str]]:
        self._check_count(len(names))
        self._check_whole(values)
        is_missing = np.isnan(values) | (values < 0)
        self._leave_out(is_missing, lambda row: f"has the label {values[row]}, which means that it is missing.")
        if (unnamed := values >= len(names)).any():
            row = int(unnamed.argmax())
            raise InputError(
                f"{self.where(row)} has the label {values[row]}, but the {len(names)} classes that have names are "
                "numbered from 0. Mend either."
            )
        return np.where(self.is_labelled, values, 0).astype(np.int64), names

    def _from_columns(self, values: np.ndarray, names: Sequence[str] | None) -> tuple[np.ndarray, Sequence[str]]:
        self._check_count(values.shape[1])
        names = names or [str(column) for column in range(values.shape[1])]
        if len(names) != values.shape[1]:
            raise InputError(f"{self.data.name} has {values.shape[1]} columns of labels, but {len(names)} names.")
        is_unknown = np.isnan(values) | (values < 0)
        if (is_invalid := ~(np.isin(values, (0, 1)) | is_unknown).all(axis=1)).any():
            row = int(is_invalid.argmax())
            raise InputError(f"{self.where(row)} has the labels {values[row]}. Use a 0 or 1 for each class.")
        self._leave_out(
            is_unknown.any(axis=1),
            lambda row: f"has a missing or uncertain value, not 0 or 1, for {names[is_unknown[row].argmax()]}.",
        )
        marks = (values == 1).astype(np.int64)
        return (marks if self._is_multi_label(marks.sum(axis=1)) else marks.argmax(axis=1)), names

    def _is_multi_label(self, marked: np.ndarray) -> bool:
        """Decide the task from the number of classes that each row marks. A few odd rows must not decide it."""
        if self.data.labels == "multi":
            return True
        if self.data.legacy and self.data.labels is None:
            return bool((marked != 1).any())
        several = (marked > 1) & self.is_labelled
        blank = (marked == 0) & self.is_labelled
        is_mostly_one_hot = (several | blank).sum() <= max(1, 0.02 * self.is_labelled.sum())
        if several.any():
            if self.data.labels != "single" and not is_mostly_one_hot:
                return True
            row = int(several.argmax())
            raise InputError(
                f"{self.where(row)} is marked for {marked[row]} classes, where the other rows have one. Mend it, or "
                "set data.labels=multi if one can have several."
            )
        self._leave_out(
            blank,
            lambda _: "is marked for no class, where the other rows have one.",
            " If it means that nothing was found, set data.labels=multi.",
        )
        return False

    def _from_text(self, values: np.ndarray, order: Sequence[str]) -> tuple[np.ndarray, Sequence[str]]:
        distinct, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
        texts: list[str] = distinct.tolist()
        is_missing = np.array(self._missing(texts))
        self._leave_out(is_missing[inverse], lambda row: _no_label(str(values[row])), self._verbatim_advice(texts))

        separator = self._separator([text for text, missing in zip(texts, is_missing) if not missing])
        is_multi_label = separator is not None
        parts = [[] if missing else _parts(text, separator) for text, missing in zip(texts, is_missing)]
        frequencies: Counter[str] = Counter(dict.fromkeys(() if is_multi_label else order, 0))
        for names, count in zip(parts, counts.tolist()):
            frequencies.update(dict.fromkeys(names, count))
        spelt = self._one_spelling(frequencies)

        trained = {spelt[name] for index in np.unique(inverse[self.in_train]) for name in parts[index]}
        ordered = [] if is_multi_label else [spelt[name] for name in order if not self._missing([name])[0]]
        classes = list(dict.fromkeys([*ordered, *sorted(sorted(trained), key=spelling.natural)]))
        self._check_count(len(classes))
        places = {name: number for number, name in enumerate(classes)}
        for index, names in enumerate(parts):
            if unknown := [name for name in names if spelt[name] not in places]:
                name = self.where(int((inverse == index).argmax()))
                raise InputError(f"{name} has the label {unknown[0]!r}, which the training split lacks. Mend either.")

        if not is_multi_label:
            return np.array([places[spelt[names[0]]] if names else 0 for names in parts])[inverse], classes
        marks = np.zeros((len(parts), len(classes)), np.int64)
        for index, names in enumerate(parts):
            marks[index, [places[spelt[name]] for name in names]] = 1
        return marks[inverse], classes

    def _missing(self, texts: list[str]) -> list[bool]:
        """Tell which of the distinct labels stand for a missing one. Labels of just −1 and 1 are two classes."""
        if self.data.is_verbatim:
            return [not text for text in texts]
        missing = [spelling.is_missing(text) for text in texts]
        if self.data.labels == "multi" and not self.data.skip_unlabelled:
            missing = [is_missing and bool(text) for is_missing, text in zip(missing, texts)]
        forms = [spelling.plain_form(text) for text in texts]
        present = {form for form, is_missing in zip(forms, missing) if not is_missing}
        markers = _markers(present)
        return [is_missing or form in markers for is_missing, form in zip(missing, forms)]

    def _verbatim_advice(self, texts: list[str]) -> str:
        if "" in texts:
            return " If it means that nothing was found, set data.labels=multi." if "|" in "".join(texts) else ""
        return " If it is the name of a class, set data.labels=verbatim."

    def _separator(self, texts: list[str]) -> str | None:
        """Find what stands between the classes of one image, if the labels list several."""
        if self.data.labels == "single" or self.data.is_verbatim:
            return None
        if any(_CERTAIN_SEPARATOR in text for text in texts):
            return _CERTAIN_SEPARATOR
        for separator in _POSSIBLE_SEPARATORS:
            combined = _combinations(texts, separator)
            if not combined:
                continue
            if self.data.labels == "multi":
                return separator
            raise InputError(
                f"{self.data.name}: the label {combined[0]!r} looks like a list. Set data.labels=multi if it names "
                "several classes, or data.labels=single if it is one class."
            )
        if self.data.labels == "multi":
            return "," if any("," in text for text in texts) else _CERTAIN_SEPARATOR
        return None

    def _one_spelling(self, frequencies: Counter[str]) -> dict[str, str]:
        if self.data.is_verbatim:
            return {name: name for name in frequencies}
        spelt = spelling.commonest_spellings(frequencies)
        respelt = {name: usual for name, usual in spelt.items() if spelling.tidy(name) != spelling.tidy(usual)}
        for name, usual in respelt.items():
            if _CASE_MAY_MATTER.fullmatch(name):
                raise InputError(
                    f"{self.data.name} has the labels {usual!r} and {name!r}. Spell them one way, or set "
                    "data.labels=verbatim if they are two classes."
                )
        if respelt:
            pairs = spelling.listed(f"{name!r} as {usual!r}" for name, usual in respelt.items())
            self.notes.append(f"Labels with several spellings are one class: {pairs}. See data.labels.")
        return spelt

    def _leave_out(self, is_missing: np.ndarray, describe: Callable[[int], str], advice: str = "") -> None:
        """Refuse rows with no label, or leave them out where the settings allow that."""
        if not is_missing.any():
            return
        row = int(is_missing.argmax())
        count = int(is_missing.sum())
        if not self.data.skip_unlabelled:
            raise InputError(
                f"{self.where(row)} {describe(row)} Label it, or set data.skip_unlabelled=true to leave out all such "
                f"{self.noun} ({count:,}).{advice}"
            )
        self.is_labelled &= ~is_missing
        self.notes.append(f"{self.noun.capitalize()} with no label are left out: {count:,}, such as {self.where(row)}.")

    def _check_whole(self, values: np.ndarray) -> None:
        if values.dtype.kind == "f" and (is_invalid := np.isinf(values) | (values > np.floor(values))).any():
            row = int(is_invalid.argmax())
            raise InputError(
                f"{self.where(row)} has the label {values[row]}. Use whole numbers or text, or set task=regression."
            )

    def _check_count(self, classes: int) -> None:
        if classes > MAX_CLASSES:
            raise InputError(f"{self.data.name} has {classes:,} classes, which is past the limit of {MAX_CLASSES:,}.")


def as_text(values: np.ndarray) -> np.ndarray:
    """Write a column of numbers as text: whole ones with no decimals, and NaN as an empty cell."""
    if values.dtype.kind in "US":
        return np.char.decode(values, errors="backslashreplace") if values.dtype.kind == "S" else values
    distinct, inverse = np.unique(values.astype(np.int64) if values.dtype == bool else values, return_inverse=True)
    texts = ["" if np.isnan(value) else spelling.without_zero_decimals(str(value)) for value in distinct.tolist()]
    return np.array(texts)[inverse]


def _markers(forms: set[str]) -> set[str]:
    """Give the labels that stand for a missing one, as the others show. At least two others must be left."""
    markers = {form for form in forms if _MISSING_AMONG_ANY.fullmatch(form)}
    if any(form.startswith("+") for form in forms):  # Beside `+` and `++`, a dash is a negative result.
        markers = {form for form in markers if form.strip("-")}
    others = forms - markers - {*_MISSING_AMONG_NUMBERS}
    if all(_NUMBER.fullmatch(form) for form in others):
        markers |= forms & {*_MISSING_AMONG_NUMBERS}
    if all(form.isdigit() and len(form) == 1 for form in others - {*_MISSING_AMONG_DIGITS}):
        markers |= forms & {*_MISSING_AMONG_DIGITS}
    return markers if len(forms - markers) >= 2 else set()


def _combinations(texts: list[str], separator: str) -> list[str]:
    """Give the labels that seem to list several classes with this separator.

    A semicolon or a list's brackets are evidence enough. Other marks also occur in names, as in `ER+/PR+`,
    so the parts must be labels of their own.
    """
    alone = {spelling.plain_form(text.strip(_LIST_MARKS)) for text in texts}
    split = {text: _parts(text, separator) for text in texts if not _NUMBER.fullmatch(text)}
    several = {text: set(map(spelling.plain_form, parts)) for text, parts in split.items() if len(parts) > 1}
    if certain := [text for text in several if separator == ";" or (separator == "," and text.startswith("["))]:
        return certain
    likely = [text for text, parts in several.items() if parts <= alone or (separator == "," and parts & alone)]
    return likely if len(likely) >= len(texts) / 10 else []


def _parts(text: str, separator: str | None) -> list[str]:
    """Give the classes that one label names."""
    if separator is None:
        return [text]
    parts = (part.strip(_LIST_MARKS) for part in text.split(separator))
    return [part for part in parts if part and spelling.plain_form(part) not in _NO_FINDING]


def _no_label(text: str) -> str:
    return f"has the label {text!r}, which usually means that it is missing." if text else "has an empty label."
