"""Updates are summed as 32-bit integers, on a scale at which the sum cannot wrap.

That scale follows the cohort's largest value, which a first, small secure sum finds. Each client sends random words for
every exponent up to its own, and zeros above. The sum shows the largest exponent, and nothing else.
"""

import math
import secrets
from dataclasses import dataclass

import numpy as np

from fedray.base.errors import RunError
from fedray.base.vectors import STRETCH, Vector

_LEAST_EXPONENT = -63
EXPONENTS = 192
_BITS = 30
"""A sum stays within ±2³⁰, but for rounding."""


def exponent_above(magnitude: float) -> int:
    return max(math.frexp(magnitude)[1], _LEAST_EXPONENT) if magnitude else _LEAST_EXPONENT


def exponent_words(vector: Vector) -> np.ndarray:
    words = np.frombuffer(secrets.token_bytes(4 * EXPONENTS), np.uint32).copy()
    largest = max(float(vector.max(initial=0)), -float(vector.min(initial=0)))
    words[exponent_above(largest) - _LEAST_EXPONENT + 1 :] = 0
    return words


def largest_exponent(summed_words: np.ndarray) -> int:
    return _LEAST_EXPONENT + int(np.flatnonzero(summed_words).max(initial=0))


@dataclass(frozen=True)
class Scale:
    """This holds up to `clients` vectors, whose entries are all within ±2 to the `exponent`."""

    length: int
    exponent: int
    clients: int

    @property
    def _shift(self) -> int:
        return _BITS - self.exponent - (self.clients - 1).bit_length()

    def encode(self, vector: Vector, rng: np.random.Generator | None, out: np.ndarray) -> None:
        """Round at random, without bias. With no generator, round toward zero, so that no norm can grow."""
        for start in range(0, len(vector), STRETCH):
            scaled = np.ldexp(vector[start : start + STRETCH], self._shift)
            if np.abs(scaled).max() > 2.0 ** (self.exponent + self._shift):
                raise RunError("An update does not fit the scale of the secure sum. Resume the run.")
            whole = (scaled if rng is None else np.floor(scaled)).astype(np.int32)
            if rng is not None:
                whole += rng.random(len(whole), np.float32) < scaled - whole.astype(np.float32)
            out[start : start + STRETCH] = whole.view(np.uint32)

    def decode(self, words: np.ndarray) -> Vector:
        return np.ldexp(words.view(np.int32).astype(np.float32), -self._shift)
