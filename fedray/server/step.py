"""This is the second half of an update's route. `client/job.py` is the first.

add or merge → finish → noise → direction → optimiser
"""

import numpy as np

from fedray.base.vectors import Weights, read_only
from fedray.federation.experiment import Experiment
from fedray.methods.aggregators import Aggregate, Partial, Step, Update
from fedray.methods.algorithms import Combined
from fedray.methods.privacy import ClientLevel
from fedray.storage.state import GlobalModel


def merge(model: GlobalModel, partial: Partial, experiment: Experiment) -> None:
    """Take in updates that the workers have added, since all go into the coming step."""
    experiment.aggregator.merge(model.partial, partial)


def add(model: GlobalModel, update: Update, discount: float, experiment: Experiment) -> None:
    """Take in an update that its worker could not add, since only its arrival says which step it goes into.

    It counts for `discount`, which falls with its staleness.
    """
    experiment.aggregator.add(model.partial, update, discount, experiment.terms)


def step(model: GlobalModel, known: Step, version: int, experiment: Experiment) -> dict[int, float] | None:
    """Move the model by the updates that it has taken in. Give each job's weight, or None if all scored 0."""
    partial, model.partial = model.partial, Partial()
    if isinstance(experiment.settings.privacy, ClientLevel):
        aggregate = _noised_mean(model, partial, version, experiment)
    elif partial.scores:
        aggregate = experiment.aggregator.finish(partial, known, experiment.terms)
    else:
        return {}
    if aggregate.memory_change is not None:
        model.memory = model.memory + aggregate.memory_change
    if not aggregate.vectors:
        return None

    combined = Combined(
        delta=aggregate.vectors["delta"],
        steps=aggregate.steps,
        server_memory=read_only(model.memory),
        sensitivity=aggregate.vectors.get("sensitivity"),
        layout=experiment.layout,
    )
    direction = experiment.settings.algorithm.direction(combined)

    optimiser = experiment.settings.server
    change = optimiser.direction(direction, model.optimiser)
    if optimiser.lr != 1:
        change = np.multiply(change, optimiser.lr, dtype=np.float32)
    # Buffers skip the direction and the optimiser, so that a variance cannot turn negative.
    stepped = Weights(np.add(change, model.weights.parameters, dtype=np.float32), aggregate.vectors["buffers"])
    if experiment.local.size:  # A user's own direction or optimiser might move what never travels.
        stepped = experiment.local.put_into(stepped, experiment.local.take(model.weights))
    if experiment.exact_lora:
        stepped = Weights(stepped.parameters, experiment.exact_lora.shifted_bases(stepped, -1))
    model.weights = stepped
    return aggregate.weights


def _noised_mean(model: GlobalModel, partial: Partial, version: int, experiment: Experiment) -> Aggregate:
    """Each clipped update has gone into the sums with a weight of 1. A round with none still gets its noise."""
    privacy = experiment.settings.privacy
    assert isinstance(privacy, ClientLevel) and experiment.accountant and model.clip
    cohort = experiment.settings.cohort
    sums = {"delta": np.zeros(experiment.layout.size, np.float32), **partial.sums}
    secret = experiment.secret.derive("round noise", version)
    noised = privacy.noised(sums, model.clip, experiment.accountant.noise, cohort, secret)
    model.clip = noised.next_clip
    weights = {score.job: 1 / cohort for score in partial.scores}
    return Aggregate(weights, {"delta": noised.delta, "buffers": model.weights.buffers}, np.ones((), np.float32))
