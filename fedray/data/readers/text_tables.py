"""A table holds texts to classify, texts for a language model, or prompts with their responses."""

from dataclasses import dataclass, replace

import numpy as np

from fedray.base.errors import InputError
from fedray.data import tokens
from fedray.data.dataset import class_notes
from fedray.data.design import completed, designed
from fedray.data.readers import row_columns
from fedray.data.readers.found import Images
from fedray.data.readers.labelling import Labelled, label
from fedray.data.readers.tables import Sheets, Table
from fedray.data.settings import Columns, Data, Reading, TaskKind
from fedray.data.split import Split
from fedray.data.text_data import TextDataset, TextSplit
from fedray.data.tokens import Tokenizer

PAIR = ("prompt", "response")
_LABEL_TITLES = ("label", "labels", "label_id", "label_name")
"""Each of these shows that the texts are to be classified, though only the first is read without `data.columns`."""


@dataclass(frozen=True)
class Texts:
    """These are all of a table's rows as tokens."""

    examples: TextSplit
    notes: list[str]

    def of(self, split: Split) -> TextSplit:
        return replace(self.examples, **{**vars(split), "array": self.examples.array})


def read(sheets: Sheets, data: Data, reading: Reading) -> TextDataset:
    columns = data.columns or Columns()
    names_a_pair = bool(columns.prompt or columns.response)
    if names_a_pair and columns.text:
        raise InputError("data.columns: name either the text, or a prompt and its response.")
    has_prompts = names_a_pair or not (columns.text or sheets.has("text"))
    is_labelled = columns.label is not None or any(map(sheets.has, _LABEL_TITLES))
    if has_prompts and reading.task not in (None, "language"):
        raise InputError(f"task.kind: {data.name} has prompts and responses, so its task is language. Remove the key.")
    task = reading.task or (None if is_labelled and not has_prompts else "language")
    table, labelled, task = _labelled(sheets, data, task, has_prompts)

    name = reading.tokenizer or (tokens.BYTES if task == "language" else tokens.WORDS)
    if name == tokens.WORDS and task == "language":
        raise InputError("data.tokenizer: a language model cannot predict hashed words. Use bytes, or hf/NAME.")
    tokenizer = Tokenizer.of(name, data.max_tokens)
    texts = tokenised(table, tokenizer, task)
    splits, about_design = designed(labelled.splits, data, TextDataset.noun)
    about_classes = [] if task == "language" else list(class_notes(splits, labelled.classes, data.name, "texts"))
    splits, about_splits = completed(splits, data, TextDataset.noun)
    text_splits = {name: texts.of(split) for name, split in splits.items()}
    for split, examples in text_splits.items():
        if task == "language" and len(examples) and examples.lengths.max() < 2:
            raise InputError(
                f"{data.name}: each text of the {split} split has one token, so there is no next one to predict. "
                f"One is on line {table.rows[examples.rows[0]].line}."
            )
    return TextDataset(
        splits=text_splits,
        classes=labelled.classes,
        notes=[*labelled.notes, *texts.notes, *about_design, *about_splits, *_repeats(table, splits), *about_classes],
        settings=data,
        task=task,
        given=tuple(labelled.splits),
        tokenizer=tokenizer,
        has_prompts=has_prompts,
    )


def read_alike(sheets: Sheets, data: Data, dataset: TextDataset) -> Labelled:
    """Read another table, with the tokenizer that a dataset has."""
    table, labelled, _ = _labelled(sheets, data, dataset.task, dataset.has_prompts)
    texts = tokenised(table, dataset.tokenizer, dataset.task)
    return replace(labelled, splits={name: texts.of(split) for name, split in labelled.splits.items()})


def tokenised(table: Table, tokenizer: Tokenizer, task: TaskKind) -> Texts:
    """The table has the column `text`, or else `prompt` and `response`."""
    if "text" in table.columns:
        encoded, cut = tokenizer.encode(table.cells("text"))
        first_targets = [1] * len(encoded) if task == "language" else None
    else:
        encoded, first_targets, cut = tokenizer.encode_pairs(*map(table.cells, PAIR))
    for row, own in zip(table.rows, encoded):
        if not own:
            raise row.error("its text has no token. Fill it in, or remove the row.")
    every_row = Split(np.empty(0), np.arange(len(encoded)), np.zeros(len(encoded), np.int64))
    note = f"{cut:,} texts are cut to {tokenizer.max_tokens:,} tokens. Split them into rows, or raise data.max_tokens."
    return Texts(TextSplit.of(every_row, encoded, first_targets, tokenizer.vocabulary), [note] if cut else [])


def _labelled(sheets: Sheets, data: Data, task: TaskKind | None, has_prompts: bool) -> tuple[Table, Labelled, TaskKind]:
    table = row_columns.open_table(sheets, data, PAIR if has_prompts else ("text",), labelled=task != "language")
    task = task or row_columns.task_of_labels(table)
    labels = np.full(len(table.rows), "text") if task == "language" else row_columns.labels_of(table, data, task)
    found = row_columns.found_in(table, data, Images(np.empty(0), table.where), labels)
    return table, label(found, data, task, TextDataset.noun), task


def _repeats(table: Table, splits: dict[str, Split]) -> list[str]:
    texts = list(zip(*(table.cells(column) for column in ("text", *PAIR) if column in table.columns)))
    trained = {texts[row] for row in splits["train"].rows}
    repeats = [row for row in splits["test"].rows if texts[row] in trained]
    if not repeats:
        return []
    return [
        f"{len(repeats):,} of {len(splits['test']):,} test texts are identical to a training text, so its scores may "
        f"be too good. One is on line {table.rows[repeats[0]].line}."
    ]
