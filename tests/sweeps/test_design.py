import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_cluster.errors import JobError
from rl_cluster.job_file import parse_overrides, read_settings
from rl_cluster.methods.actor_critic import A3C
from rl_cluster.methods.ppo import PPO
from rl_cluster.sweeps.design import Design, Range
from rl_cluster.sweeps.sweep_folder import design_for

GAMMA = "tune.space.gamma={uniform: [0.9, 1]}"


def design(*words):
    return design_for({"env": "CartPole-v1"}, parse_overrides(words), None)


def test_numbers_in_a_grid_are_numbers():
    made = design("tune.space.learning_rate=[1e-3]", "tune.space.env_kwargs.size=[1e6, 1_000]")
    assert [(job.method.learning_rate, job.env_kwargs["size"]) for job in made.jobs] == [
        (0.001, 1_000_000),
        (0.001, 1000),
    ]


def test_each_algorithm_brings_its_own_defaults_and_env_may_be_an_axis_alone():
    made = Design({"tune": {"space": {"algorithm": ["a3c", "ppo"], "env": ["Acrobot-v1"]}}})
    assert [job.method.learning_rate for job in made.jobs] == [A3C().learning_rate, PPO().learning_rate]


def test_two_spellings_of_one_job_are_one_point():
    assert len(design("tune.space.gamma=[1, 1.0, 0.5]").points) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no tune section"),
        (["tune.seed=3"], "unknown key 'seed'; did you mean seeds"),
        (["tune.space.learning_rat=[1]"], "did you mean learning_rate"),
        (["tune.space.gamma={unifrom: [0, 1]}"], "tune.space.gamma: .*did you mean uniform"),
        (["tune.space.gamma=[]"], "tune.space.gamma: .*at least 1"),
        (["tune.space.gamma=0.9"], "tune.space.gamma: .*list"),
        (["tune.space.gamma=[0.9, 1.5]"], "with gamma=1.5: gamma: .*less than or equal to 1"),
        (["tune.space.gamma={uniform: [0.9, 1.1]}"], "with gamma=1.1"),
        (["tune.space.gamma={choice: [0.9, 2, 1]}"], "with gamma=2"),
        (["tune.space.gamma={uniform: [1, 0.9]}"], "low end"),
        (["tune.space.gamma={loguniform: [0, 1]}"], "greater than 0"),
        (["tune.space.envs_per_worker={uniform: [1, 8]}"], "envs_per_worker: .*integer"),
        (["tune.space.algorithm=[ppo, a3c]", "clip=0.1"], "with algorithm=a3c: clip: a3c would ignore it"),
        ([f"tune.space.env_kwargs.{key}=[1,2,3,4,5,6,7,8,9,10]" for key in "abcdefghi"], "3,000,000,000 trials"),
        (["tune.space.env_kwargs.limit=[1, .inf]"], "env_kwargs.limit must be finite"),
        (["tune.space.env_kwargs={choice: [{limit: !tuple [.nan]}]}"], "env_kwargs must be finite"),
        (["tune.space.seed=[1, 2]"], "set tune.seeds"),
        ([GAMMA, "workers={min: 1, max: 2}"], "worker count is fixed"),
        ([GAMMA, "tune.rank_by=steps"], "stop.return"),
        ([GAMMA, "tune.scheduler=asha", "stop.seconds=5"], "needs stop.steps"),
        ([GAMMA, "tune.check_steps=5"], "without a scheduler"),
        (["tune.space.gamma=[0.9]", "tune.search=optuna"], "needs a range"),
        (["tune.space.env_kwargs.g={uniform: [1, 9]}", "tune.search=optuna"], "different environments"),
        (["tune.space.optimizer={choice: [sgd, adam]}", "tune.scheduler=pbt"], "cannot change optimizer"),
    ],
)
def test_a_wrong_design_is_refused_by_name(words, message):
    with pytest.raises(JobError, match=message):
        design(*words)


def test_a_value_that_an_axis_would_hide_is_refused():
    with pytest.raises(JobError, match="gamma is an axis"):
        design_for({"env": "CartPole-v1", "tune": {"space": {"gamma": [0.9]}}}, {"gamma": 0.5}, None)


def test_a_refusal_imports_neither_ray_nor_torch(tmp_path):
    words = ["tune", "env=CartPole-v1", "tune.space.gama=[0.9]"]
    command = [sys.executable, "-X", "importtime", "-m", "rl_cluster", *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "did you mean gamma" in done.stderr and "Traceback" not in done.stderr
    assert not {"ray", "torch"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not list(tmp_path.iterdir())


@given(st.sampled_from(["uniform", "loguniform", "randint"]), st.integers(1, 99), st.integers(1, 99), st.floats(0, 1))
def test_a_range_keeps_within_its_ends_and_finds_its_values_again(kind, low, width, place):
    axis = Range.model_validate({kind: [low, low + width]})
    value = axis.at(place)
    assert low <= value <= low + width - (kind == "randint")
    assert axis.at(axis.quantile_of(value)) == value


@pytest.mark.parametrize("name", ["grid", "asha", "population", "methods"])
def test_the_ready_sweeps_are_valid(name):
    made = Design(read_settings(Path(__file__).parents[2] / "jobs" / f"{name}.yaml"))
    assert len(made.points) * made.samples >= 8
