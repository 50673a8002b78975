"""A client keeps named vectors from one job to the next, such as `memory` and `residual`."""

from collections.abc import Iterator, Mapping

from fedray.base.vectors import Vector


class ClientState(Mapping[str, Vector]):
    """The vectors lie one after another in one array, which is all that travels and is stored.

    After them comes the `tail`, in which an algorithm's own tensors are packed. Its length is the algorithm's affair.
    """

    def __init__(self, lengths: Mapping[str, int], values: Vector) -> None:
        self.array = values
        flat = values.reshape(-1)
        self._vectors = {}
        start = 0
        for name, length in lengths.items():
            self._vectors[name] = flat[start : start + length]
            start += length
        self.tail = flat[start:]

    def __getitem__(self, name: str) -> Vector:
        return self._vectors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._vectors)

    def __len__(self) -> int:
        return len(self._vectors)
