"""Which clients train together, and the order in which their updates are summed.

Both follow from the settings alone. Stacks are the leaves of a binary tree and sums follow its branches, so however
the tree is cut among actors, every addition is the same one and the result has the same bytes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from fedray.federation.experiment import Experiment

T = TypeVar("T")
U = TypeVar("U")


class Limits(NamedTuple):
    """How large a stack may grow before it falls out of a core's caches, or a GPU's memory."""

    activations: int
    """Entries of its largest activation."""
    parameters: int
    clients: int
    replayed: int
    """Past this many of those entries a step's Python is too small a part of it to repay a recording's memory."""
    halves: bool
    """Whether a cohort is always split, for two actors. On a GPU half a stack takes as long as the whole."""


STACK_LIMITS = {"cpu": Limits(800_000, 5_000_000, 25, 2**21, True), "cuda": Limits(2**24, 2**27, 256, 2**24, False)}
_CHEAP_TO_SEND = 1_000_000


@dataclass(frozen=True)
class Fork:
    """Each side is a leaf or another fork."""

    left: Any
    right: Any


def fold(tree: Any, leaf: Callable[[Any], U], join: Callable[[U, U], U]) -> U:
    return join(fold(tree.left, leaf, join), fold(tree.right, leaf, join)) if isinstance(tree, Fork) else leaf(tree)


def cut(tree: Any, depth: int, branch: Callable[[Any], U]) -> U | Fork:
    """The top levels of a tree, with each branch below them turned into a leaf."""
    if depth and isinstance(tree, Fork):
        return Fork(cut(tree.left, depth - 1, branch), cut(tree.right, depth - 1, branch))
    return branch(tree)


def depth_for(actors: int, leaves: int, model_size: int) -> int:
    """Several branches an actor, so that a faster one takes more; but just one where that cannot repay the sending."""
    one_each = actors == 1 or (actors.bit_count() == 1 and (leaves <= 2 * actors or model_size > _CHEAP_TO_SEND))
    return actors.bit_length() + (-1 if one_each else 1)


def stack_width(experiment: Experiment, device: str) -> int:
    layout, settings = experiment.layout, experiment.settings
    assert layout
    activations, parameters, clients, _, halves = STACK_LIMITS[device]
    if halves and experiment.sizes.max() - experiment.sizes.min() <= 1:
        activations *= 2  # Clients of one size lose nothing to padding or to unequal shares.
    batch = min(settings.local.batch_size, int(experiment.sizes.max()))
    fitting = max(1, min(activations // (layout.activations * batch), parameters // layout.size, clients))
    return (settings.runtime.stack or fitting) if layout.stackable else 1


def stacks(items: list[T], size: Callable[[T], int], width: int, halves: bool) -> list[list[T]]:
    """Runs of clients in order of falling size. With `halves`, none has much over half the work."""
    sides = 1 + halves
    most = math.ceil(len(items) / (math.ceil(len(items) / width / sides) * sides))
    limit, groups, load = sum(map(size, items)) * 1.04 / sides, list[list[T]](), 0
    for item in sorted(items, key=size, reverse=True):
        if not groups or len(groups[-1]) == most or load + size(item) > limit:
            groups.append([])
            load = 0
        groups[-1].append(item)
        load += size(item)
    return groups


def balanced(leaves: list[T], work: Callable[[T], int]) -> T | Fork:
    """A tree whose two sides have about the same work at every fork."""
    if len(leaves) == 1:
        return leaves[0]
    sides, loads = (list[T](), list[T]()), [0, 0]
    for leaf in sorted(leaves, key=work, reverse=True):
        lighter = int(loads[1] < loads[0])
        sides[lighter].append(leaf)
        loads[lighter] += work(leaf)
    return Fork(balanced(sides[0], work), balanced(sides[1], work))
