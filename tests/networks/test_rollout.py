import tracemalloc
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from rl_cluster.errors import NonFinite
from rl_cluster.networks.dense import Memory
from rl_cluster.networks.distribution import Distribution, Exploration
from tests.collecting import collecting
from tests.methods.probes import Match
from tests.probes import Clock, Cue


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("settings", [{"env": Clock}, {"env": "CartPole-v1", "env_kwargs": {"max_episode_steps": 9}}])
def test_learning_replays_the_recurrent_state_that_acted(settings, shared):
    """Across rollouts, terminations, time limits and a fast back end's resets."""
    with collecting(network={"kind": "lstm", "shared": shared}, **settings) as collector:
        for _ in range(6):
            acted = []

            def choose(policy, acted=acted):
                acted.append(policy.logits)
                return policy.mode()

            rollout = collector.steps(choose, 4)
            rows = {name: value.reshape(8, -1) for name, value in rollout.features.items()}
            replayed = collector.network.forward(rows, rollout.memory).policy.logits
            assert np.allclose(replayed, np.concatenate(acted), atol=1e-7, rtol=1e-4)


def test_the_state_is_cleared_between_episodes_and_kept_for_a_time_limits_value():
    with collecting(env=Clock, size=1, network={"kind": "lstm"}) as collector:
        rollouts = [collector.steps(lambda policy: policy.mode(), 2) for _ in range(4)]
    states = [np.zeros((1, 128), np.float32)]
    for time in range(3):
        states.append(collector.network.forward({"vector": np.float32([[time]])}, Memory(states[-1])).state)
    # Episodes of three steps, so these rollouts begin at times 0, 2, 1 and 0.
    assert np.array_equal([rollout.state for rollout in rollouts], [states[0], states[2], states[1], states[0]])
    assert rollouts[2].truncated[-1] and np.array_equal(rollouts[2].cut_state, states[3])


def test_a_rollout_holds_each_pixel_once_as_one_byte():
    space = spaces.Box(0, 255, (3, 32, 32), np.uint8)
    with collecting(env=Cue, size=4, env_kwargs={"observation_space": space}) as collector:
        collector.steps(lambda policy: policy.mode(), 1)
        tracemalloc.start()
        rollout = collector.steps(lambda policy: policy.mode(), 100)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert rollout.features["observation"].dtype == np.uint8
    assert peak < 1.3 * 400 * 3 * 32 * 32


@pytest.mark.parametrize("steps", [2, 4])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
def test_a_bad_reward_is_caught_whether_or_not_its_episode_ends(bad, steps):
    class Spoilt(Clock):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, bad if self.time == 1 else reward, *rest

    with collecting(env=Spoilt) as collector, pytest.raises(NonFinite, match="reward"):
        collector.steps(lambda policy: policy.mode(), steps)
    assert not collector.episodes


@pytest.mark.parametrize(
    "exploration", [None, Exploration(epsilon=0.3), Exploration(temperature=0.5), Exploration(0.5, 0.5), Exploration()]
)
def test_the_log_probabilities_are_those_with_which_the_actions_came(exploration):
    """Each of the two actions is taken as often as its recorded probability says, and a forced one for certain."""
    with collecting(env=Match, env_kwargs={"masked": True}, size=20, network={"hidden": []}) as collector:
        collector.network.load(np.float32([0, 0, 0, 0, 0, 0.7, 0, 0, 0]))
        choose = partial(Distribution.sample, rng=collector.rng, exploration=exploration)
        rollout = collector.steps(choose, 400, exploration)
    assert rollout.log_probs[::2] == pytest.approx(0, abs=1e-6)
    actions, probabilities = rollout.actions[1::2, :, 0], np.exp(rollout.log_probs[1::2])
    for action in np.unique(actions):
        assert probabilities[actions == action] == pytest.approx((actions == action).mean(), abs=0.025)
