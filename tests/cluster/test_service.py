import json
import os
import shutil
import subprocess
import zipfile

import psutil
import pytest

import rl_cluster
from rl_cluster.errors import JobError
from rl_cluster.runs.folder import read_metrics, read_summary
from tests.cluster.service import COMMAND, Head, free_port, write_project


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    with Head(tmp_path_factory.mktemp("home")) as head:
        yield head


@pytest.fixture
def job(tmp_path):
    return write_project(tmp_path / "project")


def training(status):
    return status["steps"] > 0 and status["workers"] > 0


def test_a_project_trains_on_the_cluster_and_evaluates_at_home(head, job, tmp_path):
    name = head("submit", job)
    shutil.rmtree(job.parent)
    log = head("logs", name, "--follow")
    assert "Reached stop.steps" in log
    status = head.status(name)
    assert (status["status"], status["return_mean"], status["workers"]) == ("SUCCEEDED", 7, 0)
    assert f"{status['steps']:,}" in head("status")
    head("fetch", name, "--out", tmp_path / "fetched")
    moved = (tmp_path / "fetched").rename(tmp_path / "moved")
    assert rl_cluster.evaluate(moved, 2)["mean_return"] == 7
    contents = [log.encode(), *(path.read_bytes() for path in moved.rglob("*") if path.is_file())]
    assert not any(head.token.encode() in content for content in contents)


def test_a_running_job_is_fetched_then_stopped_then_continued(head, job, tmp_path):
    name, out = head("submit", job, "stop.steps=1e9"), tmp_path / "fetched"
    seen = head.until(name, training)
    assert (seen["status"], seen["workers"]) == ("RUNNING", 1)
    with pytest.raises(JobError, match="still RUNNING"):
        head("submit", "--resume", name)
    head("fetch", name, "--out", out)
    assert read_summary(out)["status"] == "running"
    assert head("stop", name) == f"{name} STOPPED"
    head("fetch", name, "--out", out)
    saved = rl_cluster.evaluate(out, 1)["steps"]
    assert saved == read_summary(out)["steps"] >= seen["steps"]
    assert head("submit", "--resume", name, f"stop.steps={saved + 2000}") == name
    assert head.until(name)["status"] == "SUCCEEDED"
    assert saved + 2000 <= head.status(name)["steps"] < saved + 4000


def test_a_job_that_is_stopped_while_pending_never_starts(head, job):
    name = head("submit", job)
    assert head("stop", name) == f"{name} STOPPED"
    with pytest.raises(JobError, match="has not started"):
        head("fetch", name, "--out", job.parent / "fetched")


def test_a_job_that_cannot_fit_fails_and_says_why(head, job):
    status = head.until(head("submit", job, "workers=5"))
    assert status["status"] == "FAILED"
    assert "5 CPUs are needed, and there are 2" in status["message"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["submit", "JOB", "env=my_env.py:mkae"], "no class or function 'mkae'"),
        (["submit", "JOB", "gama=0.9"], "did you mean gamma"),
        (["status", "nonesuch"], "no job 'nonesuch'"),
        (["logs", "*"], r"no job '\*'"),
    ],
)
def test_mistakes_start_no_job(head, job, words, message):
    before = head("status").count("\n")
    with pytest.raises(JobError, match=message):
        head(*[job if word == "JOB" else word for word in words])
    assert head("status").count("\n") == before


@pytest.mark.parametrize("token", [{}, {"RAY_AUTH_TOKEN": "wrong-token"}, {"RAY_AUTH_MODE": "disabled"}])
def test_the_head_wants_its_token(head, tmp_path, token):
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)} | token
    result = subprocess.run([*COMMAND, "status", "--address", head.url], env=env, capture_output=True, text=True)
    assert result.returncode == 2
    assert "token is missing or wrong" in result.stderr
    assert "wrong-token" not in result.stderr and "Traceback" not in result.stderr


def test_the_head_listens_on_loopback_only(head):
    sockets = [item for child in head.process.children(recursive=True) for item in child.net_connections()]
    listening = {item.laddr.ip.removeprefix("::ffff:") for item in sockets if item.status == "LISTEN"}
    assert listening == {"127.0.0.1"}


def test_a_port_that_is_taken_or_closed_is_a_plain_error(head):
    taken = subprocess.run([*COMMAND, "head", "--port", head.url.rpartition(":")[2]], capture_output=True)
    assert (taken.returncode, b"choose another --port" in taken.stderr) == (2, True)
    closed = subprocess.run([*COMMAND, "status", "--address", f"127.0.0.1:{free_port()}"], capture_output=True)
    assert (closed.returncode, b"no Jobs API answers" in closed.stderr) == (2, True)


@pytest.mark.slow
def test_a_job_starts_from_weights_that_only_the_user_has(head, job, train, tmp_path):
    earlier = train(job, stop={"steps": 4000}).path
    name = head("submit", job, f"init_from={earlier}", "workers=0")
    shutil.rmtree(earlier)
    assert head.until(name)["status"] == "SUCCEEDED"
    head("fetch", name, "--out", tmp_path / "fetched")
    assert rl_cluster.resume(tmp_path / "fetched", **{"stop.steps": 3000}).summary["steps"] >= 3000


@pytest.mark.slow
def test_a_job_brings_its_own_pip_packages(head, job, tmp_path):
    wheel = tmp_path / "helper-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.write(job.parent / "helper.py", "helper.py")
        archive.writestr("helper-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: helper\nVersion: 1\n")
        archive.writestr("helper-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("helper-1.dist-info/RECORD", "")
    (job.parent / "helper.py").unlink()
    words = ["submit", str(job), f"pip={json.dumps(['--no-index', str(wheel)])}", "--address", head.url]
    name = subprocess.check_output([*COMMAND, *words], text=True).strip()
    assert head.until(name, timeout=600)["status"] == "SUCCEEDED", head("logs", name)


@pytest.mark.slow
def test_a_job_outlives_its_head(job, tmp_path):
    with Head(tmp_path) as head:
        name = head("submit", job, "stop.steps=1e9", "checkpoint_seconds=1")
        seen = head.until(name, training)["steps"]
        head.until(name, lambda status: status["steps"] > seen)
        processes = head.process.children(recursive=True)
        head.process.kill()
        assert not psutil.wait_procs(processes, 150)[1]  # For a minute, Ray's agents try to report the death.
    with Head(tmp_path) as head:
        status = head.status(name)
        assert (status["status"], status["workers"]) == ("FAILED", 0)
        head("submit", "--resume", name)
        head.until(name, lambda now: now["steps"] > status["steps"] and training(now))
    # Ending the head has stopped the job, and let it save.
    folder = tmp_path / ".rl_cluster" / "runs" / name
    assert read_summary(folder)["status"] == "interrupted"
    steps = [row["steps"] for row in read_metrics(folder)]
    assert steps == sorted(set(steps)) and steps[0] <= seen


@pytest.mark.slow
def test_a_sweep_is_submitted_extended_and_fetched(head, job, tmp_path):
    name = head("submit", job, "tune.space.gamma=[0.9,0.99]", "tune.seeds=1")
    assert head.until(name)["trials_scored"] == 2, head("logs", name)
    head("submit", "--resume", name, "tune.space.gamma=[0.8,0.9,0.99]")
    assert head.until(name)["trials_scored"] == 3, head("logs", name)
    shutil.rmtree(job.parent)
    head("fetch", name, "--out", tmp_path / "sweep")
    assert rl_cluster.evaluate(tmp_path / "sweep" / "002-seed1", 1)["mean_return"] == 7
    assert len(rl_cluster.resume(tmp_path / "sweep", progress=False).summary["ranking"]) == 3
