"""Runs and sweeps that release 0.1.0 wrote. They must open, whole, in every later release."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import rl_cluster

STORED = Path(__file__).parent / "format-1"
BEHAVIOUR = json.loads((STORED / "behaviour.json").read_text())


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / name)


@pytest.mark.parametrize("kind", ["latest", "best"])
@pytest.mark.parametrize("name", BEHAVIOUR)
def test_a_checkpoint_acts_and_scores_as_it_did(copy, name, kind):
    run, then = copy(name), BEHAVIOUR[name][kind]
    policy = rl_cluster.load_policy(run, best=kind == "best")
    observations = np.array(then["observations"], policy.observation_space.dtype)
    np.testing.assert_allclose(policy.act(observations), then["actions"], atol=1e-5)
    result = rl_cluster.evaluate(run, 5, best=kind == "best")
    assert (result["steps"], result["actions"]) == (then["steps"], "greedy")
    assert result["mean_return"] == pytest.approx(then["mean_return"], rel=1e-3)


@pytest.mark.parametrize("name", BEHAVIOUR)
def test_a_run_exports(copy, name, tmp_path):
    then = BEHAVIOUR[name]["latest"]
    rl_cluster.export(copy(name), tmp_path / "policy.onnx", best=False)
    inputs = {"observation": np.array(then["observations"], np.uint8 if name == "image" else np.float32)}
    inputs |= {"state": np.zeros((6, 8), np.float32)} if name == "lstm" else {}
    actions = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], inputs)[0]
    np.testing.assert_allclose(actions, then["actions"], atol=1e-4)


@pytest.mark.parametrize("name", [*BEHAVIOUR, "grid", "asha"])
def test_a_folder_reports(copy, name):
    assert "Learning curves" in rl_cluster.report(copy(name)).read_text()


@pytest.mark.parametrize("name", BEHAVIOUR)
def test_a_run_resumes_with_its_metrics_and_counters(copy, name):
    before = rl_cluster.Run(STORED / name)
    steps = before.summary["steps"] + 3000
    after = rl_cluster.resume(copy(name), progress=False, **{"stop.steps": steps})
    assert after.summary["status"] == "finished"
    assert after.summary["steps"] >= steps
    assert after.summary["updates"] > before.summary["updates"]
    assert after.metrics[: len(before.metrics)] == before.metrics


def test_text_that_looks_like_a_variable_stays_text(copy, monkeypatch):
    monkeypatch.setenv("LABEL", "x")
    run, length = copy("image"), len("${LABEL} $${LABEL}")
    assert rl_cluster.evaluate(run)["info"]["label"] == length
    for steps in (9000, 12_000):  # The second resume reads the job as this release has stored it.
        assert rl_cluster.resume(run, progress=False, **{"stop.steps": steps}).metrics[-1]["info/label"] == length


@pytest.mark.parametrize(
    ("name", "more", "new_trials"),
    [
        ("grid", {"tune.space.learning_rate": [0.001, 0.01, 0.1]}, {"002-seed1", "002-seed2"}),
        ("asha", {"tune.samples": 4}, {"003-seed1"}),
    ],
)
def test_an_extended_sweep_keeps_its_configurations_and_trains_only_what_is_missing(copy, name, more, new_trials):
    def trials(sweep):
        return {file.parent.name: file.read_bytes() for file in sweep.glob("*-seed*/metrics.jsonl")}

    def values(sweep):
        return {row["configuration"]: row["values"] for row in rl_cluster.Run(sweep).summary["ranking"]}

    sweep = rl_cluster.resume(copy(name), progress=False, **more).path
    before, after = trials(STORED / name), trials(sweep)
    assert after.keys() - before.keys() == new_trials
    # With more rivals, ASHA may promote a stored trial, which then goes on from where it was.
    assert all(after[trial].startswith(before[trial]) for trial in before)
    assert name == "asha" or all(after[trial] == before[trial] for trial in before)
    assert values(sweep).items() >= values(STORED / name).items()
