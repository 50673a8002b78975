"""Whoever knows the noise can subtract it. So noise and masks come from a secret key, through HMAC and AES."""

import hashlib
import hmac
import secrets
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedray.base.vectors import STRETCH, Vector

KEY_BYTES = 32
_ZEROS = memoryview(bytes(4 * STRETCH))
_BLOCK_WORDS = 4


class Keystream:
    """This is AES-256 in counter mode, read as 32-bit words. A key must serve one stream only."""

    def __init__(self, key: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        self._cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def next(self, count: int, room: np.ndarray) -> np.ndarray:
        """Give up to `STRETCH` words, as a view of an array that `keystream_room` made."""
        self._cipher.update_into(_ZEROS[: 4 * count], room.data.cast("B"))
        return room[:count]


def keystream_room() -> np.ndarray:
    return np.empty(STRETCH + _BLOCK_WORDS, np.uint32)


@dataclass(frozen=True)
class Secret:
    key: bytes = field(repr=False)

    @classmethod
    def drawn(cls) -> Self:
        return cls(secrets.token_bytes(KEY_BYTES))

    @classmethod
    def of_seed(cls, seed: int) -> Self:
        """Anyone who knows the seed has this one."""
        return cls(hashlib.sha256(f"fedray {seed}".encode()).digest())

    def derive(self, purpose: str, *keys: int) -> "Secret":
        """Give a separate secret for each purpose and keys. None tells anything of another, or of this one."""
        return Secret(hmac.digest(self.key, " ".join([purpose, *map(str, keys)]).encode(), "sha256"))

    @property
    def seed(self) -> int:
        """This seeds the ordinary random streams of what must stay unknown, such as who or what is sampled."""
        return int.from_bytes(self.derive("seed").key)

    def normal(self, deviation: float, out: Vector) -> Vector:
        """Fill a vector with Gaussian noise, by the Box-Muller transform. The same secret gives the same noise."""
        stream = Keystream(self.key)
        room = keystream_room()
        for start in range(0, len(out), STRETCH):
            part = out[start : start + STRETCH]
            pairs = (len(part) + 1) // 2
            radii, angles = stream.next(2 * pairs, room).view(np.int32).astype(np.float32).reshape(2, pairs)
            np.abs(radii, out=radii)
            radii += 0.5
            radii *= 2.0**-31
            np.log(radii, out=radii)
            radii *= -2
            np.sqrt(radii, out=radii)
            radii *= deviation
            angles *= np.pi * 2.0**-31
            np.multiply(np.cos(angles), radii, out=part[:pairs])
            rest = len(part) - pairs
            np.multiply(np.sin(angles[:rest]), radii[:rest], out=part[pairs:])
        return out
