from fractions import Fraction
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata

from fedray.reports.criteria import COST, Criteria
from fedray.reports.statistics import holm, interval, seeds_needed, summarise, wilcoxon
from fedray.tasks.classification import Classification
from fedray.tasks.language import Language
from fedray.tasks.regression import Regression

CRITERIA = {
    key: criterion
    for task in (Regression(), Language(), Classification())
    for key, criterion in Criteria.shared_by([task]).scores.items()
} | {"bytes_to_target": COST}


def p_by_enumeration(differences):
    """The signed-rank test on whole numbers, from every way of giving them signs."""
    differences = differences[differences != 0]
    ranks = rankdata(np.abs(differences))
    sums = np.array([ranks @ signs for signs in product((0, 1), repeat=len(ranks))])
    seen = ranks[differences > 0].sum()
    return min(1, 2 * min(Fraction(int(side.sum()), len(sums)) for side in (sums <= seen, sums >= seen)))


def test_equal_differences_tie_however_they_are_rounded():
    rng = np.random.default_rng(0)
    for images in [78, 156, 624, 8192] * 6:
        baseline = rng.integers(images // 2, images - 5, 7)
        method = baseline + rng.integers(-2, 5, 7)
        found = wilcoxon(pd.Series(method / images), pd.Series(baseline / images))
        assert found == pytest.approx(float(p_by_enumeration(method - baseline)))


def test_a_difference_that_is_only_rounding_is_none():
    assert wilcoxon(pd.Series([0.1 + 0.2] * 8), pd.Series([0.3] * 8)) == 1


def test_one_huge_loss_does_not_tie_the_others():
    assert wilcoxon(pd.Series([1e15, 0.31, 0.32, 0.33, 0.34, 0.35]), pd.Series([0.3] * 6)) == 2 / 64


def test_only_seeds_that_both_have_are_paired():
    assert wilcoxon(pd.Series({0: 0.9, 1: 0.8, 2: 0.1}), pd.Series({1: 0.5, 0: 0.7, 3: 0.9})) == 0.5


@pytest.mark.parametrize(
    ("metric", "values", "wanted"),
    [
        ("test_accuracy", [0.1, 0.9], (0, 1)),
        ("best_test_auc", [0.98, 1.0], (0.99 - 0.127062, 1)),
        ("test_loss", [1.0, 3.0], (0, 2 + 12.7062)),
        ("test_f1", [0.1, 0.9], (0, 1)),
        ("val_r2", [-1.5, 0.5], (-0.5 - 12.7062, 1)),
        ("test_rmse", [1.0, 3.0], (0, 2 + 12.7062)),
        ("test_perplexity", [2.0, 4.0], (1, 3 + 12.7062)),
        ("bytes_to_target", [100.0, 102.0], (101 - 12.7062, 101 + 12.7062)),
    ],
)
def test_intervals_stay_inside_the_metrics_range(metric, values, wanted):
    assert interval(np.array(values), CRITERIA[metric]) == pytest.approx(wanted, abs=1e-4)
    runs = pd.DataFrame({"method": "A", "seed": [0, 1], "status": "finished", metric: values})
    assert summarise(runs, {metric: CRITERIA[metric]}, "A").loc[0, ["ci_low", "ci_high"]].tolist() == pytest.approx(
        wanted, abs=1e-4
    )


def test_holm_and_the_seeds_it_needs():
    np.testing.assert_allclose(holm(np.array([0.04, np.nan, 0.01, 0.03])), [0.06, np.nan, 0.03, 0.06])
    assert [seeds_needed(count) for count in (1, 6)] == [6, 8]
