"""Which episodes are played, on what, and how many of them count."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import stdtrit

import rl_cluster
from rl_cluster import JobError
from rl_cluster.evaluation.results import student_quantile
from rl_cluster.evaluation.seeding import period
from tests.evaluation.simulators import Ledger

HERE = "tests.evaluation.simulators"
LEDGER = {"env": f"{HERE}:Ledger", "stop": {"steps": 100}}


@given(st.integers(1, 30) | st.integers(1, 10**6))
def test_students_quantile_is_scipys(degrees):
    assert student_quantile(degrees) == pytest.approx(stdtrit(degrees, 0.975), rel=1e-4)


@given(st.integers(1, 30), st.integers(0, 100))
def test_a_cycle_counts_once(length, more):
    assert period([place % length for place in range(length + more)]) == length


def test_episodes_that_repeat_by_chance_all_count():
    assert period(list("abbabaaab")) == 9


def test_a_simulator_that_ignores_its_seed_plays_each_of_its_scenarios(train):
    run = train(**LEDGER)
    for result in (run.summary["best"], rl_cluster.evaluate(run), rl_cluster.evaluate(run, 50)):
        assert (result["score"], result["episodes"], result["info"]) == (9.5, 20, {"page": 9.5})
        assert result["interval"] == pytest.approx([6.73, 12.27], abs=0.01)


@pytest.mark.parametrize("pages", [365, 82, 41])
def test_a_round_is_spread_over_a_long_list_of_scenarios_and_is_the_same_for_every_policy(train, pages):
    run = train(**LEDGER, env_kwargs={"pages": pages})
    whole = rl_cluster.evaluate(run, pages)
    assert (whole["score"], whole["episodes"]) == ((pages - 1) / 2, pages)
    assert rl_cluster.evaluate(run)["episodes"] == 20 and run.summary["best"]["actions"] == "greedy"
    low, high = run.summary["best"]["interval"]
    assert low < whole["score"] < high


@pytest.mark.parametrize("slow_part", ["reset", "start"])
def test_a_list_that_is_slower_to_load_is_still_spread_over_for_the_reported_score(train, slow_part):
    class Loaded(Ledger):
        def __init__(self):
            super().__init__(pages=365)
            time.sleep(0.1 * (slow_part == "start"))

        def reset(self, **arguments):
            time.sleep(0.001 * (slow_part == "reset"))
            return super().reset(**arguments)

    best = train(**LEDGER | {"env": Loaded}, envs_per_worker=1).summary["best"]
    low, high = best["interval"]
    assert low < 182 < high and high - low > 50 and not best["caveat"]


def test_neighbours_in_a_list_that_is_too_slow_to_skip_through_get_a_caveat(train):
    class Heavy(Ledger):
        def reset(self, **arguments):
            time.sleep(0.03)
            return super().reset(**arguments)

    job = {"env": Heavy, "env_kwargs": {"pages": 365}, "envs_per_worker": 1, "stop": {"steps": 1}}
    run = train(**job, evaluation={"seconds": 0})
    with pytest.warns(UserWarning, match="neighbours in the simulator's own order"):
        rl_cluster.evaluate(run, env=Heavy, latest=True)


def test_a_score_on_the_scenarios_that_chose_the_policy_says_so(train):
    best = train(**LEDGER, evaluation={"options": [{"page": 1}, {"page": 2}]}).summary["best"]
    assert "its scenarios also chose this policy" in best["caveat"]


def test_a_list_with_an_end_is_played_from_its_start(train):
    class Short(Ledger):
        def reset(self, *, seed=None, options=None):
            self.page = range(8)[self.page + 1]
            return 0, {}

    assert train(**LEDGER, evaluation={"env": Short, "episodes": 8}).summary["best"]["score"] == 3.5


def test_a_scenario_that_fails_is_not_left_out_of_the_score(train):
    summary = train(**LEDGER, evaluation={"options": [{"page": 1}, {"page": 2}, {"pgae": 3}, {"page": 4}]}).summary
    assert (summary["best"], summary["final_evaluation"]) == (None, "failed")
    assert "KeyError" in summary["incidents"][0]["message"]


def test_copies_that_would_all_draw_the_same_numbers_give_different_episodes(train):
    result = rl_cluster.evaluate(train(**LEDGER | {"env": f"{HERE}:PrivateLuck"}), 100)
    assert result["episodes"] == 100 and result["std_return"] == pytest.approx(1, abs=0.25)


def test_one_episode_that_cannot_differ_counts_once(train):
    run = train(**LEDGER, env_kwargs={"pages": 1})
    result = rl_cluster.evaluate(run, greedy=True)
    assert (result["episodes"], result["episodes_played"], result["interval"]) == (1, 20, None)
    assert "only 1 of its 20 episodes differed" in run.summary["best"]["caveat"]


def test_each_scenario_is_played_once(train):
    run = train(**LEDGER, evaluation={"options": [{"page": 4}, {"page": 9}, {"page": 50}], "every_steps": 50})
    for result in (run.summary["best"], rl_cluster.evaluate(run)):
        assert (result["score"], result["episodes"]) == (21, 3)
    assert rl_cluster.evaluate(run, 30)["episodes"] == 3
    assert rl_cluster.evaluate(run, **{"evaluation.options": [{"page": 1}]})["score"] == 1


def test_evaluation_has_arguments_over_the_jobs_own_and_a_later_key_goes_over_both(train):
    run = train(**LEDGER, env_kwargs={"pages": 2, "bonus": 1}, evaluation={"env_kwargs": {"bonus": 100}})
    assert run.summary["return_mean"] < 2 and run.summary["best"]["score"] == rl_cluster.evaluate(run)["score"] == 100.5
    assert rl_cluster.evaluate(run, **{"env_kwargs.bonus": 7})["score"] == 7.5
    assert rl_cluster.evaluate(run, **{"env_kwargs.pages": 4})["score"] == 101.5


def test_evaluation_has_its_own_environment_and_wrappers(train):
    clipped = [{"name": "gymnasium.wrappers:ClipReward", "kwargs": {"max_reward": -5}}]
    run = train(**LEDGER, wrappers=clipped, evaluation={"wrappers": []})
    assert (run.summary["return_mean"], run.summary["best"]["score"]) == (-5, 9.5)
    run = train(**LEDGER, env_kwargs={"bonus": 100}, evaluation={"env": f"{HERE}:PrivateLuck"})
    assert abs(run.summary["best"]["score"]) < 1 and abs(rl_cluster.evaluate(run)["score"]) < 1


def test_a_finished_run_is_judged_again_under_another_evaluation(train):
    run = train(**LEDGER)
    steps = run.summary["steps"]
    rl_cluster.resume(run, progress=False, **{"evaluation.env_kwargs.bonus": 10})
    assert (run.summary["best"]["score"], run.summary["steps"]) == (19.5, steps)


@pytest.mark.parametrize(
    ("evaluation", "message"),
    [
        ({"env": "CartPole-v1"}, "evaluation: the policy was trained with the observation_space"),
        ({"env_kwargs": {"page": 1}}, "evaluation: env_kwargs do not fit Ledger"),
        ({"options": [3]}, r"evaluation\.options\.0"),
        ({"options": []}, r"evaluation\.options"),
        ({"options": [{"page": "${NO_SUCH_PAGE}"}]}, "NO_SUCH_PAGE"),
    ],
)
def test_an_evaluation_that_cannot_work_is_refused_before_training(train, tmp_path, evaluation, message):
    with pytest.raises(JobError, match=message):
        train(**LEDGER, evaluation=evaluation)
    assert not list(tmp_path.iterdir())
