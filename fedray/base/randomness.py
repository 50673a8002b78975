"""All random numbers are derived from the run's seed and from what they are for."""

import zlib

import numpy as np


def stream(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """Return a separate generator for each purpose and keys, so that no draw depends on any other."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *keys])
