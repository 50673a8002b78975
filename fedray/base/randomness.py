"""Random numbers, derived from the run's seed and what they are for."""

import zlib

import numpy as np


def stream(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """A generator of its own for each purpose and key, so that no draw depends on any other."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *keys])
