"""The server opens the sum of a round's sealed updates, by two secure sums with the round's clients."""

import functools
import itertools
import math
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedray.base.randomness import stream
from fedray.base.vectors import Vector
from fedray.federation.experiment import Experiment
from fedray.federation.messages import Exchange
from fedray.federation.pool import Pool
from fedray.methods.aggregators import Partial
from fedray.methods.secure import fixed_point
from fedray.methods.secure.aggregator import Secure
from fedray.methods.secure.fixed_point import EXPONENTS, Scale
from fedray.methods.secure.participant import Message, Upload
from fedray.methods.secure.summation import secure_sum
from fedray.storage.state import GlobalModel
from fedray.timing.timeline import Turn

_BYTES_IN_A_CALL = 2**25


class SecureRound:
    """A client that is lost or late has shared its secrets, and counts as a dropout."""

    def __init__(self, experiment: Experiment, turn: Turn, number: int) -> None:
        aggregator = experiment.settings.aggregator
        assert isinstance(aggregator, Secure)
        self.experiment = experiment
        self.number = number
        self.ring = aggregator.ring([job.client for job in turn.jobs], stream(experiment.settings.seed, "ring", number))
        self.arrived = {job.client for job in turn.jobs if job.arrived}

    @property
    def is_void(self) -> bool:
        return not self.ring.survives(self.arrived)

    def opened(self, model: GlobalModel, pool: Pool) -> Partial:
        """Turn the model's list of sealed updates into the sums of a weighted mean."""
        sealed = model.partial
        if not sealed.scores:
            return sealed
        lengths = self.experiment.summed
        scales = self._scales(pool, sealed, model.clip)
        rounding = None if model.clip else (self.experiment.settings.seed, self.number)
        words = self._sum(pool, sealed, "values", sum(lengths.values()), scales, rounding)
        parts = np.split(words, np.cumsum(list(lengths.values())))
        sums = {name: scale.decode(part) for name, scale, part in zip(lengths, scales, parts)}

        # Clients send their buffers' changes, so that an entry which none has changed keeps its very value.
        before = model.weights.buffers
        changes = sums.get("buffers", before)
        sums["buffers"] = np.float32(sum(score.values[0] for score in sealed.scores)) * before + changes
        return Partial(sorted(sealed.scores, key=lambda score: score.job), sums, np.where(changes == 0, before, np.nan))

    def _scales(self, pool: Pool, sealed: Partial, clip: float | None) -> tuple[Scale, ...]:
        lengths = self.experiment.summed
        if clip is None:
            words = self._sum(pool, sealed, "exponents", EXPONENTS * len(lengths)).reshape(len(lengths), -1)
            exponents = list(map(fixed_point.largest_exponent, words))
            clients = len(self.ring.neighbours)
        else:  # Under privacy the scale follows neither the updates nor the size of the Poisson cohort.
            exponents = [fixed_point.exponent_above(1.001 * clip if name == "delta" else 1) for name in lengths]
            clients = min(len(self.experiment.roster.sizes), 4 * self.experiment.settings.cohort + 64)
        return tuple(Scale(length, exponent, clients) for length, exponent in zip(lengths.values(), exponents))

    def _sum(
        self,
        pool: Pool,
        sealed: Partial,
        name: str,
        length: int,
        scales: tuple[Scale, ...] = (),
        rounding: tuple[int, int] | None = None,
    ) -> np.ndarray:
        inputs: dict[int, Vector | None] = dict.fromkeys(self.arrived)
        inputs |= {update.score.client: update.vectors[name] for update in sealed.updates}
        ask = functools.partial(self._ask, pool, secrets.randbits(128))
        return secure_sum(ask, self.ring, inputs, length, scales, rounding)

    def _ask(self, pool: Pool, session: int, messages: Mapping[int, Message]) -> Iterator[tuple[int, Any]]:
        clients = list(messages)
        first = messages[clients[0]]
        slot = [4 * first.length] if isinstance(first, Upload) else []
        size = max(1, min(math.ceil(len(clients) / pool.size), _BYTES_IN_A_CALL // max(slot, default=1)))
        groups = ({client: messages[client] for client in some} for some in itertools.batched(clients, size))
        calls = (pool.submit(Exchange(session, some), result_bytes=slot * len(some)) for some in groups)
        for answers in pool.in_turn(calls):
            yield from answers.items()
