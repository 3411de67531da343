"""Copies that would disturb each other get a process each, and a simulator's own processes run as under Python."""

import json
import multiprocessing
import os
import sys

import psutil
import pytest

import rl_cluster
from rl_cluster import JobError, RunFailed
from rl_cluster.envs.task import check_task
from rl_cluster.job_loading import make_job
from rl_cluster.runs.run_folder import FolderLock
from tests import commands, secretive
from tests.envs import unruly
from tests.probes import Masked

FILE = unruly.__file__
BRIEF = {"stop": {"steps": 300}, "envs_per_worker": 2, "step_cost": "cheap"}


@pytest.mark.parametrize(
    ("name", "settings", "isolated"),
    [
        ("SharedEngine", {}, True),
        ("SharedEngine", {"env_kwargs": {"start_seconds": 0.15}}, True),
        ("OnlyOne", {}, True),
        ("ClosesForAll", {}, True),
        ("SharedEngine", {"envs_per_worker": 1, "workers": 0}, True),
        ("SharedEngine", {"envs_per_worker": 1, "workers": 2}, False),
        ("SharedEngine", {"isolate_envs": False}, False),
        ("Guess", {}, False),
        ("Guess", {"isolate_envs": True}, True),
        ("Unseeded", {}, False),
        ("Failing", {"env_kwargs": {"how": "raise", "at": 35}}, False),
        *(("Failing", {"env_kwargs": {"how": how}}, False) for how in ("raise", "exit", "hang")),
    ],
)
def test_the_check_finds_copies_that_disturb_each_other(name, settings, isolated):
    assert check_task(make_job({"env": getattr(unruly, name), **settings})).isolated == isolated


def test_a_slow_simulator_is_made_twice_for_the_check():
    made = []
    check_task(make_job({"env": lambda: made.append(1) or unruly.SharedEngine(0.15)}))
    assert len(made) == 2


def test_a_shared_engine_learns_exactly_as_its_twin_and_leaves_no_process(train):
    before = psutil.Process().children(recursive=True)
    shared, twin = (
        train(env=f"{FILE}:{name}", step_cost="cheap", stop={"steps": 3000}) for name in ("SharedEngine", "Guess")
    )
    first, second = (rl_cluster.load_policy(run, latest=True).network.weights for run in (shared, twin))
    assert (first == second).all() and shared.metrics[-1]["info/process"] != os.getpid()
    assert rl_cluster.evaluate(shared, 50)["mean_return"] == 1
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_a_shared_engine_learns_on_ray(train, ray_here):
    run = train(env=f"{FILE}:SharedEngine", workers=2, stop={"steps": 8000}, envs_per_worker=3)
    assert run.summary["return_mean"] > 0.8


@pytest.mark.parametrize("source", ["info", "method"])
def test_masks_reach_an_isolated_copy(train, source):
    runs = [train(env=Masked, env_kwargs={"source": source}, isolate_envs=flag, **BRIEF) for flag in (True, False)]
    assert runs[0].summary["return_mean"] == runs[1].summary["return_mean"]


@pytest.mark.parametrize(("how", "complaint"), [("raise", "(?s)unruly.py.*ZeroDivisionError"), ("exit", "has died")])
def test_the_failure_of_an_isolated_copy_is_told(train, how, complaint):
    with pytest.raises(RunFailed, match=complaint):
        train(env=unruly.Failing, env_kwargs={"how": how}, isolate_envs=True, **BRIEF)


def test_a_fast_back_end_cannot_be_isolated():
    assert check_task(make_job({"env": "CartPole-v1", "isolate_envs": True})).backend == "plain"
    with pytest.raises(JobError, match="isolate_envs needs single environments"):
        check_task(make_job({"env": "CartPole-v1", "isolate_envs": True, "backend": "native"}))


@pytest.mark.parametrize(("method", "workers"), [("fork", 0), ("spawn", 0), ("fork", 1), ("spawn", 1)])
def test_a_simulator_can_start_and_terminate_its_own_child(tmp_path, method, workers):
    (tmp_path / "remote.py").write_text(open(FILE).read())  # noqa: SIM115
    words = f"env=remote.py:WithChild env_kwargs.method={method} workers={workers} envs_per_worker=1 stop.steps=300"
    done = commands.rl_cluster("train", *words.split(), "--out", "run", cwd=tmp_path)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (done.returncode, summary["stop_reason"], summary["incidents"]) == (0, "steps", []), done.stderr


def test_a_child_that_outlives_a_run_does_not_keep_its_lock(tmp_path):
    lock = FolderLock(tmp_path)
    simulator = unruly.WithChild("fork")
    try:
        simulator.reset()
        simulator.step(0)
        lock.close()
        FolderLock(tmp_path).close()
    finally:
        simulator.close()
    assert not multiprocessing.active_children()


def test_what_native_code_prints_stays_out_of_the_results(train, tmp_path):
    run = train(env=f"{FILE}:Chatty", **BRIEF)
    done = commands.rl_cluster("evaluate", run.path, "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["episodes"] == 20 and "engine ready" in done.stderr


def test_a_policy_loads_without_what_only_unix_has(train, tmp_path):
    program = (
        "import os, signal, sys; sys.modules.update(fcntl=None, resource=None); "
        "del os.fork, os.register_at_fork, os.sched_getaffinity, os.sysconf, signal.SIGHUP, signal.SIGKILL; "
        "import rl_cluster; print(rl_cluster.load_policy(sys.argv[1]).act(1))"
    )
    run = train(env=unruly.Guess, **BRIEF)
    done = commands.rl_cluster(run.path, command=[sys.executable, "-c", program], cwd=tmp_path)
    assert done.stdout.strip() in ("0", "1"), done.stderr


def test_an_isolated_copy_prints_no_secret(tmp_path):
    project = secretive.write_secretive(tmp_path / "project").parent
    keys = {"key": secretive.SECRET, "steps_allowed": 10**6}
    words = ["env=locked.py:Locked", f"env_kwargs={json.dumps(keys)}", "workers=0", "isolate_envs=true", "stop.steps=9"]
    done = commands.rl_cluster("train", *words, cwd=project)
    assert done.stderr.count("logging in with") > 2 and secretive.SECRET not in done.stderr
