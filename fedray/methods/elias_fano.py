"""The Elias-Fano code stores sorted indices in about `2 + log2(universe / capacity)` bits each.

The low bits of each index are stored as they are, and the high bits as gaps in unary (Elias, 1974; Fano, 1971).
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class EliasFano:
    """This code has a fixed length, and holds up to `capacity` increasing indices below `universe`."""

    universe: int
    capacity: int

    @property
    def _low_bits(self) -> int:
        """So many bits of each index are stored as they are."""
        return (self.universe // self.capacity).bit_length() - 1

    @property
    def _total_bits(self) -> int:
        largest_high_part = (self.universe - 1) >> self._low_bits
        return self.capacity * (self._low_bits + 1) + largest_high_part

    @property
    def length(self) -> int:
        """The code takes so many bytes."""
        return (self._total_bits + 7) // 8

    def encode(self, indices: np.ndarray) -> bytes:
        bits = np.zeros(self._total_bits, np.uint8)
        low_bits, unary = self._split(bits)
        low_bits[:, : len(indices)] = (indices >> np.arange(self._low_bits)[:, None]) & 1
        unary[(indices >> self._low_bits) + np.arange(len(indices))] = 1
        return np.packbits(bits).tobytes()

    def decode(self, code: bytes | memoryview) -> np.ndarray:
        low_bits, unary = self._split(np.unpackbits(np.frombuffer(code, np.uint8)))
        ones = np.flatnonzero(unary.view(bool))
        low_parts = (low_bits[:, : len(ones)] << np.arange(self._low_bits)[:, None]).sum(axis=0)
        high_parts = ones - np.arange(len(ones))
        return (high_parts << self._low_bits) | low_parts

    def _split(self, bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return views of the low bits, with a row for each bit position, and of the high bits in unary."""
        boundary = self.capacity * self._low_bits
        return bits[:boundary].reshape(self._low_bits, self.capacity), bits[boundary:]
