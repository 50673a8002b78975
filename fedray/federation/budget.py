"""A private run's noise is settled here, from the steps that the run is going to take."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fedray.base.errors import InputError
from fedray.methods.accounting import Accountant
from fedray.methods.privacy import ClientLevel, Private
from fedray.methods.secure.aggregator import Secure
from fedray.timing.schedules import Sync
from fedray.timing.timeline import Clock

if TYPE_CHECKING:
    from fedray.federation.experiment import Experiment


def accountant(experiment: Experiment, kept_noise: float | None) -> Accountant:
    privacy = experiment.settings.privacy
    assert isinstance(privacy, Private)
    _check_model(experiment)
    rates = _rates(experiment)
    if privacy.noise:
        return Accountant.of(privacy.noise, privacy.delta, rates)
    assert privacy.epsilon
    steps = planned_steps(experiment)
    if kept_noise is None:
        return Accountant.calibrated(privacy.epsilon, privacy.delta, rates, steps)
    kept = Accountant.of(kept_noise, privacy.delta, rates)
    if (spent := kept.epsilon(steps)) > privacy.epsilon:
        raise InputError(
            f"privacy.epsilon: at the run's noise, {experiment.settings.rounds} rounds would spend {spent:.4g}, past "
            f"the budget of {privacy.epsilon:g}. To allow that, add privacy.epsilon={np.ceil(100 * spent) / 100:g}."
        )
    return kept


def planned_steps(experiment: Experiment) -> np.ndarray:
    """Poisson cohorts are secret, so a client-level run is taken to play all its rounds."""
    settings = experiment.settings
    if isinstance(settings.privacy, ClientLevel):
        return np.array([settings.rounds])
    timeline = experiment.timeline()
    clock = timeline.clock
    while not settings.is_over({"round": clock.round, "sim_seconds": clock.now}):
        clock.round += 1
        list(settings.schedule.play(timeline))
    return steps_taken(experiment, clock)


def steps_taken(experiment: Experiment, clock: Clock) -> np.ndarray:
    """The run has one ledger of rounds, or each client has one of the local steps whose result it sent."""
    if isinstance(experiment.settings.privacy, ClientLevel):
        return np.array([clock.round])
    local = experiment.settings.local
    return clock.ledger * np.array([local.step_count(size) for size in experiment.roster.sizes.tolist()])


def gains_from_sampling(experiment: Experiment) -> bool:
    """A secure round can be void for want of one client, and the model then shows whether that client was sampled."""
    settings = experiment.settings
    may_be_void = type(settings.schedule) is not Sync or experiment.fleet.dropout.any()
    return not (isinstance(settings.aggregator, Secure) and may_be_void)


def _rates(experiment: Experiment) -> np.ndarray:
    settings = experiment.settings
    sizes = experiment.roster.sizes
    if isinstance(settings.privacy, ClientLevel):
        return np.array([settings.cohort / len(sizes) if gains_from_sampling(experiment) else 1.0])
    return np.minimum(1, settings.local.batch_size / sizes)


def _check_model(experiment: Experiment) -> None:
    """Buffers that training moves would carry the data past the noise."""
    settings = experiment.settings
    moving = set(experiment.model.moving)
    if isinstance(settings.privacy, ClientLevel):
        moving &= experiment.layout.names - settings.personal.local_tensors(experiment.model)
    if moving:
        raise InputError(
            f"privacy: {settings.privacy.kind} would not cover {min(moving)}, which training changes without noise, as "
            "it does BatchNorm's statistics. Use model.norm=group, or lora, which freezes them."
        )
