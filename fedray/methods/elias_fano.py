"""Sorted indices in about `2 + log2(universe / capacity)` bits each (Elias, 1974; Fano, 1971)."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class EliasFano:
    """A code of fixed length for up to `capacity` increasing indices below `universe`."""

    universe: int
    capacity: int

    @property
    def _low_bits(self) -> int:
        return (self.universe // self.capacity).bit_length() - 1

    @property
    def _bits(self) -> int:
        return self.capacity * (self._low_bits + 1) + ((self.universe - 1) >> self._low_bits)

    @property
    def length(self) -> int:
        return (self._bits + 7) // 8

    def encode(self, indices: np.ndarray) -> bytes:
        bits = np.zeros(self._bits, np.uint8)
        planes, unary = self._split(bits)
        planes[:, : len(indices)] = (indices >> np.arange(self._low_bits)[:, None]) & 1
        unary[(indices >> self._low_bits) + np.arange(len(indices))] = 1
        return np.packbits(bits).tobytes()

    def decode(self, code: bytes | memoryview) -> np.ndarray:
        planes, unary = self._split(np.unpackbits(np.frombuffer(code, np.uint8)))
        marks = np.flatnonzero(unary.view(bool))
        low = (planes[:, : len(marks)] << np.arange(self._low_bits)[:, None]).sum(axis=0)
        return (marks - np.arange(len(marks))) << self._low_bits | low

    def _split(self, bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The low bits, a row for each bit position, and the high bits in unary."""
        edge = self.capacity * self._low_bits
        return bits[:edge].reshape(self._low_bits, self.capacity), bits[edge:]
