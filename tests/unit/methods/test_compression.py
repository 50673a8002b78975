import numpy as np
import pytest
from helpers import model_bytes, train

from fedray.methods.compression import Binary, Dense, TopQ, largest
from fedray.methods.elias_fano import EliasFano


def through(compressor, values):
    vector = np.array(values, np.float32)
    payload = compressor.encode(vector, None)
    assert len(payload) == compressor.length(len(vector)) <= 4 * len(vector)
    return compressor.decode(bytes(payload), len(vector)).tolist()


def test_hand_worked_values():
    assert through(TopQ(count=2), [1, 2, 3, -4]) == [0, 0, 3, -4]
    assert through(Binary(count=2), [1, 2, 3, -4]) == [0, 0, 3.5, -3.5]
    assert through(TopQ(q=0.5), [2, -2, 2, 2]) == [2, -2, 0, 0]
    assert through(Binary(q=1), [0, 1, 0, -3]) == [0, 2, 0, -2]
    assert through(Dense(), [1, -2]) == [1, -2]
    assert np.count_nonzero(through(TopQ(q=0.07), range(1, 101))) == 7


@pytest.mark.parametrize("seed", range(40))
def test_selection_equals_a_stable_sort_and_survives_the_code(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([1, 5, 61, 1000, 50_000]))
    count = int(rng.integers(1, size + 1) if seed % 2 else max(1, size // 100))
    vector = (rng.standard_cauchy(size) if seed % 3 else rng.integers(-2, 3, size)).astype(np.float32)
    if seed % 5 == 0:
        vector[::61] *= 1000  # Misleads the sampled threshold.
    wanted = np.sort(np.argsort(-np.abs(vector), kind="stable")[:count])
    wanted = wanted[vector[wanted] != 0]
    assert np.array_equal(largest(vector, count), wanted)
    code = EliasFano(size, count)
    assert np.array_equal(code.decode(code.encode(wanted)), wanted)
    assert np.array_equal(np.flatnonzero(through(TopQ(count=count), vector)), wanted)
    assert np.array_equal(np.sign(through(Binary(count=count), vector))[wanted], np.sign(vector[wanted]))


@pytest.mark.parametrize("compressor", [TopQ(q=0.1), Binary(q=0.1), TopQ(q=0.99), Binary(q=0.9)])
def test_leaving_out_weights_that_cannot_change_is_the_same_as_sending_their_zeros(compressor):
    live = np.random.default_rng(0).normal(size=300).astype(np.float32)
    assert compressor.transmit(live, 1000, None).tolist() == through(compressor, np.pad(live, (0, 700)))[:300]


def test_the_mlp_uploads_shrink_as_promised():
    mlp = {"model": "mlp", "model.input_size": 28}
    dense, top, binary = (train({**mlp, "compression": kind})["bytes_up"] for kind in ("none", "topq", "binary"))
    assert dense == 20 * 4 * 199_210
    assert dense / top >= 75
    assert dense / binary >= 300


def test_keeping_every_entry_is_no_compression():
    assert model_bytes(train({"compression": {"kind": "topq", "q": 1}})) == model_bytes(train())
