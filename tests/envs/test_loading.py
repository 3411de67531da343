"""Code that is not installed, in this process and on Ray."""

import subprocess
import sys

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

import rl_cluster
from rl_cluster import JobError
from rl_cluster.envs.task import check_task
from rl_cluster.job_loading import make_job
from tests.probes import Clock

pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding environment")
BRIEF = {"stop": {"steps": 400}, "envs_per_worker": 2}
MY_ENV = """
import pathlib

import gymnasium

import map_sibling


class Cell(gymnasium.spaces.Discrete):
    pass


class Walk(gymnasium.Env):
    observation_space, action_space = Cell(2), Cell(2)

    def __init__(self, env_index, pay=1):
        self.pay = pay * map_sibling.total("data/map.csv")
        # Like a port, this name can have one holder at a time.
        self.claim = pathlib.Path(f"held-{env_index}")
        self.claim.touch(exist_ok=False)
        pathlib.Path(f"used-{env_index}").touch()

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, self.pay, True, False, {}

    def close(self):
        self.claim.unlink()


class Bonus(gymnasium.RewardWrapper):
    def __init__(self, env, amount):
        super().__init__(env)
        self.amount = amount

    def reward(self, reward):
        return reward + self.amount


gymnasium.register("Stroll-v0", Walk, kwargs={"pay": 2})
"""
SCRIPT = """
import sys

import gymnasium
import rl_cluster

PAY = 3.0


class Mine(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return [0, 1], {}

    def step(self, action):
        return [0, 1], PAY, True, False, {}


class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


def trunk(space):
    import torch

    return torch.nn.Linear(2, 3)


given = {"env": lambda: Mine(), "wrappers": [Doubled], "network.trunk": trunk}
run = rl_cluster.train(**given, workers=1, stop={"steps": 500}, out=sys.argv[1], progress=False)
print(run.summary["return_mean"], rl_cluster.evaluate(run, 2, **given)["mean_return"])
print(rl_cluster.load_policy(run, trunk=trunk).act([0, 1]) in (0, 1))
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "data").mkdir(parents=True)
    (folder / "data/map.csv").write_text("3,4")
    (folder / "map_sibling.py").write_text("def total(path):\n    return sum(map(int, open(path).read().split(',')))\n")
    (folder / "my_env.py").write_text(MY_ENV)
    (folder / "job.yaml").write_text(
        "env: my_env.py:Walk\nwrappers: [{name: my_env.py:Bonus, kwargs: {amount: 100}}]\n"
    )
    return folder


@pytest.mark.parametrize(("env", "total"), [("my_env.py:Walk", 107), ("my_env.py:Stroll-v0", 114)])
@pytest.mark.parametrize("on_ray", [False, True])
def test_a_file_beside_the_job_finds_its_sibling_its_data_and_its_own_index(
    request, train, project, on_ray, env, total
):
    if on_ray:
        request.getfixturevalue("ray_here")
    team = {"workers": 2} if on_ray else {"interleave": 2}
    evaluation = {"every_steps": 200, "episodes": 2}
    run = train(project / "job.yaml", env=env, algorithm="a2c", evaluation=evaluation, **team, **BRIEF)
    # Seeds make no difference to it, so evaluation needs only one copy.
    assert sorted(path.name for path in project.glob("used-*")) == [f"used-{index}" for index in range(5)]
    assert run.summary["return_mean"] == rl_cluster.evaluate(run, 2)["mean_return"] == total
    assert not list(project.glob("held-*"))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"env": "my_env.py:Wolk"}, "has no class or function 'Wolk'; it has: Cell, Walk, Bonus"),
        ({"env": "my_emv.py:Walk"}, r"there is no file .*my_emv\.py"),
        ({"env": "my_env.py"}, r"as my_env\.py:MyEnv"),
        ({"env": "no_such_module:Walk"}, "there is no module 'no_such_module'"),
        ({"env": "CartPol-v1"}, "Did you mean: `CartPole`"),
        ({"env_kwargs": {"pai": 1}}, "env_kwargs do not fit Walk.*'pai'"),
        ({"wrappers": ["my_env.py:Bonos"]}, "no class or function 'Bonos'"),
        ({"wrappers": ["my_env.py:Bonus"]}, "kwargs do not fit Bonus.*'amount'"),
    ],
)
def test_a_wrong_name_is_one_error_before_a_run_begins(train, project, settings, complaint):
    with pytest.raises(JobError, match=complaint):
        train(project / "job.yaml", workers=2, **settings)
    assert [path.name for path in project.parent.iterdir()] == ["project"]
    assert not list(project.glob("held-*"))


def test_a_run_of_a_python_object_asks_for_it_again(train):
    run = train(env=Clock, **BRIEF)
    with pytest.raises(JobError, match="env was a Python object"):
        rl_cluster.evaluate(run)
    assert rl_cluster.evaluate(run, 2, env=Clock)["mean_return"] == 1 + 2 + 3


@pytest.mark.slow
def test_classes_and_functions_of_a_script_reach_ray_actors(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py", "run"], cwd=tmp_path, capture_output=True, text=True, timeout=180
    )
    assert done.stdout.split() == ["6.0", "6.0", "True"], done.stderr


def test_a_slow_import_is_not_taken_for_a_slow_simulator(tmp_path, monkeypatch):
    (tmp_path / "slow_import.py").write_text("import time\nfrom tests.probes import Clock\n\ntime.sleep(1)\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(gymnasium.registry, "Slow-v0", EnvSpec("Slow-v0", "slow_import:Clock"))
    assert check_task(make_job({"env": "Slow-v0"})).start_seconds < 1


def test_arguments_are_each_instances_own_and_tuples_where_tuples_are_wanted(train):
    seen = []

    def factory(jobs, size: "int | tuple[int, int]", walls: list[tuple[int, int]], goal=(0, 0)):
        seen.append((jobs["left"].pop(), size, walls, goal))
        return Clock()

    given = {"jobs": {"left": [1]}, "size": [6, 6], "walls": [(1, 2)], "goal": [3, 0]}
    run = train(env=factory, env_kwargs=given, **BRIEF)
    rl_cluster.evaluate(run, 1, env=factory)
    assert len(seen) >= 5 and seen == [(1, (6, 6), [(1, 2)], (3, 0))] * len(seen)


def test_text_is_not_taken_for_a_flag(train):
    with pytest.raises(JobError, match=r"is_slippery is the text 'no'.*write true or false"):
        train(env="FrozenLake-v1", env_kwargs={"is_slippery": "no"})


def test_evaluate_keeps_clear_of_a_live_runs_indices(train, project):
    run = train(project / "job.yaml", interleave=2, **BRIEF)
    for index in range(6):
        (project / f"held-{index}").touch()
    assert rl_cluster.evaluate(run, 2, envs_per_worker=1)["mean_return"] == 107
