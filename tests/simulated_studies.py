"""Studies with real TPE and real pruning, in which one key alone decides a made-up learning curve.

`python tests/simulated_studies.py SEEDS` runs every shape and noise with that many seeds, and counts the verdicts.
"""

import itertools
import sys
from collections import Counter

import numpy as np
import optuna

from fedray.reports.importance import importance

SHAPES = {
    "rising": lambda x: x,
    "saturating": lambda x: 1 - np.exp(-6 * x),
    "peak": lambda x: np.exp(-(((x - 0.6) / 0.25) ** 2)),
    "cliff": lambda x: float(x > 0.3),
    "valley": lambda x: 4 * (x - 0.5) ** 2,
}
NOISES = {
    "none": lambda rng: 0,
    "slight": lambda rng: rng.normal(0, 0.03),
    "strong": lambda rng: rng.normal(0, 0.15),
    "wild": lambda rng: 0.04 * rng.standard_t(2),
}
KEYS = ("algorithm.mu", "local.epochs", "compression.q", "server.kind")


def draw(trial):
    """Each key's value, as a place from 0 to 1 in its range."""
    kinds = ["sgd", "adam", "yogi"]
    return {
        "algorithm.mu": 1 + np.log10(trial.suggest_float("algorithm.mu", 1e-4, 1, log=True)) / 4,
        "local.epochs": (trial.suggest_int("local.epochs", 1, 5) - 1) / 4,
        "compression.q": 1 + np.log10(trial.suggest_float("compression.q", 1e-3, 1, log=True)) / 3,
        "server.kind": kinds.index(trial.suggest_categorical("server.kind", kinds)) / 2,
    }


def simulate(quality, noise, trials, seed, direction="maximize"):
    rng = np.random.default_rng(seed)
    sign = {"maximize": 1, "minimize": -1}[direction]

    def objective(trial):
        level = 0.4 * (quality(draw(trial)) + noise(rng))
        for step in range(1, 11):
            value = sign * round((0.5 + level + 0.1 * noise(rng)) * (1 - np.exp(-step / 3)), 3)
            trial.report(value, step)
            if 3 <= step < 10 and trial.should_prune():
                raise optuna.TrialPruned
        return value

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(direction=direction, sampler=sampler, pruner=optuna.pruners.MedianPruner(5, 3))
    study.optimize(objective, trials)
    return study


def verdict(shape, noise, trials, seed):
    """Whether the key that is ranked first is the right one."""
    dominant = KEYS[seed % len(KEYS)]
    direction = ("maximize", "minimize")[seed // len(KEYS) % 2]
    study = simulate(lambda places: SHAPES[shape](places[dominant]), NOISES[noise], trials, seed, direction)
    first = next(iter(importance(study).shares), None)
    return {dominant: "right", None: "too few trials"}.get(first, "wrong")


if __name__ == "__main__":
    cases = list(itertools.product(SHAPES, range(int(sys.argv[1]))))
    for trials, noise in itertools.product((12, 30), NOISES):
        found = Counter(verdict(shape, noise, trials, 1000 * list(SHAPES).index(shape) + seed) for shape, seed in cases)
        print(f"{trials} trials, noise {noise}: {dict(found)}", flush=True)
