"""What comes out of a replay buffer is what happened."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rl_cluster.envs.observations import VECTOR
from rl_cluster.networks.architecture import Architecture
from rl_cluster.replay.buffer import ReplayBuffer
from rl_cluster.replay.ring import Ring, joined
from rl_cluster.replay.trajectory import Trajectory
from tests.methods.probes import server_after
from tests.replay.simulators import Numbered

FILLING = {"algorithm": "sac", "warm_up_steps": 10**6}


def sample(buffer, steps=1, gamma=1.0, size=3000):
    return next(buffer.batches(1, size, steps, gamma, np.random.default_rng(0)))


@given(st.integers(1, 9), st.lists(st.tuples(st.integers(0, 12), st.booleans()), min_size=1, max_size=12))
def test_a_ring_restored_from_its_new_rows_holds_the_same(capacity, additions):
    ring, parts, count = Ring(capacity, (), int), [], 0
    for size, is_saved in [*additions, (1, True)]:
        ring.append(np.arange(count, count := count + size))
        if is_saved:
            parts.append({"ring": ring.since(parts[-1]["ring"].end if parts else 0)})
    for pieces in (parts, [joined(parts)]):
        restored = Ring(capacity, (), int)
        for piece in pieces:
            restored.restore(piece["ring"])
        assert restored.since(0).values.tolist() == list(range(count))[-capacity:]


@pytest.mark.parametrize("settings", [{}, {"interleave": 5}, {"rollout_steps": 1}, {"replay_bytes": 5000}], ids=str)
@pytest.mark.parametrize("steps", [1, 3])
def test_a_transition_stays_within_its_episode_and_ends_as_that_did(settings, steps):
    batch = sample(server_after(20, env=Numbered, **FILLING | settings).learner.buffer, steps, 0.5)
    (name, length, time, _), (next_name, _, next_time, last_action) = (
        features[VECTOR].T for features in (batch.features, batch.next_features)
    )
    # Rewards double as the discount halves, so each step adds as much as the first.
    taken, terminated = batch.returns / 2**time, batch.discounts == 0
    np.testing.assert_array_equal(name, next_name)
    np.testing.assert_array_equal(terminated, (time + taken == length) & (length % 2 == 1))
    np.testing.assert_array_equal(next_time[~terminated], (time + taken)[~terminated])
    np.testing.assert_array_equal(batch.discounts[~terminated], 0.5 ** taken[~terminated])
    # Only the newest steps of an episode that goes on look less far ahead.
    assert np.mean(taken == np.minimum(steps, length - time)) > 0.85
    single = (taken == 1) & ~terminated
    np.testing.assert_array_equal(batch.actions[single, 0], last_action[single])


def test_a_vector_environments_step_for_a_reset_is_no_transition():
    server = server_after(30, env="CartPole-v1", backend="native", **FILLING)
    buffer, counts = server.learner.buffer, server.progress.counts
    batch = sample(buffer)
    seen, following = (features[VECTOR][batch.discounts > 0] for features in (batch.features, batch.next_features))
    np.testing.assert_allclose(following[:, 0], seen[:, 0] + 0.02 * seen[:, 1], atol=1e-6)
    assert (batch.returns == 1).all() and counts["episodes"] > 20
    assert counts["steps"] + counts["episodes"] <= len(buffer) <= counts["steps"] + counts["episodes"] + 8


def image_buffer(shape, layout, most_bytes):
    space = spaces.Box(0, 255, shape, np.uint8)
    architecture = Architecture(
        space, spaces.Discrete(2), None, {"observation": layout}, [], "relu", True, True, False, 0, None, {}
    )
    return ReplayBuffer(architecture, most_bytes)


STACKINGS = {
    "frames first": ("chw", 4, lambda frames: np.stack(frames)[..., 0]),
    "frames last": ("hwc", 4, lambda frames: np.stack(frames, -1)[:, :, 0]),
    "colour frames": ("shwc", 3, np.stack),
    "colour frames along the channels": ("hwc", 2, lambda frames: np.concatenate(frames, -1)),
    "one colour frame": ("hwc", 1, lambda frames: frames[0]),
    "one grey frame": ("hw", 1, lambda frames: frames[0][..., 0]),
}


@pytest.mark.parametrize("most_bytes", [10**6, 30_000])
@pytest.mark.parametrize("stacking", STACKINGS)
def test_each_frame_is_stored_once_and_comes_back_in_its_place(stacking, most_bytes):
    layout, depth, stacked = STACKINGS[stacking]
    films = np.random.default_rng(0).integers(256, size=(2, 300 + depth, 6, 5, 3), dtype=np.uint8)
    images = np.array([[stacked(list(film[t : t + depth])) for t in range(301)] for film in films])
    buffer = image_buffer(images.shape[2:], layout, most_bytes)
    for first in range(0, 300, 5):
        for episode in range(2):
            features = {VECTOR: np.zeros((6, 0)), "observation": images[episode, first : first + 6]}
            times = first + np.arange(5.0)
            buffer.add(Trajectory(features, np.full((5, 1), episode), times, False, False, episode, first))
    batch = sample(buffer)
    episodes, times = batch.actions[:, 0].astype(int), batch.returns.astype(int)
    np.testing.assert_array_equal(batch.features["observation"], images[episodes, times], strict=True)
    np.testing.assert_array_equal(batch.next_features["observation"], images[episodes, times + 1])
    assert sum(ring.since(0).values.nbytes for ring in buffer.rings.values()) <= most_bytes
    if most_bytes == 10**6:
        assert buffer.rings["frames of observation"].since(0).values.size == images[0, 0].size // depth * 2 * (
            300 + depth
        )
    else:
        assert times.min() > 0 and times.max() == 299
        assert len(buffer) == pytest.approx(len(set(zip(episodes, times, strict=True))), abs=12)
