from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_cluster.maths.moments import REPLACEMENT, Moments, merged


@given(st.lists(st.integers(0, 30), min_size=1, max_size=8).filter(any), st.sampled_from([0, 1000, 1e6]))
def test_merged_parts_equal_numpy_on_the_whole(sizes, centre):
    samples = np.random.default_rng(sizes).normal(centre, 50, (sum(sizes), 3)).astype(np.float32)
    total = reduce(Moments.merged, map(Moments.of, np.split(samples, np.cumsum(sizes))))
    assert total.size == len(samples)
    np.testing.assert_allclose(total.mean, samples.mean(0, np.float64), rtol=1e-9)
    np.testing.assert_allclose(total.variance, samples.var(0, np.float64), rtol=1e-6, atol=1e-9)


def test_later_samples_displace_moments_of_limited_weight():
    old, new = Moments.of(np.zeros(1000)), Moments.of(np.ones(10))
    assert old.at_most(10).merged(new).mean == pytest.approx(0.5)


@pytest.mark.parametrize("place", [0, 1])
def test_a_replacement_in_any_push_acts_once(place):
    wild, plain = Moments.of(np.array([0, 1e9])), Moments.of(np.array([-1.0, 1]))
    pushes = [{"x": wild}]
    pushes.insert(place, {"x": plain, REPLACEMENT + "x": plain})
    known = merged({"x": wild}, reduce(merged, pushes))
    assert known["x"] == plain
    assert merged(known, {"x": plain})["x"] == (4, 0, 1)
