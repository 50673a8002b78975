import numpy as np
import pytest
from scipy import stats

from fedray.base.secrecy import Secret
from fedray.methods.accounting import Accountant
from fedray.methods.privacy import ClientLevel


@pytest.mark.parametrize(
    ("noise", "rate", "steps", "renyi", "tight"),
    [
        (1.5, 0.04, 2250, 7.3291, 6.769),
        (1.3, 0.0025, 6000, 0.7242, 0.640),
        (0.7, 0.01, 120, 3.2392, 2.461),
        (0.7, 1, 2, 10.8602, 10.122),
    ],
)
def test_epsilon_lies_between_the_published_values(noise, rate, steps, renyi, tight):
    epsilon = Accountant.of(noise, 1e-5, np.array([rate])).epsilon(np.array([steps]))
    assert tight < round(epsilon, 4) <= renyi and epsilon == pytest.approx(renyi, rel=0.02)


def test_the_noise_spends_the_budget_in_the_ledger_that_spends_most():
    rates, steps = np.array([1, 0.1, 0.01]), np.array([2, 300, 3000])
    accountant = Accountant.calibrated(3, 1e-5, rates, steps)
    alone = [Accountant.of(accountant.noise, 1e-5, rates[[one]]).epsilon(steps[[one]]) for one in range(3)]
    assert 2.99 < accountant.epsilon(steps) == max(alone) <= 3 and accountant.epsilon(0 * steps) == 0
    assert accountant.epsilon_without_sampling(2) == pytest.approx(alone[0])


def test_the_noise_is_gaussian_and_follows_its_key_alone():
    secret = Secret.of_seed(0)
    noise, again, other = (one.normal(3, np.empty(400_001, np.float32)) for one in (secret, secret, secret.derive("")))
    assert stats.kstest(noise / 3, "norm").pvalue > 0.01 and np.array_equal(noise, again)
    for first, second in ((noise, other), (noise[:32768], noise[32768:65536]), (noise[:65536], noise[65536:131072])):
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.02 and abs(np.corrcoef(first**2, second**2)[0, 1]) < 0.02
    assert secret.key.hex() not in repr(secret) and repr(secret.key) not in repr(secret)


@pytest.mark.parametrize(("unclipped", "factor"), [(1000, np.exp(-0.1)), (0, np.exp(0.1)), (500, 1)])
def test_an_adaptive_clip_falls_when_few_are_clipped_and_the_count_takes_its_share_of_the_noise(unclipped, factor):
    privacy = ClientLevel(noise=60, clip="adaptive")
    sums = {"delta": np.zeros(10**5, np.float32), "unclipped": np.array([unclipped - 500], np.float32)}
    steps = [privacy.noised(sums, 2, 60, 1000, Secret.of_seed(seed)) for seed in range(20)]
    assert np.mean([step.next_clip for step in steps]) == pytest.approx(2 * factor, rel=0.01)
    assert steps[0].delta.std() == pytest.approx(2 * (60**-2 - 120**-2) ** -0.5 / 1000, rel=0.01)
