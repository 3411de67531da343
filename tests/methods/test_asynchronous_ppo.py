"""`a3c-ppo`: its window of experience, its pace, and what it does for sparse and noisy tasks."""

import dataclasses

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_cluster
from rl_cluster.envs.actions import ActionCodec
from rl_cluster.job_loading import make_job
from rl_cluster.maths.moments import Moments
from rl_cluster.methods.exploration import (
    ENOUGH_FINDS,
    MOST_CORRELATION,
    TERMINATIONS,
    CorrelatedNoise,
    is_searching,
    smoothness,
)
from rl_cluster.methods.window import Window
from rl_cluster.networks.distribution import Distribution
from rl_cluster.networks.normaliser import RECENT_REWARDS
from rl_cluster.runs.checkpoints import load_checkpoint
from rl_cluster.runs.preparation import prepare
from rl_cluster.training.messages import Snapshot
from rl_cluster.training.server import ParameterServer
from tests.probes import Cue
from tests.training.test_many_workers import team_of

SMALL = {"algorithm": "a3c-ppo", "backend": "plain", "envs_per_worker": 2, "rollout_steps": 4, "epochs": 1}


def segments(worker, reply, count):
    return [worker.work(reply).contribution.payload for _ in range(count)]


def test_the_window_links_each_environment_to_its_next_rollout_but_not_across_a_gap():
    team = team_of(2, **SMALL)
    (a1, a2, a3), (b1, _, b3) = (segments(worker, team._ready[0][1], 3) for worker in team.workers)
    window = Window()
    window.after([a1, b1], 2)
    assert window.after([b3, a2], 2).successors.tolist() == [6, 7, -1, -1, -1, -1, -1, -1]
    assert window.after([a3], 2).successors.tolist() == [-1, -1, 4, 5, -1, -1]


def test_rollouts_of_another_length_are_not_padded_into_the_window():
    team = team_of(1, **SMALL)
    worker, reply = team.workers[0], team._ready[0][1]
    short, long = (segments(worker, dataclasses.replace(reply, settings={"rollout_steps": n}), 1) for n in (4, 6))
    window = Window()
    window.after(short, 4)
    rollout = window.after(short + long, 4)
    assert rollout.real.shape == (6, 2) and rollout.real.all()


class Bandit(Cue):
    def step(self, action):
        return 0, float(action), True, False, {}


def test_the_learner_builds_on_what_it_has_learned_since_the_rollout():
    """The better arm has become far likelier than the clip allows, so a clip round the old policy would stall."""
    team = team_of(1, env=Bandit, algorithm="a3c-ppo", clip=0.05)
    worker, server = team.workers[0], team.server
    push = worker.work(team._ready[0][1])

    def chance_of_better_arm():
        worker.network.load(server.weights)
        return worker.network.forward(worker.collector._features).policy.probabilities[1].mean()

    server.weights = server.weights.copy()
    server.weights[worker.network.actor.stop - 1] += 1  # That arm's bias.
    before = chance_of_better_arm()
    server.push(push)
    assert chance_of_better_arm() > before + 0.01


class SlowLearner:
    """A server whose learner takes a step only when it is told to."""

    def __init__(self, workers, **settings):
        team, self.due = team_of(workers, **SMALL | settings), []
        self.workers, start = team.workers, Snapshot(team.server.weights, {}, {}, {"generation": 0})
        self.server = ParameterServer(team.plan, start, self.due.append)
        self.replies = {index: self.server.join(index, 0) for index in range(workers)}

    def push(self, worker):
        self.replies |= self.server.push(self.workers[worker].work(self.replies.pop(worker)))

    def push_until_all_wait(self):
        pushers = []
        while working := [worker for worker, reply in self.replies.items() if not reply.stop]:
            self.push(working[0])
            pushers.append(working[0])
        return pushers

    def learn(self):
        self.replies |= self.server.stepped(self.due.pop()())


def test_behind_a_slow_learner_workers_take_turns_and_every_update_has_one_batch():
    run = SlowLearner(6, batch_steps=16)
    run.push_until_all_wait()
    turns = []
    for update in range(1, 10):
        run.learn()
        turns += run.push_until_all_wait()
        assert run.server.progress.counts["gradients_applied"] == 2 * update
    assert sorted(turns[-6:]) == list(range(6))
    assert len(run.server._gathered) == 2 and run.server.progress.counts["gradients_dropped"] == 0


def test_nobody_waits_for_a_learner_that_keeps_up_until_its_next_batch_is_whole():
    run = SlowLearner(4, batch_steps=32)
    for worker in [0, 1, 2, 3, 0, 0, 1]:
        run.push(worker)
    assert len(run.due) == 1 and len(run.replies) == 4
    run.push(2)
    assert 2 not in run.replies


def test_a_waiting_worker_takes_the_place_of_one_that_leaves_and_a_halt_releases_the_rest():
    run = SlowLearner(4, batch_steps=16)
    run.push_until_all_wait()
    while not run.replies:
        run.learn()
    working = next(iter(run.replies))
    stand_in = run.server.leave(working, 0)
    assert len(stand_in) == 1
    stopped = run.server.halt("signal")
    assert {*run.replies, *stand_in, *stopped} == set(range(4)) and all(reply.stop for reply in stopped.values())


def test_an_update_that_is_under_way_when_the_budget_ends_still_counts():
    run = SlowLearner(2, stop={"steps": 32})
    run.push_until_all_wait()
    assert (run.server.progress.steps, run.server.version) == (32, 0)
    run.learn()
    counts = run.server.snapshot().record
    assert (run.server.stop_reason, counts["updates"], counts["gradients_dropped"]) == ("steps", 2, 0)


def test_a_rollout_that_is_not_finite_costs_one_update():
    team = team_of(1, **SMALL)
    worker, server, reply = team.workers[0], team.server, team._ready[0][1]
    spoilt = worker.work(reply)
    spoilt.contribution.payload.rollout.rewards[0] = np.nan
    server.push(spoilt)
    server.push(worker.work(reply))
    assert server.version == 1 and np.isfinite(server.weights).all()
    assert len(server.poll().notices) == 1


def test_shorter_steps_hold_back_the_last_layer_more_than_the_hidden_ones_and_spare_the_critic():
    def distances(share):
        team = team_of(1, **SMALL, kl_target=0.01, minibatch_size=8)
        server, network = team.server, team.workers[0].network
        server.learner.state["step_share"], before = np.array([share]), server.weights
        server.push(team.workers[0].work(team._ready[0][1]))
        change, head = server.weights - before, network.policy_head
        return np.array([np.linalg.norm(change[part]) for part in (slice(head.start), head, network.critic)])

    assert distances(1 / 16) / distances(1) == pytest.approx([1 / 4, 1 / 16, 1], rel=0.01)


@pytest.mark.parametrize(("env", "shapes"), [("Pendulum-v1", []), ("FrozenLake-v1", []), ("LunarLander-v3", [(8, 5)])])
def test_muon_takes_the_first_layer_only_where_many_numbers_come_in(env, shapes):
    plan = prepare(make_job({"env": env, "network": {"kind": "mlp", "hidden": [5, 6]}})).plan
    matrices = plan.setup(plan.rng()).network().hidden_matrices()
    assert [(matrix.rows, matrix.columns) for matrix in matrices] == [*shapes, (5, 6)] * 2


def test_the_steps_shorten_until_they_keep_to_the_kl_target_and_a_resume_goes_on_with_them(train):
    job = {"env": "Pendulum-v1", "algorithm": "a3c-ppo", "learning_rate": 0.01, "clip": 0, "batch_steps": 256}
    free, bound = (train(**job, kl_target=target, stop={"steps": 12_000}) for target in (0, 0.002))
    assert bound.metrics[-1]["kl"] < 0.005 and free.metrics[-1]["kl"] > 0.02
    before, lines = load_checkpoint(bound.path).snapshot.rule, len(bound.metrics)
    rl_cluster.resume(bound, progress=False, **{"stop.steps": bound.summary["steps"] + 256})
    assert bound.metrics[lines]["step_share"] == before["step_share"] < 0.5
    assert load_checkpoint(bound.path).snapshot.rule["all.steps"] == before["all.steps"] + 6


@pytest.mark.parametrize(
    ("batches", "holds"),
    [
        (["1 !", "1 1"], True),
        (["0 -1", "0 0"], True),
        (["1 !", "1 1", "1 !"], False),
        (["1 1", "1 1"], False),  # A reward that has never differed may hide a better one.
        (["0 !", "0 0"], False),
        (["-1 -10", "-1 -1"], False),  # Ending the episode would save these costs.
        (["-1 5", "0 0"], False),  # It has settled into doing nothing.
        (["1 !", "1 2"], False),
    ],
)
def test_the_policy_is_held_only_while_each_step_earns_the_most_that_is_known(batches, holds):
    """A batch has two rewards in turn. An exclamation mark is the first one again, with a termination."""
    team = team_of(
        1, **SMALL, window=1, hold_when_flawless=True, entropy_weight=0.01, network={"normalize_critic": True}
    )
    worker, server, network = team.workers[0], team.server, team.workers[0].network
    for first, second in map(str.split, batches):
        push, before = worker.work(team._ready[0][1]), server.weights
        rollout = push.contribution.payload.rollout
        rollout.rewards[::2], rollout.rewards[1::2] = float(first), float(first if second == "!" else second)
        rollout.terminated[-1] = second == "!"
        server.push(push)
    moved = server.weights != before
    assert moved.any() and moved[network.actor].any() != holds


def test_a_policy_that_no_longer_fails_stays_as_it_is_through_a_resume(train):
    short = {"env_kwargs": {"max_episode_steps": 40}, "envs_per_worker": 16}
    run = train(env="CartPole-v1", **short, algorithm="auto", schedule="constant", stop={"steps": 40_000})
    before = load_checkpoint(run.path).snapshot.weights
    rl_cluster.resume(run, progress=False, **{"stop.steps": 42_000})
    moved = load_checkpoint(run.path).snapshot.weights != before
    assert run.metrics[-1]["step_share"] == 0 and not moved[: len(moved) // 3].any() and moved.any()


@pytest.mark.parametrize("kind", ["gumbel", "normal"])
def test_correlated_noise_resembles_the_last_draw_and_keeps_its_distribution(kind):
    no_reward_yet = {RECENT_REWARDS: Moments.of(np.zeros(100))}
    noise, rng = CorrelatedNoise(np.random.default_rng(0), 20_000).fitted(no_reward_yet, 1), np.random.default_rng(1)

    def draw(source):
        return (
            source.gumbel(size=(20_000, 1, 1)) if kind == "gumbel" else source.standard_normal((20_000, 1), np.float32)
        )

    *_, before, last = (draw(noise).ravel() for _ in range(30))
    held = noise._of_choices.ravel() > 0 if kind == "gumbel" else slice(None)
    assert np.corrcoef(before[held], last[held])[0, 1] > 0.8
    assert len(last[held]) == pytest.approx(10_000 if kind == "gumbel" else 20_000, rel=0.05)
    quantiles = [0.1, 0.5, 0.9]
    assert np.quantile(last, quantiles) == pytest.approx(np.quantile(draw(rng), quantiles), abs=0.08)


class FarGoal(gymnasium.Env):
    """Pays only once the steps add up to far more than independent noise ever does."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.place, self.time = 0.0, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place, self.time = self.place + float(action[0]), self.time + 1
        there = self.place > 40
        reward = 10.0 * there - 0.05 * float(action[0]) ** 2
        return np.array([self.place], np.float32), reward, there, self.time == 100, {}


def test_auto_finds_a_far_goal_where_independent_noise_settles_for_doing_nothing(train):
    job = {"env": FarGoal, "algorithm": "auto", "stop": {"steps": 20_000}}
    assert train(**job).summary["return_mean"] > 5 > 0 > train(**job, correlated_noise_steps=0).summary["return_mean"]


class Weather(gymnasium.Env):
    """Ten days, on each of which the action earns up to 1, beside a large, noisy bill that it cannot change."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def __init__(self, noise):
        self.noise = noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.rain = 0, 0
        return 0, {}

    def step(self, action):
        reward = (action == self.rain) + self.noise * self.np_random.normal()
        self.day, self.rain = self.day + 1, int(self.np_random.random() < 0.5)
        return self.rain, reward, self.day == 10, False, {}


def test_twins_see_past_luck_that_no_action_changes(train):
    def chance_of_the_right_action(**changes):
        run = train(env=Weather, env_kwargs={"noise": 300}, algorithm="auto", stop={"steps": 25_000}, **changes)
        policy = rl_cluster.load_policy(run, seed=0)
        return min(np.mean([policy.act(rain, greedy=False) == rain for _ in range(300)]) for rain in (0, 1))

    assert chance_of_the_right_action() > 0.95 > 0.9 > chance_of_the_right_action(pair_episodes=False)


def test_a_time_limit_that_is_reported_as_a_termination_does_not_end_the_search(train):
    class Strict(FarGoal):
        def step(self, action):
            observation, _, _, late, info = super().step(action)
            return observation, -1.0, late, False, info

    statistics = load_checkpoint(train(env=Strict, algorithm="auto", stop={"steps": 8000}).path).snapshot.statistics
    assert statistics[TERMINATIONS].size > ENOUGH_FINDS and is_searching(statistics)


class Drift(gymnasium.Env):
    """Its one number keeps so much of itself from step to step. It ends its own episodes."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, kept=0, length=600):
        self.kept, self.length = kept, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = 0.0, 0
        return np.full(1, 1000, np.float32), {}

    def step(self, action):
        self.level, self.time = self.kept * self.level + self.np_random.normal(), self.time + 1
        return np.array([1000 + 50 * self.level], np.float32), 1.0, False, self.time == self.length, {}


@pytest.mark.parametrize(
    ("kept", "length", "correlation"), [(-0.5, 600, 0), (0.5, 600, 0.5), (0.98, 600, MOST_CORRELATION), (0.98, 40, 0)]
)
def test_the_noise_is_as_smooth_as_the_observations_unless_episodes_are_short(train, kept, length, correlation):
    run = train(env=Drift, env_kwargs={"kept": kept, "length": length}, algorithm="auto", stop={"steps": 5000})
    assert smoothness(load_checkpoint(run.path).snapshot.statistics) == pytest.approx(correlation, abs=0.06)


@pytest.mark.parametrize(("length", "gamma"), [(30, 0.99), (600, 0.995), (2000, 0.998), (None, 0.998)])
def test_the_discount_follows_the_length_of_episodes_that_no_time_limit_declares(train, length, gamma):
    run = train(env=Drift, env_kwargs={"length": length}, algorithm="auto", envs_per_worker=1, stop={"steps": 2600})
    assert run.metrics[-1]["gamma"] == gamma


class Dial(gymnasium.Env):
    """Pays for an action near `best`, with so much luck on top."""

    observation_space, action_space = spaces.Discrete(1), spaces.Box(-1, 1, (1,))

    def __init__(self, best, luck=0):
        self.best, self.luck = best, luck

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.luck * self.np_random.normal() - abs(float(action[0]) - self.best), True, False, {}


def mean_and_noise(train, dial, **changes):
    job = {"env": Dial, "env_kwargs": dial, "algorithm": "auto", "pair_episodes": False, "stop": {"steps": 12_000}}
    network = prepare(make_job(job | {"workers": 0})).plan.setup(None).network()
    network.load(load_checkpoint(train(**job, **changes).path).snapshot.weights)
    policy = network.forward({"vector": np.ones((1, 1), np.float32)}).policy
    return policy.means.item(), np.exp(policy.log_std.item())


def test_a_mean_stays_within_reach_of_the_bounds(train):
    assert 1 < mean_and_noise(train, {"best": 5})[0] < 2 < mean_and_noise(train, {"best": 5}, bound_weight=0)[0]


def test_the_noise_shrinks_where_it_spoils_the_reward_and_stays_where_it_costs_little(train):
    assert mean_and_noise(train, {"best": 0.3})[1] < 0.4 and mean_and_noise(train, {"best": 0.3, "luck": 10})[1] > 0.7


class Effort(Cue):
    """Action 1 costs something, and nothing is ever gained."""

    def step(self, action):
        return 0, -float(action == 1), False, True, {}


def test_a_costly_action_does_not_die_out_while_no_reward_has_been_found(train):
    def share_of_effort(**changes):
        job = {"env": Effort, "algorithm": "auto", "correlated_noise_steps": 10**6, "stop": {"steps": 12_000}}
        return -train(**job, **changes).summary["return_mean"]

    assert share_of_effort() >= 0.02 > share_of_effort(coverage_weight=0)


def test_the_coverage_gradient_is_that_of_autograd():
    codec, rng = ActionCodec(spaces.MultiDiscrete([3, 3])), np.random.default_rng(0)
    outputs, weights = rng.normal(size=(5, 6)).astype(np.float32), rng.dirichlet(np.ones(5)).astype(np.float32)
    logits = torch.tensor(outputs, requires_grad=True)
    shares = torch.einsum("r,rgo->go", torch.tensor(weights), logits.reshape(5, 2, 3).softmax(-1))
    shares.log().mean(-1).sum().backward()
    gradients = Distribution(codec, outputs, np.zeros(0), None).coverage_gradients(weights)
    np.testing.assert_allclose(gradients, logits.grad, atol=1e-6)


def test_a_rollout_far_larger_than_the_batch_is_refused(train):
    job = {"env": "CartPole-v1", "algorithm": "a3c-ppo", "batch_steps": 256, "stop": {"steps": 256}}
    with pytest.raises(rl_cluster.JobError, match="or set batch_steps=2048"):
        train(**job, rollout_steps=128)
    with pytest.raises(rl_cluster.JobError, match="or set batch_steps=2048"):
        rl_cluster.resume(train(**job), rollout_steps=128, **{"stop.steps": 1000})
