import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import boto3
import pytest
import requests
import yaml

import rl_cluster
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.job_loading import make_job
from rl_cluster.runs import lease, mirror
from rl_cluster.runs.checkpoints import load_checkpoint, remove_checkpoint, save_checkpoint, serials
from rl_cluster.runs.mirror import Mirror, check_storage, mirrored
from rl_cluster.runs.signals import StopRequest
from rl_cluster.runs.storage import fetch_run
from rl_cluster.runs.store import Stored
from tests.runs.stores import FORMAT_1, SHORT, contents, s3_server


@pytest.fixture
def server(monkeypatch):
    with s3_server(monkeypatch) as server:
        yield server


@pytest.fixture
def store(tmp_path):
    return tmp_path / "nfs"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FORMAT_1 / "a3c", tmp_path / "here" / "run")


def job_for(storage):
    return make_job({"env": "any", "storage": str(storage)})


def resume(run, steps, **settings):
    return rl_cluster.resume(run, progress=False, **{"stop.steps": steps}, **settings)


def save(run, kind, serial=None):
    save_checkpoint(run, kind, *load_checkpoint(run)[1:3], serial)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@contextmanager
def command(*words):
    line = [sys.executable, "-m", "rl_cluster", *map(str, words)]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def endless_run(out, storage):
    return command("train", "env=CartPole-v1", "workers=0", "stop.steps=1e12", f"storage={storage}", "--out", out)


@pytest.mark.parametrize("diverged", [False, True])
def test_an_older_or_diverged_copy_is_refused_and_nothing_changes(train, tmp_path, store, diverged):
    run = train(**SHORT, storage=str(store)).path
    copy = shutil.copytree(run, tmp_path / "elsewhere" / run.name)
    resume(run, 6000)
    for steps in (4000, 5000, 7000) if diverged else ():
        resume(copy, steps, storage=None)
    before = contents(store), contents(copy)
    for settings in [{"stop.steps": 9000, "storage": str(store)}] + [{}] * (not diverged):
        with pytest.raises(JobError, match=r"older copy of it or has diverged.*rl-cluster fetch"):
            rl_cluster.resume(copy, progress=False, **settings)
    assert (contents(store), contents(copy)) == before


@pytest.mark.parametrize(
    ("name", "newer"),
    [
        ("a3c", lambda run: save(run, "latest")),
        ("a3c", lambda run: save(run, "best")),
        ("grid", lambda sweep: save(sweep / "001-seed2", "latest")),
        ("grid", lambda sweep: shutil.copytree(sweep / "001-seed2", sweep / "002-seed1")),
    ],
)
def test_a_copy_that_lacks_one_newer_checkpoint_is_refused(tmp_path, store, name, newer):
    newer(shutil.copytree(FORMAT_1 / name, store / name))
    copy, before = shutil.copytree(FORMAT_1 / name, tmp_path / name), contents(store)
    with pytest.raises(JobError, match="older copy"):
        rl_cluster.resume(copy, progress=False, storage=str(store))
    assert contents(store) == before


@pytest.mark.parametrize("way", ["fetched", "moved", "trained without it", "in place"])
@pytest.mark.slow
def test_a_run_mirrored_by_the_first_release_goes_on(run, tmp_path, store, way):
    stored = shutil.copytree(run, store / "run")
    if way == "fetched":
        fetch_run(Stored(str(stored)), run := tmp_path / "run")
    elif way == "moved":
        run = run.rename(tmp_path / "run")
    elif way == "in place":
        run = stored
    else:
        resume(run, 9000), resume(run, 10_000)
    assert resume(run, 12_000, storage=f"{store}/").summary["steps"] >= 12_000
    assert contents(stored) == contents(run)


def test_a_sweep_mirrored_by_the_first_release_goes_on(tmp_path, store):
    stored, sweep = (shutil.copytree(FORMAT_1 / "grid", folder / "grid") for folder in (store, tmp_path))
    rl_cluster.resume(sweep, progress=False, storage=str(store))
    assert contents(stored) == contents(sweep) != contents(FORMAT_1 / "grid")


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("on_s3", [False, True])
@pytest.mark.slow
def test_of_writers_that_start_together_exactly_one_goes_on(request, tmp_path, store, resumed, on_s3, monkeypatch):
    monkeypatch.setattr(mirror, "MIRROR_SECONDS", 0.5)
    storage = request.getfixturevalue("server").uri("runs") if on_s3 else store
    start, refusals = threading.Barrier(3), []

    def write(folder):
        shutil.copytree(FORMAT_1 / "a3c", folder) if resumed else folder.mkdir(parents=True)
        start.wait()
        try:
            with mirrored(job_for(storage), folder):
                (folder / "notes.txt").write_text(str(folder))
                until(lambda: len(refusals) == 2)
        except JobError as error:
            refusals.append(str(error))
            return None
        return folder

    with ThreadPoolExecutor(3) as pool:
        [winner] = filter(None, pool.map(write, [tmp_path / place / "run" for place in "abc"]))
    assert all("another process is writing" in refusal for refusal in refusals)
    assert Stored(str(storage), "run").read("notes.txt").decode() == str(winner)


@pytest.mark.slow
def test_a_live_writer_refuses_a_resume_and_a_killed_one_does_not(tmp_path, store):
    with endless_run(tmp_path / "run", store):
        until((store / "run/summary.json").exists)
        fetch_run(Stored(str(store / "run")), tmp_path / "copy/run")
        with pytest.raises(JobError, match="another process is writing"):
            resume(tmp_path / "copy/run", 10**9)
    assert list(store.glob("run/.writer-*"))
    resume(tmp_path / "run", load_checkpoint(tmp_path / "run").snapshot.record["steps"] + 1000)
    assert contents(store / "run") == contents(tmp_path / "run")
    assert not list(store.glob("run/.*"))


@pytest.mark.parametrize("changed", [0, 2**32 - 1], ids=["long ago", "by a wrong clock"])
@pytest.mark.slow
def test_a_dead_lease_from_another_machine_expires(run, store, monkeypatch, changed):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2)
    lease_file = shutil.copytree(run, store / "run") / ".writer-elsewhere-1-a"
    lease_file.touch()
    os.utime(lease_file, (changed, changed))
    resume(run, 9000, storage=str(store))
    assert contents(store / "run") == contents(run) and not lease_file.exists()


@pytest.mark.slow
def test_a_writer_that_slept_while_the_run_was_resumed_elsewhere_changes_nothing(run, tmp_path, store, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2)
    with closing(Mirror(str(store), run, StopRequest())) as sleeper:
        sleeper.begin()
        sleeper.send()
        fetch_run(Stored(str(store / "run")), tmp_path / "run")
        resume(tmp_path / "run", 9000, storage=str(store))
        for _ in range(6):
            save(run, "latest")
        with pytest.raises(JobError, match="diverged"):
            sleeper.send()
    assert contents(store / "run") == contents(tmp_path / "run")


def test_leftovers_of_unfinished_writes_are_ignored(train, store):
    for name in (".job.yaml.partial", "checkpoints/latest-000000/.state.json.partial", "code/.env.py.partial"):
        (store / "run0" / name).parent.mkdir(parents=True, exist_ok=True)
        (store / "run0" / name).write_text("half")
    run = train(**SHORT, storage=str(store)).path
    for folder in (run, store / "run0"):
        (folder / "checkpoints/.partial").mkdir()
        (folder / "checkpoints/.partial/state.json").write_text("half")
    (store / "run0/checkpoints/latest-000001/.state.json.partial").write_text("half")
    resume(run, 6000)
    assert contents(store / "run0") == contents(run)


@pytest.mark.parametrize(
    ("path", "message"),
    [("mistyped/runs", "does not exist"), ("file", "cannot keep a copy")],
)
@pytest.mark.parametrize("start", [rl_cluster.train, rl_cluster.tune])
def test_a_path_that_cannot_take_the_run_is_refused_and_leaves_nothing(tmp_path, path, message, start):
    (tmp_path / "file").touch()
    settings = SHORT | ({"tune": {"seeds": 1}} if start is rl_cluster.tune else {})
    with pytest.raises(JobError, match=message):
        start(**settings, workers=0, storage=str(tmp_path / path), out=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_store_inside_the_run_folder_is_refused(run):
    with pytest.raises(JobError, match="inside the run folder"):
        resume(run, 9000, storage=str(run / "copy"))


@pytest.mark.parametrize("read_only", [False, True])
def test_a_missing_or_read_only_bucket_is_refused_and_leaves_nothing(train, tmp_path, server, monkeypatch, read_only):
    monkeypatch.chdir(tmp_path)
    if read_only:
        client = boto3.client("s3", endpoint_url=server.url, region_name="us-east-1")
        client.create_bucket(Bucket="bucket")
        denial = {"Effect": "Deny", "Principal": "*", "Action": "s3:PutObject", "Resource": "arn:aws:s3:::bucket/*"}
        client.put_bucket_policy(Bucket="bucket", Policy=json.dumps({"Version": "2012-10-17", "Statement": [denial]}))
    with pytest.raises(
        JobError, match="cannot keep a copy.*" + ("ACCESS_DENIED" if read_only else "'bucket' not found")
    ):
        train(**SHORT, storage=server.uri("runs").removesuffix("&allow_bucket_creation=true"), out=None)
    assert not any(tmp_path.iterdir())


def test_a_store_that_is_frozen_at_the_start_is_refused(server, monkeypatch):
    monkeypatch.setattr(mirror, "TIMEOUT_SECONDS", 3)
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(JobError, match="no answer"):
        check_storage(job_for(server.uri("runs")), None)


@pytest.mark.slow
def test_a_store_that_freezes_fails_the_end_of_the_run_and_a_resume_sends_the_rest(
    train, tmp_path, server, monkeypatch
):
    storage = server.uri("runs")
    run = train(**SHORT, storage=storage).path
    with monkeypatch.context() as patch, pytest.raises(RunFailed, match="is behind: it gave no answer"):  # noqa: SIM117
        with mirrored(job_for(storage), run):
            patch.setattr(mirror, "TIMEOUT_SECONDS", 1)
            server.process.send_signal(signal.SIGSTOP)
            save(run, "latest")
    server.process.send_signal(signal.SIGCONT)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 5)
    rl_cluster.resume(run, progress=False)
    fetch_run(Stored(storage, run.name), tmp_path / "home")
    assert contents(tmp_path / "home") == contents(run)


def test_ctrl_c_ends_a_run_whose_store_has_frozen(tmp_path, server):
    with endless_run(tmp_path / "run", server.uri("runs")) as process:
        until((tmp_path / "run/summary.json").exists)
        server.process.send_signal(signal.SIGSTOP)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 130
    assert "is behind: it gave no answer" in errors
    assert rl_cluster.Run(tmp_path / "run").summary["status"] == "interrupted"


def test_a_frozen_store_does_not_hide_the_error_that_ended_the_run(run, server, monkeypatch, capsys):
    with pytest.raises(ZeroDivisionError), mirrored(job_for(server.uri("runs")), run):
        monkeypatch.setattr(mirror, "TIMEOUT_SECONDS", 1)
        server.process.send_signal(signal.SIGSTOP)
        raise ZeroDivisionError
    assert "is behind" in capsys.readouterr().err


@pytest.mark.parametrize(
    "lose",
    [
        shutil.rmtree,
        lambda store: (store / "run/job.yaml").unlink(),
        lambda store: (store / "run/checkpoints/best-000000/state.safetensors").write_text(""),
    ],
)
def test_a_store_that_loses_files_is_healed(run, store, monkeypatch, lose):
    monkeypatch.setattr(mirror, "MIRROR_SECONDS", 0.2)
    with mirrored(job_for(store), run):
        until(lambda: contents(store / "run") == contents(run))
        lose(store)
    assert contents(store / "run") == contents(run)


@pytest.mark.slow
def test_a_bucket_that_comes_back_empty_is_healed(run, tmp_path, server):
    with mirrored(job_for(server.uri("runs")), run):
        stored = Stored(server.uri("runs/run"))
        until(lambda: "summary.json" in stored.files())
        requests.post(f"{server.url}/moto-api/reset").raise_for_status()
    fetch_run(stored, tmp_path / "home")
    fetched, sent = contents(tmp_path / "home"), contents(run)
    assert yaml.safe_load(fetched.pop("job.yaml")) == yaml.safe_load(sent.pop("job.yaml"))  # A fetch writes it anew.
    assert fetched == sent


def test_a_checkpoint_leaves_the_store_only_after_its_successor_has_arrived(run, store, monkeypatch):
    def checked(change):
        def change_and_check(stored, *arguments):
            change(stored, *arguments)
            assert load_checkpoint(store / "run") and load_checkpoint(store / "run", "best")

        return change_and_check

    save(run, "contender"), save(run, "kept", 100), save(run, "kept", 200)
    with closing(Mirror(str(store), run, StopRequest())) as copy:
        copy.begin()
        copy.send()
        monkeypatch.setattr(Stored, "write", checked(Stored.write))
        monkeypatch.setattr(Stored, "delete", checked(Stored.delete))
        for kind in ("best", "latest", "latest", "latest"):
            save(run, kind)
        for kind in ("contender", "kept"):
            for serial in serials(run, kind):
                remove_checkpoint(run, kind, serial)
        copy.send()
        shutil.rmtree(run / "checkpoints")
        copy.send()
    assert sorted(path.name for path in (store / "run/checkpoints").iterdir()) == [
        *("best-000001", "kept-000100", "kept-000200"),
        *("latest-000002", "latest-000003", "latest-000004"),
    ]
