import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rl_cluster import JobError
from rl_cluster.envs.actions import ActionCodec, flat_mask
from rl_cluster.envs.observations import VECTOR, ObservationCodec
from rl_cluster.envs.spaces import describe, leaves_of, rebuild
from tests.probes import parts

shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
float_bounds = st.sampled_from([(300, 500), (-np.inf, np.inf), (0, np.inf), (-np.inf, -2), (0.25, 0.25), (-1, 1)])
simple_spaces = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 6), start=st.integers(-3, 3)),
    st.builds(
        lambda n, start: spaces.MultiDiscrete([[n, 3], [4, 2]], start=[[start, 0], [1, 2]]), *[st.integers(1, 4)] * 2
    ),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 4, [2, 3]])),
    st.builds(lambda b, s, t: spaces.Box(*b, s, t), float_bounds, shapes, st.sampled_from([np.float32, np.float64])),
    st.builds(spaces.Box, st.just(0), st.sampled_from([1, 5, 255]), shapes, st.sampled_from([np.uint8, np.int64])),
)
any_space = st.recursive(
    simple_spaces,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zab"), inner, min_size=1).map(lambda found: spaces.Dict([*found.items()]))
    ),
    max_leaves=5,
)


def encoded(space, observations):
    codec = ObservationCodec(space, {}, None)
    buffers = codec.buffers(len(observations))
    for row, observation in enumerate(observations):
        codec.write(buffers, row, observation)
    return codec.encode(buffers)[VECTOR]


@given(any_space)
def test_a_space_survives_json(space):
    assert rebuild(json.loads(json.dumps(describe(space), allow_nan=False))) == space


@given(any_space, st.sampled_from([0.1, 1, 1e6]))
def test_whatever_the_network_gives_is_an_action_of_the_space(space, spread):
    codec, rng = ActionCodec(space), np.random.default_rng(0)
    choices = rng.integers(codec.exists.sum(1), size=(5, codec.groups))
    rows = np.hstack([choices, spread * rng.standard_normal((5, codec.numbers))]).astype(np.float32)
    for action in codec.each(rows):
        assert space.contains(action)
        assert all(np.isfinite(value).all() for _, value in parts(space, action))


@given(any_space)
def test_observations_differ_as_inputs_exactly_when_they_differ(space):
    space.seed(0)
    observations = [space.sample() for _ in range(4)]
    flat = [np.concatenate([value.ravel() for _, value in parts(space, seen)]) for seen in observations]
    vectors = encoded(space, observations)
    for other in range(1, 4):
        assert np.array_equal(vectors[0], vectors[other]) == np.array_equal(flat[0], flat[other])


def test_the_order_of_keys_does_not_matter():
    items = [("z", spaces.Discrete(3, start=-1)), ("a", spaces.Box(0, 9, (2,))), ("m", spaces.Discrete(2))]
    seen = {"m": 1, "z": -1, "a": [7, 8]}
    for space in (spaces.Dict(items), spaces.Dict(items[::-1])):
        assert encoded(space, [seen]).tolist() == [[7, 8, 0, 1, 1, 0, 0]]
        action = ActionCodec(space).each(np.array([[1, 0, -1, 1]], np.float32))[0]
        assert (action["m"], action["z"], action["a"].tolist()) == (1, -1, [0, 9])


def test_a_mask_may_be_nested_as_the_action_is():
    assert flat_mask({"z": (np.array([1, 0]), [0, 0, 1]), "push": None, "a": [0, 1]}).tolist() == [0, 1, 1, 0, 0, 0, 1]


def deep(levels):
    return spaces.Tuple([deep(levels - 1)]) if levels else spaces.Discrete(2)


@pytest.mark.parametrize(
    ("space", "complaint"),
    [
        (spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), spaces.Text(5)])), r"observation\['a'\]\[1\] is a Text"),
        (spaces.Sequence(spaces.Discrete(2)), "observation is a Sequence"),
        (spaces.Dict({(1, 2): spaces.Discrete(2)}), r"has the key \(1, 2\)"),
        (spaces.Dict(), "is empty"),
        (deep(17), "deeper than 16"),
        (spaces.Tuple([spaces.Discrete(2)] * 1025), "the limit is 1024"),
    ],
)
def test_an_unsupported_space_is_refused_by_its_path(space, complaint):
    with pytest.raises(JobError, match=complaint):
        leaves_of(space, "observation")


def test_a_space_too_large_for_a_network_is_refused():
    with pytest.raises(JobError, match="network inputs; the limit"):
        ObservationCodec(spaces.Discrete(10**9), {}, None)
    with pytest.raises(JobError, match="network outputs; the limit"):
        ActionCodec(spaces.Discrete(10**9))


@pytest.mark.parametrize("value", [3, -1, 0.5])
def test_a_value_outside_a_discrete_observation_is_named(value):
    with pytest.raises(JobError, match=rf"observation\['room'\] holds {value}"):
        encoded(spaces.Dict(room=spaces.Discrete(3)), [{"room": value}])
