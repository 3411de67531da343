import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_cluster.maths.moments import EMPTY, SIGHTINGS, Moments, merged
from rl_cluster.maths.outliers import EVENTS, Tolerance, WarmUp, fence_of, judge, surely_within, trimmed_moments

TOLERANCE = Tolerance(deviations=500, sightings=120)
KEY = SIGHTINGS + "any"
seeds, powers = st.integers(0, 2**32), st.integers(4, 38)


def noise(seed, count=256):
    return np.random.default_rng(seed).normal(size=(count, 3)).astype(np.float32)


def verdicts(batches):
    fence, known = fence_of(Moments.of(noise(0)), TOLERANCE), {}
    for samples in batches:
        yield (verdict := judge(samples, fence, known.get(KEY, EMPTY), TOLERANCE))
        known = merged(known, {KEY: verdict.sightings})


@given(seeds, powers, st.integers(4, 300), st.sampled_from([-1, 1]))
def test_without_a_history_up_to_a_quarter_of_wild_samples_are_found_exactly(seed, power, count, sign):
    samples, wild = noise(seed, count), np.zeros((count, 3), bool)
    wild[: 1 + seed % (count // 4), seed % 3] = True
    samples[wild] = sign * 2 * 10.0**power
    verdict = judge(samples, fence_of(trimmed_moments(samples), TOLERANCE), EMPTY, TOLERANCE)
    np.testing.assert_array_equal(verdict.doubted, wild)


@given(seeds, st.floats(0, 6), st.booleans())
def test_the_quick_look_passes_plain_samples_and_never_an_outlier(seed, power, about_zero):
    tolerance, usual, samples = TOLERANCE._replace(about_zero=about_zero), Moments.of(noise(seed)), noise(seed + 1)
    assert surely_within(Moments.of(samples), usual, tolerance)
    samples[7, 1] = 10**power
    doubted = judge(samples, fence_of(usual, tolerance), EMPTY, tolerance).doubted.any()
    assert not (doubted and surely_within(Moments.of(samples), usual, tolerance))


@given(st.integers(0, 12), powers)
def test_a_value_that_was_accepted_once_is_no_outlier_however_long_ago(length, power):
    usual = Moments.of(np.array([10.0**power])).merged(Moments(10.0**length, np.zeros(()), np.zeros(())))
    assert not judge(np.array([10.0**power]), fence_of(usual, TOLERANCE), EMPTY, TOLERANCE).doubted.any()


@given(powers)
def test_belief_takes_many_events_and_covers_only_values_of_their_size(power):
    *before, last, larger = verdicts([np.full((256, 3), 10.0**power)] * (EVENTS + 2) + [np.full((1, 3), 1e45)])
    assert all(verdict.doubted.all() for verdict in before[:EVENTS])
    assert last.believed.all() and larger.doubted.all()


@pytest.mark.parametrize(("gap", "believed"), [(0, True), (20, False)])
def test_sightings_that_are_far_apart_never_add_up(gap, believed):
    plain, wild = noise(1, 2000), noise(2, 2000)
    wild[:50] = 1e6
    assert any(verdict.believed.any() for verdict in verdicts(([wild] + [plain] * gap) * 30)) == believed


@pytest.mark.parametrize(
    ("calm_before", "calm_after", "episodes", "found"),
    [
        pytest.param(0, 5, 10, True, id="a warm-up"),
        pytest.param(9, 20, 10, False, id="not yet outlasted"),
        pytest.param(0, 50, 0, False, id="perhaps the start of a long episode"),
        pytest.param(0, 101, 0, True, id="a task that never ends"),
        pytest.param(101, 500, 10, False, id="too late for a warm-up"),
    ],
)
def test_a_fall_in_scale_is_a_warm_up_if_it_is_early_and_lasts(calm_before, calm_after, episodes, found):
    calm, wild = Moments.of(noise(0, 1000)), Moments.of(noise(1, 1000) * [1, 1e6, 1])
    warm_up, usual = WarmUp(TOLERANCE), EMPTY
    for own in [calm] * calm_before + [wild] + [calm] * calm_after:
        warm_up.see(own, 1000, episodes)
        usual = usual.merged(own)
    columns = warm_up.swamped(usual, environments=4)
    assert columns.tolist() == [False, True, False] if found else columns is None
