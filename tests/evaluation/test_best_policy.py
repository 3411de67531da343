"""A score belongs to the weights that earned it."""

import json
import shutil
import signal
from pathlib import Path
from statistics import fmean

import numpy as np
import onnxruntime
import pytest

import rl_cluster
from rl_cluster import JobError
from rl_cluster.runs import evaluation_manager
from rl_cluster.runs.checkpoints import load_checkpoint, serials
from tests.commands import ended, started, wait_until
from tests.commands import rl_cluster as command
from tests.evaluation.simulators import Alternate, Gamble, Metered, Noise, Turncoat
from tests.probes import Cue

TURNCOAT = {
    "algorithm": "a3c",
    "env": "tests.evaluation.simulators:Turncoat",
    "envs_per_worker": 4,
    "learning_rate": 0.02,
}
COLLAPSE = TURNCOAT | {"env_kwargs": {"turn": 1000}, "stop": {"steps": 12_000}, "entropy_weight": 0.1}


NO_ROOM = {"every_steps": 10**9}


def score(run, **options):
    return rl_cluster.evaluate(run, 50, **options)["mean_return"]


def test_a_run_that_collapses_hands_over_the_policy_from_before(train):
    run = train(**COLLAPSE)
    assert (score(run), run.summary["best"]["score"], score(run, best=True)) == (5, 5, 5)
    assert score(run, latest=True) == score(run, best=False) == 0
    assert (rl_cluster.load_policy(run).act([0.5]), rl_cluster.load_policy(run, latest=True).act([0.5])) == (1, 0)
    assert run.metrics[-1]["evaluation_steps"] == run.summary["steps"] and run.metrics[-1]["evaluation_score"] < 1
    assert sum("evaluation_score" in row for row in run.metrics) > 2


def test_the_weights_that_trained_best_are_evaluated_at_the_end_if_there_was_no_room_before(train):
    run = train(**COLLAPSE, evaluation={"every_steps": 10**6})
    assert score(run) == 5 and score(run, latest=True) == 0


@pytest.mark.parametrize(
    "change", [{}, {"evaluation.every_steps": 500}, {"env_kwargs.pay": 0.5}, {"evaluation.episodes": 3}]
)
def test_no_resume_loses_the_good_policy(train, change):
    run = train(**COLLAPSE)
    rl_cluster.resume(run, progress=False, **{"stop.steps": 14_000, "env_kwargs.turn": 0} | change)
    assert score(run) == run.summary["best"]["score"] == 5 * change.get("env_kwargs.pay", 1)
    assert score(run, latest=True) == 0


def test_a_collapse_to_a_steady_return_does_not_pass_for_perfect_after_a_restart(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            evaluation_manager.EvaluationManager, "conclude", lambda *given: (step for step in ())
        )  # As a signal would leave it.
        run = train(**COLLAPSE | {"entropy_weight": 0, "env_kwargs": {"turn": 500, "steady": True}}, evaluation=NO_ROOM)
    assert run.summary["return_mean"] == 0 and run.summary["final_evaluation"] == "due"
    assert score(run, **{"env_kwargs.turn": 10**9}) == 5


def test_a_resume_without_evaluation_gives_its_latest_weights(train):
    run = train(**TURNCOAT, stop={"steps": 10})
    rl_cluster.resume(run, progress=False, **{"stop.steps": 500, "evaluation.seconds": 0})
    with pytest.warns(UserWarning, match="without evaluation"):
        assert rl_cluster.evaluate(run)["steps"] == run.summary["steps"] and run.summary["best"] is None


def test_a_rare_penalty_that_a_short_round_would_miss_still_counts(train):
    run = train(env=Gamble, stop={"steps": 100_000})
    assert rl_cluster.load_policy(run).act([0.5]) == 0 and run.summary["best"]["score"] == 10
    assert "rare returns" in run.summary["best"]["caveat"]


def test_a_stored_best_that_evaluation_never_chose_is_not_given_unasked(tmp_path):
    stored = Path(__file__).parents[1] / "stored/format-1"
    by_training, by_evaluation = (shutil.copytree(stored / name, tmp_path / name) for name in ("a3c", "evaluated"))
    result = command("evaluate", by_training, cwd=tmp_path)
    assert "checkpoint latest" in result.stdout and result.stderr.endswith("so this is its latest\n")
    with pytest.warns(UserWarning, match="so this is its latest"):
        rl_cluster.load_policy(by_training)
    assert (rl_cluster.evaluate(by_evaluation)["steps"], rl_cluster.evaluate(by_evaluation)["notices"]) == (3508, [])
    steps = rl_cluster.evaluate(by_training, best=True)["steps"]
    rl_cluster.resume(by_training, progress=False, workers=0, **{"stop.steps": 9000})
    assert steps in serials(by_training, "kept")


def test_the_reported_score_is_not_the_luck_that_chose_the_policy(train):
    job = {"env": Noise, "stop": {"steps": 2000}, "evaluation": {"every_steps": 200, "episodes": 4}}
    runs = [train(**job, seed=seed, envs_per_worker=8, network={"hidden": []}) for seed in range(20)]
    luckiest = fmean(max(row.get("evaluation_score", -9) for row in run.metrics) for run in runs)
    assert luckiest > 0.6
    assert fmean(run.summary["best"]["score"] for run in runs) == pytest.approx(0, abs=0.33)  # Three standard errors.


def test_the_user_gets_the_way_of_acting_that_scores(train, tmp_path):
    run = train(env=Alternate, stop={"steps": 3000})
    assert run.summary["best"]["actions"] == rl_cluster.evaluate(run, env=Alternate)["actions"] == "sampled"
    assert score(run, env=Alternate) > 8 and score(run, env=Alternate, greedy=True) == 0
    policy = rl_cluster.load_policy(run)
    assert len(set(policy.act([0] * 99))) == 2 and len(set(policy.act([0] * 99, greedy=True))) == 1
    rl_cluster.export(run, tmp_path / "policy.onnx")
    actions = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"observation": np.zeros(99, int)})[0]
    assert len(set(actions)) == 2


def test_a_target_that_only_training_meets_does_not_end_the_run(train):
    def flattering(env_index):
        return Cue() if env_index < 4 else _Unwinnable()

    run = train(env=flattering, envs_per_worker=4, stop={"return": 0.8, "steps": 6000})
    assert run.summary["return_mean"] > 0.8 and run.summary["stop_reason"] == "steps"


class _Unwinnable(Cue):
    def step(self, action):
        return *super().step(action)[:1], 0.0, True, False, {}


@pytest.mark.parametrize("algorithm", ["a3c", "nelder-mead"])
def test_a_target_that_ended_a_run_was_earned_by_stored_weights(train, algorithm):
    run = train(env="CartPole-v1", algorithm=algorithm, stop={"return": 300, "steps": 3_000_000}, seed=3)
    met = run.summary["confirmed"]
    assert run.summary["stop_reason"] == met["key"] == "return"
    assert score(run, checkpoint=met["steps"], greedy=met["actions"] == "greedy") > 285 < score(run)
    with pytest.raises(JobError, match=r"already reached stop\.return"):
        rl_cluster.resume(run, seed=4)


def test_a_target_is_confirmed_on_the_training_environment_and_the_best_is_scored_on_the_other(train):
    run = train(**TURNCOAT, stop={"return": 4.5, "steps": 20_000}, evaluation={"env_kwargs": {"pay": 0.1}})
    assert run.summary["stop_reason"] == "return" and run.summary["best"]["score"] == pytest.approx(0.5)


def test_periodic_evaluation_takes_at_most_a_twentieth_of_the_steps(train):
    counts = []
    job = {"algorithm": "a3c", "envs_per_worker": 8, "stop": {"steps": 40_000}}
    run = train(env=lambda env_index: Metered(env_index, counts, 8), **job)
    during = counts[: len(counts) - counts[::-1].index("training")]
    assert 0.01 < during.count("evaluation") / len(during) <= 0.05
    assert any("evaluation_score" in row for row in run.metrics[:-1])


def test_a_slow_simulator_gets_small_rounds_that_never_overdraw_a_twentieth_of_its_steps(train):
    evaluated = []

    class Slow(Turncoat):
        def __init__(self, env_index):
            super().__init__(env_index, pause=0.001)
            self.evaluated = env_index >= 4

        def step(self, action):
            evaluated.append(self.evaluated)
            return super().step(action)

    train(env=Slow, envs_per_worker=4, rollout_steps=16, stop={"steps": 2000})
    during = np.array(evaluated[: len(evaluated) - evaluated[::-1].index(False)])
    assert (during.cumsum() <= 0.05 * np.arange(1, len(during) + 1)).all()
    assert 40 <= during.sum() < 100  # A whole round would be 100 steps.


def test_a_run_in_one_process_repeats_with_its_evaluations_and_learns_as_it_would_without(train):
    job = {"env": "CartPole-v1", "backend": "plain", "stop": {"steps": 20_000}, "interleave": 2}
    first, second, blind = train(**job), train(**job), train(**job, evaluation={"seconds": 0})
    scores = [[(row["steps"], row.get("evaluation_score")) for row in run.metrics] for run in (first, second)]
    assert scores[0] == scores[1] and first.summary["best"] == second.summary["best"]
    np.testing.assert_array_equal(*(load_checkpoint(run.path).snapshot.weights for run in (first, blind)))
    assert (blind.summary["best"], blind.summary["final_evaluation"]) == (None, "off")


def test_a_slow_simulators_score_says_what_it_rests_on(train):
    slow = {"env": "tests.cluster.faulty:Faulty", "env_kwargs": {"step_seconds": 0.01}, "envs_per_worker": 1}
    best = train(**slow, stop={"steps": 60}, evaluation={"seconds": 3}).summary["best"]
    assert best["episodes"] < 20 and f"rests on {best['episodes']} of the 20 episodes" in best["caveat"]


def test_a_final_evaluation_that_stop_seconds_cuts_short_loses_no_policy(train, monkeypatch):
    monkeypatch.setattr(evaluation_manager, "OVERTIME_SECONDS", 0.3)
    job = COLLAPSE | {
        "stop": {"seconds": 2},
        "evaluation": {"episodes": 1, "every_steps": 10**9, "env_kwargs": {"pause": 0.04}},
    }
    run = train(**job)
    assert run.summary["final_evaluation"] == "due" and serials(run.path, "contender")
    assert score(run, **{"env_kwargs.pause": 0}) == run.summary["best"]["score"] == 5


def test_after_a_signal_the_next_command_does_the_final_evaluation(tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(COLLAPSE | {"workers": 0, "stop": {"steps": 10**9}}))
    run = rl_cluster.Run(tmp_path / "run")
    with started("train", "job.yaml", "evaluation.every_steps=1e9", "--out", "run", cwd=tmp_path) as process:
        wait_until(lambda: process.poll() or (run.metrics and run.metrics[-1]["steps"] > 12_000))
        process.send_signal(signal.SIGINT)
        assert ended(process).returncode == 130
    assert (run.summary["final_evaluation"], run.summary["best"]) == ("due", None)
    result = command("evaluate", "run", "--json", cwd=tmp_path)
    assert json.loads(result.stdout)["mean_return"] == 5 and "doing the final evaluation" in result.stderr
    summary = run.summary
    assert (summary["status"], summary["final_evaluation"], summary["best"]["score"]) == ("interrupted", "done", 5)
    assert not serials(run.path, "contender")
    assert json.loads(command("evaluate", "run", "--json", "--latest", "--greedy", cwd=tmp_path).stdout)["score"] == 0


LEVELS = {"env": "tests.runs.steered:Levels", "stop": {"steps": 6000}}


def test_an_earlier_best_competes_again_when_its_test_environment_returns(train):
    run = train(**LEVELS, entropy_weight=0.3, evaluation={"env_kwargs": {"level": 0}})
    other = {"env_kwargs.level": 1, "evaluation.env_kwargs.level": 1, "stop.steps": 20_000}
    assert rl_cluster.load_policy(rl_cluster.resume(run, progress=False, **other)).act(0) == 1
    rl_cluster.resume(run, progress=False, **{"evaluation.env_kwargs.level": 0})
    assert run.summary["best"]["score"] == 1 and run.summary["best"]["steps"] < 7000


def test_after_a_kill_a_kept_checkpoint_that_is_newer_than_the_latest_competes(train, tmp_path):
    def copy_as_a_kill_would_leave_it(metrics, run):
        if metrics["steps"] > 5000:
            shutil.copytree(run.path, tmp_path / "killed", dirs_exist_ok=True)
            run.stop()

    job = LEVELS | {"env_kwargs": {"level": 1}, "stop": {"steps": 10_000}, "keep_every_steps": 4000}
    train(**job, evaluation={"every_steps": 10**6}, callbacks=[copy_as_a_kill_would_leave_it])
    result = rl_cluster.evaluate(tmp_path / "killed")
    assert (result["steps"], result["mean_return"]) == (4096, 1)
