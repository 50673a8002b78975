"""Random models train as in a plain PyTorch loop, whichever form the worker chooses for them.

FEDRAY_TEST_MODELS sets how many are tried, and `-s` shows how they ran.
"""

import os
from collections import Counter

import numpy as np
import pytest
import random_models
from plain_loop import Comparison

COUNT = int(os.environ.get("FEDRAY_TEST_MODELS", 40))


def outcomes_of(cases, device="cpu"):
    """A long run goes on past a failure, and raises them all at its end."""
    outcomes, errors = [], []
    for case in cases:
        try:
            options = {"outside": random_models.OUTSIDE, "device": device}
            comparison = Comparison(case.factory, case.shape, case.sizes, case.settings, **options)
            outcomes.append(comparison.play(case.rounds, case.own_starts))
        except Exception as error:
            error.add_note(f"{case}\n{case.factory(channels=case.shape[-1], classes=3)}")
            errors.append(error)
    if errors:
        raise ExceptionGroup(f"{len(errors)} of {len(cases)} models differ from the loop", errors)
    return outcomes


def test_random_models_train_as_in_a_plain_loop():
    cases = list(map(random_models.case, range(COUNT)))
    outcomes = outcomes_of(cases)
    forms = Counter(outcome.form for outcome in outcomes)
    replayed = Counter(outcome.form for outcome in outcomes if outcome.replays)
    fell_back = sum(bool(outcome.fallbacks) for outcome in outcomes)
    jobs = sum(case.rounds * len(case.sizes) for case in cases)
    touchy = sum(outcome.touchy_jobs for outcome in outcomes)
    print(f"\n{forms}, replayed: {replayed}, fell back in a real step: {fell_back}, touchy jobs: {touchy} of {jobs}")

    # The plain trainer matches the loop by its nature, so most of the models must have run on something else.
    assert replayed["stacked"] >= 0.3 * COUNT
    assert replayed["alone"] >= 0.15 * COUNT
    assert forms["plain"] >= 0.05 * COUNT
    assert touchy <= 0.1 * jobs
    assert np.quantile(np.concatenate([outcome.errors for outcome in outcomes]), 0.9) < 1e-3
    # The trial sees only the branches that it takes. So the guard must refuse a model before its numbers do.
    assert not {case.seed: outcome.reason for case, outcome in zip(cases, outcomes) if "in a trial" in outcome.reason}


@pytest.mark.cuda
@pytest.mark.parametrize("part", range(4))
def test_random_models_train_on_a_gpu_as_in_a_plain_loop_on_the_cpu(part):
    outcomes = outcomes_of(list(map(random_models.case, range(part, COUNT, 4))), "cuda")
    print(f"\n{Counter(outcome.form for outcome in outcomes)}")
    assert any(outcome.form != "plain" for outcome in outcomes)
