import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import rl_cluster
from rl_cluster import JobError, RunFailed
from rl_cluster.runs.checkpoints import load_checkpoint
from tests.cluster.nodes import LiveRun

HERE = Path(__file__).parent
LEVELS = {"env": "steered.py:Levels", "workdir": str(HERE), "stop": {"steps": 8000}}
UNSCORED = LEVELS | {"evaluation": {"seconds": 0}}


def climb(top):
    return [{"name": "steered.py:Climb", "kwargs": {"top": top}}]


def at_report(number, act):
    heard = []

    def callback(metrics, run):
        heard.append(metrics)
        if len(heard) == number:
            act(run)

    return [callback]


def column(run, key):
    return [line.get(key) for line in run.metrics]


def weights_of(run):
    return load_checkpoint(run.path).snapshot.weights


@pytest.mark.parametrize("workers", [0, 2])
def test_a_callback_hears_every_line_once_and_need_not_be_picklable(ray_here, train, workers):
    heard, lock = [], threading.Lock()

    def listen(metrics, run):
        with lock:
            heard.append(metrics)

    run = train(**LEVELS, workers=workers, callbacks=[listen])
    assert heard == run.metrics and "evaluation_score" in heard[-1]
    assert rl_cluster.evaluate(run)["mean_return"] == 1
    with pytest.raises(JobError, match=r"callbacks.*Give it again"):
        rl_cluster.resume(run, stop={"steps": 9000})


def test_a_callback_that_only_listens_changes_nothing(train):
    listened = train(**UNSCORED, interleave=2, callbacks=[lambda metrics, run: run.policy().act(0)])
    np.testing.assert_array_equal(weights_of(listened), weights_of(train(**UNSCORED, interleave=2)))


def test_stop_ends_the_run_there_with_a_score_and_a_resume_goes_on(train):
    policies = []
    run = train(**LEVELS, callbacks=at_report(2, lambda run: (policies.append(run.policy()), run.stop())))
    summary = run.summary
    assert (summary["status"], summary["stop_reason"], summary["best"]["score"]) == ("finished", "callback", 1)
    assert column(run, "steps") == [2048, 4096] and run.metrics[-1]["evaluation_score"] == 1
    np.testing.assert_array_equal(policies[0].network.weights, weights_of(run))
    assert rl_cluster.resume(run, progress=False, callbacks=[]).summary["stop_reason"] == "steps"


@pytest.mark.parametrize("algorithm", ["a3c", "a3c-ppo", "ppo"])
def test_a_setting_reaches_the_learning_and_lasts_until_the_user_gives_another(train, algorithm):
    def entropy_after(**settings):
        rl_cluster.resume(run, progress=False, callbacks=[], stop={"steps": run.summary["steps"] + 8000}, **settings)
        return run.metrics[-1]["entropy"], run.metrics[-1].get("entropy_weight")

    job = UNSCORED | {"algorithm": algorithm, "learning_rate": 0.01, "stop": {"steps": 4000}}
    run = train(**job, callbacks=at_report(1, lambda run: run.set(entropy_weight=np.float32(50))))
    assert entropy_after() == (pytest.approx(np.log(2), abs=0.01), 50)
    assert entropy_after(entropy_weight=0) == (pytest.approx(0, abs=0.1), None)


def test_a_synchronous_run_that_is_steered_gives_the_same_weights_on_ray(ray_here, train):
    job = UNSCORED | {"algorithm": "a2c", "entropy_weight": 0.5, "callbacks": [*climb(2), "steered.py:explore_less"]}
    on_ray, here = train(workers=2, **job), train(interleave=2, **job)
    assert column(on_ray, "info/level") == [0, 1, 2, 2]
    np.testing.assert_array_equal(weights_of(on_ray), weights_of(here))


def test_a_curriculum_goes_on_where_it_was_after_a_resume(train):
    run = train(**UNSCORED, callbacks=climb(2))
    rl_cluster.resume(run, progress=False, callbacks=climb(3), stop={"steps": 16_000})
    assert column(run, "info/level") == [0, 1, 2, 2, 2, 3, 3, 3]


def test_a_callbacks_containers_come_back_as_they_were_with_the_last_line_in_them(train):
    run = train(**UNSCORED | {"stop": {"steps": 4000}}, callbacks=["steered.py:Remembers"])
    rl_cluster.resume(run, progress=False, stop={"steps": 6000})
    expected = "[Counter({False: 2, True: 1}), deque([4096, 6144], maxlen=2), 3, array([3.]), {'first': (2048, inf)}]"
    assert (run.path / "memory.txt").read_text() == expected


def test_a_call_at_the_last_line_counts_only_once_training_goes_on(train):
    run = train(**LEVELS | {"stop": {"steps": 2000}}, callbacks=climb(1))
    assert run.summary["best"]["info"] == rl_cluster.evaluate(run)["info"] == {"level": 0}
    rl_cluster.resume(run, progress=False, stop={"steps": 4000})
    assert run.metrics[-1]["info/level"] == rl_cluster.evaluate(run)["info"]["level"] == 1


def test_env_kwargs_that_the_user_gives_are_not_undone_by_the_calls(train):
    run = train(**LEVELS, env_kwargs={"level": 0}, callbacks=climb(2))
    assert rl_cluster.evaluate(run, env_kwargs={"level": 0})["info"] == {"level": 0}
    rl_cluster.resume(run, progress=False, callbacks=[], env_kwargs={"level": 7}, stop={"steps": 10_000})
    assert run.metrics[-1]["info/level"] == 7


@pytest.mark.slow
def test_under_a_scheduler_callbacks_act_at_each_pause_and_trials_are_scored_at_one_level(ray_here, tmp_path):
    space = {"learning_rate": {"loguniform": [1e-3, 1e-2]}}
    tune = {"space": space, "samples": 2, "seeds": 1, "scheduler": "pbt", "check_steps": 2000}
    job = LEVELS | {"stop": {"steps": 12_000}, "workers": 0, "callbacks": [*climb(5), "steered.py:enough"]}
    sweep = rl_cluster.tune(**job, tune=tune, out=tmp_path / "sweep", progress=False)
    summaries = [rl_cluster.Run(file.parent) for file in sweep.path.glob("*/job.yaml")]
    outcomes = [(run.summary["steps"], run.metrics[-1]["info/level"], run.summary["best"]["info"]) for run in summaries]
    assert outcomes == [(6144, 2, {"level": 0})] * 2


@pytest.mark.slow
def test_a_curriculum_survives_the_loss_of_its_worker_and_of_the_server(ray_here, tmp_path):
    def level_after_killing(actor):
        os.kill(run.pid(actor), signal.SIGKILL)
        incidents = len(run.notices)
        run.until(lambda status: len(run.notices) > incidents)
        steps = run.until_training(1).steps
        return run.until(lambda status: status.reports and status.steps > steps + 4000).reports[-1]["info/level"]

    with LiveRun(tmp_path, **UNSCORED | {"stop": {"steps": 10**9}}, workers=1, callbacks=climb(2)) as run:
        run.until(lambda status: status.reports and status.reports[-1]["info/level"] == 2)
        assert level_after_killing(run.team.slots[0].actor) == 2
        assert level_after_killing(run.team.server) == 2


def test_the_best_policy_is_the_best_at_the_level_that_training_has_reached(train):
    """The policy that is perfect at the first level earns nothing at the last."""
    job = LEVELS | {
        "algorithm": "a3c",
        "stop": {"steps": 16_000},
        "entropy_weight": 0.3,
        "evaluation": {"every_steps": 2000},
    }
    run = train(**job, callbacks=at_report(3, lambda run: run.call_envs("harder", by=3)))
    assert run.metrics[1]["evaluation_score"] == 1
    assert (run.summary["best"]["score"], run.summary["best"]["info"]) == (1, {"level": 3})
    assert rl_cluster.load_policy(run).act(0) == 1
    assert rl_cluster.evaluate(run)["info"] == {"level": 3}
    assert rl_cluster.evaluate(run, env_kwargs={"level": 6})["info"] == {"level": 6}


def test_a_test_environment_of_its_own_stays_as_the_job_gives_it(train):
    run = train(**LEVELS, callbacks=climb(2), evaluation={"env_kwargs": {"level": 10}})
    assert run.summary["best"]["info"] == rl_cluster.evaluate(run)["info"] == {"level": 10}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_callback_that_raises_ends_the_run_with_its_traceback_after_a_save(ray_here, train, tmp_path, workers):
    with pytest.raises(RunFailed, match=r"(?s)callbacks.0 failed.*test_callbacks.py.*ZeroDivisionError"):
        train(**UNSCORED | {"stop": {"steps": 10**8}}, workers=workers, callbacks=at_report(2, lambda run: 1 / 0))
    run = rl_cluster.Run(tmp_path / "run0")
    assert run.summary["status"] == "failed" and "ZeroDivisionError" in run.summary["error"]
    assert load_checkpoint(run.path).snapshot.record["steps"] == run.metrics[-1]["steps"] >= 4000


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda run: run.set(entropy_wieght=0), "cannot change while this run trains; did you mean entropy_weight"),
        (lambda run: run.set(optimizer="sgd"), "optimizer cannot change"),
        (lambda run: run.set(gamma=2), "run.set: gamma: should be less than or equal to 1"),
        (lambda run: run.set(rollout_steps="episode"), "should be a number"),
        (lambda run: run.call_envs("hardr"), "the environment has no method 'hardr'"),
        (lambda run: run.call_envs("harder", 1, 2), "takes from 1 to 2 positional arguments"),
        (lambda run: run.call_envs("harder", np.ones(2)), "array.tolist"),
    ],
)
def test_a_wrong_request_is_named_and_does_not_spoil_the_resume(train, tmp_path, act, message):
    with pytest.raises((JobError, RunFailed), match=message):
        train(**UNSCORED, callbacks=at_report(1, act))
    assert rl_cluster.resume(tmp_path / "run0", progress=False, callbacks=[]).summary["stop_reason"] == "steps"


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        ("steered.py:Climb", "callbacks.0: its kwargs do not fit Climb: missing a required argument: 'top'"),
        ("steered.py:Idle", r"Idle needs a method __call__\(self, metrics, run\)"),
        (lambda metrics: None, "callbacks.0: metrics and run do not fit <lambda>"),
        ("nowhere.py:f", "there is no file"),
    ],
)
def test_a_callback_that_cannot_be_called_is_refused_before_anything_is_written(train, tmp_path, callback, message):
    with pytest.raises(JobError, match=message):
        train(**UNSCORED, callbacks=[callback])
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_example_curriculum_climbs_to_its_last_level_and_stops(ray_here, tmp_path):
    run = rl_cluster.train(HERE.parents[1] / "jobs/curriculum.yaml", workers=2, out=tmp_path / "run", progress=False)
    best = run.summary["best"]
    assert run.summary["stop_reason"] == "callback"
    assert best["info"]["strength"] == pytest.approx(run.metrics[-1]["info/strength"]) and best["score"] > 350
