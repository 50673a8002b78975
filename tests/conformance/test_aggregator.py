"""Every aggregator keeps these promises."""

import copy
import pickle

import numpy as np
import pytest
from implementations import instances, name

from fedray.base.layout import Layout, Slot
from fedray.base.vectors import Weights, read_only
from fedray.methods.aggregators import Aggregator, Mixing, Partial, Score, Step, Terms, Update
from fedray.methods.secure.aggregator import Secure

TERMS = Terms(Layout((Slot("weight", (3, 2)), Slot("bias", (3,))), (Slot("statistics", (4,)),)), size_share=0)
MODEL = Weights(read_only(np.ones(9, np.float32)), read_only(np.array([1, 0.1, -np.inf, 2], np.float32)))

# The secure sum needs its clients' answers, so it is tested in whole runs.
AGGREGATORS = [one for one in instances(Aggregator, rate=0.5, window=3) if not isinstance(one, Secure)]
every_aggregator = pytest.mark.parametrize("aggregator", AGGREGATORS, ids=name)


def updates_for(aggregator, spread=1.0):
    """The last three buffers stay as the model has them. Writing to any vector raises."""
    rng = np.random.default_rng(0)
    updates = []
    for job in range(1 if isinstance(aggregator, Mixing) else 7):
        delta = (1 + spread * rng.normal(size=9)).astype(np.float32)
        buffers = MODEL.buffers + np.array([rng.random(), 0, 0, 0], np.float32)
        score = Score(job, [float(rng.integers(1, 9))], size=10, steps=2.0)
        updates.append(Update(score, {"delta": read_only(delta), "buffers": read_only(buffers)}))
    return updates


def partial_of(aggregator, updates):
    partial = Partial()
    for update in updates:
        aggregator.add(partial, update, 1.0, TERMS)
    return partial


def finish(aggregator, partial):
    jobs = [score.job for score in partial.scores]
    with np.errstate(invalid="ignore"):
        step = Step(MODEL, dict.fromkeys(jobs, MODEL), dict.fromkeys(jobs, 1.0), [], reference=np.ones(9, np.float32))
        return aggregator.finish(partial, step, TERMS)


@every_aggregator
@pytest.mark.parametrize("cut", range(8))
def test_partials_from_other_processes_merge_to_the_same_aggregate(aggregator, cut):
    updates = updates_for(aggregator)
    whole = finish(aggregator, partial_of(aggregator, updates))
    first, second = (
        pickle.loads(pickle.dumps(partial_of(aggregator, part))) for part in (updates[:cut], updates[cut:])
    )
    aggregator.merge(first, second)
    merged = finish(aggregator, first)
    assert merged.weights == pytest.approx(whole.weights)
    for vector in ("delta", "buffers"):
        np.testing.assert_allclose(merged.vectors[vector], whole.vectors[vector], rtol=1e-5)


@every_aggregator
def test_each_job_gets_a_weight_and_the_vectors_keep_their_form(aggregator):
    updates = updates_for(aggregator)
    aggregate = finish(aggregator, partial_of(aggregator, updates))
    assert aggregate.weights.keys() == {update.score.job for update in updates}
    assert min(aggregate.weights.values()) >= 0 and sum(aggregate.weights.values()) <= 1 + 1e-6
    assert {key: (value.shape, value.dtype) for key, value in aggregate.vectors.items()} == {
        "delta": ((9,), np.float32),
        "buffers": ((4,), np.float32),
    }


@every_aggregator
def test_updates_that_agree_are_followed_by_their_total_weight(aggregator):
    aggregate = finish(aggregator, partial_of(aggregator, updates_for(aggregator, spread=0)))
    np.testing.assert_allclose(aggregate.vectors["delta"], sum(aggregate.weights.values()), rtol=1e-5)


@every_aggregator
def test_buffers_that_no_client_changed_keep_their_very_bits(aggregator):
    aggregate = finish(aggregator, partial_of(aggregator, updates_for(aggregator)))
    assert aggregate.vectors["buffers"][1:].tobytes() == MODEL.buffers[1:].tobytes()


@every_aggregator
def test_the_same_partial_gives_the_same_bytes(aggregator):
    partial = partial_of(aggregator, updates_for(aggregator))
    first, second = (finish(aggregator, copy.deepcopy(partial)).vectors["delta"] for _ in range(2))
    assert first.tobytes() == second.tobytes()
