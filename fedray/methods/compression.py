"""A compressor encodes a client's update as the bytes that are uploaded, and decodes them again."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from fedray.base.errors import InputError, RunError
from fedray.base.parts import BadKey, Choice, Need, Part, Share, one_of
from fedray.base.vectors import STRETCH, Vector, share_of
from fedray.methods.elias_fano import EliasFano

Payload = bytes | memoryview
_SAMPLE_STRIDE = 61
"""`largest` samples entries that are so far apart. A prime does not fall into step with a tensor's axes."""


class Compressor(Part):
    """A compressor turns a float32 vector of `size` entries into exactly `length(size)` bytes, and back."""

    error_feedback: bool = Field(True, description="Add what compression left out to the client's next update.")

    @abstractmethod
    def length(self, size: int) -> int:
        """Return the bytes of an upload. They must follow from the settings alone, since upload times are planned."""

    @abstractmethod
    def encode(self, vector: Vector, rng: np.random.Generator) -> Payload: ...

    @abstractmethod
    def decode(self, payload: Payload, size: int) -> Vector: ...

    def transmit(self, vector: Vector, size: int, make_rng: Callable[[], np.random.Generator]) -> Vector:
        """Return what the server decodes when a client encodes `vector`.

        `vector` holds the first entries of an update of `size`. The rest are zero, being weights that cannot change.
        """
        payload = bytes(self.encode(np.pad(vector, (0, size - len(vector))), make_rng()))
        if len(payload) != self.length(size):
            raise RunError(f"{self.kind} sent {len(payload)} bytes, but its length() promised {self.length(size)}.")
        return np.asarray(self.decode(payload, size), np.float32)[: len(vector)]

    @property
    def compresses(self) -> bool:
        return type(self) is not Dense

    def needs(self) -> set[Need]:
        return {Need.SINGLE_UPDATES, Need.SHARED_MODEL, Need.READS_UPDATES} if self.compresses else set()

    def forbids(self) -> dict[Need, str]:
        if self.error_feedback or not self.compresses:
            return {}
        return {Need.ERROR_FEEDBACK: "compression.error_feedback is false. Use fedavg, or remove that key."}


class Dense(Compressor):
    """No compression: four bytes an entry."""

    kind: str = "none"

    @model_validator(mode="wrap")
    @classmethod
    def _has_no_residual(cls, given: Any, build: Any) -> Any:
        if isinstance(given, dict) and "error_feedback" in given:
            raise BadKey("error_feedback", "kind none would ignore this key. Remove it, or choose kind topq or binary.")
        return build(given)

    error_feedback: bool = Field(False, exclude=True)

    def length(self, size: int) -> int:
        return 4 * size

    def encode(self, vector: Vector, rng: np.random.Generator) -> Payload:
        return vector.data.cast("B")

    def decode(self, payload: Payload, size: int) -> Vector:
        return np.frombuffer(payload, np.float32)


class Sparse(Compressor):
    """These compressors send the Q entries of largest magnitude: their indices in Elias-Fano code, then their values.

    If that would be no shorter than the whole vector, they send the whole vector with zeros for the other entries.
    """

    q: Share | None = Field(None, description="Q as a share of the trainable entries; 0.01 unless `count` is set.")
    count: PositiveInt | None = Field(None, description="Q as a number of entries.")

    @model_validator(mode="before")
    @classmethod
    def _one_amount(cls, given: Any) -> Any:
        return one_of(given, "q", 0.01, "count")

    @abstractmethod
    def values_length(self, kept: int) -> int:
        """Return the bytes that `pack` makes of `kept` values."""

    @abstractmethod
    def pack(self, values: Vector) -> bytes: ...

    @abstractmethod
    def unpack(self, payload: Payload, count: int) -> Vector: ...

    def _code(self, size: int) -> EliasFano:
        if self.count is not None and self.count > size:
            raise InputError(f"compression.count: the model trains only {size} entries. Lower it, or set q instead.")
        return EliasFano(size, self.count or max(1, share_of(self.q or 1, size)))

    def length(self, size: int) -> int:
        code = self._code(size)
        return min(code.length + self.values_length(code.capacity), 4 * size)

    def encode(self, vector: Vector, rng: np.random.Generator) -> Payload:
        return self._encode(vector, len(vector))

    def decode(self, payload: Payload, size: int) -> Vector:
        return self._decode(payload, size, size)

    def transmit(self, vector: Vector, size: int, make_rng: Callable[[], np.random.Generator]) -> Vector:
        return self._decode(self._encode(vector, size), size, len(vector))

    def _encode(self, vector: Vector, size: int) -> Payload:
        code = self._code(size)
        length = self.length(size)
        indices = largest(vector, code.capacity)
        values = self.pack(vector[indices])
        if length < 4 * size:
            return (code.encode(indices) + values).ljust(length, b"\0")
        return _scatter(indices, self.unpack(values, len(indices)), size).tobytes()

    def _decode(self, payload: Payload, size: int, wanted: int) -> Vector:
        """Return the first `wanted` entries of the vector of `size` that a payload holds."""
        if len(payload) == 4 * size:
            return np.frombuffer(payload, np.float32, wanted)
        code = self._code(size)
        indices = code.decode(payload[: code.length])
        return _scatter(indices, self.unpack(payload[code.length :], len(indices)), wanted)


class TopQ(Sparse):
    """Keep the Q entries of largest magnitude (Stich et al., 2018)."""

    kind: str = "topq"

    def values_length(self, kept: int) -> int:
        return 4 * kept

    def pack(self, values: Vector) -> bytes:
        return values.tobytes()

    def unpack(self, payload: Payload, count: int) -> Vector:
        return np.frombuffer(payload, np.float32, count)


class Binary(Sparse):
    """Keep the signs of the Q largest entries, and their mean magnitude (Sattler et al., 2019)."""

    kind: str = "binary"

    def values_length(self, kept: int) -> int:
        return 4 + (kept + 7) // 8

    def pack(self, values: Vector) -> bytes:
        scale = np.abs(values).sum(dtype=np.float64) / max(len(values), 1)
        return np.float32(scale).tobytes() + np.packbits(values < 0).tobytes()

    def unpack(self, payload: Payload, count: int) -> Vector:
        scale = np.frombuffer(payload, np.float32, 1)
        is_negative = np.unpackbits(np.frombuffer(payload, np.uint8, offset=4), count=count)
        return np.where(is_negative, -scale, scale)


def largest(vector: Vector, count: int) -> np.ndarray:
    """Return the indices of the `count` largest magnitudes, in increasing order.

    A tie goes to the lower index. Zeros are left out, so there may be fewer than `count`.
    """
    # A sample gives a threshold that somewhat more than `count` entries should pass, which leaves few to select among.
    sample = np.abs(vector[::_SAMPLE_STRIDE])
    passing_in_sample = int(1.25 * count / _SAMPLE_STRIDE) + 16
    rank = len(sample) - passing_in_sample
    threshold = np.partition(sample, rank)[rank] if rank > 0 else 0
    indices, magnitudes = _above(vector, threshold)
    if len(indices) < count and threshold > 0:  # The sample was misleading.
        indices, magnitudes = _above(vector, 0)
    if len(indices) <= count:
        return indices
    smallest_kept = np.partition(magnitudes, -count)[-count]
    keep = magnitudes > smallest_kept
    ties = np.flatnonzero(magnitudes == smallest_kept)
    keep[ties[: count - np.count_nonzero(keep)]] = True
    return indices.compress(keep)


def _above(vector: Vector, threshold: float) -> tuple[np.ndarray, Vector]:
    """Return the indices and the magnitudes of the entries whose magnitude is above a threshold."""
    indices = []
    magnitudes = []
    for start in range(0, len(vector), STRETCH):  # A stretch stays in the cache, so memory is read only once.
        stretch = np.abs(vector[start : start + STRETCH])
        passing = np.flatnonzero(stretch > threshold)
        indices.append(passing + start)
        magnitudes.append(stretch.take(passing))
    return np.concatenate(indices), np.concatenate(magnitudes)


def _scatter(indices: np.ndarray, values: Vector, size: int) -> Vector:
    vector = np.zeros(size, np.float32)
    vector[indices] = values
    return vector


COMPRESSORS = Choice(Compressor, (Dense, TopQ, Binary))
