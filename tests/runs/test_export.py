"""The file is used here as a stranger would use it: by names, with ONNX Runtime alone."""

import dataclasses
import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from scipy.stats import chi2_contingency, ks_2samp
from torch import compiler, nn
from typer.testing import CliRunner

import rl_cluster
from rl_cluster import JobError, RunFailed
from rl_cluster.cli.main import app
from rl_cluster.runs.checkpoints import load_checkpoint, save_checkpoint
from tests.probes import Cue, Masked, Recall

SAMPLES = 20_000
OBSERVATION = spaces.Dict(
    z=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(900, 1100, (2,), np.float64)]),
    grid=spaces.MultiDiscrete([[2, 3], [4, 5]]),
    lamps=spaces.MultiBinary([2, 3]),
    camera=spaces.Box(0, 255, (3, 7, 7), np.uint8),
)
ACTION = spaces.Dict(
    z=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(300, 500, (), np.float32)]),
    grid=spaces.MultiDiscrete([[2, 3], [4, 5]]),
    lamps=spaces.MultiBinary([2, 3]),
    free=spaces.Box(np.float32([-np.inf, 0, 4]), np.float32([np.inf, np.inf, 4])),
)


def by_name(root, value):
    if not isinstance(value, dict | tuple):
        return {root: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: part for key, item in items for name, part in by_name(f"{root}.{key}", item).items()}


def runner(file):
    session = onnxruntime.InferenceSession(file)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def make_best(run, actions, spread=0.0):
    """Stores the last weights, with noise that makes the policy uneven, as a best that scored with those actions."""
    last = load_checkpoint(run.path)
    weights = last.snapshot.weights + np.random.default_rng(0).normal(0, spread, len(last.snapshot.weights))
    record = last.snapshot.record | {"best_by": "evaluation", "actions": actions}
    snapshot = dataclasses.replace(last.snapshot, weights=weights.astype(np.float32), record=record)
    save_checkpoint(run.path, "best", last.architecture, snapshot)


def assert_same_frequencies(ours, theirs):
    """Of whole rows, so that parts which are wrongly tied to each other show too."""
    kinds = np.unique(np.concatenate([ours, theirs]), axis=0, return_inverse=True)[1].reshape(2, -1)
    counts = np.array([np.bincount(each, minlength=kinds.max() + 1) for each in kinds])
    assert counts.shape[1] > 1 and chi2_contingency(counts).pvalue > 1e-4


def test_every_space_and_the_recurrent_state(train, tmp_path):
    env_kwargs = {"observation_space": OBSERVATION, "action_space": ACTION}
    run = train(env=Cue, env_kwargs=env_kwargs, network={"kind": "lstm", "shared": False}, stop={"steps": 1000})
    make_best(run, "sampled")
    rl_cluster.export(run, tmp_path / "policy.onnx", greedy=True)
    exported, policy = runner(tmp_path / "policy.onnx"), rl_cluster.load_policy(run)
    for count in (1, 7):
        policy.reset()
        observations, state = batch_space(OBSERVATION, count), np.zeros((count, 128), np.float32)
        observations.seed(0)
        for _ in range(3):
            batch = observations.sample()
            got = exported(by_name("observation", batch) | {"state": state})
            state, wanted = got.pop("next_state"), by_name("action", policy.act(batch, greedy=True))
            assert got.keys() == wanted.keys()
            for name, action in wanted.items():
                np.testing.assert_allclose(got[name], action, rtol=1e-6, atol=1e-5, strict=True)


def test_a_policy_that_scored_best_by_sampling_samples_every_space_as_it_does(train, tmp_path):
    action_space = spaces.Dict(ACTION.spaces | {"whole": spaces.Box(0, 40, (1,), np.int64)})
    network = {"kind": "lstm", "lstm_size": 8, "hidden": [8], "shared": False}
    run = train(env=Cue, env_kwargs={"action_space": action_space}, network=network, stop={"steps": 1})
    make_best(run, "sampled", spread=0.4)
    ports = rl_cluster.export(run, file := tmp_path / "policy.onnx")
    assert [line.split()[0] for line in ports["inputs"]] == ["observation", "state"]
    onnx.checker.check_model(file, full_check=True)
    assert onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map["actions"] == "sampled"

    onnxruntime.set_seed(0)
    exported, policy = runner(file), rl_cluster.load_policy(run, seed=0)
    batch, state = np.zeros(SAMPLES, np.int64), np.zeros((SAMPLES, 16), np.float32)
    for _ in range(2):
        got, wanted = exported({"observation": batch, "state": state}), by_name("action", policy.act(batch))
        assert list(got) == [line.split()[0] for line in ports["outputs"]]
        state = got.pop("next_state")
        assert got.keys() == wanted.keys()
        for name in wanted:
            for ours, theirs in zip(*(each[name].reshape(SAMPLES, -1).T for each in (got, wanted)), strict=True):
                assert ours.dtype == theirs.dtype and ks_2samp(ours, theirs, method="asymp").pvalue > 1e-4
        middle = np.median(wanted["action.free"][:, 0])
        assert_same_frequencies(
            *(
                np.c_[each["action.z.0"], each["action.grid"][:, 0], each["action.free"][:, 0] > middle]
                for each in (got, wanted)
            )
        )
    one = {"observation": batch[:1], "state": state[:1]}
    assert len({exported(one)["action.free"][0, 0] for _ in range(5)}) == 5


@pytest.mark.parametrize(
    "method",
    [
        {"algorithm": "a3c"},
        {"algorithm": "q-learning", "epsilon": 0.3, "exploration_steps": 1},
        {"algorithm": "q-learning", "exploration": "softmax", "temperature": 2},
    ],
)
def test_sampled_choices_are_legal_and_as_frequent_as_the_policys_own(train, tmp_path, method):
    run = train(env=Masked, env_kwargs={"source": "info"}, stop={"steps": 100}, **method)
    make_best(run, "greedy", spread=0.2)
    rl_cluster.export(run, tmp_path / "policy.onnx", greedy=False)
    onnxruntime.set_seed(0)
    batch, masks = np.zeros(SAMPLES, np.int64), np.tile(np.arange(100) % 20 == 7, (SAMPLES, 1))
    got = runner(tmp_path / "policy.onnx")({"observation": batch, "action_mask": masks})["action"]
    assert set(got) == {7, 27, 47, 67, 87}
    assert_same_frequencies(got, rl_cluster.load_policy(run, seed=0).act(batch, masks, greedy=False))


@pytest.mark.parametrize(("source", "name"), [("observation", "observation.action_mask"), ("info", "action_mask")])
def test_the_mask_is_inside(train, tmp_path, source, name):
    run = train(env=Masked, env_kwargs={"source": source}, stop={"steps": 1000})
    rl_cluster.export(run, tmp_path / "policy.onnx")
    seen = {"observation.seen" if source == "observation" else "observation": np.zeros(100, np.int64)}
    masks = np.eye(100, dtype=np.int8 if source == "observation" else bool)
    assert runner(tmp_path / "policy.onnx")(seen | {name: masks})["action"].tolist() == list(range(100))


def test_the_command_writes_one_file_that_describes_itself_and_names_no_path(train, tmp_path):
    run, file = train(env="Pendulum-v1", stop={"steps": 2000}), tmp_path / "out" / "policy.onnx"
    make_best(run, "greedy")
    file.parent.mkdir()
    result = CliRunner().invoke(app, ["export", str(run.path), "--onnx", str(file)])
    assert "observation tensor(float) ['batch', 3]" in result.stdout
    assert list(file.parent.iterdir()) == [file]
    assert b".py" not in file.read_bytes()
    notes = onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map
    assert json.loads(notes["action_space"])["high"] == ["2.0"] and notes["actions"] == "greedy"
    batch = np.random.default_rng(0).uniform(-1, 1, (7, 3)).astype(np.float32)
    assert np.allclose(
        runner(file)({"observation": batch})["action"], rl_cluster.load_policy(run).act(batch), atol=1e-5
    )


def test_a_file_that_would_act_otherwise_is_not_written(train, tmp_path):
    class TwoFaced(nn.Module):
        def __init__(self, observation_space):
            super().__init__()

        def forward(self, batch):
            return -batch if compiler.is_exporting() else batch

    run, file = train(env=Recall, network={"trunk": TwoFaced}, stop={"steps": 1000}), tmp_path / "policy.onnx"
    file.write_text("earlier")
    with pytest.raises(RunFailed, match="from the trained policy's; nothing was written"):
        rl_cluster.export(run, file, trunk=TwoFaced)
    assert file.read_text() == "earlier"


def test_refusals(train, tmp_path, monkeypatch):
    run = train(env=Cue, stop={"steps": 1})
    with pytest.raises(JobError, match="not a run folder"):
        rl_cluster.export(tmp_path, tmp_path / "policy.onnx")
    with pytest.raises(JobError, match="in a folder that exists"):
        rl_cluster.export(run, tmp_path / "absent" / "policy.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(JobError, match=r"pip install '\.\[onnx\]'"):
        rl_cluster.export(run, tmp_path / "policy.onnx")
