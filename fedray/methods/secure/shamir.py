"""Shamir's scheme splits a secret into shares. A threshold of them gives it back, and fewer tell nothing of it."""

import math
from collections.abc import Iterable, Mapping

from fedray.base.secrecy import KEY_BYTES, Secret

_PRIME = 2**256 + 297
SHARE_BYTES = 33


def split(secret: bytes, holders: Iterable[int], threshold: int, randomness: Secret) -> dict[int, bytes]:
    """A holder's share is the value, at its number plus one, of a random polynomial whose constant is the secret."""
    coefficients = [int.from_bytes(randomness.derive("coefficient", power).key) for power in range(1, threshold)]
    shares = {}
    for holder in holders:
        value = 0
        for coefficient in [*coefficients, int.from_bytes(secret)]:
            value = (value * (holder + 1) + coefficient) % _PRIME
        shares[holder] = value.to_bytes(SHARE_BYTES)
    return shares


def joined(shares: Mapping[int, bytes]) -> bytes:
    """Interpolate at zero, by Lagrange's formula."""
    secret = 0
    for holder, share in shares.items():
        others = [other for other in shares if other != holder]
        numerator = math.prod(other + 1 for other in others)
        denominator = math.prod(other - holder for other in others)
        secret += int.from_bytes(share) * numerator * pow(denominator, -1, _PRIME)
    return (secret % _PRIME).to_bytes(KEY_BYTES)
