import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_cluster.maths.returns import continued, lambda_returns, mean_of_others, shared_luck

fractions = st.sampled_from([0.0, 1.0]) | st.floats(0, 1)


@st.composite
def rollouts(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = (draw(st.integers(1, 12)), draw(st.integers(1, 3)))
    return *rng.normal(size=(2, *shape)), *(rng.random((2, *shape)) < 0.2)


def n_step_returns(rewards, next_values, terminated, truncated, gamma, start):
    """The 1-step, 2-step, … returns of one environment, as far as the episode and the rollout go."""
    found = []
    for end in range(start, len(rewards)):
        earned = sum(gamma ** (t - start) * rewards[t] for t in range(start, end + 1))
        found.append(earned + (0 if terminated[end] else gamma ** (end + 1 - start) * next_values[end]))
        if terminated[end] or truncated[end]:
            break
    return found


def each_step(rollout, gamma, combine):
    steps, envs = rollout[0].shape
    return [
        [combine(n_step_returns(*(array[:, env] for array in rollout), gamma, t)) for env in range(envs)]
        for t in range(steps)
    ]


@given(rollouts(), fractions, fractions)
def test_the_recursion_is_the_weighted_mean_of_all_n_step_returns(rollout, gamma, lam):
    def mixed(returns):
        *shorter, longest = returns
        return sum((1 - lam) * lam**n * value for n, value in enumerate(shorter)) + lam ** len(shorter) * longest

    np.testing.assert_allclose(lambda_returns(*rollout, gamma, lam), each_step(rollout, gamma, mixed), atol=1e-9)


@pytest.mark.parametrize(("lam", "which"), [(0.0, 0), (1.0, -1)])
@given(rollouts(), fractions)
def test_lambda_0_and_1_are_the_one_step_and_n_step_returns(lam, which, rollout, gamma):
    expected = each_step(rollout, gamma, lambda returns: returns[which])
    np.testing.assert_allclose(lambda_returns(*rollout, gamma, lam), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"), [(True, False, 1), (False, True, 10), (True, True, 1)]
)
def test_a_time_limit_bootstraps_and_termination_wins(terminated, truncated, expected):
    flags = [np.array([[flag], [False]]) for flag in (terminated, truncated)]
    returns = lambda_returns(np.array([[1.0], [500]]), np.array([[10.0], [700]]), *flags, 0.9, 0.5)
    assert returns[0, 0] == pytest.approx(expected)


@given(rollouts(), fractions, st.sampled_from([2, 3]))
def test_nothing_crosses_from_one_episode_to_the_one_before(rollout, lam, flag):
    end = len(rollout[0]) // 2
    rollout[flag][end] = True
    before = lambda_returns(*rollout, 0.99, lam)
    for array in rollout[:2]:
        array[end + 1 :] += 1000
    np.testing.assert_array_equal(lambda_returns(*rollout, 0.99, lam)[: end + 1], before[: end + 1])


@given(rollouts())
def test_mean_of_others_leaves_each_episode_out(rollout):
    values, weights = rollout[0].T, np.abs(rollout[1].T) * ~rollout[2].T
    found = mean_of_others(values, weights)
    for row, episode in np.ndindex(values.shape):
        others = np.delete(values[row], episode), np.delete(weights[row], episode)
        expected = np.average(others[0], weights=others[1]) if others[1].any() else 0
        assert found[row, episode] == pytest.approx(expected, abs=1e-6)


@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(1, 5), fractions, fractions)
def test_linked_pieces_have_the_advantages_of_the_rollout_that_they_were_cut_from(seed, pieces, length, gamma, lam):
    rng, shape = np.random.default_rng(seed), (pieces * length, 2)
    values, rewards = rng.normal(size=(shape[0] + 1, 2)), rng.normal(size=shape)
    whole = rewards, values[1:], *(rng.random((2, *shape)) < 0.1)

    def side_by_side(array):
        return np.hstack(np.split(array, pieces))

    cut = [side_by_side(array) for array in whole]
    own = lambda_returns(*cut, gamma, lam) - side_by_side(values[:-1])
    found = continued(own, cut[2] | cut[3], gamma * lam, np.r_[2 : 2 * pieces, -1, -1])
    np.testing.assert_allclose(found, side_by_side(lambda_returns(*whole, gamma, lam) - values[:-1]), atol=1e-9)


@pytest.mark.parametrize(("shared", "most_left"), [(10, 2.1), (0, 1.01)])
def test_a_twin_removes_shared_luck_and_leaves_what_the_action_has_earned(shared, most_left):
    rng, twins = np.random.default_rng(0), np.array([1, 0, -1])
    earned = rng.normal(size=(20_000, 3))
    advantages = earned + shared * rng.normal(size=(20_000, 1))
    left = advantages - shared_luck(advantages, np.ones(earned.shape, bool), twins)
    assert left[:, :2].var() < most_left
    assert (left * earned)[:, :2].mean() == pytest.approx(1, abs=0.05)
    np.testing.assert_array_equal(left[:, 2], advantages[:, 2])
