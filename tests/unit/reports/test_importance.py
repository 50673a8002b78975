from collections import Counter
from itertools import product

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial
from simulated_studies import NOISES, SHAPES, simulate, verdict

from fedray.reports.importance import Importance, final_value, importance


@pytest.mark.parametrize(("trials", "seeds", "least_right"), [(12, 3, 0.45), (30, 1, 0.8)])
def test_no_other_key_is_ever_ranked_above_the_one_that_matters(trials, seeds, least_right):
    cases = list(product(range(seeds), NOISES, SHAPES))
    found = Counter(verdict(shape, noise, trials, seed) for seed, (_, noise, shape) in enumerate(cases))
    assert found["wrong"] == 0
    assert found["right"] >= least_right * len(cases)


def test_two_keys_that_matter_are_both_named_in_order():
    study = simulate(lambda places: places["compression.q"] + 0.4 * places["algorithm.mu"], NOISES["none"], 30, seed=0)
    found = importance(study)
    assert list(found.shares) == ["compression.q", "algorithm.mu"]
    assert study.get_trials(states=[TrialState.PRUNED])
    assert found.trials == 30


@pytest.mark.parametrize("noise", ["none", "strong"])
def test_no_key_is_named_when_none_matters(noise):
    assert importance(simulate(lambda places: 0.5, NOISES[noise], 20, seed=0)).shares == {}


def test_a_pruned_trial_keeps_its_place_among_the_complete():
    complete = [create_trial(value=last, intermediate_values={3: early}) for early, last in [(0.2, 0.6), (0.4, 0.9)]]
    pruned = [create_trial(state=TrialState.PRUNED, intermediate_values={3: early}) for early in (0.3, 0.1)]
    assert [final_value(trial, complete) for trial in pruned] == pytest.approx([0.75, 0.5])


def study_of(rows):
    """Each row is a trial's keys and its value, which is None if it failed."""
    distributions = {"kind": CategoricalDistribution(["a", "b"]), "x": FloatDistribution(0, 1)}
    distributions["y"] = distributions["x"]
    study = optuna.create_study(direction="maximize")
    for params, value in rows:
        state = TrialState.FAIL if value is None else TrialState.COMPLETE
        used = {key: distributions[key] for key in params}
        study.add_trial(create_trial(state=state, value=value, params=params, distributions=used))
    return study


def test_a_key_that_makes_trials_fail_matters():
    rows = [({"x": i / 16, "y": i * 7 % 16 / 16}, None if i > 9 else 0.8) for i in range(16)]
    assert list(importance(study_of(rows)).shares) == ["x"]
    assert importance(study_of(rows), is_cost=True) == Importance({}, trials=10)


def test_a_kinds_own_key_does_not_take_the_kinds_credit():
    rows = [({"kind": "a"}, 0.5 + i % 3 / 100) for i in range(8)]
    rows += [({"kind": "b", "x": i / 8}, 0.8 + i % 3 / 100) for i in range(8)]
    assert list(importance(study_of(rows)).shares) == ["kind"]


def test_a_choice_that_happens_to_go_with_a_cliff_is_not_blamed_for_it():
    rows = [({"x": i / 12, "kind": "ab"[i > 4]}, float(i > 4)) for i in range(12)]
    assert importance(study_of(rows)).shares == {}
