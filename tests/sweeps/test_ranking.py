import csv

import pytest

from rl_cluster.job_loading import load_job
from rl_cluster.runs.run_folder import write_job
from rl_cluster.sweeps.ranking import rank, verdicts, write_ranking
from tests.sweeps.scored import open_sweep, play


def ranked(path, scores, tune=None, **settings):
    """`scores` has, for each value of gamma, a score or an outcome for each seed."""
    tune = {"space": {"gamma": list(scores)}, "seeds": len(next(iter(scores.values())))} | (tune or {})
    sweep = open_sweep(path, tune, **settings)
    play(sweep, lambda values, seed: scores[values["gamma"]][seed - 1])
    write_ranking(sweep, rows := rank(sweep))
    return rows


def order(rows):
    return [(row["rank"], row["values"]["gamma"]) for row in rows]


def test_one_lucky_run_does_not_win(tmp_path):
    rows = ranked(tmp_path, {0.1: [10, 11, 12, 9000], 0.2: [100, 101, 102, 103]})
    assert order(rows) == [(1, 0.2), (2, 0.1)]
    best = load_job(tmp_path / "best.yaml")
    assert (best.method.gamma, best.tune) == (0.2, None)


def test_the_verdict_says_whether_the_leaders_differ(tmp_path_factory):
    close = ranked(tmp_path_factory.mktemp("a"), {0.1: [90, 100, 120], 0.2: [95, 100, 110], 0.3: [1, 2, 3]})
    assert "cannot be told apart: 1 more" in verdicts(close)[0]
    assert "tune.seeds" in verdicts(close)[0] and "tune.seeds" not in verdicts(close, "pbt")[0]
    assert "clearly ahead" in verdicts(ranked(tmp_path_factory.mktemp("b"), {0.1: [99, 100, 101], 0.2: [1, 2, 3]}))[0]
    assert "cannot be told apart" in verdicts(ranked(tmp_path_factory.mktemp("c"), {0.1: [100], 0.2: [1]}))[0]


def test_at_a_ceiling_the_return_in_training_decides(tmp_path):
    rows = ranked(tmp_path, {gamma: [{"score": 500, "return_mean": gamma}] * 3 for gamma in (0.1, 0.2)})
    assert order(rows) == [(1, 0.2), (2, 0.1)] and "rank_by=steps" in verdicts(rows)[0]


def test_a_failed_or_scoreless_seed_is_not_trimmed_away(tmp_path):
    rows = ranked(tmp_path, {0.1: [9, 9, 9, {"error": "boom"}], 0.2: [9, 9, 9, None], 0.3: [-5, -5, -5, -5]})
    assert order(rows) == [(1, 0.3), (None, 0.1), (None, 0.2)]
    assert [row["status"] for row in rows[1:]] == [
        "1 of 4 seeds failed: boom",
        "no episode ended, or evaluation failed",
    ]


def test_a_miss_counts_as_never_reaching_the_target(tmp_path):
    def reached(*steps):
        return [{"score": 1, "steps": abs(n), "stop_reason": "return" if n > 0 else "seconds"} for n in steps]

    scores = {0.1: reached(10, 10, -10), 0.2: reached(700, 800, 900), 0.3: reached(300, 300, 300)}
    rows = ranked(tmp_path, scores, {"rank_by": "steps"}, stop={"return": 5, "seconds": 9})
    assert order(rows) == [(1, 0.3), (2, 0.2), (3, 0.1)]
    assert [row["score"] for row in rows] == [300, 800, None]
    assert rows[1]["low"] < 800 < rows[1]["high"] and "1 of 3 seeds missed" in rows[2]["status"]


def test_environments_are_ranked_apart_and_their_text_stays_text(tmp_path):
    sweep = open_sweep(tmp_path, {"space": {"env_kwargs.map": ["=1+1", "b"], "gamma": [0.1, 0.2]}})
    play(sweep, lambda values, seed: 1000 + values["gamma"] if values["env_kwargs.map"] == "b" else -values["gamma"])
    write_ranking(sweep, rank(sweep))
    with (tmp_path / "ranking.csv").open() as file:
        rows = [(row["rank"], row["env_kwargs.map"], row["gamma"]) for row in csv.DictReader(file)]
    assert rows == [("1", "'=1+1", "0.1"), ("2", "'=1+1", "0.2"), ("1", "b", "0.2"), ("2", "b", "0.1")]
    assert [load_job(tmp_path / name).method.gamma for name in ("best.yaml", "best-2.yaml")] == [0.1, 0.2]


@pytest.mark.parametrize(("reason", "said"), [("steps", "the target, so"), ("return", "with enough of its seeds")])
def test_the_verdict_names_no_best_if_the_target_was_missed(tmp_path, reason, said):
    scores = {0.1: [1, 2, 3], 0.2: [4, 5, {"score": 6, "stop_reason": reason}]}
    rows = ranked(tmp_path, scores, {"rank_by": "steps"}, stop={"return": 5, "steps": 9000})
    (line,) = verdicts(rows)
    assert order(rows) == [(1, 0.2), (2, 0.1)]
    assert said in line and "Raise the budget" in line and "Best" not in line and "noise" not in line


def test_a_sweep_that_holds_its_code_can_be_moved(tmp_path):
    path, moved = tmp_path / "sweep", tmp_path / "moved"
    (path / "code").mkdir(parents=True)
    play(sweep := open_sweep(path, {"seeds": 1}, workdir=str(path / "code")), lambda values, seed: 1)
    write_ranking(sweep, rank(sweep))
    write_job(path / "000-seed1", sweep.design.job({}))
    sweep.make_trials_movable()
    path.rename(moved)
    for name in ("job.yaml", "best.yaml", "000-seed1/job.yaml"):
        assert load_job(moved / name).workdir == str(moved / "code")
