"""A language model predicts each next token of a text, or of a prompt's response."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from fedray.tasks.metrics import NOT_NEGATIVE, SHARE, ColumnMean, Metric, value_of
from fedray.tasks.own_code import OwnMetric, Probe
from fedray.tasks.task import Column, Pass, Task

if TYPE_CHECKING:
    from torch import Tensor

_TOKENS, _LOSS, _ACCURACY, _FIRST_OWN = range(4)
"""Each text is observed as these columns. All but the first are means over its predicted tokens."""
_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Perplexity(ColumnMean):
    def result(self, statistic: np.ndarray) -> float | None:
        loss = super().result(statistic)
        return None if loss is None else math.exp(min(loss, _LARGEST_EXPONENT))


class Language(Task):
    """Predict each next token. Losses and metrics are means over tokens, so a long text counts for more."""

    kind: str = "language"
    loss: str = Field("cross_entropy", description="`cross_entropy`, or `module:function(outputs, labels)`.")

    reads = "language"
    loss_names = ("cross_entropy",)
    gives_class_scores = True

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        from fedray.tasks.losses import next_token

        return next_token(outputs, targets)

    def weights(self, targets: Tensor) -> Tensor:
        return (targets >= 0).sum(-1)

    def observe(self, lent: Pass, rows: np.ndarray) -> np.ndarray:
        from fedray.tasks.losses import next_token

        inputs, targets = lent.batch(rows)
        logits = lent.model(inputs)
        counts = self.weights(targets)
        loss = next_token(logits, targets).double().sum(1) / counts.clamp(min=1)
        accuracy = (logits.argmax(-1) == targets).sum(1).double() / counts.clamp(min=1)
        columns = [column.cpu().numpy() for column in (counts, loss, accuracy)]
        for metric in self.own_metrics.values():
            columns.append(np.array([_of_one_text(metric, *text) for text in zip(logits, targets)]))
        return np.stack(columns, axis=1)

    def is_finite(self, observed: np.ndarray) -> bool:
        return super().is_finite(observed[:, _LOSS])

    def measures(self) -> dict[str, Metric]:
        own = {
            name: ColumnMean(column, metric.lower_is_better, _TOKENS)
            for column, (name, metric) in enumerate(self.own_metrics.items(), _FIRST_OWN)
        }
        return {
            "perplexity": Perplexity(_LOSS, lower_is_better=True, weight_column=_TOKENS, bounds=(1, math.inf)),
            "accuracy": ColumnMean(_ACCURACY, weight_column=_TOKENS, bounds=SHARE),
            "loss": ColumnMean(_LOSS, lower_is_better=True, weight_column=_TOKENS, bounds=NOT_NEGATIVE),
            **own,
        }

    def columns(self, predictions: np.ndarray) -> list[Column]:
        """A text of one token has nothing to predict, and so has no scores."""
        tokens = predictions[:, _TOKENS].astype(int)
        loss, accuracy = (np.where(tokens, predictions[:, column], np.nan) for column in (_LOSS, _ACCURACY))
        perplexity = np.exp(np.minimum(loss, _LARGEST_EXPONENT))
        return [("tokens", tokens), ("loss", loss), ("perplexity", perplexity), ("accuracy", accuracy)]

    def probe(self) -> Probe:
        return Probe.of_classes((200,), classes=50)


def _of_one_text(metric: OwnMetric, logits: Tensor, targets: Tensor) -> float:
    """Call a user's metric on the tokens that are predicted."""
    is_predicted = targets >= 0
    probabilities = logits[is_predicted].softmax(-1)
    return value_of(metric.function, targets[is_predicted].cpu().numpy(), probabilities.cpu().numpy())
