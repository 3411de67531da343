"""What is wrong with an environment is said once, before training."""

import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

import rl_cluster
from rl_cluster import JobError, RunFailed
from tests.probes import Clock, Cue, Masked

BRIEF = {"stop": {"steps": 200}, "envs_per_worker": 2}
PARTS = spaces.Dict(speed=spaces.Box(-9, 9, (2,)), place=spaces.Box(-9, 9, (3,)))


def weights(run):
    return rl_cluster.load_policy(run).network.weights


def test_float64_and_lists_are_cast(train):
    def trained(convert):
        cues = [{"speed": convert([side, 1]), "place": convert([2, 3, side])} for side in (0, 1)]
        return weights(train(env=Cue, env_kwargs={"observation_space": PARTS, "cues": cues}, **BRIEF))

    exact = trained(np.float32)
    assert np.array_equal(trained(np.float64), exact)
    assert np.array_equal(trained(list), exact)


@pytest.mark.parametrize(
    ("cue", "complaint"),
    [
        ({"speed": [0, 0], "place": [0, 0]}, r"observation\['place'\] has shape \(2,\), but its space says \(3,\)"),
        ({"speed": [0, 0]}, r"observation\['place'\] is missing"),
        ({"speed": ["a", "b"], "place": [0, 0, 0]}, r"observation\['speed'\] should hold numbers"),
    ],
)
def test_a_wrong_observation_is_named_before_anything_is_written(train, tmp_path, cue, complaint):
    with pytest.raises(JobError, match=complaint):
        train(env=Cue, env_kwargs={"observation_space": PARTS, "cues": [cue, cue]})
    assert not list(tmp_path.iterdir())


def test_a_shape_that_goes_wrong_later_is_not_broadcast(train):
    class Shrinks(Clock):
        observation_space = spaces.Box(0, 100, (2,))

        def _show(self):
            return np.zeros(2 if self.time < 10 else 1, np.float32)

    with pytest.raises(JobError, match=r"observation has shape \(1,\), but its space says \(2,\)"):
        train(env=Shrinks, env_kwargs={"length": 20}, **BRIEF)


def test_a_reused_buffer_trains_as_a_copy_does(train):
    reusing, copying = (weights(train(env=Clock, env_kwargs={"reuse": reuse}, **BRIEF)) for reuse in (True, False))
    assert np.array_equal(reusing, copying)


class OldClass:
    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self):
        return np.zeros(2, np.float32)

    def step(self, action):
        return np.zeros(2, np.float32), 0.0, False, {}


class OldMethods(OldClass, gymnasium.Env):
    pass


class OldReset(OldMethods):
    def reset(self, **kwargs):
        return 0.5, 0.5


class OldStep(OldMethods):
    def reset(self, **kwargs):
        return np.zeros(2, np.float32), {}


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("env", [OldClass, OldMethods, OldReset, OldStep])
def test_the_old_gym_api_is_refused_with_the_edit(train, monkeypatch, env, registered):
    monkeypatch.setitem(gymnasium.registry, "Old-v0", EnvSpec("Old-v0", env, max_episode_steps=9))
    with pytest.raises(JobError, match=r"old Gym API.*return \(observation, info\)"):
        train(env="Old-v0" if registered else env)


@pytest.mark.parametrize("step", [0, 10])
@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_an_empty_mask_is_a_named_error(train, source, step):
    with pytest.raises(JobError, match="action_mask is empty"):
        train(env=Masked, env_kwargs={"source": source, "empty_at": step}, **BRIEF)


def test_a_mask_of_the_wrong_size_is_refused(train):
    class Fewer(Masked):
        action_space = spaces.Discrete(5)

    with pytest.raises(JobError, match=r"action_mask has 100 entries, but Discrete\(5\) needs 5"):
        train(env=Fewer)


def test_a_users_error_shows_their_traceback_alone(train):
    class Broken(Clock):
        def step(self, action):
            return {}["gearbox"]

    with pytest.raises(RunFailed, match=r"(?s)test_task\.py.*KeyError: 'gearbox'") as caught:
        train(env=Broken)
    assert "rl_cluster/envs" not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "module", "extra"),
    [
        ({"env": "ALE/Pong-v5"}, "ale_py", "atari"),
        ({"env": "MiniGrid-Empty-5x5-v0"}, "minigrid", "minigrid"),
        ({"env": "CartPole-v1", "backend": "envpool"}, "envpool", "envpool"),
        ({"env": "LunarLander-v3"}, "gymnasium.envs.box2d.lunar_lander", "box2d"),
        ({"env": "Hopper-v5"}, "gymnasium.envs.mujoco.hopper_v5", "mujoco"),
    ],
)
def test_a_missing_extra_gives_the_install_command(train, monkeypatch, settings, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(JobError, match=rf"pip install '\.\[{extra}\]'"):
        train(**settings)
