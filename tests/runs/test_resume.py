import gymnasium
import numpy as np
import pytest

import rl_cluster
from rl_cluster import JobError
from rl_cluster.job_loading import load_job
from rl_cluster.runs.checkpoints import load_checkpoint
from tests.witnesses import Witness

JOB = {"algorithm": "a3c", "env": "CartPole-v1", "envs_per_worker": 4, "stop": {"steps": 1000}}
MORE = {"stop.steps": 2000}


def test_a_moved_run_goes_on_with_other_workers_and_a_larger_budget(train, tmp_path):
    run = train(**JOB)
    earlier = run.metrics
    run = rl_cluster.resume(run.path.rename(tmp_path / "moved, and renamed"), interleave=3, **MORE)
    assert run.metrics[: len(earlier)] == earlier
    assert (run.metrics[-1]["workers"], run.summary["status"]) == (3, "finished")
    assert 2000 <= run.summary["steps"] < 2500 and run.summary["seconds"] > earlier[-1]["seconds"]
    assert load_checkpoint(run.path).snapshot.rule["all.steps"] == run.summary["updates"]


def test_an_override_is_applied_and_saved(train):
    run = train(**JOB)
    before = load_checkpoint(run.path).snapshot.weights
    rl_cluster.resume(run, learning_rate=1e-12, **MORE)
    np.testing.assert_allclose(load_checkpoint(run.path).snapshot.weights, before, atol=1e-8)
    assert run.metrics[-1]["learning_rate"] == load_job(run.path / "job.yaml").method.learning_rate == 1e-12


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (MORE | {"algorithm": "a2c"}, "algorithm cannot change"),
        (MORE | {"network.hidden": [8]}, "network cannot change"),
        (MORE | {"optimizer": "sgd"}, "optimizer cannot change"),
        (MORE | {"normalize_observations": False}, "normalize_observations cannot change"),
        (MORE | {"env": "Pendulum-v1"}, "space"),
        ({"gamma": 0.9}, "already reached stop.steps"),
    ],
)
def test_an_override_that_cannot_apply_is_refused(train, overrides, message):
    run = train(**JOB)
    job = (run.path / "job.yaml").read_text()
    with pytest.raises(JobError, match=message):
        rl_cluster.resume(run, **overrides)
    assert (run.path / "job.yaml").read_text() == job and run.summary["status"] == "finished"


def test_a_finished_run_stays_as_it_is(train):
    run = train(**JOB)
    summary, metrics = run.summary, run.metrics
    rl_cluster.resume(run)
    assert (run.summary, run.metrics) == (summary, metrics)


def test_a_best_that_scored_more_than_its_successor_is_kept(train):
    run = train(**JOB | {"env": lambda: Witness(0, [5])})
    best = run.summary["best"]
    rl_cluster.resume(run, env=lambda: Witness(0, [2]), **MORE)
    assert (best["score"], run.summary["best"]["score"]) == (5, 2)
    assert rl_cluster.evaluate(run, 1, checkpoint=best["steps"], env=Witness)["steps"] == best["steps"]


def test_lines_that_a_crash_left_past_the_checkpoint_go(train):
    run = train(**JOB)
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 1500, "lost": true}\n{"steps": 16')
    assert not any("lost" in row for row in rl_cluster.resume(run, **MORE).metrics)


def test_an_environment_that_was_an_object_is_asked_for_again(train):
    def factory():
        return gymnasium.make("CartPole-v1")

    run = train(**JOB | {"env": factory})
    with pytest.raises(JobError, match="env was a Python object"):
        rl_cluster.resume(run, **MORE)
    assert rl_cluster.resume(run, env=factory, **MORE).summary["steps"] >= 2000


def test_scores_from_another_environment_are_forgotten(train):
    run = train(env="tests.witnesses:Witness", env_kwargs={"lengths": [5]}, stop={"return": 4, "steps": 9000})
    rl_cluster.resume(run, env_kwargs={"lengths": [2]})
    assert (run.summary["stop_reason"], run.summary["best"]["score"]) == ("steps", 2)


def test_a_shared_critic_is_refused_a_step_size_of_its_own(train):
    run = train(**JOB, network={"kind": "lstm"})
    with pytest.raises(JobError, match="critic_learning_rate would be ignored"):
        rl_cluster.resume(run, critic_learning_rate=0.1, **MORE)


def test_stored_keys_that_an_override_leaves_idle_go(train):
    run = train(**JOB | {"algorithm": "q-learning"})
    with pytest.raises(JobError, match="epsilon: it would be ignored"):
        rl_cluster.resume(run, exploration="softmax", epsilon=0.1, **MORE)
    rl_cluster.resume(run, exploration="softmax", **MORE)
    assert "epsilon" not in (run.path / "job.yaml").read_text()


def test_code_inside_the_folder_moves_with_it(train, tmp_path):
    (tmp_path / "run0/code").mkdir(parents=True)
    moved = train(**JOB, workdir=tmp_path / "run0/code").path.rename(tmp_path / "moved")
    assert load_job(moved / "job.yaml").workdir == str(moved / "code")
