import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_cluster.maths.returns import lambda_returns, mean_of_others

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
