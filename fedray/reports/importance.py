"""Which searched keys decide a study's objective.

A sampler that learns does not vary its keys independently, so a key with no effect can still go with good results.
Each set of keys is therefore scored by the marginal likelihood of a Gaussian process on those keys alone, and a key
counts only if the trials are much harder to explain without it, even with any other key in its place.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from optuna import Study
from optuna.distributions import CategoricalDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from scipy.special import logsumexp
from scipy.stats import rankdata

MIN_TRIALS = 8
MAX_TRIALS = 300
"""A longer study is thinned evenly to this many trials, since the work grows with the cube of their number."""
DECISIVE = np.log(1000)
"""A key counts once the trials are a thousand times as likely with it as without it."""
_RANK_WEIGHT = 0.4
_LENGTH_SCALES = (0.15, 0.4, 1.0, 2.5)
_NOISE_RATIOS = np.logspace(-3, 0.5, 8)

Keys = frozenset[str]


@dataclass(frozen=True)
class Importance:
    shares: dict[str, float]
    """The keys that clearly matter, largest first, with the share of the trials' differences that each explains."""
    trials: int
    """The shares rest on this many trials."""


def importance(study: Study, objective: int = 0, is_cost: bool = False) -> Importance:
    """Find the keys that matter for one objective, from complete and pruned trials alike.

    A failed trial counts as the worst score. It says nothing of a cost, and is then left out.
    """
    ended = [trial for trial in study.trials if trial.state.is_finished()]
    if is_cost:
        ended = [trial for trial in ended if trial.state != TrialState.FAIL]
    complete = [trial for trial in ended if trial.state == TrialState.COMPLETE]
    if len(ended) < MIN_TRIALS or not complete:
        return Importance({}, len(ended))
    if len(ended) > MAX_TRIALS:
        ended = [ended[place] for place in np.linspace(0, len(ended) - 1, MAX_TRIALS).astype(int)]
    values = np.array([final_value(trial, complete, objective) for trial in ended])
    if study.directions[objective] == StudyDirection.MINIMIZE:
        values = -values
    values[np.isnan(values)] = np.nanmin(values) - (np.nanstd(values) or 1)
    if np.ptp(values) == 0:
        return Importance({}, len(ended))
    keys = sorted({key for trial in ended for key in trial.params})
    regression = _Regression({key: _Column.of(ended, key) for key in keys}, _tempered(values))
    return Importance(_shares(regression, frozenset(keys)), len(ended))


def final_value(trial: FrozenTrial, complete: Sequence[FrozenTrial], objective: int = 0) -> float:
    """Return a trial's value, or NaN if it failed.

    A pruned trial has only an early value, which would make it look worse than it is. It keeps the place that it
    had among the complete trials when it was pruned.
    """
    if trial.state == TrialState.COMPLETE:
        return trial.values[objective]
    if trial.state != TrialState.PRUNED or trial.last_step is None:
        return np.nan
    early = trial.intermediate_values[trial.last_step]
    then = np.sort([other.intermediate_values.get(trial.last_step, other.values[objective]) for other in complete])
    at_the_end = np.sort([other.values[objective] for other in complete])
    return early + float(np.interp(early, then, at_the_end - then))


def _tempered(values: np.ndarray) -> np.ndarray:
    """Blend values with their ranks, so that a cliff stays visible but one wild trial cannot decide alone."""
    ranks = rankdata(values)
    blend = (values - values.mean()) / values.std() + _RANK_WEIGHT * (ranks - ranks.mean()) / ranks.std()
    return blend / blend.std()


@dataclass(frozen=True)
class _Column:
    """A column holds one key's values in all the trials."""

    present: np.ndarray
    """This says which trials have the key. Their kind may not use it."""
    ranks: np.ndarray
    """These are the ranks of its values in those trials, from 0 to 1."""
    is_ordered: bool

    @classmethod
    def of(cls, trials: Sequence[FrozenTrial], key: str) -> Self:
        having = [trial for trial in trials if key in trial.params]
        distribution = having[0].distributions[key]
        numbers = [distribution.to_internal_repr(trial.params[key]) for trial in having]
        choices = distribution.choices if isinstance(distribution, CategoricalDistribution) else ()
        is_ordered = all(isinstance(choice, int | float) for choice in choices)
        if is_ordered:
            numbers = [trial.params[key] for trial in having]
        return cls(np.array([key in trial.params for trial in trials]), rankdata(numbers) / len(numbers), is_ordered)

    def kernel(self, length_scale: float) -> np.ndarray:
        """Return a Matérn 3/2 kernel with unit variance.

        It is centred on the trials that have the key, so that the key cannot take the credit of its kind.
        """
        distances = np.abs(self.ranks[:, None] - self.ranks)
        if not self.is_ordered:
            distances = np.sign(distances)
        scaled = np.sqrt(3) * distances / length_scale
        matern = (1 + scaled) * np.exp(-scaled)
        centred = matern - matern.mean(axis=0) - matern.mean(axis=1, keepdims=True) + matern.mean()
        kernel = np.zeros((len(self.present), len(self.present)))
        kernel[np.ix_(self.present, self.present)] = centred / max(centred.diagonal().mean(), 1e-12)
        return kernel

    def cliffs(self) -> np.ndarray:
        """Return a unit vector for each way to part the trials in two by this key, as ways × trials."""
        levels = np.unique(self.ranks)[:, None]
        sides = self.ranks <= levels[:-1] if self.is_ordered else self.ranks == levels
        cliffs = np.zeros((len(sides), len(self.present)))
        cliffs[:, self.present] = sides - sides.mean(axis=1, keepdims=True)
        return cliffs / np.maximum(np.linalg.norm(cliffs, axis=1, keepdims=True), 1e-12)


@dataclass(frozen=True)
class _Fit:
    evidence: float
    """This is the log of the marginal likelihood, up to a constant."""
    explained: float
    """This share of the variance is explained. A Gaussian process has to predict each trial from the others."""


class _Regression:
    """This predicts the trials' values from some of their keys. The values have a mean of 0 and a variance of 1."""

    def __init__(self, columns: Mapping[str, _Column], values: np.ndarray) -> None:
        self.columns = columns
        self.values = values
        self.kernels = {key: list(map(column.kernel, _LENGTH_SCALES)) for key, column in columns.items()}
        self.fit = functools.cache(self._fit)

    def evidence(self, keys: Keys) -> float:
        return self.fit(keys).evidence

    def _fit(self, keys: Keys) -> _Fit:
        count = len(self.values)
        if not keys:
            return _Fit(-(count - 1) / 2 * np.log(count), 0.0)
        fits = [self._fit_smoothly(keys)]
        if len(keys) == 1:
            fits.append(self._fit_cliff(*keys))
        return max(fits, key=lambda fit: fit.evidence)

    def _fit_cliff(self, key: str) -> _Fit:
        """A smooth curve fits a sudden drop so badly that a choice which happens to go with the drop would win."""
        count = len(self.values)
        explained = (self.columns[key].cliffs() @ self.values) ** 2 / count
        if not len(explained):
            return _Fit(-np.inf, 0.0)
        signal = count / _NOISE_RATIOS[:, None]
        misfit = count * (1 - explained * signal / (1 + signal))
        likelihoods = -np.log1p(signal) / 2 - (count - 1) / 2 * np.log(misfit)
        return _Fit(_log_mean(likelihoods), explained.max())

    def _fit_smoothly(self, keys: Keys) -> _Fit:
        count = len(self.values)
        kernels = np.array([self.kernels[key] for key in sorted(keys)])
        # Each key has an effect of its own, and weaker ones together with the others.
        kernel = np.prod(1 + kernels / 4, axis=0) - 1
        kernel /= np.maximum(kernel.diagonal(axis1=1, axis2=2).mean(axis=1), 1e-12)[:, None, None]
        # A large constant stands for the unknown mean. Its eigenvalue is the last, and is left out.
        centring = np.eye(count) - 1 / count
        eigenvalues, vectors = np.linalg.eigh(centring @ kernel @ centring + 2)
        eigenvalues = eigenvalues[:, None, :-1]
        vectors = vectors[:, :, :-1]

        # The axes are now length scale, noise ratio and eigenvector. The overall scale is integrated out.
        variances = eigenvalues + _NOISE_RATIOS[:, None]
        projected = (self.values @ vectors)[:, None, :]
        misfit = (projected**2 / variances).sum(axis=-1)
        likelihoods = -np.log(variances).sum(axis=-1) / 2 - (count - 1) / 2 * np.log(misfit)

        scale, noise = np.unravel_index(likelihoods.argmax(), likelihoods.shape)
        precision = vectors[scale] / variances[scale, noise] @ vectors[scale].T
        errors = precision @ self.values / precision.diagonal()
        return _Fit(_log_mean(likelihoods), max(0.0, 1 - np.mean(errors**2)))


def _log_mean(logs: np.ndarray) -> float:
    return float(logsumexp(logs) - np.log(logs.size))


def _shares(regression: _Regression, keys: Keys) -> dict[str, float]:
    chosen = _likeliest_keys(regression, keys)

    def loss_without(key: str) -> float:
        return regression.fit(chosen).explained - regression.fit(chosen - {key}).explained

    def is_needed(key: str) -> bool:
        rest = chosen - {key}
        rivals = [rest, *(rest | {other} for other in keys - chosen)]
        return regression.evidence(chosen) - max(map(regression.evidence, rivals)) >= DECISIVE

    ranked = sorted(sorted(chosen), key=loss_without, reverse=True)
    # A lesser key is not named while the one that seems to matter most is in doubt.
    if not ranked or not is_needed(ranked[0]):
        return {}
    chosen = frozenset(filter(is_needed, ranked))
    shares = {key: loss_without(key) for key in sorted(sorted(chosen), key=loss_without, reverse=True)}
    total = max(1.0, sum(shares.values()))  # Keys that act only together are each missed in full.
    return {key: float(share / total) for key, share in shares.items() if share >= 0.005}


def _likeliest_keys(regression: _Regression, keys: Keys) -> Keys:
    """Add or remove one key at a time for as long as that explains the trials better."""
    chosen: Keys = frozenset()
    while True:
        best = max([chosen, *(chosen ^ {key} for key in sorted(keys))], key=regression.evidence)
        if best == chosen:
            return chosen
        chosen = best
