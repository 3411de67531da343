import errno
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import rl_cluster
from rl_cluster import JobError, RunFailed
from rl_cluster.runs import checkpoints
from rl_cluster.runs.checkpoints import ARRAYS, RECORD, load_checkpoint

JOB = {"env": "CartPole-v1", "envs_per_worker": 4, "stop": {"steps": 1000}}


@pytest.fixture
def run(train):
    return train(**JOB)


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-20])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"), [(ARRAYS, cut_off), (ARRAYS, flip_a_bit), (ARRAYS, Path.unlink), (RECORD, cut_off)]
)
def test_a_damaged_checkpoint_yields_to_the_one_before_and_says_so(run, capsys, name, damage):
    newest = load_checkpoint(run.path).path
    damage(newest / name)
    with pytest.warns(UserWarning, match=f"{newest.name} is damaged"):
        rl_cluster.load_policy(run, latest=True)
    assert rl_cluster.evaluate(run, 1, latest=True)["checkpoint"] < newest.name
    assert rl_cluster.resume(run).summary["status"] == "finished"
    assert f"{newest.name} is damaged" in capsys.readouterr().err
    assert not load_checkpoint(run.path).skipped


def test_a_damaged_best_yields_to_the_latest_and_says_so(run):
    flip_a_bit(load_checkpoint(run.path, "best").path / ARRAYS)
    result = rl_cluster.evaluate(run, 1)
    assert result["checkpoint"].startswith("latest") and "is damaged" in result["notices"][0]


def test_a_pickle_in_a_checkpoints_place_is_never_opened(run, tmp_path):
    class Marks:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    for path in run.path.glob(f"checkpoints/*/{ARRAYS}"):
        path.write_bytes(pickle.dumps(Marks()))
    with pytest.raises(JobError, match="no checkpoint can be read"):
        rl_cluster.load_policy(run)
    assert not (tmp_path / "unpickled").exists()


def test_a_future_format_is_refused_and_left_alone(run):
    for record in run.path.glob(f"checkpoints/*/{RECORD}"):
        record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    before = sorted(run.path.glob("checkpoints/*"))
    for call in (rl_cluster.load_policy, rl_cluster.evaluate, rl_cluster.resume):
        with pytest.raises(JobError, match=r"has format 99.*upgrade"):
            call(run)
    assert sorted(run.path.glob("checkpoints/*")) == before


@pytest.mark.parametrize("good_writes", [0, 1, 2, 3])
def test_a_full_disk_is_a_plain_error_and_keeps_the_last_checkpoint(run, monkeypatch, good_writes):
    weights, left, write = load_checkpoint(run.path).snapshot.weights, [good_writes], checkpoints.write_durably

    def filling(path, content):
        left[0] -= 1
        write(path, content if left[0] >= 0 else content[:10])
        if left[0] < 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunFailed, match="No space left on device"):
        patch.setattr(checkpoints, "write_durably", filling)
        rl_cluster.resume(run, stop={"steps": 2000})
    assert run.summary["status"] == "failed" and not list(run.path.glob("checkpoints/.*"))
    np.testing.assert_array_equal(load_checkpoint(run.path).snapshot.weights, weights)
    assert rl_cluster.resume(run).summary["steps"] >= 2000


def test_kept_checkpoints_stay_for_good_and_can_be_named(train, tmp_path):
    run = train(**JOB | {"stop": {"steps": 3000}, "keep_every_steps": 1000, "checkpoint_seconds": 1e-6})
    first = rl_cluster.load_policy(run, checkpoint=1000).network.weights
    rl_cluster.resume(run, stop={"steps": 5000}, progress=False)
    assert checkpoints.serials(run.path, "kept") == [1000, 2000, 3000, 4000, 5000]
    result = rl_cluster.evaluate(run, 1, checkpoint=2e3)
    assert 2000 <= result["steps"] < 2300 and result == rl_cluster.evaluate(run, 1, checkpoint=result["steps"])
    np.testing.assert_array_equal(rl_cluster.load_policy(run, checkpoint=1000).network.weights, first)
    with pytest.raises(JobError, match="kept at 2500 steps; the nearest are at 1000, 2000, 3000"):
        rl_cluster.evaluate(run, checkpoint=2500)
    with pytest.raises(JobError, match="only one of them"):
        rl_cluster.load_policy(run, latest=True, best=True)


def test_only_the_latest_few_and_the_best_are_kept(train):
    run = train(**JOB | {"stop": {"steps": 12_000}, "checkpoint_seconds": 1e-6})
    names = sorted(path.name for path in run.path.glob("checkpoints/*"))
    assert [name.partition("-")[0] for name in names] == ["best", "latest", "latest", "latest"]
    assert int(names[-1].partition("-")[2]) > 4
