"""An accountant turns the steps that were taken into ε, by the Rényi bound of the sampled Gaussian mechanism.

Opacus works out each step's cost (Mironov et al., 2019). It loads PyTorch, so the driver does that once, and the server
only adds up the costs.
"""

import functools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedray.base.errors import InputError

ORDERS = np.array(
    [
        *np.arange(11, 30) / 10,
        *np.arange(60, 220) / 20,
        *np.arange(44, 100) / 4,
        *range(25, 64),
        *(2 ** np.arange(6, 10.1, 0.25)).round(),
    ]
)
LEAST_NOISE = 0.05
_MOST_NOISE = 1e4
_MOST_EXACT_RATES = 24
_RATE_STEP = 1.05
"""With more rates than that, each is rounded up to a power of this, which can only raise ε."""


@dataclass(frozen=True)
class Accountant:
    """It keeps ledgers, each of which counts the steps taken at one sampling rate."""

    noise: float
    """This is the noise's deviation, in units of the clip."""
    delta: float
    costs: np.ndarray
    """A step at each distinct rate has this Rényi divergence at each of `ORDERS`."""
    rate_of_ledger: np.ndarray

    @classmethod
    def of(cls, noise: float, delta: float, rates: np.ndarray) -> Self:
        distinct, places = _distinct(rates)
        return cls(noise, delta, np.array([_cost(rate, noise) for rate in distinct.tolist()]), places)

    @classmethod
    def calibrated(cls, epsilon: float, delta: float, rates: np.ndarray, steps: np.ndarray) -> Self:
        """Find the least noise under which no ledger passes `epsilon` in so many steps."""
        distinct, places = _distinct(rates)
        most_steps = _most_steps(len(distinct), places, steps)
        worst = int(np.argmax(distinct**2 * most_steps))
        while True:
            accountant = cls.of(
                _noise_for(epsilon, delta, float(distinct[worst]), int(most_steps[worst])), delta, rates
            )
            spent = _epsilons(accountant.costs, most_steps, delta)
            if spent.max() <= epsilon:
                return accountant
            worst = int(spent.argmax())

    def epsilon(self, steps: np.ndarray) -> float:
        """Give the largest of the ledgers' ε, after so many steps in each."""
        most_steps = _most_steps(len(self.costs), self.rate_of_ledger, steps)
        return float(_epsilons(self.costs, most_steps, self.delta).max())

    def epsilon_without_sampling(self, steps: int) -> float:
        """This holds against someone who knows who was sampled. The plain Gaussian's divergence is α / 2z²."""
        return float(_epsilons(ORDERS[None] / (2 * self.noise**2), np.array([steps]), self.delta)[0])


def _distinct(rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if len(np.unique(rates)) > _MOST_EXACT_RATES:
        rates = np.maximum(rates, _RATE_STEP ** np.ceil(np.log(rates) / math.log(_RATE_STEP) - 1e-12))
    return np.unique(rates, return_inverse=True)


def _most_steps(count: int, places: np.ndarray, steps: np.ndarray) -> np.ndarray:
    most = np.zeros(count)
    np.maximum.at(most, places, steps)
    return most


def _epsilons(costs: np.ndarray, steps: np.ndarray, delta: float) -> np.ndarray:
    """This is Theorem 21 of Balle et al. (2020), at the best order."""
    conversion = np.log1p(-1 / ORDERS) - (math.log(delta) + np.log(ORDERS)) / (ORDERS - 1)
    return np.where(steps > 0, (costs * steps[:, None] + conversion).min(axis=1).clip(min=0), 0)


@functools.lru_cache(4096)
def _cost(rate: float, noise: float) -> np.ndarray:
    from opacus.accountants.analysis.rdp import compute_rdp

    return np.asarray(compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=ORDERS.tolist()))


@functools.lru_cache(256)
def _noise_for(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """Give four digits, rounded up."""
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        spent = _epsilons(_cost(rate, math.exp(log_noise))[None], np.array([steps]), delta)[0]
        return math.log(max(spent, 1e-9) / epsilon)

    low = high = 0.0
    while excess(high) > 0:
        low, high = high, high + 1
        if high > math.log(_MOST_NOISE):
            raise InputError(
                f"privacy.epsilon: no noise keeps this run within {epsilon:g}. Raise it, or privacy.delta."
            )
    while excess(low) <= 0:
        low, high = low - 1, low
        if low < math.log(LEAST_NOISE):
            return math.exp(high)
    noise = math.exp(brentq(excess, low, high, xtol=1e-5) + 2e-5)
    digits = 3 - math.floor(math.log10(noise))
    return math.ceil(noise * 10**digits) / 10**digits
