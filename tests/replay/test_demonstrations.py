import gymnasium
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

import rl_cluster
from rl_cluster.envs.observations import VECTOR
from rl_cluster.errors import JobError
from rl_cluster.replay.demonstrations import read_demonstrations
from rl_cluster.runs.checkpoints import load_checkpoint
from tests.methods.probes import Match, prepared, server_after
from tests.replay.simulators import Numbered


def logged(env, rule, steps):
    """A row for each step, as a user's loop writes them."""
    rows, (seen, info) = [], env.reset(seed=0)
    for _ in range(steps):
        action = rule(env.unwrapped, seen)
        following, *outcome, next_info = env.step(action)
        rows.append((seen, action, *outcome, info.get("action_mask")))
        seen, info = env.reset() if any(outcome[1:]) else (following, next_info)
    names = ("observations", "actions", "rewards", "terminated", "truncated", "action_mask")
    return {
        name: np.array(column)
        for name, column in zip(names, zip(*rows, strict=True), strict=True)
        if column[0] is not None
    }


def saved(tmp_path, fields):
    np.savez(path := tmp_path / "expert.npz", **fields)
    return path


def balancing(steps=1500):
    return logged(gymnasium.make("CartPole-v1"), lambda _, seen: int(seen @ [0.1, 0.3, 3, 1] > 0), steps)


def score(run):
    return rl_cluster.evaluate(run, 5, latest=True, greedy=True)["mean_return"]


@pytest.mark.parametrize("algorithm", ["a3c-ppo", "a3c", "hill-climbing"])
def test_an_on_policy_method_starts_from_a_clone(train, tmp_path, algorithm):
    job = {"env": "CartPole-v1", "algorithm": algorithm, "demonstrations": saved(tmp_path, balancing())}
    assert score(train(**job, stop={"steps": 1}, evaluation={"seconds": 0})) > 400


def test_the_parts_of_nested_spaces_are_arrays_of_their_own_and_actions_are_in_the_users_units(train, tmp_path):
    cues = np.arange(400) // 3 % 2
    fields = {"observations.cue": 3 + cues, "observations/level": cues / 2, "actions": 12.0 + 6 * cues}
    fields |= {"rewards": np.ones(400), "terminated": np.arange(400) % 4 == 3, "truncated": np.zeros(400)}
    job = {"env": Match, "env_kwargs": {"sees": "dict", "does": "box"}, "demonstrations": saved(tmp_path, fields)}
    policy = rl_cluster.load_policy(train(**job, algorithm="a3c", stop={"steps": 1}), latest=True)
    actions = policy.act([{"cue": 3 + cue, "level": np.float32([cue / 2])} for cue in (0, 1)], greedy=True)
    np.testing.assert_allclose(actions, [[12], [18]], atol=0.5)


@pytest.mark.parametrize("method", [{"algorithm": "sac"}, {"algorithm": "q-learning", "replay_bytes": 1e6}], ids=str)
def test_they_fill_a_buffer_and_are_not_read_again(train, tmp_path, method):
    path = saved(tmp_path, fields := logged(Numbered(), lambda env, _: 2, 600))
    job = {"env": Numbered, "demonstrations": path, "warm_up_steps": 10**6} | method
    buffer = server_after(0, **job).learner.buffer
    batch = next(buffer.batches(1, 4000, 1, 1.0, np.random.default_rng(0)))
    (name, length, time, _), following = batch.features[VECTOR].T, batch.next_features[VECTOR]
    np.testing.assert_array_equal(batch.returns, 2**time)
    np.testing.assert_array_equal(batch.discounts == 0, time + 1 == length)
    np.testing.assert_array_equal(
        following[batch.discounts > 0, :3], np.c_[name, length, time + 1][batch.discounts > 0]
    )
    run = train(**job, stop={"steps": 64}, evaluation={"seconds": 0})
    path.unlink()
    rl_cluster.resume(run, env=Numbered, stop={"steps": 128}, progress=False)
    assert run.metrics[-1]["replay_steps"] > len(fields["rewards"]) + 128
    assert load_checkpoint(run.path).snapshot.rule["demonstrated_rows"] == len(buffer)


def test_columns_as_users_save_them_give_the_same_as_clean_ones(tmp_path):
    clean, architecture = balancing(50), prepared(env="CartPole-v1").plan.architecture
    typed = {name: values.reshape(50, -1).astype(float) for name, values in clean.items()} | {"notes": np.arange(3)}
    first, second = (read_demonstrations(str(saved(tmp_path, each)), architecture, False) for each in (clean, typed))
    np.testing.assert_equal(first, second)


def changed(name, place, value):
    def change(fields):
        fields[name] = fields[name].astype(float)
        fields[name][place] = value

    return change


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (changed("observations", (7, 2), 9), r"row 7 of observations holds 9 at \[2\], which is outside Box"),
        (changed("observations", (3, 1), np.nan), r"row 3 of observations holds nan at \[1\]"),
        (changed("actions", 11, 2), r"row 11 of actions holds 2, which is outside Discrete\(2\)"),
        (changed("actions", 12, 0.5), "row 12 of actions holds 0.5, which is no whole number"),
        (changed("rewards", 0, np.inf), "row 0 of rewards holds inf"),
        (changed("truncated", 5, 2), "row 5 of truncated holds 2, which is neither true nor false"),
        (changed("truncated", slice(None), 1), "no step whose outcome it shows"),
        (lambda fields: fields.pop("terminated"), "no array called terminated, only: observations, actions"),
        (lambda fields: fields.update(actions=fields["actions"][1:]), "actions has 49 rows, and rewards has 50"),
        (lambda fields: fields.update(observations=np.zeros((50, 3))), r"the shape \(3,\), and should have \(4,\)"),
        (lambda fields: fields.update(actions=np.array(["left"] * 50)), "actions should hold numbers"),
        (lambda fields: fields.update(observations=np.array([{}] * 50)), "observations holds Python objects"),
    ],
)
def test_data_that_does_not_fit_is_refused_by_field_and_row(tmp_path, change, reason):
    change(fields := balancing(50))
    with pytest.raises(JobError, match=f"demonstrations: .*expert.npz: .*{reason}"):
        prepared(env="CartPole-v1", demonstrations=saved(tmp_path, fields))


def test_other_files_and_senseless_jobs_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    whole = saved(tmp_path, balancing(300))
    (tmp_path / "half.npz").write_bytes(whole.read_bytes()[:2000])
    for settings, reason in [
        ({"demonstrations": tmp_path / "none.npz"}, "cannot read it: No such file"),
        ({"demonstrations": tmp_path / "half.npz"}, "not a whole .npz file"),
        ({"demonstrations": "mine/none-v0"}, "minari download mine/none-v0"),
        ({"demonstrations": tmp_path}, "demonstrations: "),
        ({"algorithm": "q-learning"}, "set replay_bytes"),
        ({"network": {"kind": "lstm"}}, "cannot start network.kind: lstm"),
        ({"algorithm": "sac", "replay_bytes": 5000}, "they alone need replay_bytes=12300"),
    ]:
        with pytest.raises(JobError, match=reason):
            prepared(**{"env": "CartPole-v1", "demonstrations": whole} | settings)


def test_a_buffer_needs_their_masks_and_a_forbidden_action_is_refused(tmp_path):
    job = {"env": Match, "env_kwargs": {"masked": True}, "algorithm": "sac"}
    fields = logged(Match(masked=True), lambda env, _: env.cue - 1, 40)
    assert prepared(**job, demonstrations=saved(tmp_path, fields)).snapshot.rows["action_mask"].values.mean() < 1
    fields["actions"][8] = -1 - fields["actions"][8]
    with pytest.raises(JobError, match="row 8 of actions holds an action that its action_mask forbids"):
        prepared(**job, demonstrations=saved(tmp_path, fields))
    del fields["action_mask"]
    with pytest.raises(JobError, match="no array called action_mask"):
        prepared(**job, demonstrations=saved(tmp_path, fields))


@pytest.mark.filterwarnings("ignore:.*is set to None")
def test_a_minari_data_set_is_read_by_its_id_or_its_folder_with_each_last_observation(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    fields, cut = balancing(31), np.arange(30) == 29
    steps = {name: fields[name][:30] for name in ("actions", "rewards")}
    episode = EpisodeBuffer(observations=fields["observations"], terminations=cut & False, truncations=cut, **steps)
    minari.create_dataset_from_buffers("mine/balancing-v0", [episode, episode], "CartPole-v1")
    architecture = prepared(env="CartPole-v1").plan.architecture
    for source in ("mine/balancing-v0", str(tmp_path / "mine" / "balancing-v0")):
        _, second = read_demonstrations(source, architecture, False)
        np.testing.assert_array_equal(second.features[VECTOR], fields["observations"])
        assert (len(second.rewards), second.terminated) == (30, False)
    with pytest.raises(JobError, match="in episode 0, each row of observations has the shape"):
        prepared(env="MountainCar-v0", demonstrations="mine/balancing-v0")
