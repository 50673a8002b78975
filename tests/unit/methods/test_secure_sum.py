"""The protocol, with each client's answers kept for a look at what the server saw."""

import itertools

import numpy as np
import pytest
from scipy import stats

from fedray.base.secrecy import Secret
from fedray.methods.secure import fixed_point, participant, shamir
from fedray.methods.secure.aggregator import Secure
from fedray.methods.secure.fixed_point import Scale
from fedray.methods.secure.participant import Participant, Reveal, Upload
from fedray.methods.secure.summation import secure_sum

LENGTH = 70_001


class Clients:
    def __init__(self):
        self.secret = Secret.drawn()
        self.seen = []

    def ask(self, messages):
        answers = {one: Participant(self.secret, 0, one).answer(message) for one, message in messages.items()}
        self.seen += [(one, type(messages[one]), answer) for one, answer in answers.items()]
        return answers.items()

    def sum(self, ring, vectors):
        exponent = fixed_point.exponent_above(max(np.abs(vector).max() for vector in vectors.values()))
        scale = Scale(LENGTH, exponent, len(ring.neighbours))
        sealed = {client: participant.sealed(self.secret, client, [vector]) for client, vector in vectors.items()}
        return scale.decode(secure_sum(self.ask, ring, sealed, LENGTH, (scale,), (0, 1)))


def ring_of(count, **keys):
    return Secure(**keys).ring(list(range(count)), np.random.default_rng(0))


def vectors_of(clients, size=1.0):
    return {one: (size * np.random.default_rng(one).uniform(-1, 1, LENGTH)).astype(np.float32) for one in clients}


def test_any_threshold_of_shares_gives_the_secret():
    secret = bytes(range(224, 256))
    shares = shamir.split(secret, [0, 3, 4, 9], 3, Secret.drawn())
    assert {shamir.joined(dict(some)) for some in itertools.combinations(shares.items(), 3)} == {secret}


@pytest.mark.parametrize("dropouts", [0, 1, 4])
def test_the_sum_survives_dropouts_down_to_its_threshold_and_no_client_has_both_secrets_revealed(dropouts):
    ring, clients, vectors = ring_of(10), Clients(), vectors_of(range(dropouts, 10))
    assert ring.threshold == 5 and ring.survives(set(vectors)) and not ring.survives(set(range(5, 10)))
    np.testing.assert_allclose(clients.sum(ring, vectors), np.sum(list(vectors.values()), 0, float), atol=1e-6)
    for owner in range(10):
        shares = {one: held[owner] for one, kind, held in clients.seen if kind is Reveal and owner in held}
        own = Participant(clients.secret, 0, owner)
        # All the shares lie on one polynomial, so none is of the other secret.
        assert shamir.joined(shares) == (own.seed if owner in vectors else own.masking_key)


def test_a_sparse_ring_survives_any_dropouts_up_to_its_bound_and_not_the_worst_of_one_more():
    ring = ring_of(30, neighbours=6, threshold=4)
    everyone = set(range(30))
    assert all(ring.survives(everyone - set(gone)) for gone in itertools.combinations(everyone, 2))
    assert not ring.survives(everyone - set(ring.neighbours[0][:3]))
    vectors = vectors_of(everyone - set(ring.neighbours[0][:2]))
    np.testing.assert_allclose(Clients().sum(ring, vectors), np.sum(list(vectors.values()), 0, float), atol=2e-6)


def test_single_uploads_look_uniform_and_the_sum_does_not_follow_the_keys():
    first, second = Clients(), Clients()
    vectors = vectors_of(range(4), 1e-3)
    assert first.sum(ring_of(4), vectors).tobytes() == second.sum(ring_of(4), vectors).tobytes()
    uploads = {one: words for one, kind, words in first.seen if kind is Upload}
    for client, words in uploads.items():
        assert stats.chisquare(np.bincount(words.view(np.uint8))).pvalue > 1e-7
        assert abs(np.corrcoef(words.view(np.int32), vectors[client])[0, 1]) < 0.025


@pytest.mark.parametrize("size", [1e-12, 1, 2**20, 1e30])
def test_no_size_of_update_wraps_or_saturates(size):
    vectors = {client: np.resize(np.array([size, -size], np.float32), LENGTH) for client in range(8)}
    exponents = np.sum([fixed_point.exponent_words(vector) for vector in vectors.values()], 0, np.uint32)
    assert size <= 2.0 ** fixed_point.largest_exponent(exponents) <= 2 * size
    np.testing.assert_allclose(Clients().sum(ring_of(8), vectors), 8 * vectors[0], rtol=1e-6)
