import gymnasium
import numpy as np
import pytest

import rl_cluster
from rl_cluster.envs.observations import VECTOR
from rl_cluster.networks.normaliser import return_scale, reward_limit
from rl_cluster.replay.hindsight import Hindsight
from rl_cluster.replay.trajectory import Trajectory
from tests.methods.probes import server_after, worker_and_rollout
from tests.replay.simulators import Reach

FILLING = {"algorithm": "sac", "warm_up_steps": 10**6}


def test_copies_have_the_environments_rewards_for_their_goals_and_earn_no_updates():
    server = server_after(20, env=Reach, **FILLING | {"warm_up_steps": 0, "minibatch_size": 2})
    buffer, steps = server.learner.buffer, server.progress.steps
    batch = next(buffer.batches(1, 2000, 1, 1.0, np.random.default_rng(0)))
    (_, goals), (places, next_goals) = (np.hsplit(seen[VECTOR], 2) for seen in (batch.features, batch.next_features))
    np.testing.assert_array_equal(goals, next_goals)
    assert batch.returns.tolist() == [Reach().compute_reward(*pair, {}) for pair in zip(places, goals, strict=True)]
    assert 0.05 < np.mean(batch.returns == 0) < 0.3 and (batch.discounts == 1).all()
    assert 5 * steps < len(buffer) < 7 * steps and server.learner.gradient_steps <= steps / 2
    assert len(server_after(20, env=Reach, hindsight_goals=0, **FILLING).learner.buffer) < 1.1 * steps


def test_a_goal_that_never_changes_is_scaled_like_those_that_are_achieved():
    statistics = server_after(20, env=Reach, env_kwargs={"fixed_goal": True}, **FILLING).statistics
    assert (statistics[VECTOR].variance > 0.05).all()


def test_copies_terminate_at_their_goals_once_an_episode_has_done_so():
    codec = worker_and_rollout(env=Reach, env_kwargs={"size": 1}, algorithm="a3c")[0].network.observations
    hindsight = Hindsight(codec, Reach().compute_reward, np.random.default_rng(0))
    seen = {VECTOR: np.float32([[place / 10, 0.9] for place in range(9)])}
    missed = Trajectory({VECTOR: seen[VECTOR][:6]}, np.zeros((5, 1)), -np.ones(5), False)
    assert not any(copy.terminated for copy in hindsight.relabelled(missed, 4))
    hindsight.relabelled(Trajectory(seen, np.zeros((8, 1)), np.r_[-np.ones(7), 0], True), 4)
    copies = hindsight.relabelled(missed, 4)
    assert copies and all(
        copy.terminated and (copy.rewards == 0).tolist().index(True) == len(copy.rewards) - 1 for copy in copies
    )


def test_rewards_that_only_copies_have_met_set_the_scale_and_are_not_limited():
    class Prize(Reach):
        def compute_reward(self, *goals_and_info):
            return 50 * (1 + super().compute_reward(*goals_and_info))

    server = server_after(20, env=Prize, **FILLING)
    assert server.progress.reward_per_step == 0
    assert return_scale(server.statistics) > 20 and reward_limit(server.statistics) >= 50


class InfiniteAtTheGoal(Reach):
    def compute_reward(self, achieved_goal, desired_goal, info):
        distance = np.linalg.norm(achieved_goal - desired_goal)
        return 1 / distance if distance else np.inf


class ReadsInfo(Reach):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -info.get("cost")

    def step(self, action):
        self.time += 1
        return self.seen(), -1.0, False, self.time == 20, {}


@pytest.mark.parametrize(
    "env",
    [ReadsInfo, InfiniteAtTheGoal, lambda: gymnasium.wrappers.TransformReward(Reach(), lambda reward: 10 * reward)],
)
def test_rewards_that_compute_reward_cannot_give_are_not_relabelled_and_the_user_is_told(train, env):
    run = train(env=env, stop={"steps": 640}, **FILLING)
    assert [incident["kind"] for incident in run.summary["incidents"]] == ["hindsight"]
    assert run.metrics[-1]["replay_steps"] < 700


@pytest.mark.slow
@pytest.mark.parametrize("ends_at_goal", [False, True])
def test_only_with_it_is_a_sparse_goal_reached(train, ends_at_goal):
    def successes(**settings):
        job = {
            "env": "tests.replay.simulators:Reach",
            "env_kwargs": {"ends_at_goal": ends_at_goal},
            "stop": {"steps": 8000},
        }
        return rl_cluster.evaluate(train(algorithm="sac", **job, **settings), 50)["info"]["is_success"]

    assert successes() >= 0.9
    assert successes(hindsight_goals=0) < 0.5
