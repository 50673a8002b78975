"""This is a client's side of one secure sum. It answers four messages.

Any actor may play any client, so a participant keeps nothing. Its secrets are derived afresh for each message, and its
input waits with the server, sealed under a key that the server's code is never given.
"""

import itertools
import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedray.base.randomness import stream
from fedray.base.secrecy import Secret
from fedray.base.vectors import Vector
from fedray.methods.secure import masks, shamir
from fedray.methods.secure.fixed_point import Scale
from fedray.methods.secure.masks import Mask

_NONCE_WORDS = 4
_TAG_BYTES = 16
BOX_BYTES = 2 * shamir.SHARE_BYTES + _TAG_BYTES


class PublicKeys(NamedTuple):
    boxing: bytes
    masking: bytes


@dataclass(frozen=True)
class Publish:
    """Give two public keys."""


@dataclass(frozen=True)
class Share:
    """Give each neighbour a box with its shares of the own mask's seed and of the masking key."""

    neighbours: dict[int, PublicKeys]
    threshold: int


@dataclass(frozen=True)
class Upload:
    """Give the input, masked. A client whose update was not finite has none, and gives zeros."""

    neighbours: dict[int, PublicKeys]
    sealed: Vector | None
    length: int
    scales: tuple[Scale, ...]
    """The input's vectors are put on these. With none, it is made of words already."""
    rounding: tuple[int, int] | None
    """This is the run's seed and its round, or None to round toward zero."""


@dataclass(frozen=True)
class Reveal:
    """Give one share of each neighbour: of its seed if it arrived, and else of its masking key."""

    neighbours: dict[int, PublicKeys]
    boxes: dict[int, bytes]
    arrived: frozenset[int]


Message = Publish | Share | Upload | Reveal


def sealed(secret: Secret, client: int, parts: list[np.ndarray]) -> Vector:
    """Join vectors of 32-bit entries, and encrypt them for the client itself."""
    nonce = np.frombuffer(secrets.token_bytes(4 * _NONCE_WORDS), np.uint32)
    words = np.concatenate([nonce, *(part.view(np.uint32) for part in parts)])
    masks.apply(words[_NONCE_WORDS:], [Mask(_sealing_key(secret, client, words), 1)])
    return words


def sealed_bytes(entries: int) -> int:
    return 4 * (_NONCE_WORDS + entries)


def _sealing_key(secret: Secret, client: int, words: np.ndarray) -> bytes:
    return secret.derive("seal", client, *words[:_NONCE_WORDS].tolist()).key


class Participant:
    def __init__(self, secret: Secret, session: int, client: int) -> None:
        """Each sum has a new `session`, and so new keys."""
        self.secret = secret
        self.client = client
        self.own = secret.derive("secure sum", session, client)
        self.seed, self.masking_key, self.boxing_key = (self.own.derive(use).key for use in ("seed", "mask", "box"))

    def answer(self, message: Message) -> Any:
        match message:
            case Publish():
                return PublicKeys(masks.public_key(self.boxing_key), masks.public_key(self.masking_key))
            case Share():
                return self._share(message)
            case Upload():
                return self._upload(message)
            case Reveal():
                return self._reveal(message)

    def _share(self, message: Share) -> dict[int, bytes]:
        seeds, keys = (
            shamir.split(secret, message.neighbours, message.threshold, self.own.derive("shares", number))
            for number, secret in enumerate((self.seed, self.masking_key))
        )
        ciphers = self._ciphers(message.neighbours)
        return {
            other: cipher.encrypt(_nonce(self.client), seeds[other] + keys[other], None)
            for other, cipher in ciphers.items()
        }

    def _upload(self, message: Upload) -> np.ndarray:
        words = np.zeros(message.length, np.uint32) if message.sealed is None else self._input(message.sealed, message)
        if not message.neighbours:  # A Poisson cohort may have one client, whose update is then the sum.
            return words
        public_keys = {other: keys.masking for other, keys in message.neighbours.items()}
        return masks.apply(words, [Mask(self.seed, 1), *masks.pair_masks(self.client, self.masking_key, public_keys)])

    def _input(self, sealed: np.ndarray, message: Upload) -> np.ndarray:
        words = masks.apply(sealed[_NONCE_WORDS:].copy(), [Mask(_sealing_key(self.secret, self.client, sealed), -1)])
        rng = stream(message.rounding[0], "rounding", self.client, message.rounding[1]) if message.rounding else None
        ends = itertools.accumulate(scale.length for scale in message.scales)
        for scale, part in zip(message.scales, np.split(words, list(ends))):
            scale.encode(part.view(np.float32), rng, out=part)
        return words

    def _reveal(self, message: Reveal) -> dict[int, bytes]:
        shares = {}
        for other, cipher in self._ciphers(message.neighbours).items():
            both = cipher.decrypt(_nonce(other), message.boxes[other], None)
            shares[other] = both[: shamir.SHARE_BYTES] if other in message.arrived else both[shamir.SHARE_BYTES :]
        return shares

    def _ciphers(self, neighbours: dict[int, PublicKeys]) -> dict[int, Any]:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        agreed = masks.agreed_keys(self.boxing_key, {other: keys.boxing for other, keys in neighbours.items()})
        return {other: AESGCM(key) for other, key in agreed.items()}


def _nonce(sender: int) -> bytes:
    """A pair's key seals one box in each direction."""
    return sender.to_bytes(12)
