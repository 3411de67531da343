"""What is wrong with an environment is said once, before training."""

import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

import rl_cluster
from rl_cluster import JobError, RunFailed
from rl_cluster.envs.env_batch import info_numbers
from rl_cluster.errors import Terminated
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


@pytest.mark.parametrize("wrap", [lambda part: part, lambda part: (part,)], ids=["alone", "in a Tuple"])
def test_a_flat_mask_is_refused_where_its_order_is_in_doubt(train, wrap):
    def trained(mask, **parts):
        space = wrap(spaces.Dict(**parts))
        env = Cue(action_space=spaces.Tuple(space) if isinstance(space, tuple) else space)
        env.action_masks = lambda: wrap(mask)
        return train(env=lambda: env, **BRIEF)

    two = spaces.Discrete(2)
    with pytest.raises(JobError, match=r"declares \['move', 'attack'\]. Nest the mask"):
        trained([1, 0, 0, 1], move=two, attack=two)
    trained([1, 0, 0, 1], push=spaces.Box(0, 1), attack=two, move=two)
    policy = rl_cluster.load_policy(trained({"move": [1, 0], "attack": [0, 1]}, move=two, attack=two))
    actions = policy.act([0], wrap({"move": np.array([[1, 0]]), "attack": np.array([[0, 1]])}))
    assert actions == wrap({"move": 0, "attack": 1})


def test_an_exit_in_an_environment_is_a_failure_but_sigterm_is_not(train, tmp_path):
    class Leaves(Clock):
        way_out = SystemExit

        def step(self, action):
            if self.time == 10:
                raise self.way_out
            return super().step(action)

    with pytest.raises(RunFailed, match="SystemExit"):
        train(env=Leaves, env_kwargs={"length": 20})
    assert rl_cluster.Run(tmp_path / "run0").summary["status"] == "failed"
    Leaves.way_out = Terminated
    with pytest.raises(Terminated):
        train(env=Leaves, env_kwargs={"length": 20})


def test_info_is_a_dict_whose_numbers_may_be_arrays_of_one(train):
    class Silent(Clock):
        def step(self, action):
            return *super().step(action)[:4], None

    with pytest.raises(JobError, match="info that step returns must be a dict"):
        train(env=Silent)
    info = {"a": np.array(True), "b": np.array([0.5]), "c": np.zeros(2), "d": np.array(["text"])}
    assert info_numbers(info) == {"a": 1, "b": 0.5}
