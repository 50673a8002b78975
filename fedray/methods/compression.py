"""An update → bytes → an update."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from fedray.base.errors import InputError, RunError
from fedray.base.parts import BadKey, Choice, Part, Share, one_of
from fedray.base.vectors import STRETCH, Vector, share_of
from fedray.methods.elias_fano import EliasFano

Payload = bytes | memoryview


class Compressor(Part):
    """Turns a float32 vector of `size` entries into exactly `length(size)` bytes, and back."""

    error_feedback: bool = Field(True, description="Add what compression left out to the client's next update.")

    @abstractmethod
    def length(self, size: int) -> int:
        """The bytes of an upload. It follows from the settings alone, so that time can be planned."""

    @abstractmethod
    def encode(self, vector: Vector, rng: np.random.Generator) -> Payload: ...

    @abstractmethod
    def decode(self, payload: Payload, size: int) -> Vector: ...

    def transmit(self, vector: Vector, size: int, make_rng: Callable[[], np.random.Generator]) -> Vector:
        """Encode and decode the first entries of a vector of `size`; the rest are weights that cannot change."""
        payload = bytes(self.encode(np.pad(vector, (0, size - len(vector))), make_rng()))
        if len(payload) != self.length(size):
            raise RunError(f"{self.kind} sent {len(payload)} bytes, but its length() promised {self.length(size)}.")
        return np.asarray(self.decode(payload, size), np.float32)[: len(vector)]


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
    """Sends the Q entries of largest magnitude: their places in Elias-Fano code, then their values."""

    q: Share | None = Field(None, description="Q as a share of the trainable entries; 0.01 unless `count` is set.")
    count: PositiveInt | None = Field(None, description="Q as a number of entries.")

    @model_validator(mode="before")
    @classmethod
    def _one_amount(cls, given: Any) -> Any:
        return one_of(given, "q", 0.01, "count")

    @abstractmethod
    def values_length(self, kept: int) -> int: ...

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
        code, length = self._code(size), self.length(size)
        places = largest(vector, code.capacity)
        values = self.pack(vector[places])
        if length < 4 * size:
            return (code.encode(places) + values).ljust(length, b"\0")
        return _scatter(places, self.unpack(values, len(places)), size).tobytes()

    def _decode(self, payload: Payload, size: int, wanted: int) -> Vector:
        if len(payload) == 4 * size:
            return np.frombuffer(payload, np.float32, wanted)
        code = self._code(size)
        places = code.decode(payload[: code.length])
        return _scatter(places, self.unpack(payload[code.length :], len(places)), wanted)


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
        return np.where(np.unpackbits(np.frombuffer(payload, np.uint8, offset=4), count=count), -scale, scale)


def largest(vector: Vector, count: int) -> np.ndarray:
    """The places of the `count` largest magnitudes, in order. Ties go to the lower index; zeros are left out."""
    # A threshold from a sample leaves few survivors to select among, and is checked before it is trusted.
    sample = np.abs(vector[::61])
    rank = len(sample) - int(1.25 * count / 61) - 16
    threshold = np.partition(sample, rank)[rank] if rank > 0 else 0
    places, magnitudes = _above(vector, threshold)
    if len(places) < count and threshold > 0:
        places, magnitudes = _above(vector, 0)
    if len(places) <= count:
        return places
    cut = np.partition(magnitudes, -count)[-count]
    keep = magnitudes > cut
    keep[np.flatnonzero(magnitudes == cut)[: count - np.count_nonzero(keep)]] = True
    return places.compress(keep)


def _above(vector: Vector, threshold: float) -> tuple[np.ndarray, Vector]:
    """The places and magnitudes that pass. Each stretch is read from memory once."""
    places, magnitudes = [], []
    for start in range(0, len(vector), STRETCH):
        stretch = np.abs(vector[start : start + STRETCH])
        passing = np.flatnonzero(stretch > threshold)
        places.append(passing + start)
        magnitudes.append(stretch.take(passing))
    return np.concatenate(places), np.concatenate(magnitudes)


def _scatter(places: np.ndarray, values: Vector, size: int) -> Vector:
    vector = np.zeros(size, np.float32)
    vector[places] = values
    return vector


COMPRESSORS = Choice(Compressor, (Dense, TopQ, Binary))
