import base64
import re
from xml.etree import ElementTree

import pytest

import rl_cluster
from rl_cluster.sweeps.watch import Watcher
from tests.sweeps.scored import open_sweep, play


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
    curves, workers, empty, _ = pictures(page)
    assert [word for word in curves if "gamma" in word] == ["gamma=0.9", "gamma=1.0"]
    assert {"steps", "seconds"} <= set(curves) and {"waiting", "staleness, in updates"} <= set(workers)
    assert "No episode has ended yet" in page and not any("gamma" in word for word in empty)


def test_a_sweeps_text_stays_text(tmp_path):
    odd = "<script>$\\x{$"
    sweep = open_sweep(tmp_path, {"space": {"network.trunk": [odd, "a.py:B"]}})
    play(sweep, lambda values, seed: seed)
    Watcher(sweep, progress=False)
    page = rl_cluster.report(tmp_path).read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "cannot be told apart" in page
    assert "network.trunk" in pictures(page)[0]


def test_wrong_calls_are_refused(train, tmp_path):
    (tmp_path / "job.yaml").write_text("env: CartPole-v1")
    with pytest.raises(rl_cluster.JobError, match="not the folder of a run or a sweep"):
        rl_cluster.report(tmp_path)
    run = train(env="CartPole-v1", stop={"steps": 100})
    with pytest.raises(rl_cluster.JobError, match=r"should end in \.html"):
        rl_cluster.report(run, out=run.path / "job.yaml")
    with pytest.raises(rl_cluster.JobError, match="cannot write"):
        rl_cluster.report(run, out=tmp_path / "missing" / "a.html")
