"""A method of the user's own does all that ours do."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import rl_cluster
from rl_cluster import JobError, RunFailed
from rl_cluster.job_file import read_settings
from rl_cluster.runs.checkpoints import load_checkpoint
from tests.cluster.nodes import LiveRun
from tests.methods import own
from tests.methods.probes import Match, prepared, server_after, update_and_rollout

MATCH = "tests.methods.probes:Match"
TABLE = {"env": MATCH, "env_kwargs": {"sees": "discrete"}, "network": {"kind": "table"}}
JOBS = Path(__file__).parents[2] / "jobs"


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    shutil.copy(own.__file__, folder / "mine.py")
    return {"env": MATCH, "workdir": str(folder), "algorithm": "mine.py:Contrary"}


@pytest.mark.parametrize(
    "settings",
    [
        {"env_kwargs": {"does": "mixed", "sees": "dict"}},
        {"env_kwargs": {"does": "box"}, "network": {"shared": True}},
        {"env_kwargs": {"masked": True}},
        {"env_kwargs": {"sees": "image"}, "network": {"kind": "lstm", "lstm_size": 3}},
        {"env": "CartPole-v1", "env_kwargs": {"max_episode_steps": 3}},  # Its resets are steps that are not real.
        {"rollout_steps": "episode"},
    ],
    ids=str,
)
def test_the_loss_in_torch_has_the_gradient_of_the_written_out_one(settings):
    gradients = []
    for algorithm in ("ppo", own.same_loss(rl_cluster.PPO)):
        job = {"env": Match, "envs_per_worker": 3, "entropy_weight": 0.3, "clip": 0.05, "algorithm": algorithm}
        update, rollout = update_and_rollout(**job | settings)
        batch, _ = update.estimate(rollout, {})
        update.network.move(update.rng.normal(0, 0.02, update.network.size))  # So that some ratios are clipped.
        gradients.append(update.gradient(batch, update.network.forward(batch.features, batch.memory, track=True)))
    np.testing.assert_allclose(*gradients, atol=1e-4 * np.abs(gradients[0]).max())


def test_its_loss_trains_and_its_keys_are_stored_resumed_and_reported(train, project):
    run = train(**project, spite=2, stop={"steps": 4000})
    assert read_settings(run.path / "job.yaml").items() >= {"spite": 2.0, "critic": "square", "gamma": 0.99}.items()
    rl_cluster.resume(run, progress=False, spite=3, stop={"steps": 8000})
    assert (run.metrics[0]["spite"], run.metrics[-1]["spite"], run.metrics[-1]["method/steps"]) == (2, 3, 0)
    assert rl_cluster.evaluate(run, latest=True)["mean_return"] == 0


def test_its_policy_loads_and_is_scored_without_its_file(train, project):
    run = train(**project, gamma=0.5, stop={"steps": 3000}, evaluation={"episodes": 4})
    score = rl_cluster.evaluate(run)
    file = Path(project["workdir"], "mine.py")
    file.write_text(file.read_text().replace("spite", "malice"))
    assert rl_cluster.evaluate(run) == score
    file.unlink()
    assert rl_cluster.evaluate(run) == score
    assert rl_cluster.load_policy(run, latest=True).act([4, 5], greedy=True) == 0  # The wrong one of −1 and 0.
    with pytest.raises(JobError, match=r"there is no file .*mine\.py"):
        rl_cluster.resume(run, stop={"steps": 6000})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"spite": -1}, "^spite: should be greater than 0; got -1$"),
        ({"spit": 1}, "unknown key 'spit'; did you mean spite"),
        ({"clip": 0.1}, "mine.py:Contrary would ignore it"),
        ({"algorithm": "mine.py"}, "name the class too"),
        ({"algorithm": "mine.py:Contrry"}, "has no class or function 'Contrry'; it has: .*Contrary"),
        ({"algorithm": "mine.py:ReplayLearner"}, "should be a subclass of a method"),
        ({"algorithm": "mine.py:Typed", "epochs": 0}, "epochs: should be greater than or equal to 1"),
        ({"algorithm": "mine.py:BadDefault"}, "should be greater than 0"),
        ({"algorithm": own.Contrary()}, "give the class Contrary itself"),
        ({"algorithm": "mine.py:Abstract"}, "has no learner"),
        ({"algorithm": "mine.py:Clashing"}, "has a key 'seed', as every job has"),
        ({"algorithm": "mine.py:Broken", "critic_fit": "lbfgs"}, "its loss cannot be replaced"),
    ],
)
def test_a_wrong_job_is_refused_before_anything_starts(project, settings, message):
    with pytest.raises(JobError, match=message):
        prepared(**project | settings)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_the_learner_ends_the_run_with_the_users_traceback(ray_here, train, project, tmp_path, workers):
    with pytest.raises(RunFailed, match=r'(?s)the learner failed.*mine\.py", line \d+, in loss.*a slip in the loss'):
        train(**project | {"algorithm": "mine.py:Broken"}, workers=workers, out=tmp_path / "run")
    assert rl_cluster.Run(tmp_path / "run").summary["status"] == "failed"


@pytest.mark.parametrize("fault", ["vector", "detached"])
def test_a_loss_that_is_not_one_number_with_gradients_is_named(train, fault):
    with pytest.raises(RunFailed, match="loss should return one number"):
        train(env=MATCH, algorithm=own.Broken, fault=fault)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ("changes the weights", "read-only"),
        ("forgets the metrics", "should return 4 weights and a dict of metrics"),
        ("keeps a list", r"state\['count'\] should be a number or a NumPy array"),
        ("cannot receive", "(?s)the learner failed.*no such buffer"),
    ],
)
def test_a_slip_in_a_learner_is_named(train, slip, message):
    with pytest.raises(RunFailed, match=message):
        train(**TABLE, algorithm=own.Careless, slip=slip)


def test_numpy_numbers_in_a_learners_state_and_metrics_are_saved(train):
    run = train(**TABLE, algorithm=own.Careless, slip="reuses its array", stop={"steps": 128})
    assert (load_checkpoint(run.path).snapshot.rule["count"], run.metrics[-1]["norm"]) == (2, 3)


def test_a_learner_that_is_always_due_lets_the_workers_have_their_turn(train):
    summary = train(**TABLE, algorithm=own.Restless, stop={"steps": 128}).summary
    assert (summary["stop_reason"], summary["steps"]) == ("steps", 128) and 128 < summary["updates"] < 5000


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_keys_of_the_users_own_types_reach_the_loss_unchanged_after_a_resume(ray_here, train, project, workers):
    job = project | {"algorithm": "mine.py:Typed", "limits": {"low": 3}, "percent": 50, "workers": workers}
    run = train(**job, stop={"steps": 4000}, callbacks=[lambda metrics, run: run.set(target=7)])
    rl_cluster.resume(run, progress=False, callbacks=[], stop={"steps": 8000})
    assert (
        run.metrics[-1].items() >= {"fraction": 0.5, "low": 3, "aim": 7}.items() and run.metrics[-1]["value_loss"] > 0
    )


@pytest.mark.slow
def test_a_loss_that_fails_after_each_rollout_ends_the_run_on_ray(ray_here, train, project):
    with pytest.raises(RunFailed, match=r"(?s)3 times in a row.*no attribute 'advantage'"):
        train(**project | {"algorithm": "mine.py:Misspelt"}, workers=1, stop={"seconds": 60})


@pytest.mark.slow
def test_a_loss_that_fails_in_the_learner_ends_the_run_on_ray(ray_here, train, project):
    with pytest.raises(RunFailed, match=r"(?s)the learner failed.*no attribute 'advantage'"):
        train(**project | {"algorithm": "mine.py:Typed"}, typo=True, workers=1, stop={"seconds": 60})


def test_published_weights_stay_as_they_were_though_the_learner_reuses_its_array():
    server = server_after(1, **TABLE, algorithm=own.Careless, slip="reuses its array")
    published = server.weights
    server.learner.step(published, None)
    assert published.tolist() == [1] * 4


def test_a_learner_with_its_own_clock_takes_turns_by_steps_repeats_and_resumes_with_its_state(train):
    job = TABLE | {"algorithm": "tests.methods.own:Replay", "interleave": 3, "stop": {"steps": 3000}}
    run, again = train(**job), train(**job)
    np.testing.assert_array_equal(*(load_checkpoint(each.path).snapshot.weights for each in (run, again)))
    rl_cluster.resume(run, progress=False, stop={"steps": 4000})
    summary = run.summary
    assert (summary["updates"], summary["gradients_dropped"]) == (summary["steps"] // 16, 0)
    assert len(load_checkpoint(run.path).snapshot.rule["seen"]) == summary["steps"]
    assert rl_cluster.evaluate(run, latest=True)["mean_return"] == 4


def test_on_ray_replies_go_on_while_the_learner_is_busy_and_it_learns_between_pushes(ray_here, tmp_path):
    (gate := tmp_path / "gate").touch()
    job = TABLE | {"algorithm": "tests.methods.own:Replay", "gate": str(gate), "workdir": str(JOBS.parent)}
    with LiveRun(tmp_path / "run", **job) as run:
        while (status := run.team.advance()).steps < 2000:
            assert {report["updates"] for report in status.reports} <= {0}
        gate.unlink()
        run.until(lambda status: status.reports and status.reports[-1]["updates"] > 2000 // 16)
    assert rl_cluster.load_policy(tmp_path / "run", latest=True).act([0, 1], greedy=True).tolist() == [-1, 0]


@pytest.mark.slow
def test_a_class_from_python_gives_the_same_weights_on_ray_as_in_one_process(ray_here, train):
    job = {"env": MATCH, "algorithm": own.same_loss(rl_cluster.PPO), "stop": {"steps": 3000}}
    runs = train(workers=2, **job), train(interleave=2, **job)
    np.testing.assert_array_equal(*(load_checkpoint(run.path).snapshot.weights for run in runs))
    assert rl_cluster.evaluate(runs[0], latest=True)["mean_return"] == 4


@pytest.mark.slow
def test_it_is_swept_over_its_own_keys(ray_here, project, tmp_path):
    tune = {"space": {"spite": [1, 2]}, "seeds": 1}
    sweep = rl_cluster.tune(**project, tune=tune, workers=1, stop={"steps": 3000}, out=tmp_path / "s", progress=False)
    assert sorted(rl_cluster.Run(trial.parent).metrics[-1]["spite"] for trial in sweep.path.glob("*/job.yaml")) == [
        1,
        2,
    ]


@pytest.mark.slow
def test_the_example_learns_cartpole_on_two_workers_and_exports(ray_here, tmp_path):
    run = rl_cluster.train(JOBS / "own_method.yaml", out=tmp_path / "run", progress=False)
    assert run.summary["stop_reason"] == "return" and rl_cluster.evaluate(run)["mean_return"] > 400
    rl_cluster.export(run, tmp_path / "policy.onnx")
    pole_falling_right = np.float32([[0, 0, 0.1, 1]])
    assert onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"observation": pole_falling_right}) == [1]
