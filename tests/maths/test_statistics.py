import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import trim_mean

from rl_cluster.maths.statistics import bootstrap_interval, clearly_above, interquartile_mean

SCORES = st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=12)
NEVER = -np.inf


@given(SCORES)
def test_the_interquartile_mean_is_scipys_trimmed_mean(scores):
    assert interquartile_mean(scores) == pytest.approx(trim_mean(scores, 0.25), abs=1e-6)


@given(SCORES)
def test_the_interval_holds_the_mean_and_ignores_order(scores):
    low, high = bootstrap_interval(scores)
    assert low - 1e-6 <= interquartile_mean(scores) <= high + 1e-6
    assert (low, high) == bootstrap_interval(scores[::-1])


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_few_seeds_give_honest_intervals_and_few_false_winners(seeds):
    samples = np.random.default_rng(seeds).normal(size=(300, seeds)).tolist()
    assert 0.92 <= np.mean([low <= 0 <= high for low, high in map(bootstrap_interval, samples)]) < 1
    assert np.mean(list(map(clearly_above, samples[::2], samples[1::2]))) <= 0.04


def test_what_can_be_told_apart():
    assert clearly_above([500, 480, 490], [100, 120, 90])
    assert not clearly_above([500], [9])
    assert not clearly_above([500, 500, 500], [500, 500, 500])
    assert clearly_above([-10, -11, -12], [NEVER] * 3)
    assert not clearly_above([-10, -11, -12], [-9, -9, NEVER])
    assert not clearly_above([NEVER] * 3, [NEVER] * 3)
