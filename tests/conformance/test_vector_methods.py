"""Every algorithm, compressor, weighting and server optimiser keeps these promises."""

import numpy as np
import pytest
from implementations import instances, name

from fedray.base.layout import Layout, Slot
from fedray.base.parts import Need
from fedray.base.vectors import read_only
from fedray.methods.algorithms import Algorithm, Combined, LocalWork
from fedray.methods.compression import Compressor
from fedray.methods.optimisers import ServerOptimiser
from fedray.methods.weighting import Candidate, GuidePass, Weighting

SIZE = 700
LAYOUT = Layout((Slot("weight", (60, 10)), Slot("bias", (100,))), ())


def vector(seed, size=SIZE):
    """Writing to it raises."""
    return read_only(np.random.default_rng(seed).normal(size=size).astype(np.float32))


def is_vector(found):
    return found.shape == (SIZE,) and found.dtype == np.float32 and np.isfinite(found).all()


@pytest.mark.parametrize("algorithm", instances(Algorithm), ids=name)
class TestAlgorithm:
    work = LocalWork(lr=0.1, steps=3, client_memory=vector(1), server_memory=vector(2), layout=LAYOUT)

    def test_an_uncompressed_message_is_rebuilt_as_the_update_unless_it_says_otherwise(self, algorithm):
        rebuilt = algorithm.rebuild(read_only(algorithm.message(vector(0), self.work)), self.work)
        assert is_vector(rebuilt)
        assert algorithm.changes_updates or np.allclose(rebuilt, vector(0), atol=1e-5)

    def test_the_direction_is_a_vector(self, algorithm):
        sensitivity = read_only(np.abs(vector(3))) if algorithm.measures_sensitivity else None
        assert is_vector(algorithm.direction(Combined(vector(0), np.float32(3), vector(2), sensitivity, LAYOUT)))
        assert algorithm.scale(self.work) > 0

    def test_only_an_algorithm_that_remembers_reads_the_memories(self, algorithm):
        correction = algorithm.correction(self.work)
        assert correction.pull >= 0
        assert correction.offset is None or (algorithm.remembers and is_vector(correction.offset))
        assert not algorithm.remembers or Need.SINGLE_UPDATES in algorithm.needs()


@pytest.mark.parametrize("compressor", instances(Compressor), ids=name)
@pytest.mark.parametrize("size", [1, 9, SIZE, 70_000])
class TestCompressor:
    def test_an_upload_has_the_promised_length_whatever_it_holds(self, compressor, size):
        for values in (vector(0, size), np.zeros(size, np.float32), np.ones(size, np.float32)):
            assert len(compressor.encode(values, np.random.default_rng(0))) == compressor.length(size) <= 4 * size

    def test_transmitting_is_encoding_and_decoding(self, compressor, size):
        payload = bytes(compressor.encode(vector(0, size), np.random.default_rng(0)))
        sent = compressor.transmit(vector(0, size), size, lambda: np.random.default_rng(0))
        assert sent.tobytes() == compressor.decode(payload, size).tobytes()

    def test_less_is_left_out_than_was_there_as_error_feedback_needs(self, compressor, size):
        sent = compressor.transmit(vector(0, size), size, lambda: np.random.default_rng(0))
        assert np.linalg.norm(vector(0, size) - sent) < np.linalg.norm(vector(0, size))


@pytest.mark.parametrize("weighting", instances(Weighting), ids=name)
class TestWeighting:
    def score(self, weighting, seed):
        guide = GuidePass(1.0, list(LAYOUT.named(vector(seed)).values()), ["body", "head"])
        return np.atleast_1d(weighting.score(Candidate(0, 30, float(seed), vector(seed), LAYOUT, lambda: guide)))

    def test_a_score_is_repeatable_and_for_the_model_or_for_each_tensor_too(self, weighting):
        score = self.score(weighting, 1)
        assert score.shape in ((1,), (3,)) and np.isfinite(score).all() and score.min() >= 0
        assert np.array_equal(score, self.score(weighting, 1))

    def test_a_score_that_reads_the_update_says_so(self, weighting):
        reads_update = not np.array_equal(self.score(weighting, 1), self.score(weighting, 2))
        assert not reads_update or Need.SINGLE_UPDATES in weighting.needs()

    def test_the_population_has_shares_that_sum_to_one(self, weighting):
        assert weighting.population_shares(np.array([1, 5, 30])).sum() == pytest.approx(1)


@pytest.mark.parametrize("optimiser", instances(ServerOptimiser), ids=name)
class TestServerOptimiser:
    def test_the_first_step_follows_the_update_and_no_update_is_no_step(self, optimiser):
        direction = optimiser.direction(vector(0), {})
        assert is_vector(direction) and np.array_equal(np.sign(direction), np.sign(vector(0)))
        assert not optimiser.direction(np.zeros(SIZE, np.float32), {}).any()

    def test_all_that_it_keeps_is_in_the_state_that_a_checkpoint_holds(self, optimiser):
        state = {}
        optimiser.direction(vector(0), state)
        restored = {key: read_only(value.copy()) for key, value in state.items()}
        assert all(map(is_vector, state.values()))
        resumed = type(optimiser)().direction(vector(1), restored)
        assert resumed.tobytes() == optimiser.direction(vector(1), state).tobytes()
