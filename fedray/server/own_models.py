"""Workers score and export the clients' own models. Only a few clients' states are in memory at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from fedray.base.vectors import Vector, Weights
from fedray.data.own_rows import NOBODY
from fedray.federation.client_state import ClientState
from fedray.federation.experiment import Experiment
from fedray.federation.messages import Request
from fedray.federation.pool import Pool
from fedray.training.personal import FineTune

_BYTES_IN_A_CALL = 2**25
_CALLS = 8
"""The clients are spread over so many calls, or more if their models are large."""
Personal = dict[int, Vector | None]


@dataclass(frozen=True)
class Models:
    """These are all the models of one round: the global one, and through their states the clients' own."""

    weights: Weights
    state_of: Callable[[int], Vector | None]


def ask(
    experiment: Experiment, pool: Pool, models: Models, clients: list[int], request: Callable[[Personal], Request]
) -> Iterator[Any]:
    """Give the results of requests about a few clients each, in the clients' order."""
    download = pool.broadcast(models.weights)
    return pool.in_turn(pool.submit(request(some), download) for some in _groups(experiment, models, clients))


def _groups(experiment: Experiment, models: Models, clients: list[int]) -> Iterable[Personal]:
    """The groups do not follow the number of workers, so that changes no bit."""
    most_clients = math.ceil(len(clients) / _CALLS)
    is_tuned = isinstance(experiment.settings.personal, FineTune)
    # A model's file also has the idle entries that the vectors leave out.
    own_bytes = 4 * (experiment.layout.trainable if is_tuned else experiment.personal.trainable)
    group: Personal = {}
    size = 0
    for client in clients:
        state = None if client == NOBODY else models.state_of(client)
        personal = None if state is None else ClientState(experiment.client_state, state).get("personal")
        group[client] = personal
        size += own_bytes if is_tuned or personal is not None else 0
        if len(group) == most_clients or size >= _BYTES_IN_A_CALL:
            yield group
            group = {}
            size = 0
    if group:
        yield group
