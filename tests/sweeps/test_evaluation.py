"""What a sweep makes of the environment that its trials are tested on."""

import json

import gymnasium
import pytest

import rl_cluster
from rl_cluster.sweeps.checking import check_environments
from rl_cluster.sweeps.choices import Choices
from rl_cluster.sweeps.design import Design
from rl_cluster.sweeps.ranking import rank
from rl_cluster.sweeps.schedule import due
from rl_cluster.sweeps.sweep_folder import SCORES
from tests.sweeps.scored import BASE, open_sweep, play

SHAPING = {"env_kwargs.shaping": [0, 1]}
UNSHAPED = {"evaluation": {"env_kwargs": {"shaping": 0}}}
DRAWN = {"uniform": [0, 1]}


@pytest.mark.parametrize(
    ("tune", "settings", "ranks"),
    [
        ({"space": SHAPING}, {}, [1, 1]),
        ({"space": SHAPING}, UNSHAPED, [1, 2]),
        ({"space": SHAPING}, {"evaluation": {"env_kwargs": {"split": "test"}}}, [1, 1]),
        ({"space": SHAPING, "rank_by": "steps"}, UNSHAPED | {"stop": {"return": 5}}, [1, 1]),
        ({"space": {"wrappers": [[], ["a.py:Bonus"]]}}, {"evaluation": {"wrappers": []}}, [1, 2]),
        ({"space": {"env_kwargs.shaping": DRAWN}, "samples": 2, "search": "optuna"}, UNSHAPED, [1, 2]),
        ({"space": {"evaluation.env_kwargs.level": [1, 2], "gamma": [0.5, 0.6]}}, {}, [1, 2, 1, 2]),
        ({"space": {"evaluation.env_kwargs.level": DRAWN}, "samples": 2}, {}, [1, 1]),
        ({"space": {"evaluation.options": [[{"day": 1}], [{"day": 2}]]}}, {}, [1, 1]),
    ],
)
def test_configurations_are_ranked_with_those_that_are_tested_alike(tmp_path, tune, settings, ranks):
    play(sweep := open_sweep(tmp_path, tune, **settings), lambda values, seed: 1)
    assert [row["rank"] for row in rank(sweep)] == ranks


def test_a_shaped_return_in_training_breaks_no_tie(tmp_path):
    sweep = open_sweep(tmp_path, {"space": SHAPING}, **UNSHAPED)
    play(sweep, lambda values, seed: {"score": 1, "return_mean": 1000 * values["env_kwargs.shaping"]})
    assert [(row["rank"], row["values"]["env_kwargs.shaping"]) for row in rank(sweep)] == [(1, 0), (2, 1)]


def test_optuna_cannot_search_for_the_easiest_test(tmp_path):
    with pytest.raises(rl_cluster.JobError, match=r"different environments; make evaluation\.env_kwargs\.level a list"):
        open_sweep(tmp_path, {"space": {"evaluation.env_kwargs.level": DRAWN}, "search": "optuna"})


@pytest.mark.parametrize(
    "evaluation",
    [
        {"episodes": 3},
        {"env_kwargs": {"size": (2, 3), "limit": float("inf")}},
        {"env": dict},
        {"options": [{"day": 1}]},
    ],
)
def test_another_evaluation_asks_once_for_new_scores_of_the_same_trials(tmp_path, evaluation):
    first = play(open_sweep(tmp_path, {}), lambda values, seed: 1)
    second = play(open_sweep(tmp_path, {}, evaluation=evaluation), lambda values, seed: 2)
    assert [rung_trial.trial for rung_trial in second] == [rung_trial.trial for rung_trial in first]
    sweep = open_sweep(tmp_path, {}, evaluation=evaluation)
    assert not list(due(sweep)) and rank(sweep)[0]["score"] == 2


def test_a_failed_evaluation_is_tried_again_on_resume(tmp_path):
    assert len(play(open_sweep(tmp_path, {}), lambda values, seed: None if seed == 2 else 1)) == 3
    assert [rung_trial.seed for rung_trial in due(open_sweep(tmp_path, {}))] == [2]


@pytest.mark.parametrize(("env", "message"), [("CartPoel-v1", "CartPoel"), ("Acrobot-v1", "observation_space")])
def test_a_wrong_test_environment_is_refused_before_any_trial(env, message):
    with pytest.raises(rl_cluster.JobError, match=f"(?s)evaluation.*{message}"):
        check_environments(Design(BASE | {"tune": {"space": {"evaluation.env": ["CartPole-v1", env]}}}), Choices())


def test_a_test_environment_that_only_the_script_has_registered_goes_to_the_trials():
    gymnasium.register("OnlyForTests-v0", lambda: gymnasium.make("CartPole-v1"))
    specs = check_environments(Design(BASE | {"evaluation": {"env": "OnlyForTests-v0"}, "tune": {}}), Choices())
    assert {spec.id for spec in specs} == {"CartPole-v1", "OnlyForTests-v0"}


@pytest.mark.slow
def test_a_population_is_compared_by_its_last_weights_and_ranked_at_the_end_by_its_best(ray_here, tmp_path):
    """The first member learns to score 5 and then collapses to 0. The second learns nothing."""
    job = {"env": "tests.evaluation.simulators:Turncoat", "env_kwargs": {"turn": 1000}, "envs_per_worker": 4}
    job |= {"workers": 0, "learning_rate": 0.02, "entropy_weight": 0.1, "stop": {"steps": 12_500}}
    tune = {"space": {"learning_rate": {"loguniform": [1e-30, 0.02]}}, "samples": 2, "seeds": 1, "concurrent": 1}
    tune |= {"scheduler": "pbt", "check_steps": 12_000}
    sweep = rl_cluster.tune(**job, tune=tune, out=tmp_path, progress=False)
    trials = {row["configuration"]: sweep.path / row["trials"][0] for row in sweep.summary["ranking"]}
    collapsed, idle = (json.loads((trials[member] / SCORES).read_text()) for member in (0, 1))
    assert collapsed["12000"]["score"] < 1 < idle["12000"]["score"] < 5 == collapsed["final"]["score"]
    members = json.loads((sweep.path / "sweep.json").read_text())["configurations"]
    assert [[exploit["donor"] for exploit in member["exploits"]] for member in members] == [[1], []]
