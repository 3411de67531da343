import json
from collections import Counter
from statistics import median

import pytest

from rl_cluster.errors import JobError
from rl_cluster.sweeps.ranking import rank
from rl_cluster.sweeps.schedule import due
from tests.sweeps.scored import open_sweep, play

GRID = {"space": {"gamma": [0.9, 0.99]}, "seeds": 2}
SEARCH = {"space": {"gamma": {"uniform": [0, 1]}}, "samples": 27, "seeds": 2}


def gamma(values, seed):
    return values["gamma"]


@pytest.mark.parametrize(
    ("tune", "settings", "missing"),
    [
        ({}, {}, 0),
        ({"seeds": 3}, {}, 2),
        ({"space": {"gamma": [0.5, 0.99, 0.9]}}, {}, 2),
        ({"space": {"gamma": [0.9, 0.99], "entropy_weight": [0, 0.1]}}, {}, 4),
        ({"space": {"gamma": [0.99]}}, {"checkpoint_seconds": 5}, 0),
        ({}, {"keep_every_steps": 1000}, 0),
        ({}, {"stop": {"steps": 20_000}}, 4),
    ],
)
def test_only_the_missing_work_is_due(tmp_path, tune, settings, missing):
    play(open_sweep(tmp_path, GRID, algorithm="a3c"), gamma)
    assert len(list(due(open_sweep(tmp_path, GRID | tune, algorithm="a3c", **settings)))) == missing


def test_a_falling_step_size_starts_afresh_under_a_new_budget(tmp_path):
    first = play(open_sweep(tmp_path, GRID, schedule="linear"), gamma)
    second = play(open_sweep(tmp_path, GRID, schedule="linear", stop={"steps": 20_000}), gamma)
    assert len({rung_trial.trial for rung_trial in first + second}) == 8


def test_failures_are_tried_again_on_resume_only(tmp_path):
    assert len(play(open_sweep(tmp_path, GRID), lambda values, seed: {"error": "boom"} if seed == 1 else 5)) == 4
    assert [rung_trial.seed for rung_trial in due(open_sweep(tmp_path, GRID))] == [1, 1]


def test_changes_that_would_mix_unlike_trials_are_refused(tmp_path):
    play(open_sweep(tmp_path, GRID), gamma)
    (tmp_path / "000-seed1" / "summary.json").write_text('{"steps": 5000}')
    with pytest.raises(JobError, match="learning_rate cannot change"):
        open_sweep(tmp_path, GRID, learning_rate=0.1)
    with pytest.raises(JobError, match=r"stop.steps cannot be lowered to 4000"):
        open_sweep(tmp_path, GRID, stop={"steps": 4000})
    open_sweep(tmp_path, GRID, stop={"steps": 6000})
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(JobError, match="format 2"):
        open_sweep(tmp_path, GRID)


@pytest.mark.parametrize("axis", [{"uniform": [0.6, 0.7]}, {"choice": [0.5, 0.6, 0.7]}])
def test_another_range_is_drawn_afresh_and_the_first_can_come_back(tmp_path, axis):
    first = SEARCH | {"space": {"gamma": {"choice": [0.5, 0.6]}}}
    play(open_sweep(tmp_path, first), gamma)
    sweep = open_sweep(tmp_path, first | {"space": {"gamma": axis}})
    assert len(play(sweep, gamma)) == 54 and rank(sweep)[0]["score"] > 0.65
    assert not list(due(open_sweep(tmp_path, first)))


@pytest.mark.parametrize(
    ("scheduler", "tune", "settings", "message"),
    [
        ("none", {"scheduler": "asha"}, {}, "from none to asha"),
        ("pbt", {"scheduler": "none"}, {}, "from pbt to none"),
        ("asha", {"check_steps": 500}, {}, "check_steps cannot change"),
        ("asha", {}, {"evaluation": {"episodes": 3}}, "evaluation cannot change"),
        ("pbt", {}, {"stop": {"steps": 9000, "return": 5}}, "only in its steps"),
        ("pbt", {"seeds": 3}, {}, "seeds cannot grow"),
        ("pbt", {"samples": 4}, {}, "samples cannot grow"),
    ],
)
def test_a_schedulers_comparisons_stay_alike(tmp_path, scheduler, tune, settings, message):
    first = SEARCH | {"samples": 3, "scheduler": scheduler}
    play(open_sweep(tmp_path, first), lambda values, seed: 1)
    with pytest.raises(JobError, match=message):
        open_sweep(tmp_path, first | tune, **settings)
    assert any(due(open_sweep(tmp_path, first, stop={"steps": 20_000})))


def test_more_samples_keep_the_earlier_draws(tmp_path_factory):
    few, many = (open_sweep(tmp_path_factory.mktemp("s"), SEARCH | {"samples": count}) for count in (3, 5))
    drawn = [item.drawn["gamma"] for item in many.configurations]
    assert [item.drawn["gamma"] for item in few.configurations] == drawn[:3] and len(set(drawn)) == 5


def test_asha_keeps_a_third_with_all_their_seeds_across_an_interruption(tmp_path):
    tune = SEARCH | {"scheduler": "asha"}
    rung_trials = play(open_sweep(tmp_path, tune), gamma, most=61)
    rung_trials += play(sweep := open_sweep(tmp_path, tune), gamma)
    assert Counter(rung_trial.milestone for rung_trial in rung_trials) == {1000: 54, 3000: 18, None: 6}
    rows = rank(sweep)
    assert [row["score"] for row in rows] == sorted((row["values"]["gamma"] for row in rows), reverse=True)
    assert [row["rank"] for row in rows[:4]] == [1, 2, 3, None] and rows[3]["status"] == "scored at 3,000 steps"


def test_asha_promotes_without_waiting_for_stragglers(tmp_path):
    play(sweep := open_sweep(tmp_path, SEARCH | {"scheduler": "asha"}), gamma, most=53)
    assert Counter(rung_trial.milestone for rung_trial in due(sweep)) == {1000: 1, 3000: 16}


def test_asha_takes_a_winner_to_the_end_in_each_environment(tmp_path):
    space = {"env": ["CartPole-v1", "Acrobot-v1"], "gamma": [0.1, 0.2]}
    sweep = open_sweep(tmp_path, {"space": space, "scheduler": "asha"})
    play(sweep, lambda values, seed: values["gamma"] - 500 * (values["env"] == "Acrobot-v1"))
    assert [list(row["values"].values()) for row in rank(sweep) if row["rank"]] == [[env, 0.2] for env in space["env"]]


def test_optuna_closes_in_on_the_best_across_an_interruption(tmp_path):
    space = SEARCH["space"] | {"network.hidden": {"choice": [[8], [16, 16]]}}
    tune = SEARCH | {"search": "optuna", "space": space}

    def error(values):
        return abs(values["gamma"] - 0.8)

    rung_trials = play(open_sweep(tmp_path, tune), lambda values, seed: -error(values), most=21)
    rung_trials += play(sweep := open_sweep(tmp_path, tune), lambda values, seed: -error(values))
    errors = [error(item.drawn) for item in sweep.configurations]
    assert len(rung_trials) == 54 and median(errors[-10:]) < median(errors[:10]) / 2
