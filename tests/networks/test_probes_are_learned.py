"""On the default settings. A probe raises if it is ever given an action outside its space or mask."""

import numpy as np
import pytest
from gymnasium import spaces

import rl_cluster
from rl_cluster import JobError
from tests.probes import Cue, Masked, Recall, Target, small_trunk

SIMPLE = {
    "float Box": spaces.Box(-2, 3, (2,)),
    "scalar Box": spaces.Box(300, 500, (), np.float64),
    "small integer Box": spaces.Box(-2, 2, (2,), np.int8),
    "wide integer Box": spaces.Box(0, 1000, (1,), np.int64),
    "Discrete": spaces.Discrete(3, start=-1),
    "MultiDiscrete": spaces.MultiDiscrete([[2, 3], [4, 5]]),
    "MultiBinary": spaces.MultiBinary([2, 3]),
}
NESTED = spaces.Dict(
    z=spaces.Tuple([SIMPLE["Discrete"], spaces.Dict(push=SIMPLE["float Box"])]), a=spaces.MultiBinary(2)
)
SPACES = SIMPLE | {"nested": NESTED}


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def learned(train, env, target, steps=60_000, greedy=None, **settings):
    """Trains until sampled actions reach the target, and then checks the greedy policy."""
    run = train(env=env, stop={"return": target, "steps": steps}, **settings)
    assert run.summary["stop_reason"] == "return", run.summary["return_mean"]
    again = {key: settings[key] for key in ("env_kwargs", "network") if key in settings}
    assert rl_cluster.evaluate(run, 30, env=env, **again)["mean_return"] >= (target if greedy is None else greedy)
    return run


@pytest.mark.parametrize("name", SPACES)
def test_each_space_as_observation_and_action(train, name):
    # A policy that is blind to the cue earns under 0.8.
    env_kwargs = {"observation_space": SPACES[name], "action_space": SPACES[name]}
    learned(train, Cue, 0.88, greedy=0.84, env_kwargs=env_kwargs)


@pytest.mark.parametrize(
    ("low", "high", "target", "within"),
    [(300, 500, 450, 8), (-np.inf, np.inf, 2, 0.2), (5, np.inf, 7, 0.2), (-np.inf, -5, -7, 0.2), (4, 4, 4, 0)],
)
def test_a_number_within_any_bounds(train, low, high, target, within):
    env_kwargs = {"low": low, "high": high, "target": target}
    run = train(env=Target, env_kwargs=env_kwargs, stop={"steps": 200_000 if low == 300 else 20_000})
    assert abs(rl_cluster.load_policy(run).act(0)[0] - target) <= within
    assert rl_cluster.evaluate(run, 1, env=Target)["mean_return"] >= -within


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((64, 64, 3), "hwc"),
        ((3, 64, 64), "chw"),
        ((4, 84, 84), "chw"),
        ((84, 84), "hw"),
        ((7, 7, 3), "hwc"),
        ((2, 9, 9, 3), "shwc"),
    ],
)
def test_an_image_in_any_layout(train, shape, layout):
    cues = [np.zeros(shape, np.uint8), np.full(shape, 200, np.uint8)]
    settings = {"env_kwargs": {"observation_space": pixels(*shape), "cues": cues}, "envs_per_worker": 2}
    run = learned(train, Cue, 0.8, steps=4000, **settings)
    assert f"observation as {layout} image" in run.summary["network"]
    assert rl_cluster.load_policy(run).network.architecture.images == {"observation": layout}


def test_the_layout_can_be_set(train):
    settings = {"env": Cue, "env_kwargs": {"observation_space": spaces.Box(0, 1, (9, 6, 6))}, "stop": {"steps": 1}}
    assert "image" not in train(**settings).summary["network"]
    assert "chw image" in train(**settings, network={"image_layout": "chw"}).summary["network"]
    with pytest.raises(JobError, match="need an image"):
        train(env=Cue, network={"kind": "cnn"})


@pytest.mark.parametrize("informative", ["camera", "dial"])
def test_either_part_of_an_image_joined_with_a_vector(train, informative):
    space = spaces.Dict(camera=pixels(7, 7, 3), dial=spaces.Box(0, 1, (2,)))
    space.seed(0)
    cue = space.sample()
    cues = [cue, cue | {informative: space.sample()[informative]}]
    learned(train, Cue, 0.95, env_kwargs={"observation_space": space, "cues": cues})


@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_a_mask_is_found_wherever_it_is(train, source):
    run = learned(train, Masked, 3.3, env_kwargs={"source": source})
    assert f"action_mask from {source}" in run.summary["network"]


def test_a_mask_that_is_the_whole_observation(train):
    class MaskAlone(Masked):
        def __init__(self):
            super().__init__("observation")
            self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(100))

    learned(train, MaskAlone, 3.3)


def test_a_users_trunk(train):
    network = {"trunk": small_trunk, "trunk_kwargs": {"width": 8}}
    run = learned(train, Cue, 0.95, env_kwargs={"observation_space": spaces.Box(0, 1, (2, 2))}, network=network)
    with pytest.raises(JobError, match="trunk was a Python object"):
        rl_cluster.load_policy(run)
    assert rl_cluster.load_policy(run, trunk=small_trunk).network.towers[0].trunk.width == 8


def test_memory_takes_an_lstm(train):
    run = learned(train, Recall, 0.95, network={"kind": "lstm"})
    forgetful = train(env=Recall, stop={"steps": 2 * run.summary["steps"]})
    assert rl_cluster.evaluate(forgetful, 200, env=Recall)["mean_return"] < 0.65

    policy, env = rl_cluster.load_policy(run), Recall()
    for seed in range(10):
        policy.reset()
        observation, over = env.reset(seed=seed)[0], False
        while not over:
            observation, reward, over, _, _ = env.step(policy.act(observation))
        assert reward == 1
