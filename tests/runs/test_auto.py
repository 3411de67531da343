"""`algorithm: auto` chooses once, says so, and leaves a job that repeats the choice."""

import json

import numpy as np
import pytest

import rl_cluster
from benchmarks.defaults import LEAST_MEDIAN, LEAST_RETURN, long_run, scaled_score
from rl_cluster.errors import JobError
from rl_cluster.job_file import plain, read_settings
from rl_cluster.job_loading import load_job
from rl_cluster.runs.checkpoints import load_checkpoint
from rl_cluster.runs.preparation import prepare, prepare_resume
from tests.methods.probes import Match

TINY = {"env": "Pendulum-v1", "stop": {"steps": 1500}, "evaluation": {"seconds": 0}}
GOALS = {"env": "tests.replay.simulators:Reach"}
SLOW = {"env": "tests.cluster.faulty:Faulty", "env_kwargs": {"step_seconds": 0.003}}


def chosen(**settings):
    return plain(prepare(load_job(None, {"env": "Pendulum-v1", "workers": 0} | settings)).plan.job)


def test_it_says_what_it_chose_and_its_job_file_repeats_the_run(train, capsys):
    first = train(**TINY, progress=True)
    [line] = [line for line in capsys.readouterr().err.splitlines() if "auto" in line]
    job = read_settings(first.path / "job.yaml")
    assert f"chose {job['algorithm']} (batch_steps={job['batch_steps']} " in line and "cheap steps" in line
    again = train(first.path / "job.yaml")
    assert read_settings(again.path / "job.yaml") == job
    np.testing.assert_array_equal(*(load_checkpoint(run.path).snapshot.weights for run in (first, again)))


def test_the_stored_cost_of_a_step_holds_on_a_machine_where_steps_take_longer():
    here, there = chosen(**SLOW), chosen(**SLOW, step_cost="cheap")
    assert (here["step_cost"], there["step_cost"]) == ("moderate", "cheap")
    assert here["epochs"] > there["epochs"] == chosen()["epochs"]


def test_the_choice_is_the_same_on_any_number_of_workers():
    assert chosen(workers=1) | {"workers": 64} == chosen(workers=64)


def test_the_jobs_keys_replace_its_own_even_at_the_methods_defaults():
    given = {"learning_rate": 1e-3, "schedule": "constant", "pair_episodes": False, "momentum": 0.5}
    network = {"log_std": -0.5, "activation": "tanh", "normalize_critic": False}
    job, free = chosen(**given, network=network), chosen()
    assert given.items() <= job.items() and network.items() <= job["network"].items()
    assert job["kl_target"] == free["kl_target"] > 0


@pytest.mark.parametrize(
    ("keys", "algorithm"),
    [
        ({"pushes_per_update": 2}, "a3c"),
        ({"critic_fit": "lbfgs", "clip": 0.1}, "ppo"),
        ({"kl_limit": 0.02}, "trpo"),
        ({"env": "CartPole-v1", "epsilon": 0.2}, "q-learning"),
        ({"baseline": "critic", "epochs": 3}, "reinforce"),
    ],
)
def test_it_chooses_a_method_that_has_all_the_jobs_keys(keys, algorithm):
    assert chosen(**keys) == chosen(**keys, algorithm=algorithm)


@pytest.mark.parametrize(
    ("keys", "algorithm"),
    [
        ({}, "sac"),
        ({"gamma": 0.9, "network": {"hidden": [32]}}, "sac"),
        ({"clip": 0.1}, "a3c-ppo"),
        ({"gamma": "auto"}, "a3c-ppo"),
        ({"network": {"kind": "lstm"}}, "a3c-ppo"),
    ],
    ids=str,
)
def test_a_task_with_goals_gets_sac_unless_the_jobs_keys_rule_it_out(keys, algorithm):
    assert chosen(**GOALS, **keys)["algorithm"] == algorithm


def test_sac_is_kept_by_a_run_that_starts_from_it_and_by_a_trial_that_goes_on(train):
    job = TINY | GOALS | {"stop": {"steps": 64}, "workers": 0}
    run = train(**job)
    stored = read_settings(run.path / "job.yaml")
    assert chosen(**GOALS, init_from=str(run.path))["algorithm"] == "sac"
    (run.path / "job.yaml").write_text(json.dumps(stored | {"return_steps": 7}))
    assert prepare_resume(run.path, load_job(None, job)).plan.job.method.return_steps == 7
    on_policy = train(**job, clip=0.1)
    assert chosen(**GOALS, init_from=str(on_policy.path))["algorithm"] == "a3c-ppo"


def test_keys_that_no_one_method_has_are_refused_by_name():
    with pytest.raises(JobError, match=r"kl_limit: a3c-ppo, which auto chose for clip, would ignore it.* of trpo"):
        chosen(clip=0.1, kl_limit=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {"rollout_steps": "episode"},
        {"objective": "average-reward"},
        {"stop": {"seconds": 0.2}},
        {"network": {"hidden": []}},
        {"network": {"shared": True}},
        {"network": {"kind": "lstm"}, "env_kwargs": {"does": "mixed"}},
        {"network": {"kind": "table"}, "env_kwargs": {"sees": "discrete"}},
        {"env_kwargs": {"sees": "image"}},
    ],
    ids=str,
)
def test_its_choices_fit_whatever_else_the_job_asks_for(train, settings):
    assert train(**TINY | {"env": Match} | settings).summary["updates"] > 0


@pytest.mark.parametrize(("first", "second"), [("a3c", "auto"), ("auto", "ppo")])
def test_init_from_keeps_the_network_of_its_run(train, first, second):
    source = train(**TINY, algorithm=first)
    assert train(**TINY, algorithm=second, init_from=str(source.path)).summary["network"] == source.summary["network"]


def test_a_resume_keeps_the_choice_under_another_budget_or_none(train):
    run = train(**TINY)
    before = read_settings(run.path / "job.yaml")
    rl_cluster.resume(run, progress=False, **{"stop.steps": None, "stop.seconds": run.summary["seconds"] + 0.1})
    assert read_settings(run.path / "job.yaml") | {"stop": before["stop"]} == before
    assert run.summary["steps"] > 1536


def test_a_small_grid_gets_dense_layers_and_so_does_a_run_that_starts_from_it(train):
    job = {"env": "minigrid:MiniGrid-Empty-5x5-v0", "wrappers": ["minigrid.wrappers:ImgObsWrapper"]}
    job |= {"stop": {"steps": 256}, "evaluation": {"seconds": 0}}
    first = train(**job)
    later, convolutional = train(**job, init_from=first.path), train(**job, network={"kind": "cnn"})
    assert first.summary["network"] == later.summary["network"] != convolutional.summary["network"]
    assert read_settings(later.path / "job.yaml")["optimizer"] == "muon"


def test_a_sweep_over_budgets_chooses_for_each(ray_here, tmp_path):
    job = {"env": "CartPole-v1", "workers": 0, "evaluation": {"episodes": 2}, "progress": False}
    sweep = rl_cluster.tune(**job, tune={"seeds": 1, "space": {"stop.steps": [600, 1000]}}, out=tmp_path / "sweep")
    trials = [read_settings(path) for path in sorted(sweep.path.glob("*-seed1/job.yaml"))]
    assert [trial["correlated_noise_steps"] for trial in trials] == [300, 500]


def test_a_sweep_chooses_once_for_the_trials_that_it_gains_later(ray_here, tmp_path):
    job = {"env": "CartPole-v1", "workers": 0, "stop": {"steps": 1000}, "evaluation": {"episodes": 2}}
    sweep = rl_cluster.tune(**job, tune={"seeds": 1}, out=tmp_path / "sweep", progress=False).path
    index = json.loads((sweep / "sweep.json").read_text())
    assert (
        read_settings(sweep / "best.yaml")["batch_steps"] == read_settings(sweep / "000-seed1/job.yaml")["batch_steps"]
    )
    # As another machine or release might have found.
    index["choices"]["step_costs"] = dict.fromkeys(index["choices"]["step_costs"], "moderate")
    [settings] = index["choices"]["settings"].values()
    settings["epochs"] = 2
    (sweep / "sweep.json").write_text(json.dumps(index))
    rl_cluster.resume(sweep, progress=False, **{"tune.seeds": 2, "stop.steps": 2000})
    first, second = (read_settings(sweep / f"000-seed{seed}/job.yaml") for seed in (1, 2))
    assert first | {"seed": 2} == second and (second["step_cost"], second["epochs"]) == ("moderate", 2)


def test_a_trial_of_ray_tune_keeps_its_choice_when_it_goes_on(train):
    run = train(**TINY)
    larger = load_job(None, TINY | {"stop": {"steps": 10**6}, "workers": 0, "epochs": 3})
    before, after = read_settings(run.path / "job.yaml"), plain(prepare_resume(run.path, larger).plan.job)
    assert after == before | {"stop": after["stop"], "epochs": 3}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 16])
@pytest.mark.parametrize("name", ["Pendulum", "MountainCar", "Pricing"])
def test_it_reaches_the_reference_with_only_an_environment_and_a_budget(name, workers):
    assert scaled_score(name, workers=workers, seed=7, ray=False, changes=[]) >= LEAST_MEDIAN


@pytest.mark.slow
def test_it_does_not_collapse_long_after_it_has_learned(ray_here):
    assert min(long_run(workers=4, seed=7, ray=True, changes=[]).values()) > LEAST_RETURN
