"""Each fast back end leaves the same kind of experience as the plain one."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rl_cluster
from rl_cluster import JobError
from rl_cluster.envs.observations import VECTOR
from rl_cluster.envs.task import check_task
from rl_cluster.job_loading import make_job
from rl_cluster.runs.preparation import prepare
from tests.collecting import collecting
from tests.probes import Clock, Masked

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


@pytest.fixture
def register(monkeypatch):
    def register(env, mode=AutoresetMode.NEXT_STEP, vector_env=None):
        def vector(num_envs, length=3):
            made = SyncVectorEnv([partial(vector_env or env, length)] * num_envs, autoreset_mode=mode, copy=False)
            made.metadata = dict(made.metadata)
            return made

        monkeypatch.setitem(gymnasium.registry, "Own-v0", EnvSpec("Own-v0", env, vector_entry_point=vector))
        return "Own-v0"

    return register


def first_action(policy):
    return np.zeros_like(policy.mode())


def fire(policy):
    return np.ones_like(policy.mode())


def transitions(rollout, column, name=VECTOR):
    """Each real step of one environment: observation, reward, terminated, truncated, and what it bootstraps from."""
    cuts = {tuple(place): index for index, place in enumerate(rollout.cuts.T.tolist())}
    for time in rollout.real[:, column].nonzero()[0]:
        at = time, column
        following = None
        if not rollout.terminated[at]:
            following = rollout.cut_features[name][cuts[at]] if at in cuts else rollout.features[name][time + 1, column]
        yield rollout.features[name][at], rollout.rewards[at], rollout.terminated[at], rollout.truncated[at], following


@pytest.mark.parametrize("length", [1, 2, 3, 4, 16])
def test_native_gives_exactly_the_plain_transitions_wherever_a_rollout_ends(register, length):
    seen = {}
    for backend in ("plain", "native"):
        with collecting(env=register(Clock), backend=backend) as collector:
            rollouts = [collector.steps(first_action, length) for _ in range(16 // length)]
            steps = [step for rollout in rollouts for step in transitions(rollout, 1)]
            seen[backend] = [[None if part is None else part.item() for part in step] for step in steps[:9]]
            assert collector.episodes[:4] == [(6, 3, {"time": 3})] * 4
    episode = [[0, 1, False, False, 1], [1, 2, False, False, 2]]
    terminated, truncated = [*episode, [2, 3, True, False, None]], [*episode, [2, 3, False, True, 3]]
    assert seen["native"] == seen["plain"] == terminated + truncated + terminated


@pytest.mark.parametrize("limit", [5, 500])
@pytest.mark.parametrize("backend", ["plain", "native", "envpool"])
def test_every_cartpole_transition_obeys_the_physics(backend, limit):
    with collecting(env="CartPole-v1", backend=backend, env_kwargs={"max_episode_steps": limit}) as collector:
        rollout = collector.steps(first_action, 40)
    oracle, steps = gymnasium.make("CartPole-v1").unwrapped, list(transitions(rollout, 0))
    time = 0
    for observation, reward, terminated, truncated, following in steps:
        assert time or np.abs(observation).max() <= 0.05
        oracle.reset()
        oracle.state, time = observation.astype(float), time + 1
        expected, paid, fell, _, _ = oracle.step(0)
        assert (reward, terminated, truncated) == (paid, fell, time == limit)
        assert fell or np.allclose(following, expected, atol=1e-5)
        time *= not (terminated or truncated)
    assert sum(step[2] or step[3] for step in steps) >= 3
    assert all(episode.total == episode.length for episode in collector.episodes)


def test_ale_stacks_frames_cuts_at_the_time_limit_and_reports_the_games_own_score():
    with collecting(size=1, env="ALE/SpaceInvaders-v5", env_kwargs={"max_episode_steps": 100}) as collector:
        rollout = collector.steps(fire, 110)
    assert rollout.features["observation"].shape == (110, 1, 4, 84, 84)
    steps = list(transitions(rollout, 0, "observation"))
    assert [time for time, step in enumerate(steps) if step[2] or step[3]] == [99]
    # Each next observation is the last one moved on by a frame, so none belongs to another episode.
    assert all(np.array_equal(seen[1:], following[:-1]) for seen, *_, following in steps)
    assert not np.array_equal(steps[99][4], steps[100][0])
    assert rollout.rewards.max() >= 5
    assert [episode[:2] for episode in collector.episodes] == [(rollout.rewards[:100].sum(), 100)]


def test_ale_ends_an_episode_when_the_game_is_over_not_at_a_lost_life():
    with collecting(size=1, env="ALE/Breakout-v5", env_kwargs={"img_height": 8, "img_width": 8}) as collector:
        rollout = collector.whole_episodes(fire, 1)
    assert rollout.terminated[-1, 0] and not rollout.truncated.any()
    assert collector.episodes[0].info["lives"] == 0


@pytest.mark.parametrize("backend", ["native", "envpool"])
def test_a_seed_fixes_the_starts_and_each_environment_has_its_own(backend):
    def starts(seed):
        with collecting(seed=seed, env="CartPole-v1", backend=backend) as collector:
            return collector.steps(first_action, 1).features[VECTOR][0, :, 0].tolist()

    assert starts(0) == starts(0)
    assert len({*starts(0), *starts(1)}) == 4


@pytest.mark.parametrize("backend", ["native", "envpool"])
def test_whole_episodes_are_counted_exactly(backend):
    with collecting(size=3, env="CartPole-v1", backend=backend) as collector:
        rollout = collector.whole_episodes(first_action, 5)
    assert sorted(rollout.real.sum(0)) == [0, *sorted(episode.length for episode in collector.episodes)]
    assert rollout.rewards.sum() == rollout.real.sum()


@pytest.mark.parametrize("backend", ["native", "envpool"])
def test_cartpole_is_learned(train, backend):
    run = train(env="CartPole-v1", backend=backend, stop={"return": 100, "steps": 200_000})
    assert (run.summary["backend"], run.summary["stop_reason"]) == (backend, "return")
    assert rl_cluster.evaluate(run, 5, backend="plain")["mean_return"] > 80


class Indexed(Clock):
    def __init__(self, length=3, env_index=0):
        super().__init__(length)


class Wider(Clock):
    action_space = gymnasium.spaces.Discrete(3)


@pytest.mark.parametrize(
    ("registration", "settings", "reason"),
    [
        ((Clock,), {"wrappers": [gymnasium.wrappers.TimeAwareObservation], "env": "CartPole-v1"}, "wrappers"),
        ((Clock,), {"objective": "average-reward"}, "spends a step on each reset"),
        ((Clock,), {"env_kwargs": {"reuse": True}}, "env_kwargs do not fit.*'reuse'"),
        ((Clock,), {"env": "Pendulum-v1"}, "vector_entry_point"),
        ((Clock, AutoresetMode.SAME_STEP), {}, "autoreset_mode"),
        ((Clock, AutoresetMode.NEXT_STEP, Wider), {}, r"its action_space is Discrete\(3\)"),
        ((Indexed,), {}, "env_index"),
        ((Masked,), {}, "action masks"),
    ],
)
def test_where_native_might_be_another_task_auto_stays_plain_and_asking_is_refused(
    register, registration, settings, reason
):
    settings = {"env": register(*registration)} | settings
    assert check_task(make_job(settings)).backend == "plain"
    with pytest.raises(JobError, match=reason):
        check_task(make_job(settings | {"backend": "native"}))


@pytest.mark.parametrize(
    ("settings", "backend"),
    [
        ({"env": "CartPole-v1"}, "native"),
        ({"env": "ALE/Pong-v5"}, "ale"),
        ({"env": "ALE/Pong-v5", "env_kwargs": {"obs_type": "ram"}}, "plain"),
    ],
)
def test_what_auto_chooses(settings, backend):
    assert check_task(make_job(settings)).backend == backend


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"env": "CartPole-v1", "backend": "ale"}, "not an ALE/ id"),
        ({"env": "ALE/Pong-v5", "env_kwargs": {"difficulty": 1}}, "'difficulty'.*Use backend: plain"),
        ({"env": "ALE/Pong-v5", "env_kwargs": {"batch_size": 1}}, "sets batch_size"),
        ({"env": "Pendulom-v1", "backend": "envpool"}, "it has no task 'Pendulom-v1'"),
        ({"env": "Pendulum-v1", "backend": "envpool", "env_kwargs": {"g": 1}}, "env_kwargs do not fit.*'g'"),
    ],
)
def test_a_back_end_that_cannot_run_the_job_says_why(settings, reason):
    with pytest.raises(JobError, match=reason):
        check_task(make_job(settings))


@pytest.mark.parametrize(("env", "clipped"), [("Pong-v5", True), ("CartPole-v1", False)])
def test_envpools_atari_rewards_are_clipped_for_learning_and_its_other_tasks_are_not(env, clipped):
    assert prepare(make_job({"env": env, "backend": "envpool"})).plan.clips_rewards == clipped
