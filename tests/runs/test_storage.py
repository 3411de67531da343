import os
import shutil
import threading

import pytest

import rl_cluster
from rl_cluster.errors import JobError
from rl_cluster.job_loading import make_job
from rl_cluster.runs.checkpoints import load_checkpoint, save_checkpoint
from rl_cluster.runs.mirror import mirrored
from rl_cluster.runs.storage import fetch_run, keeping_receipt
from rl_cluster.runs.store import Stored, refuse_password
from tests.cluster.service import Head, write_project
from tests.runs.stores import FORMAT_1, SHORT, contents, s3_server


@pytest.fixture
def s3(monkeypatch):
    with s3_server(monkeypatch) as server:
        yield server.uri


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
    fetch_run(Stored(s3(f"runs/{run.path.name}")), tmp_path / "home")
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
    fetch_run(source, out)
    fetch_run(source, out)
    rl_cluster.resume(out, progress=False, **{"stop.steps": 6000})
    before = contents(out)
    with pytest.raises(JobError, match="would overwrite"):
        fetch_run(source, out)
    assert contents(out) == before


def test_fetching_keeps_an_old_file_that_was_moved_in_but_not_a_report(train, tmp_path):
    source, out = Stored(str(train(**SHORT).path)), tmp_path / "copy"
    fetch_run(source, out)
    (out / "report.html").write_text("")
    fetch_run(source, out)
    for name in ("notes.txt", "job.yaml"):
        changed = shutil.copytree(out, tmp_path / name)
        (changed / name).write_text("mine")
        os.utime(changed / name, (0, 0))
        with pytest.raises(JobError, match="would overwrite"):
            fetch_run(source, changed)


@pytest.mark.parametrize("workdir", ["code", "/head/runs/name/code"])
def test_a_copy_finds_its_own_code(tmp_path, workdir):
    (tmp_path / "name").mkdir()
    (tmp_path / "name" / "job.yaml").write_text(f"workdir: {workdir}")
    fetch_run(Stored(str(tmp_path / "name")), tmp_path / "copy")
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

    fetch_run(Live(str(run.path)), tmp_path / "copy")
    assert contents(tmp_path / "copy") == contents(run.path)
    assert len(list((tmp_path / "copy" / "checkpoints").iterdir())) == len(list((run.path / "checkpoints").iterdir()))


@pytest.mark.parametrize(
    "uri",
    [
        "abfs://box@account.dfs.core.windows.net/runs?sv=2022-11-02&sp=rw&sig=hunter2",
        "/mnt/runs?SIG=hunter2",
        "s3://bucket/runs?region=us-east-1&X-Amz-Signature=hunter2",
        "s3://bucket/runs?secret_key=hunter2",
        "s3://bucket/runs?%73ig=hunter2",
        "s3://bucket/runs?hunter2",
        "s3://bucket/runs?hunter2==",
        "s3://bucket/runs#token=hunter2",
        "s3://bucket/runs?endpoint_override=me%3Ahunter2%40host",
        "s3://key:123/hunter2@bucket/runs",
        "s3:/key:hunter2@bucket/runs",
        "key:hunter2@bucket/runs",
        "https://hunter2@host/runs",
        "gs://bucket/runs?access_token=${PREFIX}hunter2",
    ],
)
def test_a_secret_in_the_uri_is_refused_and_not_repeated(uri):
    with pytest.raises(JobError, match="would be saved with the run") as refusal:
        refuse_password(uri)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "uri",
    [
        "/mnt/me@work/lr=0.1/a:b@c",
        "s3://bucket/me@work?region=us-east-1&endpoint_override=127.0.0.1:9000&allow_bucket_creation=true",
        "hdfs://me@host:8020/runs?replication=2",
        "hdfs://host:8020/me@work",
        "gs://anonymous@bucket/runs",
        "abfs://box@account.dfs.core.windows.net/runs?sv=2022-11-02&sig=${SIGNATURE}",
        "abfs://box@account.dfs.core.windows.net/runs?${TOKEN}",
        "s3://${KEY}:${SECRET}@bucket/runs",
    ],
)
def test_a_uri_without_a_secret_is_accepted(uri):
    assert refuse_password(uri) is None


def test_a_signature_is_never_saved(train, tmp_path):
    with pytest.raises(JobError, match="the option sig"):
        train(**SHORT, storage=f"file://{tmp_path}/nfs?sig=hunter2")
    assert not any(tmp_path.iterdir())


def test_a_variable_in_the_uri_is_used_but_neither_saved_nor_printed(train, tmp_path, monkeypatch):
    monkeypatch.setenv("PLACE", "hunter2-store")
    run = train(**SHORT, storage=f"{tmp_path}/${{PLACE}}").path
    assert contents(tmp_path / "hunter2-store" / run.name) == contents(run)
    assert not any(b"hunter2" in content for content in contents(run).values())
    with pytest.raises(JobError, match=r"\$\{PLACE\}") as refusal:
        train(**SHORT, storage="unknown://bucket/runs?sig=${PLACE}")
    assert "hunter2" not in str(refusal.value)


MODES = {"": 0o750, "job.yaml": 0o600, "code": 0o700, "code/start.sh": 0o755, "code/data.txt": 0o640}


def modes(folder):
    return {name: (folder / name).stat().st_mode & 0o777 for name in MODES}


def mirror_with_modes(run, storage):
    (run / "code").mkdir()
    (run / "code/start.sh").write_text("#!/bin/sh\n")
    (run / "code/data.txt").write_text("1")
    for name, mode in MODES.items():
        (run / name).chmod(mode)
    with mirrored(make_job({"env": "any", "storage": storage, "workdir": run / "code"}), run):
        pass


def test_copies_on_disk_keep_their_modes(train, tmp_path):
    mirror_with_modes(train(**SHORT).path, str(tmp_path / "nfs"))
    fetch_run(Stored(str(tmp_path / "nfs/run0")), tmp_path / "home")
    assert modes(tmp_path / "nfs/run0") == modes(tmp_path / "home") == MODES


def test_a_copy_from_a_store_without_modes_is_private_and_its_programs_run(train, tmp_path, s3):
    mirror_with_modes(train(**SHORT).path, s3("runs"))
    fetch_run(Stored(s3("runs/run0")), tmp_path / "home")
    assert modes(tmp_path / "home") == {name: mode & 0o700 for name, mode in MODES.items()}


def test_half_a_checkpoint_is_not_fetched(train, tmp_path):
    run = train(**SHORT).path
    whole = contents(run)
    (run / "checkpoints/kept-000500").mkdir()
    (run / "checkpoints/kept-000500/state.safetensors").write_text("")
    fetch_run(Stored(str(run)), tmp_path / "home")
    assert contents(tmp_path / "home") == whole


@pytest.mark.parametrize("trial", ["", "000-seed1"])
@pytest.mark.parametrize("users_change", [None, "before", "during"])
def test_only_our_own_changes_leave_a_copy_replaceable(tmp_path, trial, users_change):
    source, out = Stored(str(FORMAT_1 / ("grid" if trial else "a3c"))), tmp_path / "copy"
    fetch_run(source, out)
    fetched, run = contents(out), out / trial
    if users_change == "before":
        (run / "summary.json").write_text("mine")
    with keeping_receipt(run):
        (run / "summary.json").write_text("{}")
        save_checkpoint(run, "best", *load_checkpoint(run)[1:3])
        if users_change == "during":
            (run / "film.mp4").write_text("mine")
    if users_change:
        with pytest.raises(JobError, match="would overwrite"):
            fetch_run(source, out)
    else:
        fetch_run(source, out)
        assert contents(out) == fetched
