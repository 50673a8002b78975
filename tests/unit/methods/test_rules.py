"""Each method's arithmetic, on vectors small enough to work by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx

from fedray.base.layout import Layout, Slot
from fedray.base.portions import Portion
from fedray.base.vectors import Weights
from fedray.methods import algorithms, optimisers
from fedray.methods.aggregators import Mixing, Score, Step, Terms, Update
from fedray.methods.weighting import Candidate, FedVG, GuidePass
from fedray.server import step as server_step
from fedray.settings.loading import load
from fedray.storage.state import GlobalModel
from fedray.timing.schedules import FedAsync
from fedray.training.settings import Local

LAYOUT = Layout((Slot("a", (1,)), Slot("b", (1,))), (Slot("variance", (1,)),))


def vector(*values):
    return np.array(values, np.float32)


def update(job, delta, variance, scores, size=1, steps=1.0, scale=1.0, **more):
    return Update(
        Score(job, scores, size, steps), {"delta": vector(*delta), "buffers": vector(variance), **more}, scale
    )


FIRST = Weights(vector(0, 0), vector(1))


def step(settings, *updates, model=None, aggregator=None):
    """Give the model's entries after one server step, and the updates' weights. All jobs started from `FIRST`."""
    settings = load(settings)
    model = model or GlobalModel(FIRST, vector(0, 0))
    terms = Terms(LAYOUT, settings.weighting.size_share)
    experiment = SimpleNamespace(
        settings=settings,
        layout=LAYOUT,
        terms=terms,
        aggregator=aggregator or settings.aggregator,
        local=Portion.of(LAYOUT, ()),
        exact_lora=None,
    )
    for one in updates:
        server_step.add(model, one, 1.0, experiment)
    jobs = [one.score.job for one in updates]
    known = Step(model.weights, dict.fromkeys(jobs, FIRST), dict.fromkeys(jobs, 1.0), model.recent_scores)
    weights = server_step.step(model, known, 0, experiment)
    return [*model.weights.parameters, *model.weights.buffers], list(weights.values())


def test_scores_are_normalised_and_buffers_skip_the_optimiser():
    updates = update(0, (4, 0), 8, [1]), update(1, (0, 4), 4, [3])
    assert step({}, *updates) == ([1, 3, 5], [0.25, 0.75])
    assert step({"server.lr": 2}, *updates)[0] == [2, 6, 5]


def test_layers_take_their_own_weights_and_buffers_the_models():
    updates = update(0, (4, 4), 8, [1, 1, 3], size=3), update(1, (0, 0), 4, [1, 3, 1], size=1)
    assert step({"weighting": "fedvg"}, *updates) == ([1, 3, 6], [0.5, 0.5])
    assert step({"weighting": "fedvg", "weighting.blend": 0.5}, *updates) == ([2, 3, 6.5], [0.625, 0.375])


def test_fednova_averages_per_step():
    updates = update(0, (1, 0), 1, [1], steps=1, scale=1), update(1, (0, 9), 1, [1], steps=3, scale=1 / 3)
    assert step({"algorithm": "fednova"}, *updates)[0] == approx([1, 3, 1])


def test_elastic_scales_within_each_tensor():
    layout = Layout((Slot("a", (2,)), Slot("b", (2,))), ())
    combined = algorithms.Combined(vector(1, 1, 1, 1), vector(1), vector(), vector(4, 1, 0, 0), layout)
    assert algorithms.Elastic().direction(combined).tolist() == [0.5, 1.25, 1, 1]


def test_scaffold_sends_the_change_in_its_control_variate():
    scaffold, work = algorithms.Scaffold(), algorithms.LocalWork(0.5, 4, vector(1), vector(3), LAYOUT)
    assert scaffold.correction(work) == algorithms.Correction(0, vector(3), minus=vector(1))
    assert scaffold.message(vector(-10), work) == [2]
    assert scaffold.rebuild(vector(2), work) == [-10]


def test_momentum_lengthens_steps():
    assert Local(steps=3, momentum=0.5).effective_steps(100) == 1 + 1.5 + 1.75
    assert Local(epochs=2, batch_size=4).effective_steps(9) == 6
    assert Local(steps=4, batch_size=4).samples(np.array([9, 3, 40])).tolist() == [13, 12, 16]


def test_the_rate_follows_its_schedule():
    assert [Local(lr=1, lr_schedule="cosine").rate(number, 3) for number in (1, 2, 3)] == approx([1, 0.75, 0.25])
    assert Local(lr=1, lr_decay=0.5).rate(3, 10) == 0.25


@pytest.mark.parametrize(
    ("optimiser", "second"),
    [
        (optimisers.Momentum(beta=0.5), 0.5 * 3 + 1),
        (optimisers.Adagrad(beta1=0.5, tau=1), 1.25 / (11**0.5 + 1)),
        (optimisers.Adam(beta1=0.5, beta2=0.5, tau=1), 1.25 / (3**0.5 + 1)),
        (optimisers.Yogi(beta1=0.5, beta2=0.5, tau=1), 1.25 / (5**0.5 + 1)),
    ],
)
def test_server_optimisers_after_two_steps(optimiser, second):
    state = {}
    optimiser.direction(vector(3), state)
    assert optimiser.direction(vector(1), state) == approx([second])


def test_methods_that_lag_lower_the_default_server_rate_but_not_a_chosen_one():
    assert load({"server": "momentum"}).server.lr == 1
    assert load({"server": "momentum", "algorithm": "feddyn"}).server.lr == 0.1
    assert load({"server": "yogi", "schedule": "fedbuff"}).server.lr == 0.003
    assert load({"server": {"kind": "yogi", "lr": 0.01}, "schedule": "fedbuff"}).server.lr == 0.01


def test_staleness_discounts():
    assert FedAsync().discount(3) == 0.5
    assert FedAsync(staleness="constant").discount(9) == 1
    assert [FedAsync(staleness="hinge").discount(age) for age in (4, 6)] == [1, 1 / 21]


def test_fedasync_mixes_models_by_their_score_among_recent_arrivals():
    mixing = {"model": GlobalModel(FIRST, vector()), "aggregator": Mixing(rate=0.5, window=2)}
    assert step({}, update(0, (4, 0), 3, [1]), **mixing) == ([2, 0, 2], [0.5])
    assert step({}, update(1, (0, 4), 6, [3]), **mixing) == ([0.5, 3, 5], [0.75])
    mixing["aggregator"] = Mixing(rate=0.6, window=2)
    assert step({}, update(2, (0, 0), 1, [97]), **mixing) == ([0, 0, 1], [1])


@pytest.mark.parametrize(
    ("options", "norms"),
    [
        ({}, [5]),
        ({"norm": "l2"}, [11 / 3]),
        ({"norm": "spectral"}, [10 / 3]),
        ({"granularity": "layer"}, [5, 7, 7, 1]),
        ({"granularity": "block"}, [5, 7, 4, 4]),
    ],
)
def test_fedvg_scores(options, norms):
    guide = GuidePass(0, [np.array([[3, 0], [0, -4.0]]), vector(3, 4), vector(-1)], ["stem", "head", "head"])
    assert FedVG(**options).score(Candidate(0, 1, 0, vector(), LAYOUT, lambda: guide)) == approx(1 / np.array(norms))
