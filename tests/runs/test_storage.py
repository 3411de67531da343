import os
import shutil
import subprocess
import sys
import threading

import pytest

import rl_cluster
from rl_cluster.errors import JobError
from rl_cluster.runs.storage import Stored, copy_home
from tests.cluster.service import Head, free_port, write_project

SHORT = {"env": "CartPole-v1", "stop": {"steps": 3000}}


@pytest.fixture
def s3(monkeypatch):
    """Makes URIs in a bucket on a local S3 server."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Running on" in line for line in server.stderr)
            subprocess.Popen(["cat"], stdin=server.stderr, stdout=subprocess.DEVNULL)
            options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1&allow_bucket_creation=true"
            yield lambda path: f"s3://bucket/{path}?{options}"
        finally:
            server.terminate()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_storage_holds_the_run_and_sheds_its_old_checkpoints(train, tmp_path):
    run = train(**SHORT, storage=str(tmp_path / "nfs"))
    rl_cluster.resume(run, progress=False, **{"stop.steps": 6000})
    assert contents(tmp_path / "nfs" / run.path.name) == contents(run.path)
    with pytest.raises(JobError, match="already holds a run"):
        train(**SHORT, storage=str(tmp_path / "nfs"), out=tmp_path / "other" / run.path.name)


@pytest.mark.parametrize("renamed", [False, True])
def test_resuming_never_overwrites_another_run_in_storage(train, tmp_path, renamed):
    store = tmp_path / "nfs"
    train(**SHORT, storage=str(store), out=tmp_path / "a" / "run")
    other = train(**SHORT, storage=str(store) if renamed else None, out=tmp_path / "b" / "other").path
    before = contents(store)
    with pytest.raises(JobError, match="already holds a run"):
        rl_cluster.resume(other.rename(other.with_name("run")), storage=str(store), stop={"steps": 6000})
    assert contents(store) == before


def test_a_run_comes_back_from_s3(train, tmp_path, s3):
    run = train(**SHORT, storage=s3("runs"))
    copy_home(Stored(s3(f"runs/{run.path.name}")), tmp_path / "home")
    assert contents(tmp_path / "home") == contents(run.path)


@pytest.mark.slow
def test_a_new_head_continues_a_job_from_s3(tmp_path, s3):
    with Head(tmp_path / "first") as head:
        name = head("submit", write_project(tmp_path / "project"), f"storage={s3('runs')}")
        assert head.until(name)["status"] == "SUCCEEDED"
    with Head(tmp_path / "second") as head:
        assert head("submit", "--resume", s3(f"runs/{name}"), "stop.steps=6000") == name
        assert head.until(name)["status"] == "SUCCEEDED", head("logs", name)
        head("fetch", s3(f"runs/{name}"), "--out", tmp_path / "fetched")
    result = rl_cluster.evaluate(tmp_path / "fetched", 1)
    assert result["steps"] >= 6000 and result["mean_return"] == 7


def test_fetching_replaces_only_an_untouched_copy(train, tmp_path):
    source, out = Stored(str(train(**SHORT).path)), tmp_path / "copy"
    copy_home(source, out)
    copy_home(source, out)
    rl_cluster.resume(out, progress=False, **{"stop.steps": 6000})
    before = contents(out)
    with pytest.raises(JobError, match="would overwrite"):
        copy_home(source, out)
    assert contents(out) == before


def test_fetching_keeps_an_old_file_that_was_moved_in_but_not_a_report(train, tmp_path):
    source, out = Stored(str(train(**SHORT).path)), tmp_path / "copy"
    copy_home(source, out)
    (out / "report.html").write_text("")
    copy_home(source, out)
    for name in ("notes.txt", "job.yaml"):
        changed = shutil.copytree(out, tmp_path / name)
        (changed / name).write_text("mine")
        os.utime(changed / name, (0, 0))
        with pytest.raises(JobError, match="would overwrite"):
            copy_home(source, changed)


@pytest.mark.parametrize("workdir", ["code", "/head/runs/name/code"])
def test_a_copy_finds_its_own_code(tmp_path, workdir):
    (tmp_path / "name").mkdir()
    (tmp_path / "name" / "job.yaml").write_text(f"workdir: {workdir}")
    copy_home(Stored(str(tmp_path / "name")), tmp_path / "copy")
    assert (tmp_path / "copy" / "job.yaml").read_text().endswith("\nworkdir: code\n")


@pytest.mark.parametrize(
    ("uri", "message"), [("relative/folder", "absolute path"), ("s3://key:secret@bucket/runs", "password")]
)
def test_a_wrong_uri_is_refused(train, uri, message):
    with pytest.raises(JobError, match=message):
        train(**SHORT, storage=uri)


def test_a_copy_is_whole_though_the_run_replaces_its_checkpoints_meanwhile(train, tmp_path):
    run = train(**SHORT)

    class Live(Stored):
        reads, one_at_a_time = 0, threading.Lock()

        def read(self, file):
            with self.one_at_a_time:
                self.reads += 1
                if self.reads == 2:
                    rl_cluster.resume(run, progress=False, **{"stop.steps": 9000})
                return super().read(file)

    copy_home(Live(str(run.path)), tmp_path / "copy")
    assert contents(tmp_path / "copy") == contents(run.path)
    assert len(list((tmp_path / "copy" / "checkpoints").iterdir())) == len(list((run.path / "checkpoints").iterdir()))
