"""A table with a label, and no files or text, has its features in all its other columns."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedray.base.errors import InputError, suggest
from fedray.data import numbers, spelling
from fedray.data.dataset import class_notes
from fedray.data.design import completed, designed
from fedray.data.readers import listed_files, row_columns
from fedray.data.readers.found import Images
from fedray.data.readers.labelling import Labelled, label
from fedray.data.readers.tables import Sheets, Table, column_name, other_key
from fedray.data.settings import Columns, Data, TaskKind
from fedray.data.table_data import Category, Feature, Number, TableDataset, width

MAX_CATEGORIES = 1_000
MAX_ENTRIES = 2**30
"""A table's rows times its features, once categories are written out, must stay below this."""
_PATIENT_IDS = ("patient_id", "patientid", "subject_id", "subjectid")
_ID_NAME = re.compile(
    r"""
    (.*[_.])?(id|uid|uuid|mrn|nbr|ssn) | id[_.].*
    | (.*[_.])?(patient|pat|pt|subject|case|record|chart|study|accession|encounter|nhs)[_.]?(no|nr|num|number|\#)\.?
    | (patient|pat|pt|p|subject|u?subj|case|record|study|encounter)id
    | index | row | no\.? | nr\.? | \# | unnamed:_\d+
    | ((first|last|full|given|family|sur|fore)_?)?name | address | e_?mail | phone
    """,
    re.VERBOSE,
)
_CAMEL_ID = re.compile(r".*[a-z](Id|ID)")
_DATE = re.compile(
    r"""
    ( \d{4}[-./]\d\d?[-./]\d\d?                         # 2020-01-31
    | \d\d?[-./]\d\d?[-./](\d\d){1,2}                   # 31.01.20
    | \d\d?\.?[- ]?[^\W\d]{3,9}\.?[- ]?(\d\d){1,2}      # 31-Jan-20, 31JAN2020
    | [^\W\d]{3,9}\.?[ ]\d\d?,?[ ]\d{4}                 # Jan 31, 2020
    | (19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])   # 20200131
    | \d\d?:\d\d(:\d\d)?[ ][AP]M | \d\d:\d\d(:\d\d)?    # 08:30
    )([ T:].*)?
    """,
    re.VERBOSE,
)
_FEWEST_ROWS_TO_JUDGE = 20
_MOST_LISTED_AMOUNTS = 10
"""Up to this many different amounts with a unit, such as `5 mg` and `10 mg`, are categories."""
_DISTINCT_SHARE_OF_IDS = 0.95
"""A few rows may have been entered twice."""


def read(sheets: Sheets, data: Data, task: TaskKind | None) -> TableDataset:
    table, labelled = _labelled(sheets, data, task)
    splits, about_design = designed(labelled.splits, data, TableDataset.noun)
    about_classes = list(class_notes(splits, labelled.classes, data.name, TableDataset.noun))
    splits, about_splits = completed(splits, data, TableDataset.noun)
    columns = _Columns(table, data.columns or Columns(), np.sort(splits["train"].rows))
    encoded = encode(table, columns.features)
    return TableDataset(
        splits={name: replace(split, array=encoded) for name, split in splits.items()},
        classes=labelled.classes,
        notes=[*labelled.notes, *columns.notes(), *about_design, *about_splits, *about_classes],
        settings=data,
        task="classification" if splits["train"].numbers is None else "regression",
        given=tuple(labelled.splits),
        features=tuple(columns.features),
        ids=tuple(columns.ids),
    )


def read_alike(sheets: Sheets, data: Data, dataset: TableDataset) -> Labelled:
    """Read another table, with the features that a dataset has."""
    _, labelled = _labelled(sheets, data, dataset.task)
    encoded = encode(open_features(sheets, dataset.features, data.sheet), dataset.features)
    return replace(labelled, splits={name: replace(split, array=encoded) for name, split in labelled.splits.items()})


def open_features(sheets: Sheets, features: Sequence[Feature], sheet: str | None) -> Table:
    """Open a table that must have these features' columns, in any order."""
    titles = {other_key(feature.name): feature.name for feature in features}
    return Table(sheets, (), tuple(titles), titles, sheet, others=True)


def encode(table: Table, features: Sequence[Feature]) -> np.ndarray:
    """Give rows × entries."""
    if len(table.rows) * sum(map(width, features)) > MAX_ENTRIES:
        raise InputError(f"{table.path} is past the limit of {MAX_ENTRIES:,} entries. Set data.columns.features.")
    parts = []
    for feature in features:
        key = other_key(feature.name)
        entries = (
            feature.encode(table.numbers(key)) if isinstance(feature, Number) else feature.encode(table.cells(key))
        )
        parts.append(entries)
    return np.concatenate(parts, axis=1, dtype=np.float32)


def unseen_categories(table: Table, features: Sequence[Feature]) -> Iterator[str]:
    for feature in features:
        if isinstance(feature, Category):
            cells = table.cells(other_key(feature.name))
            if len(unseen := np.flatnonzero(feature.places(cells) < 0)):
                yield (
                    f"In {len(unseen):,} rows {feature.name} has a value that no training row has, such as "
                    f"{cells[unseen[0]]!r} on line {table.rows[unseen[0]].line}. It counts as none of them."
                )


def _labelled(sheets: Sheets, data: Data, task: TaskKind | None) -> tuple[Table, Labelled]:
    columns = data.columns or Columns()
    if columns.patient is None and not sheets.has("patient"):
        title = next(filter(sheets.has, _PATIENT_IDS), None)
        data = data.model_copy(update={"columns": columns.model_copy(update={"patient": title})})
    table = row_columns.open_table(sheets, data, (), others=True)
    task = task or row_columns.task_of_labels(table)
    store = Images(np.empty((len(table.rows), 0), np.float32), table.where)
    found = row_columns.found_in(table, data, store, row_columns.labels_of(table, data, task))
    return table, label(found, data, task, TableDataset.noun)


class _Columns:
    """Each column is judged by the training rows alone."""

    def __init__(self, table: Table, named: Columns, train: np.ndarray) -> None:
        self.table = table
        self.train = train
        self.features: list[Feature] = []
        self.ids = [table.titles["patient"]] if "patient" in table.columns else []
        self.left_out: dict[str, list[str]] = {}
        """Each reason has the columns that are no features because of it."""
        categories = self._named("categories", named.categories)
        chosen = self._named("features", named.features)
        for title in table.others:
            if title in chosen + categories:
                self._add(title, title in categories)
            elif named.features is not None:
                self._leave_out(title, "data.columns.features does not list them")
            elif reason := self._reason_to_leave_out(title):
                self._leave_out(title, reason)
            else:
                self._add(title, is_category=False)
        if not self.features:
            raise InputError(
                f"{table.path} has no column that can be a feature. If one holds file names or text, name it as the "
                "path or the text in data.columns; to keep one as a feature, list it in data.columns.features."
            )

    def notes(self) -> Iterator[str]:
        for reason, titles in self.left_out.items():
            yield f"These columns are no features, since {reason}: {spelling.listed(titles, 30)}."
        if empty := [one.name for one in self.features if isinstance(one, Number) and one.marks_missing]:
            yield f"Empty cells take the training mean, and are marked as missing, in {spelling.listed(empty, 30)}."
        yield from unseen_categories(self.table, self.features)
        if "patient" not in self.table.columns:
            yield from self._possible_patients()

    def _possible_patients(self) -> Iterator[str]:
        for title in self.ids:
            cells = self._filled(title)
            if _FEWEST_ROWS_TO_JUDGE < len(set(cells)) < len(cells):
                yield (
                    f"Some rows share their {title}. If it names the patient, set data.columns={{patient: {title}}}, "
                    "so that no patient is both trained and tested on."
                )

    def _named(self, key: str, titles: tuple[str, ...] | None) -> list[str]:
        own = {column_name(title): title for title in self.table.others}
        for title in titles or ():
            if column_name(title) not in own:
                raise InputError(f"data.columns.{key}: there is no feature {title!r}. {suggest(title, own.values())}")
        return [own[column_name(title)] for title in titles or ()]

    def _leave_out(self, title: str, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(title)

    def _trained(self, title: str) -> list[str]:
        cells = self.table.cells(other_key(title))
        return [cells[row] for row in self.train]

    def _filled(self, title: str) -> list[str]:
        cells = self._trained(title)
        missing = set(filter(spelling.is_missing, set(cells)))
        return [cell for cell in cells if cell not in missing]

    def _reason_to_leave_out(self, title: str) -> str:
        cells = self._filled(title)
        distinct = set(cells)
        if 2 * sum(_DATE.fullmatch(cell) is not None for cell in distinct) > len(distinct):
            return "they hold dates or times, which data.columns.features could only take as categories"
        is_named_id = _ID_NAME.fullmatch(column_name(title)) or _CAMEL_ID.fullmatch(title)
        is_free_text = len(distinct) > max(_FEWEST_ROWS_TO_JUDGE, len(cells) / 2) and not _is_numeric(cells)
        if is_free_text or is_named_id or len(distinct) == len(cells) > 0:
            self._refuse_files_and_text(title, cells, is_free_text)
        if is_named_id or is_free_text or _counts_rows(cells):
            self.ids.append(title)
            return "they look like ids (data.columns.features can keep one)"
        return ""

    def _refuse_files_and_text(self, title: str, cells: list[str], is_free_text: bool) -> None:
        """Such a table was probably not meant to train on its other columns."""
        advice = "or list the other columns in data.columns.features to train on those."
        name = cells[0] if cells else ""
        if name.lower().endswith(listed_files.SUFFIXES) or listed_files.names_a_file(self.table.path.parent, name):
            raise InputError(f"{self.table.path}: {title} names files. Set data.columns={{path: {title}}}, {advice}")
        if is_free_text and np.median([len(cell.split()) for cell in cells]) > 4:
            raise InputError(f"{self.table.path}: {title} holds text. Set data.columns={{text: {title}}}, {advice}")

    def _add(self, title: str, is_category: bool) -> None:
        cells = self._trained(title)
        feature: Feature
        if all(map(numbers.is_missing_number, set(cells))):
            self._leave_out(title, "they are empty in training")
            return
        if _is_numeric(cells) and not is_category:
            try:
                feature = Number.of(title, self.table.numbers(other_key(title))[self.train])
            except InputError as error:
                raise InputError(
                    f"{error} If the column holds categories, list it in data.columns.categories; to leave it out, "
                    "list the others in data.columns.features."
                ) from None
            is_constant = feature.std == 0 and not feature.marks_missing
        else:
            feature = Category.of(title, cells)
            is_constant = len(feature.categories) == 1
            if len(feature.categories) > MAX_CATEGORIES:
                raise InputError(
                    f"{self.table.path}: {title} has {len(feature.categories):,} categories, which is past the limit "
                    f"of {MAX_CATEGORIES:,}. Group them, or list the other columns in data.columns.features."
                )
        if is_constant:
            self._leave_out(title, "they have one value in training")
        else:
            self.features.append(feature)


def _is_numeric(cells: list[str]) -> bool:
    """Cells such as `<5` or `12 mg` must not turn a column of amounts into categories."""
    counts = {cell: count for cell, count in Counter(cells).items() if not numbers.is_missing_number(cell)}
    plain = 0
    by_unit: Counter[str] = Counter()
    for cell, count in counts.items():
        if numbers.is_number(cell):
            plain += count
        elif len(counts) > _MOST_LISTED_AMOUNTS and (unit := numbers.unit_of(cell)) is not None:
            by_unit[unit] += count
    return 2 * (plain + max(by_unit.values(), default=0)) > sum(counts.values())


def _counts_rows(cells: list[str]) -> bool:
    """Say whether these are distinct whole numbers that are in order, lie close together, or are all long."""
    if len(set(cells)) < max(_DISTINCT_SHARE_OF_IDS * len(cells), _FEWEST_ROWS_TO_JUDGE):
        return False
    if not all(spelling.without_zero_decimals(cell).isdecimal() for cell in cells):
        return False
    digits = list(map(spelling.without_zero_decimals, dict.fromkeys(cells)))
    values = list(map(int, digits))
    is_long = len(set(map(len, digits))) == 1 and len(digits[0]) > 6
    return values == sorted(values) or max(values) - min(values) < 2 * len(values) or is_long
