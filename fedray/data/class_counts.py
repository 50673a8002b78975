"""Each client's count of each class is kept sparse, so that its size follows the data."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MOST_DENSE_ENTRIES = 1_000_000


@dataclass(frozen=True)
class ClassCounts:
    """The client `clients[i]` has `counts[i]` examples of the class `classes[i]`."""

    shape: tuple[int, int]
    """These are the numbers of clients and of classes."""
    clients: np.ndarray
    classes: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_json(cls, rows: list[Any], class_count: int) -> Self:
        entries = [
            (client, int(label), count)
            for client, row in enumerate(rows)
            for label, count in (row.items() if isinstance(row, dict) else enumerate(row))
            if count
        ]
        return cls((len(rows), class_count), *np.array(entries, np.int64).reshape(-1, 3).T)

    def as_json(self) -> list[Any]:
        """Each client gets a list of counts or, in a very large table, a dictionary of the classes that it has."""
        if self.shape[0] * self.shape[1] <= MOST_DENSE_ENTRIES:
            return self.dense().tolist()
        rows: list[dict[int, int]] = [{} for _ in range(self.shape[0])]
        for client, label, count in zip(self.clients.tolist(), self.classes.tolist(), self.counts.tolist()):
            rows[client][label] = count
        return rows

    def dense(self) -> np.ndarray:
        table = np.zeros(self.shape, np.int64)
        table[self.clients, self.classes] = self.counts
        return table

    def sparse(self) -> "csr_array":
        from scipy.sparse import csr_array

        return csr_array((self.counts, (self.clients, self.classes)), self.shape)

    @property
    def totals(self) -> np.ndarray:
        """Each class has this many examples over all clients."""
        return np.bincount(self.classes, self.counts, self.shape[1])
