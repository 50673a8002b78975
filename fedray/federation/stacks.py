"""Which clients train together, and the order in which their updates are summed, follow from the settings alone.

Stacks are the leaves of a binary tree, and sums follow its branches. However the tree is cut among actors, every
addition is then the same one, and the result has the same bytes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedray.federation.experiment import Experiment
from fedray.methods.privacy import ClientLevel
from fedray.training.facts import STACK_LIMITS

_CHEAP_TO_SEND = 1_000_000


@dataclass(frozen=True)
class Fork:
    """Each side is a leaf or another fork."""

    left: Any
    right: Any


def reduce_tree[U](tree: Any, leaf: Callable[[Any], U], join: Callable[[U, U], U]) -> U:
    if isinstance(tree, Fork):
        return join(reduce_tree(tree.left, leaf, join), reduce_tree(tree.right, leaf, join))
    return leaf(tree)


def items_of(tree: Any) -> list[Any]:
    """List the items of a tree whose leaves are lists."""
    return reduce_tree(tree, list, lambda left, right: left + right)


def cut[U](tree: Any, depth: int, branch: Callable[[Any], U]) -> U | Fork:
    """Keep the top levels of a tree, and turn each branch below them into a leaf."""
    if depth and isinstance(tree, Fork):
        return Fork(cut(tree.left, depth - 1, branch), cut(tree.right, depth - 1, branch))
    return branch(tree)


def depth_for(actors: int, leaves: int, model_size: int) -> int:
    """Each actor gets several branches, so that a faster one takes more, unless that cannot repay the sending."""
    divides_evenly = actors.bit_count() == 1
    one_each = actors == 1 or (divides_evenly and (leaves <= 2 * actors or model_size > _CHEAP_TO_SEND))
    return actors.bit_length() + (-1 if one_each else 1)


def stack_width(experiment: Experiment) -> int:
    """A stack has this many clients at most."""
    model = experiment.model
    settings = experiment.settings
    if model.acceleration is None or not model.acceleration.stacks:
        return 1
    if model.is_random and isinstance(settings.privacy, ClientLevel):
        return 1  # A stack shares its dropout masks, so one client's presence would change how others train.
    if settings.runtime.stack:
        return settings.runtime.stack
    limits = STACK_LIMITS[model.device]
    sizes = experiment.roster.sizes
    activations = limits.activations
    if limits.splits_cohort and sizes.max() - sizes.min() <= 1:
        activations *= 2  # Clients of one size lose nothing to padding or to unequal loads.
    batch_size = min(settings.local.batch_size, int(sizes.max()))
    by_activations = activations // (model.activations * batch_size)
    by_parameters = limits.parameters // model.acceleration.storage.size
    return max(1, min(by_activations, by_parameters, limits.clients))


def into_stacks[T](items: list[T], size: Callable[[T], int], width: int, splits_cohort: bool) -> list[list[T]]:
    """Make runs of clients in order of falling size. In a cohort that is split, none has much over half the work."""
    sides = 2 if splits_cohort else 1
    stack_count = math.ceil(len(items) / width / sides) * sides
    most_items = math.ceil(len(items) / stack_count)
    most_load = sum(map(size, items)) * 1.04 / sides
    stacks: list[list[T]] = []
    load = 0
    for item in sorted(items, key=size, reverse=True):
        if not stacks or len(stacks[-1]) == most_items or load + size(item) > most_load:
            stacks.append([])
            load = 0
        stacks[-1].append(item)
        load += size(item)
    return stacks


def balanced_tree[T](leaves: list[T], work: Callable[[T], int]) -> T | Fork:
    """The two sides of every fork get about the same work."""
    if len(leaves) == 1:
        return leaves[0]
    sides: tuple[list[T], list[T]] = ([], [])
    loads = [0, 0]
    for leaf in sorted(leaves, key=work, reverse=True):
        lighter = loads.index(min(loads))
        sides[lighter].append(leaf)
        loads[lighter] += work(leaf)
    return Fork(balanced_tree(sides[0], work), balanced_tree(sides[1], work))
