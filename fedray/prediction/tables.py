"""Tables of features and of text are matched to a run's columns by name."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedray.base.determinism import CPU
from fedray.base.errors import InputError
from fedray.base.terminal import progress_bar, warn
from fedray.data.readers import feature_tables, tables, text_tables
from fedray.data.readers.tables import Sheets, Table
from fedray.data.settings import Columns
from fedray.data.split import Draws
from fedray.data.table_data import features_of_run, width
from fedray.data.tokens import Tokenizer
from fedray.prediction.predictor import Predictor
from fedray.tasks.task import Column, Pass

_ROWS_IN_A_BATCH = 4096
_TOKENS_IN_A_BATCH = 512


class TablePredictor(Predictor):
    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(map(width, features_of_run(self.about))),)

    def observe(self, source: Any) -> tuple[list[Column], np.ndarray]:
        sheets = _sheets(source)
        features = features_of_run(self.about)
        table = feature_tables.open_features(sheets, features, self.data.sheet_of(sheets.path))
        for note in feature_tables.unseen_categories(table, features):
            warn(note)
        inputs = torch.from_numpy(feature_tables.encode(table, features))
        ids = {tables.column_name(title) for title in self.about["ids"]}
        names = [
            (title, table.cells(tables.other_key(title))) for title in table.others if tables.column_name(title) in ids
        ]
        observed = torch.cat([self.outputs(batch) for batch in inputs.split(_ROWS_IN_A_BATCH)])
        return [("row", np.arange(len(inputs))), *names], observed.numpy()


class TextPredictor(Predictor):
    """A language model scores the texts that it is given. To write text with it, use `Run.model`."""

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(**self.about["tokenizer"])

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.tokenizer.max_tokens, self.tokenizer.vocabulary)

    def observe(self, source: Any) -> tuple[list[Column], np.ndarray]:
        is_list = isinstance(source, list | tuple | np.ndarray | pd.Series)
        sheets = _sheets(pd.DataFrame({"text": list(source)}) if is_list else source)
        roles = text_tables.PAIR if self.about["has_prompts"] else ("text",)
        own = {role: getattr(self.data.columns or Columns(), role) for role in roles}
        titles = {role: title for role, title in own.items() if title and sheets.has(title)}
        table = Table(sheets, roles, (), titles, self.data.sheet_of(sheets.path))
        texts = text_tables.tokenised(table, self.tokenizer, self.about["task"])
        for note in texts.notes:
            warn(note)

        examples = texts.examples
        lent = Pass(examples, lambda rows: examples.batch(examples.values, rows, Draws(), CPU), self.outputs)
        order = np.argsort(examples.lengths, kind="stable")  # Texts of like length need little padding.
        ends = np.flatnonzero(np.diff(examples.lengths[order].cumsum() // _TOKENS_IN_A_BATCH)) + 1
        observed = []
        with progress_bar("Predicting", len(order)) as advance:
            for rows in np.split(order, ends):
                observed.append(self.task.observe(lent, rows))
                advance(len(rows))
        return [("row", np.arange(len(order)))], np.concatenate(observed)[np.argsort(order)]


def _sheets(source: Any) -> Sheets:
    if tables.is_frame(source):
        if len(blank := np.flatnonzero((source.isna() | (source.astype(str) == "")).all(axis=1))):
            raise InputError(f"Row {blank[0]} is empty. Fill it in, or remove it.")
        return Sheets.of_frame(source)
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):  # noqa: PTH113  It may be a long text.
        raise InputError(
            f"Cannot predict on {str(source)[:80]!r}. Give a table's file, a DataFrame, or a list of texts."
        )
    return Sheets.of_file(Path(source))
