"""What comes close to Gymnasium's interface is read rightly, or refused by name."""

import importlib
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

import rl_cluster
from rl_cluster import JobError
from rl_cluster.envs.loading import resolve
from rl_cluster.envs.task import check_task
from rl_cluster.job_loading import make_job
from tests.envs.unruly import Guess, Reading

BRIEF = {"stop": {"steps": 200}, "envs_per_worker": 2, "step_cost": "cheap"}


def stepping(change, after=0):
    """A simulator whose steps return `change` of the usual five, once it has taken `after` of them."""

    class Changed(Guess):
        steps = 0

        def step(self, action):
            self.steps += 1
            result = super().step(action)
            return change(*result) if self.steps > after else result

    return Changed


def types_of(value):
    if isinstance(value, dict | tuple):
        return [(key, types_of(part)) for key, part in (value.items() if isinstance(value, dict) else enumerate(value))]
    return type(value), value.dtype, value.shape


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3),
        spaces.Discrete(3, start=-1, dtype=np.int16),
        spaces.Box(0, 1, ()),
        spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)]),
        spaces.Dict([("throttle", spaces.Box(0, 1, (1,), np.float64)), ("gear", spaces.Discrete(4))]),
    ],
    ids=str,
)
def test_actions_have_the_types_and_the_key_order_of_a_sample(train, space):
    given = []

    class Recording(Guess):
        action_space = space

        def step(self, action):
            given.append(types_of(action))
            return 0, 0.0, True, False, {}

    given.append(types_of(rl_cluster.load_policy(train(env=Recording, **BRIEF)).act(0)))
    assert given == [types_of(space.sample())] * len(given)


@pytest.mark.parametrize("wrap", [lambda reward: [reward], lambda reward: np.array([[reward]]), np.float16])
def test_a_reward_of_one_number_counts_in_any_form(train, wrap):
    env = stepping(lambda observation, reward, *rest: [observation, wrap(reward), *rest])
    assert train(env=env, **BRIEF).summary["return_mean"] == train(env=Guess, **BRIEF).summary["return_mean"]


@pytest.mark.parametrize("after", [0, 50])
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda *result: None, r"step should return \(observation, .*not None"),
        (lambda *result: result[:4], "old Gym API"),
        (lambda *_: (0, None, True, False, {}), "reward should be one number, but is None"),
        (lambda *_: (0, [1, 2], True, False, {}), r"reward should be one number, but is \[1, 2\]"),
        (lambda *_: (0, 1, [False], False, {}), r"terminated should be True or False, but is \[False\]"),
        (lambda *_: (0, 1, False, np.zeros(2, bool), {}), "truncated should be True or False"),
        (lambda *_: (0, 1, True, False, "done"), "info that step returns must be a dict"),
    ],
)
def test_a_wrong_step_is_named_whenever_it_comes(train, change, complaint, after):
    with pytest.raises(JobError, match=complaint):
        train(env=stepping(change, after), **BRIEF)


def having(*names):
    return type("Theirs", (), dict.fromkeys(["step", "reset", *names], lambda self, seed=None, options=None: None))


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        (lambda: gymnasium.make_vec("CartPole-v1", 2, "sync"), "SyncVectorEnv is a Gymnasium vector environment"),
        (having("possible_agents"), "PettingZoo"),
        (having("observation_spec", "action_spec"), "dm_env.*shimmy"),
        (having("step_async", "step_wait"), "Stable-Baselines3"),
        (having(), "Theirs has to be a subclass of gymnasium.Env"),
        (lambda: None, "a factory has to return the environment"),
        ("gymnasium.envs:CartPole-v7", "no CartPole-v7; there is .*gymnasium.envs:CartPole-v1"),
        ("gymnasium.envs:Pendulum", "give the version too: gymnasium.envs:Pendulum-v1"),
        ("Breakout-v5", "there is .*ALE/Breakout-v5"),
    ],
)
def test_another_kind_of_object_or_a_wrong_version_is_named(env, complaint):
    with pytest.raises(JobError, match=complaint):
        check_task(make_job({"env": env}))


def test_an_old_atari_id_needs_no_import():
    assert check_task(make_job({"env": "PongNoFrameskip-v4"})).observation_space.shape == (210, 160, 3)


@pytest.mark.parametrize(
    ("members", "complaint"),
    [
        ({"reset": lambda self, seed: (0, {"action_masks": [1, 0]})}, r"info\['action_masks'\] looks like"),
        ({"reset": lambda self, seed: (0, {"legal_actions": [0]})}, r"info\['legal_actions'\] looks like"),
        ({"reset": lambda self, seed: (0, {"mask": [1, 0]})}, r"info\['mask'\] looks like"),
        ({"step": lambda self, action: (0, 0, False, False, {"action_mask": [1, 0]})}, "from reset too"),
        ({"valid_action_mask": lambda self: [1, 0]}, r"Masking\.valid_action_mask looks like"),
        ({"action_masks": property(lambda self: [1, 0])}, "action_masks is no method"),
    ],
)
def test_a_mask_that_would_be_ignored_is_refused(members, complaint):
    with pytest.raises(JobError, match=complaint):
        check_task(make_job({"env": type("Masking", (Guess,), members)}))


class Centred(gymnasium.ObservationWrapper):
    def __init__(self, env, forgets=False):
        super().__init__(env)
        self.forgets, self.running_mean = forgets, 0.0

    def reset(self, **keywords):
        self.running_mean *= not self.forgets
        return super().reset(**keywords)

    def observation(self, observation):
        self.running_mean += 0.1 * (observation - self.running_mean)
        return observation - self.running_mean


@pytest.mark.parametrize("wrapper", [NormalizeObservation, NormalizeReward, Centred])
def test_a_wrapper_whose_statistics_would_be_lost_is_refused(train, wrapper):
    with pytest.raises(JobError, match=f"{wrapper.__name__} keeps statistics.*Remove it"):
        train(env=lambda: RecordEpisodeStatistics(wrapper(gymnasium.make("Pendulum-v1"))), **BRIEF)


def test_wrappers_whose_memory_ends_with_the_episode_are_accepted():
    def factory():
        return RecordEpisodeStatistics(FrameStackObservation(Centred(Reading(), forgets=True), 2))

    assert check_task(make_job({"env": factory})).drifting_wrapper is None


@pytest.mark.parametrize("reading", [(1.7e9, 60, "float64"), (52.52, 2e-6, "float64"), (2**40, 1000, "int64")])
def test_small_changes_of_a_large_number_are_learned_and_exported(train, tmp_path, reading):
    import onnxruntime

    origin, span, dtype = reading
    kwargs = {"origin": origin, "span": span, "dtype": dtype}
    run = train(env="tests.envs.unruly:Reading", env_kwargs=kwargs, stop={"steps": 5000})
    assert rl_cluster.evaluate(run, 200)["mean_return"] > 0.9
    if origin == 1.7e9:
        rl_cluster.export(run, tmp_path / "policy.onnx", greedy=True)
        inputs = {"observation": origin + span * np.array([[0.3], [0.7]])}
        assert onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)[0].tolist() == [0, 1]


class Screen(Guess):
    observation_space = spaces.Box(0, 255, (8, 8), np.uint8)

    def __init__(self, brightness):
        self.brightness = brightness

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((8, 8), np.uint8), {}

    def step(self, action):
        self.time += 1
        return self.brightness * np.eye(8), 0.0, self.time == 10, False, {}


@pytest.mark.parametrize("brightness", [0.5, 300])
def test_pixels_that_uint8_cannot_hold_are_refused(train, brightness):
    with pytest.raises(JobError, match=f"observation holds {brightness}, but its space is uint8"):
        train(env=Screen, env_kwargs={"brightness": brightness}, network={"kind": "cnn"}, **BRIEF)


def test_a_blank_first_frame_does_not_set_the_scale_of_pixels(train):
    run = train(env=Screen, env_kwargs={"brightness": 255}, algorithm="reinforce", **BRIEF)
    normaliser = rl_cluster.load_policy(run, latest=True).network.normaliser
    assert 255 * normaliser.scale["observation"] < 5


@pytest.fixture
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_file_in_a_package_has_its_true_name_and_its_relative_imports(tmp_path, own_imports):
    (tmp_path / "plant_model/cells").mkdir(parents=True)
    files = {"__init__": "", "units": "VOLT = 3", "cells/__init__": ""}
    for name, text in (files | {"cells/pack": "from ..units import VOLT\ndef volts(): return VOLT"}).items():
        (tmp_path / f"plant_model/{name}.py").write_text(text)
    volts = resolve("plant_model/cells/pack.py:volts", str(tmp_path))
    assert volts() == 3 and volts is importlib.import_module("plant_model.cells.pack").volts


def test_files_of_one_name_and_edits_stay_apart_and_hide_none_of_pythons_modules(tmp_path, own_imports):
    def loaded(file, number):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(f"def number(): return {number}")
        return resolve(f"{file}:number", str(tmp_path))

    for number, file in enumerate(["first/namesake.py", "second/namesake.py", "first/namesake.py"]):
        function = loaded(file, number)
        assert (function(), function.__module__) == (number, "namesake")
    assert loaded("first/colorsys.py", 7)() == 7 and hasattr(importlib.import_module("colorsys"), "rgb_to_hsv")
