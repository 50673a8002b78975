"""Robust rules and attacks, against values that are worked out by hand, and against ByzFL."""

import numpy as np
import pytest
from implementations import instances, name
from scipy.optimize import minimize

from fedray.base.layout import Layout, Slot
from fedray.methods import attacks, updates
from fedray.methods.aggregators import Aggregator
from fedray.methods.robust import CentredClipping, FLTrust, GeometricMedian, Krum, Median, Robust, Trimmed
from fedray.methods.updates import Updates

ROWS = [[0, 10], [1, 11], [2, 13], [4, 12], [100, -50]]


def seen(rows, **more):
    rows = np.array(rows, np.float32)
    count = len(rows)
    layout = Layout((Slot("weight", rows.shape[1:]),), ())
    facts = (np.arange(count), np.ones(count), np.full(count, 1 / count), layout, np.random.default_rng(0))
    return Updates(list(rows), *facts, **more)


def combined(rule, rows, reference=None):
    return rule.combination(seen(rows), reference)


@pytest.mark.parametrize(
    ("rule", "rows", "vector", "weights"),
    [
        (Median(), ROWS, [2, 11], [0, 0.5, 0.5, 0, 0]),
        (Median(), ROWS[:4], [1.5, 11.5], [0, 0.5, 0.25, 0.25]),
        (Trimmed(), ROWS, [7 / 3, 11], [1 / 6, 1 / 3, 1 / 6, 1 / 3, 0]),
        # The sums of squared distances to the two nearest are 15, 7, 10, 15, and far more.
        (Krum(keep=1), ROWS, [1, 11], [0, 1, 0, 0, 0]),
        (Krum(), ROWS, [1.75, 11.5], [0.25, 0.25, 0.25, 0.25, 0]),
        (GeometricMedian(), [[0, 0], [2, 0], [0, 2], [2, 2]], [1, 1], [0.25] * 4),
        (GeometricMedian(), [[0], [1], [50]], [1], [0, 1, 0]),
        # The centre goes to 2/3, to 10/9 and to 13/9.
        (CentredClipping(radius=1), [[0], [3], [9]], [13 / 9], None),
        (Median(mix="nearest"), ROWS, [1.75, 11.5], None),
    ],
)
def test_a_rule_gives_the_value_that_is_worked_by_hand(rule, rows, vector, weights):
    found = combined(rule, rows)
    np.testing.assert_allclose(found.vector, vector, atol=1e-4)
    if weights:
        np.testing.assert_allclose(found.weights, weights, atol=1e-4)


def test_centred_clipping_starts_from_the_last_step():
    state = {"centre": np.array([5], np.float32)}
    found = CentredClipping(radius=1).combination(seen([[0], [1], [9]], state=state), None)
    assert found.vector == pytest.approx([4]) and state["centre"] == pytest.approx([4])


def test_fltrust_weighs_by_the_cosine_and_gives_every_update_the_servers_length():
    reference = np.array([2, 0], np.float32)
    found = combined(FLTrust(), [[10, 0], [3, 4], [-1, 0], [0, 0]], reference)
    np.testing.assert_allclose(found.weights, [1 / 1.6, 0.6 / 1.6, 0, 0])
    np.testing.assert_allclose(found.vector, [(2 + 0.6 * 1.2) / 1.6, 0.6 * 1.6 / 1.6], rtol=1e-6)
    assert not combined(FLTrust(), [[-1, 0], [0, 1]], reference).vector.any()


def test_buckets_are_pairs_in_a_shuffled_order():
    found = combined(Krum(keep=1, mix="buckets"), np.eye(6))
    assert sorted(found.vector) == [0, 0, 0, 0, 0.5, 0.5] == sorted(found.weights)


@pytest.mark.parametrize("is_large", [False, True], ids=["float64", "float32 in many blocks"])
def test_the_rules_agree_with_byzfl(is_large, monkeypatch):
    import byzfl

    if is_large:
        monkeypatch.setattr(updates, "_MOST_ENTRIES_IN_FLOAT64", 0)
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(11, 400_003 if is_large else 7)) * rng.uniform(1, 3, (11, 1)) + 1).astype(np.float32)
    exact = rows.astype(float)
    radius = float(np.linalg.norm(rows[0]))
    # ByzFL's Krum counts one neighbour more, and its iterations are few by default.
    pairs = [
        (Median(), byzfl.Median()(exact)),
        (Trimmed(), byzfl.TrMean(2)(exact)),
        (Krum(keep=1), byzfl.Krum(3)(exact)),
        (Krum(keep=8), byzfl.MultiKrum(3)(exact)),
        (GeometricMedian(), byzfl.GeometricMedian(nu=1e-9, T=200 if not is_large else 20)(exact)),
        (CentredClipping(radius=radius), byzfl.CenteredClipping(L=3, tau=radius)(exact)),
        (Trimmed(mix="nearest"), byzfl.TrMean(2)(byzfl.NNM(2)(exact))),
    ]
    for rule, wanted in pairs:
        np.testing.assert_allclose(combined(rule, rows).vector, wanted, atol=1e-3, err_msg=str(rule))


def test_the_geometric_median_has_the_least_sum_of_distances():
    rows = np.random.default_rng(1).normal(size=(9, 3))
    best = minimize(lambda point: np.linalg.norm(rows - point, axis=1).sum(), np.zeros(3), tol=1e-12).x
    np.testing.assert_allclose(combined(GeometricMedian(), rows).vector, best, atol=1e-5)


@pytest.mark.parametrize("mix", ["none", "nearest", "buckets"])
@pytest.mark.parametrize("size", [1e2, 1e10, 1e35])
@pytest.mark.parametrize("rule", instances(Robust), ids=name)
def test_no_size_of_bad_update_carries_a_rule_away(rule, size, mix, monkeypatch):
    monkeypatch.setattr(updates, "_MOST_ENTRIES_IN_FLOAT64", 0)
    rows = 1 + 0.1 * np.random.default_rng(0).normal(size=(20, 5))
    rows[:4] = -size
    found = combined(rule.model_copy(update={"mix": mix}), rows, np.ones(5, np.float32))
    assert np.abs(found.vector - 1).max() < 0.7


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("rule", instances(Robust), ids=name)
def test_a_few_equal_updates_give_that_update(rule, count):
    found = combined(rule, [[1, -2]] * count, np.array([1, -2], np.float32))
    np.testing.assert_allclose(found.vector, [1, -2], rtol=1e-6)


def test_the_shares_in_a_users_rule_are_worked_out():
    class Shortest(Aggregator):
        def combine(self, updates):
            return updates.deltas[np.linalg.norm(updates.deltas, axis=1).argmin()]

    found = combined(Shortest(), np.random.default_rng(0).normal(size=(3, 9)) * [[5], [1], [1e4]])
    np.testing.assert_allclose(found.weights, [0, 1, 0], atol=1e-6)


def test_what_bad_clients_send():
    honest = seen([[1, 0], [3, 4]])
    delta = np.array([1, -2], np.float32)
    assert attacks.SignFlip(factor=10).send(delta, None).tolist() == [-10, 20]
    assert attacks.Scale(factor=3).send(delta, None).tolist() == [3, -6]
    assert attacks.Noise(deviation=2).send(np.zeros(10**5), np.random.default_rng(0)).std() == pytest.approx(2, 0.01)
    assert attacks.LabelFlip().relabel(np.array([0, 1, 3]), tuple("abcd"), None).tolist() == [3, 2, 0]
    assert attacks.InnerProduct(factor=0.5).forge(honest, 1).tolist() == [-1, -1]
    assert attacks.Mimic().forge(honest, 1).tolist() == [1, 0]
    assert attacks.LittleIsEnough.deviations(25, 5) == pytest.approx(0.253, abs=1e-3)
    forged = attacks.LittleIsEnough().forge(seen([[1, 0], [3, 4]] * 10), 5)
    np.testing.assert_allclose(forged, [2 - 0.2533, 2 - 2 * 0.2533], atol=1e-3)
