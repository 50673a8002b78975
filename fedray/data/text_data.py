"""Each example is a text, as a row of tokens of its own length."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedray.data.dataset import Dataset
from fedray.data.split import Batch, Draws, Split
from fedray.data.tokens import Tokenizer

if TYPE_CHECKING:
    import torch
    from torch import Tensor

PADDING = -100
"""This fills a batch's shorter rows, and stands for a position that has no token to predict. PyTorch skips it."""


@dataclass(frozen=True, kw_only=True)
class TextSplit(Split):
    """The store holds all the texts' tokens, one text after another."""

    starts: np.ndarray
    """Text `i` of the store lies between `starts[i]` and `starts[i + 1]`."""
    first_targets: np.ndarray | None
    """Under a language model, each text's tokens are predicted from this place on."""
    vocabulary: int

    @classmethod
    def of(
        cls, split: Split, tokens: Sequence[list[int]], first_targets: Sequence[int] | None, vocabulary: int
    ) -> Self:
        starts = np.cumsum([0, *map(len, tokens)])
        return cls(
            **{**vars(split), "array": np.fromiter(itertools.chain.from_iterable(tokens), np.int32, starts[-1])},
            starts=starts,
            first_targets=None if first_targets is None else np.array(first_targets),
            vocabulary=vocabulary,
        )

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)[self.rows]

    @property
    def shape(self) -> tuple[int, ...]:
        """These are the length of a long text, and the size of the vocabulary."""
        return (max(3, int(np.quantile(self.lengths, 0.9))), self.vocabulary)

    def batch(self, values: np.ndarray | Tensor, rows: np.ndarray, draws: Draws, device: torch.device) -> Batch:
        """The inputs are texts × tokens. A language model's targets have each position's next token."""
        from fedray.base.determinism import borrow

        texts = self.rows[rows]
        lengths = self.starts[texts + 1] - self.starts[texts]
        places = np.arange(lengths.max())
        taken = self.values.take(self.starts[texts, None] + places, mode="clip")
        tokens = np.where(places < lengths[:, None], taken, PADDING).astype(np.int64)
        if self.first_targets is None:
            return Batch(borrow(tokens, device), borrow(self.targets[rows], device))
        predicted = np.where(places >= self.first_targets[texts, None], tokens, PADDING)
        return Batch(borrow(tokens, device), borrow(np.roll(predicted, -1, axis=1), device))

    def contents(self) -> list[np.ndarray]:
        return [*super().contents(), self.starts, *([] if self.first_targets is None else [self.first_targets])]


@dataclass(frozen=True)
class TextDataset(Dataset[TextSplit]):
    tokenizer: Tokenizer
    has_prompts: bool

    inputs = "text"
    noun = "texts"

    def preparation(self) -> dict[str, Any]:
        return {"tokenizer": asdict(self.tokenizer), "has_prompts": self.has_prompts}

    def describe_task(self) -> dict[str, str]:
        if self.task != "language":
            return super().describe_task()
        return {"Task": f"language: each next token{' of the response' if self.has_prompts else ''}"}

    def describe_inputs(self) -> dict[str, str]:
        lengths = self.train.lengths
        sizes = f"{lengths.sum():,} in train; {np.median(lengths):.0f} a text, and {lengths.max():,} at most"
        return {"Tokens": f"{sizes}; by {self.tokenizer.name}"}
