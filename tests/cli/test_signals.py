import contextlib
import json
import os
import signal
import sys
import time

import psutil
import pytest

from rl_cluster import Run
from rl_cluster.runs.checkpoints import has_checkpoint, load_checkpoint
from tests.commands import PATIENCE, alive, ended, rl_cluster, started, wait_until

ON_RAY = ["workers=2", "cpus_per_worker=0.5"]
ENDLESS = ["train", "env=CartPole-v1", "envs_per_worker=4", "stop.steps=1e12", "--out", "run"]
# Dies as kill -9 would have it, between the two files of the eighth checkpoint.
DIES_IN_A_SAVE = """
import itertools, os, signal
from rl_cluster.cli.main import main
from rl_cluster.runs import checkpoints
write, writes = checkpoints.write_durably, itertools.count(1)
checkpoints.write_durably = lambda *given: os.kill(os.getpid(), 9) if next(writes) == 16 else write(*given)
main()
"""


@pytest.mark.parametrize(
    ("number", "send", "team", "close_seconds"),
    [
        pytest.param(signal.SIGINT, os.killpg, ON_RAY, 0, id="Ctrl-C"),
        pytest.param(signal.SIGTERM, os.killpg, ON_RAY, 0, id="SIGTERM to the group"),
        # Left to itself, Ray aborts a process 3 s after SIGTERM.
        pytest.param(signal.SIGTERM, os.kill, ON_RAY, 1, id="SIGTERM, slow to close", marks=pytest.mark.slow),
        pytest.param(signal.SIGHUP, os.killpg, ["workers=0"], 0, id="SIGHUP"),
        pytest.param(signal.SIGINT, os.killpg, ["workers=0"], 0, id="Ctrl-C in one process"),
    ],
)
def test_a_signal_saves_closes_and_says_how_to_go_on(tmp_path, number, send, team, close_seconds):
    run, envs = Run(tmp_path / "run"), tmp_path / "envs"
    envs.mkdir()
    wrapper = {"name": "tests.witnesses:Tracked", "kwargs": {"folder": str(envs), "close_seconds": close_seconds}}
    tracked = f"wrappers=[{json.dumps(wrapper)}]"
    with started(*ENDLESS, *team, tracked, "checkpoint_seconds=1000", cwd=tmp_path) as process:
        wait_until(lambda: process.poll() or (run.metrics and all(path.read_text() for path in envs.iterdir())))
        assert {path.read_text() for path in envs.iterdir()} == {"1"}  # Compute threads in each worker.
        descendants, steps = process.children(recursive=True), run.metrics[-1]["steps"]
        send(process.pid, number)
        result = ended(process)
    assert result.returncode == 128 + number and "rl-cluster resume run" in result.stdout, result.stderr
    assert all(line.startswith("steps ") for line in result.stderr.splitlines()[2:]), result.stderr
    assert load_checkpoint(run.path).snapshot.record["steps"] == run.summary["steps"] >= steps
    assert run.summary["status"] == "interrupted"
    assert not list(envs.iterdir())
    wait_until(lambda: not any(map(alive, descendants)))


def training(process, run, seconds=0):
    wait_until(lambda: process.poll() or (run.metrics and run.metrics[-1]["seconds"] > seconds))
    return [process, *process.children(recursive=True)]


def test_sigterm_to_every_process_saves_nearly_all_and_says_so(tmp_path):
    run = Run(tmp_path / "run")
    with started(*ENDLESS, *ON_RAY, "checkpoint_seconds=1000", cwd=tmp_path) as process:
        for member in (members := training(process, run, seconds=2)):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.terminate()
        assert ended(process).returncode == 143
    assert run.summary["status"] == "interrupted"
    assert load_checkpoint(run.path).snapshot.record["steps"] == run.summary["steps"] > 0
    wait_until(lambda: not any(map(alive, members)))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_sigterm_to_every_process_of_a_sweep_saves_its_trials(tmp_path, workers):
    trial = Run(tmp_path / "run/000-seed1")
    words = [*ENDLESS[1:], f"workers={workers}", "tune.seeds=1", "checkpoint_seconds=1000"]
    with started("tune", *words, cwd=tmp_path) as process:
        for member in training(process, trial, seconds=2):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.terminate()
        assert process.wait(30) == 143
        assert "Traceback" not in process.stderr.read()
    assert Run(tmp_path / "run").summary["status"] == trial.summary["status"] == "interrupted"
    assert load_checkpoint(trial.path).snapshot.record["steps"] > 0


def test_a_reader_that_leaves_stops_and_saves_the_run(tmp_path):
    run = Run(tmp_path / "run")
    with started(*ENDLESS, "workers=0", "checkpoint_seconds=1000", cwd=tmp_path) as process:
        while not process.stderr.readline().startswith("steps "):
            assert process.poll() is None
        process.stderr.close()
        process.stdout.close()
        assert process.wait(PATIENCE) == 128 + signal.SIGPIPE
    assert run.summary["status"] == "interrupted" and load_checkpoint(run.path).snapshot.record["steps"] > 0


@pytest.mark.parametrize(
    ("team", "frozen"),
    [
        pytest.param(["workers=0"], slice(None), id="in one process"),
        pytest.param(ON_RAY, slice(None), id="every process"),
        pytest.param(ON_RAY, slice(1), id="the driver alone, as after Ctrl-Z"),
    ],
)
@pytest.mark.slow
def test_a_pause_uses_up_neither_the_budget_nor_the_workers_patience(tmp_path, team, frozen):
    run, budget = Run(tmp_path / "run"), 3 if frozen == slice(None) else 8
    with started(*ENDLESS, *team, f"stop.seconds={budget}", "step_timeout=2", cwd=tmp_path) as process:
        members = training(process, run)[frozen]
        for member in members:
            member.suspend()
        time.sleep(budget + 2)
        for member in members:
            member.resume()
        assert ended(process).returncode == 0
    assert run.summary["incidents"] == [] and budget <= run.summary["seconds"] < budget + 1.5


@pytest.mark.slow
def test_ctrl_c_while_ray_starts_leaves_nothing_running(tmp_path):
    with started(*ENDLESS, *ON_RAY, cwd=tmp_path) as process:
        wait_until(lambda: len(process.children(recursive=True)) >= 2)
        descendants = process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        result = ended(process)
    assert result.returncode == 130 and "Traceback" not in result.stderr
    wait_until(lambda: not any(map(alive, descendants)))


@pytest.mark.slow
def test_after_kill_9_nothing_is_left_running_and_the_run_resumes(tmp_path):
    run = Run(tmp_path / "run")
    with started(*ENDLESS, *ON_RAY, "checkpoint_seconds=0.1", cwd=tmp_path) as process:
        wait_until(lambda: process.poll() or (has_checkpoint(run.path, "contender") and len(run.metrics) > 2))
        rival = rl_cluster("resume", "run", cwd=tmp_path)
        descendants = process.children(recursive=True)
        process.kill()
        wait_until(lambda: not any(map(alive, descendants)))
    assert rival.returncode == 2 and "a live run is writing" in rival.stderr
    steps = load_checkpoint(run.path).snapshot.record["steps"]
    assert steps > 0 and len(descendants) >= 5
    assert rl_cluster("resume", "run", "workers=0", f"stop.steps={steps + 1000}", cwd=tmp_path).returncode == 0
    assert steps + 1000 <= run.summary["steps"] < steps + 1500


def test_after_kill_9_during_a_save_all_continues(tmp_path):
    run, words = Run(tmp_path / "run"), ["workers=0", "stop.steps=20000", "schedule=linear", "learning_rate=1e-3"]
    words = ["train", "env=CartPole-v1", *words, "checkpoint_seconds=1e-6", "--out", "run"]
    assert rl_cluster(*words, cwd=tmp_path, command=[sys.executable, "-c", DIES_IN_A_SAVE]).returncode == -9
    saved = load_checkpoint(run.path).snapshot.record
    assert 0 < saved["steps"] < 20_000 and (run.path / "checkpoints/.partial").exists()
    assert rl_cluster("resume", "run", cwd=tmp_path).returncode == 0
    steps = [row["steps"] for row in run.metrics]
    assert steps == sorted(set(steps)) and steps[-1] >= 20_000
    rates = [row["learning_rate"] for row in run.metrics]
    assert rates == pytest.approx([1e-3 * max(0, 1 - done / 20_000) for done in steps])
    assert load_checkpoint(run.path).snapshot.rule["all.steps"] > run.summary["updates"] > saved["updates"]
    assert run.summary["final_evaluation"] == "done"
