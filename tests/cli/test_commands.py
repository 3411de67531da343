import json
import os
import re
import shlex
import sys

import pytest

from rl_cluster import Run
from tests.commands import ROOT, rl_cluster

IMPORT_TIMES = {"PYTHONPROFILEIMPORTTIME": "1"}
LOCAL = ["env=CartPole-v1", "workers=0"]


def imported(result):
    names = set(re.findall(r"^import time:.*\| +(\w+)", result.stderr, re.MULTILINE))
    assert "rl_cluster" in names
    return names


def said(result):
    return [line for line in result.stderr.splitlines() if not line.startswith("import time:")]


def offered(verb, result):
    """The command that the output tells the user to type."""
    return shlex.split(re.search(f"rl-cluster ({verb} .*)", result.stdout)[1])


def test_help_imports_neither_torch_nor_ray(tmp_path):
    result = rl_cluster("--help", cwd=tmp_path, **IMPORT_TIMES)
    assert result.returncode == 0 and all(verb in result.stdout for verb in ("train", "resume", "evaluate"))
    assert not imported(result) & {"torch", "ray"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train env=CartPole-v1 learning_rat=1e-3", "did you mean learning_rate?"),
        ("train env=CartPole-v1 seed=1 seed=2", "'seed' is given twice"),
        ("train CartPole-v1", "write env=CartPole-v1"),
        ("train env=CartPole-v9", "v9"),
        ("train env=CartPole", "CartPole-v1"),
        ("train env=CartPole-v1 env_kwargs.gravty=1", "gravty"),
        ("resume nowhere", "nowhere is not a run folder"),
    ],
)
def test_a_wrong_call_gets_one_line_before_torch_or_ray_is_imported(tmp_path, words, message):
    result = rl_cluster(*words.split(), cwd=tmp_path, **IMPORT_TIMES)
    (line,) = said(result)
    assert (result.returncode, result.stdout) == (2, "") and message in line
    assert not imported(result) & {"torch", "ray"} and not list(tmp_path.iterdir())


def test_the_ready_job_solves_cartpole_on_ray_quietly_and_its_policy_scores_without_ray(tmp_path):
    result = rl_cluster("train", ROOT / "jobs/cartpole.yaml", "workers=2", "cpus_per_worker=0.5", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    heading, *progress = said(result)
    assert heading.startswith("a3c on CartPole-v1: 2 workers") and all(line.startswith("steps ") for line in progress)
    (run,) = map(Run, tmp_path.glob("runs/*"))
    assert str(run.path) in result.stdout and run.summary["return_mean"] >= 475
    scored = rl_cluster(*offered("evaluate", result), "--episodes", 5, "--json", cwd=tmp_path, **IMPORT_TIMES)
    assert json.loads(scored.stdout)["episodes"] == 5 and json.loads(scored.stdout)["mean_return"] > 200
    script = "import sys, rl_cluster; print(rl_cluster.load_policy(sys.argv[1]).act([0, 0, 0.1, 1]))"
    loaded = rl_cluster("-c", script, run.path, cwd=tmp_path, command=[sys.executable], **IMPORT_TIMES)
    assert loaded.stdout == "1\n"  # The pole falls to the right.
    assert "ray" not in imported(scored) | imported(loaded)


@pytest.mark.parametrize("stop", ["stop.steps=1000", "stop.info.won=1"])
def test_the_command_offered_for_training_further_works(tmp_path, stop):
    first = rl_cluster("train", "env=tests.witnesses:Witness", "workers=0", stop, "--out=-it's here", cwd=tmp_path)
    run = Run(tmp_path / "-it's here")
    steps = run.summary["steps"]
    assert rl_cluster(*offered("resume", first), cwd=tmp_path).returncode == 0
    assert run.summary["steps"] >= 2 * steps


def test_a_failure_exits_with_1_and_shows_the_users_traceback_and_the_folder(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gymnasium\n"
        "class Breaks(gymnasium.Wrapper):\n"
        "    steps = 0\n"
        "    def step(self, action):\n"
        "        print('chatter')\n"
        "        self.steps += 1\n"
        "        assert self.steps < 20, 'the solver diverged'\n"
        "        return self.env.step(action)\n"
    )
    result = rl_cluster("train", *LOCAL, "wrappers=[mine.py:Breaks]", "--out", "run", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert 'mine.py", line 7' in result.stderr and f"rl_cluster{os.sep}" not in result.stderr
    assert said(result)[-1].endswith(str(tmp_path / "run"))
    assert "the solver diverged" in Run(tmp_path / "run").summary["error"]
