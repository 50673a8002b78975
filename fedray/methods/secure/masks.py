"""Masks are streams of 32-bit words, which are added and subtracted modulo 2³²."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fedray.base.secrecy import Keystream, keystream_room
from fedray.base.vectors import STRETCH


class Mask(NamedTuple):
    key: bytes
    sign: int


def public_key(private_key: bytes) -> bytes:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    return X25519PrivateKey.from_private_bytes(private_key).public_key().public_bytes_raw()


def agreed_keys(private_key: bytes, public_keys: dict[int, bytes]) -> dict[int, bytes]:
    """Give the key that one client has in common with each of some others, by X25519."""
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

    own = X25519PrivateKey.from_private_bytes(private_key)
    return {
        other: hashlib.sha256(own.exchange(X25519PublicKey.from_public_bytes(key))).digest()
        for other, key in public_keys.items()
    }


def pair_masks(client: int, private_key: bytes, public_keys: dict[int, bytes]) -> list[Mask]:
    """Of two neighbours, the first adds their mask and the second subtracts it."""
    return [Mask(key, 1 if client < other else -1) for other, key in agreed_keys(private_key, public_keys).items()]


def apply(words: np.ndarray, masks: Iterable[Mask]) -> np.ndarray:
    """Change the words in place, a stretch at a time, so that they stay in the cache."""
    streams = [(Keystream(mask.key), np.add if mask.sign > 0 else np.subtract) for mask in masks]
    room = keystream_room()
    for start in range(0, len(words), STRETCH):
        part = words[start : start + STRETCH]
        for stream, combine in streams:
            combine(part, stream.next(len(part), room), out=part)
    return words
