import base64
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

import rl_cluster
from rl_cluster.cli.sweeps import print_sweep
from rl_cluster.job_loading import load_job
from rl_cluster.reports.charts import Series, curves
from rl_cluster.runs.run_folder import read_summary
from rl_cluster.runs.signals import StopRequest
from rl_cluster.sweeps.watch import Watcher
from tests.sweeps.scored import open_sweep, play

STORED = Path(__file__).parents[1] / "stored" / "format-1"
BEST = {"score": 431.5, "steps": 5000, "by": "evaluation", "actions": "sampled", "episodes": 12}
BEST |= {"interval": [401.25, 461.75], "info": {"<b>saving": 0.123456}, "caveat": "only 12 <i>episodes"}


def stored(name, tmp_path, **summary):
    path = shutil.copytree(STORED / name, tmp_path / Path(name).name)
    (path / "summary.json").write_text(json.dumps(read_summary(path) | summary))
    return path


def cells(page, heading):
    """The first row of the table under that heading, by column."""
    section = page.partition(heading)[2].partition("</table>")[0]
    return dict(zip(re.findall("<th>(.*?)</th>", section), re.findall("<td>(.*?)</td>", section), strict=False))


def pictures(page):
    """The words in each picture."""
    sources = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', page)
    assert len(sources) == page.count("src=") and "href" not in page
    assert all(ElementTree.fromstring(base64.b64decode(source)).tag.endswith("svg") for source in sources)
    return [re.findall(r"<!-- (.*?) -->", base64.b64decode(source).decode()) for source in sources]


def test_seeds_share_a_curve_and_environments_do_not_share_axes(train):
    runs = [
        train(env="CartPole-v1", gamma=gamma, seed=seed, stop={"steps": 4000}) for gamma in (0.9, 1) for seed in (1, 2)
    ]
    runs.append(train(env="Pendulum-v1", stop={"steps": 100}))
    page = rl_cluster.report(*runs).read_text()
    learning, workers, empty, _ = pictures(page)
    assert [word for word in learning if "gamma" in word] == ["gamma=0.9", "gamma=1.0"]
    assert {"steps", "seconds"} <= set(learning) and {"waiting", "staleness, in updates"} <= set(workers)
    assert "No episode has ended yet" in page and not any("gamma" in word for word in empty)


def test_a_legend_names_only_the_network_keys_that_differ(tmp_path):
    page = rl_cluster.report(stored("evaluated", tmp_path), stored("lstm", tmp_path)).read_text()
    assert "learning_rate=0.002, network.kind=lstm" in pictures(page)[0]


def test_a_sweeps_text_stays_text(tmp_path):
    odd = "<script>$\\x{$"
    sweep = open_sweep(tmp_path, {"space": {"network.trunk": [odd, "a.py:B"]}})
    play(sweep, lambda values, seed: seed)
    Watcher(sweep, False, StopRequest().say)
    page = rl_cluster.report(tmp_path).read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "cannot be told apart" in page
    assert "network.trunk" in pictures(page)[0]


def test_a_run_gives_its_best_policy(tmp_path):
    page = rl_cluster.report(stored("a3c", tmp_path, best=BEST, final_evaluation="due")).read_text()
    assert cells(page, "Best policy") == {
        "run": "a3c",
        "score": "431.5",
        "95% interval": "401.2 to 461.8",
        "episodes": "12",
        "at step": "5,000",
        "actions": "sampled",
        "means of info": "&lt;b&gt;saving=0.1235",
        "note": "the last weights have not been evaluated yet; only 12 &lt;i&gt;episodes",
    }


@pytest.mark.parametrize(
    ("summary", "more"), [({}, ""), ({"best": None, "final_evaluation": "failed"}, "; the final evaluation failed")]
)
def test_a_best_that_evaluation_did_not_earn_has_no_score(tmp_path, summary, more):
    page = rl_cluster.report(stored("a3c", tmp_path, **summary)).read_text()
    note = f"no best policy was earned by evaluation, so the run gives its latest weights{more}"
    assert cells(page, "Best policy") == {"run": "a3c", "note": note}


def test_scores_of_the_first_release_say_what_they_are(tmp_path):
    page = rl_cluster.report(stored("evaluated", tmp_path), stored("grid", tmp_path)).read_text()
    best = cells(page, "Best policy")
    assert (best["score"], best["at step"], best["actions"]) == ("134.0", "3,508", "greedy") and "luck" in best["note"]
    assert "scored on the latest weights with greedy actions" in page
    assert "latest weights" in cells(page, "The best policies of #001")["note"]


def test_an_evaluation_is_drawn_where_its_weights_were_frozen():
    shares = dict.fromkeys(("environment_share", "gradient_share", "waiting_share"), 0.3)
    late = {"steps": 200, "seconds": 4, "evaluation_score": 7, "evaluation_steps": 150}
    learning, _ = curves([Series("run", [[shares | {"steps": 100, "seconds": 2}, shares | late]])])
    assert [axes.collections[-1].get_offsets().tolist() for axes in learning.figure.axes] == [[[150, 7]], [[3, 7]]]
    assert "A cross is" in learning.caption


def test_a_sweep_shows_no_secret_and_its_best_job_still_has_it(tmp_path, capsys):
    space = {"env_kwargs.api_key": ["hush-first", "hush-second"], "gamma": [0.5, 0.6]}
    sweep = open_sweep(tmp_path, {"space": space, "seeds": 1})
    watcher = Watcher(sweep, True, StopRequest().say)
    failure = {"error": "refused the key hush-first"}
    for rung_trial in play(sweep, lambda values, seed: 1 if values["gamma"] == 0.5 else failure):
        watcher.ended(rung_trial, failure)
    watcher.publish("failed", failure["error"])
    print_sweep(tmp_path, watcher.summary)
    page = rl_cluster.report(tmp_path).read_text()
    files = [(tmp_path / name).read_text() for name in ("ranking.csv", "summary.json")]
    for shown in (page, *files, *capsys.readouterr()):
        assert "hush" not in shown and "refused the key ***" in shown
    assert load_job(tmp_path / "best.yaml").env_kwargs == {"api_key": "hush-first"}


def test_the_secrets_of_stored_folders_reach_no_report(tmp_path):
    run, ranking = stored("a3c", tmp_path), read_summary(STORED / "grid")["ranking"]
    ranking = [row | {"values": {"env_kwargs.token": f"quiet-{row['rank']}"}} for row in ranking]
    sweep = stored("grid", tmp_path, ranking=ranking, verdict=["Best: env_kwargs.token=quiet-1."])
    (sweep / "job.yaml").write_text("env: CartPole-v1\ntune: {space: {env_kwargs.token: [quiet-1, quiet-2]}}")
    keys = "env_kwargs: {api_key: quiet-3}\nevaluation: {env_kwargs: {password: quiet-4}}"
    (run / "job.yaml").write_text(f"env: CartPole-v1\nalgorithm: a3c\n{keys}")
    page = rl_cluster.report(run, sweep).read_text()
    assert "quiet" not in page + str(pictures(page))
    assert all(words in page for words in ("api_key=***", "Best: env_kwargs.token=***", "Evaluated with env_kwargs"))


def test_wrong_calls_are_refused(train, tmp_path):
    (tmp_path / "job.yaml").write_text("env: CartPole-v1")
    with pytest.raises(rl_cluster.JobError, match="not the folder of a run or a sweep"):
        rl_cluster.report(tmp_path)
    run = train(env="CartPole-v1", stop={"steps": 100})
    with pytest.raises(rl_cluster.JobError, match=r"should end in \.html"):
        rl_cluster.report(run, out=run.path / "job.yaml")
    with pytest.raises(rl_cluster.JobError, match="cannot write"):
        rl_cluster.report(run, out=tmp_path / "missing" / "a.html")
