"""This is the server's side of one secure sum. It is given public keys, sealed boxes, masked vectors and shares."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fedray.base.vectors import Vector
from fedray.methods.secure import masks, shamir
from fedray.methods.secure.fixed_point import Scale
from fedray.methods.secure.masks import Mask
from fedray.methods.secure.participant import Message, PublicKeys, Publish, Reveal, Share, Upload
from fedray.methods.secure.ring import Ring

Ask = Callable[[Mapping[int, Message]], Iterable[tuple[int, Any]]]
"""It sends each of some clients a message, and gives each with its answer."""


def secure_sum(
    ask: Ask,
    ring: Ring,
    inputs: Mapping[int, Vector | None],
    length: int,
    scales: tuple[Scale, ...] = (),
    rounding: tuple[int, int] | None = None,
) -> np.ndarray:
    """Give the sum of the sealed inputs of the clients that arrived, which the ring must survive on."""
    arrived = frozenset(inputs)
    keys: dict[int, PublicKeys] = dict(ask(dict.fromkeys(ring.neighbours, Publish())))
    known = {client: {other: keys[other] for other in others} for client, others in ring.neighbours.items()}
    boxes = dict(ask({client: Share(known[client], ring.threshold) for client in known}))

    total = np.zeros(length, np.uint32)
    for _, masked in ask({one: Upload(known[one], sealed, length, scales, rounding) for one, sealed in inputs.items()}):
        total += masked

    reveals = {one: Reveal(known[one], {other: boxes[other][one] for other in known[one]}, arrived) for one in arrived}
    shares = defaultdict[int, dict[int, bytes]](dict)
    for holder, held in ask(reveals):
        for owner, share in held.items():
            shares[owner][holder] = share

    left_over = []
    for client, held in shares.items():
        secret = shamir.joined(dict(itertools.islice(held.items(), ring.threshold)))
        if client in arrived:
            left_over.append(Mask(secret, -1))
        else:  # The masks that it would have added cancel those of its neighbours.
            public_keys = {other: keys[other].masking for other in known[client] if other in arrived}
            left_over += masks.pair_masks(client, secret, public_keys)
    return masks.apply(total, left_over)
