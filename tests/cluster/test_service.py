import contextlib
import json
import os
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import psutil
import pytest

import rl_cluster
from rl_cluster.errors import JobError
from rl_cluster.runs.run_folder import read_metrics, read_summary
from rl_cluster.service.client import Service
from tests.cluster.service import COMMAND, Head, free_port, write_project
from tests.commands import rl_cluster as command
from tests.secretive import SECRET, holding, write_secretive


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    with Head(tmp_path_factory.mktemp("home"), HEADS_KEY=SECRET) as head:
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


PAGES = """import gymnasium
class Pages(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def __init__(self, pay, bonus):
        self.pay, self.bonus = pay, bonus
    def reset(self, *, seed=None, options=None):
        self.page = options["page"] if options else 0
        return 0, {}
    def step(self, action):
        return 0, float(self.pay + self.bonus + self.page), True, False, {}
"""


@pytest.mark.slow
def test_a_submitted_job_is_evaluated_with_its_own_arguments_and_scenarios(head, job, tmp_path):
    (job.parent / "pages.py").write_text(PAGES)
    job.write_text(
        "env: pages.py:Pages\nenv_kwargs: {pay: 1, bonus: 2}\nworkers: 1\nstop: {steps: 500}\n"
        "evaluation: {env_kwargs: {bonus: 1000}, options: [{page: 10}, {page: 20}, {page: 60}]}\n"
    )
    name = head("submit", job)
    assert head.until(name)["status"] == "SUCCEEDED"
    head("fetch", name, "--out", tmp_path / "fetched")
    summary = read_summary(tmp_path / "fetched")
    assert (summary["return_mean"], summary["best"]["score"], summary["best"]["episodes"]) == (3, 1031, 3)


@pytest.mark.slow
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
        (["submit", "JOB", "env_vars=[NOT_SET_HERE]"], "env_vars needs the environment variable NOT_SET_HERE"),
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


FUSSY = """import os, subprocess
from locked import Locked, check
check(os.environ["SIM_LICENCE"])
def make(**kwargs):
    assert subprocess.check_output("./tool.sh") == b"ran\\n" and os.listdir("results") == []
    assert [os.stat(name).st_mode & 0o777 for name in ("vault", "vault/credentials.json")] == [0o700, 0o600]
    return Locked(**kwargs)
"""


@pytest.fixture
def fussy_job(tmp_path, monkeypatch):
    """Its environment starts only with its variables, its empty folder, and its files' modes."""
    job = write_secretive(tmp_path / "fussy")
    for name in ("results", "vault"):
        (job.parent / name).mkdir(0o700 if name == "vault" else 0o755)
    files = {"fussy.py": (FUSSY, 0o644), "tool.sh": ("#!/bin/sh\necho ran", 0o755)}
    for name, (text, mode) in (files | {"vault/credentials.json": ("{}", 0o600), "id_rsa": ("", 0o644)}).items():
        (job.parent / name).write_text(text)
        (job.parent / name).chmod(mode)
    text = job.read_text().replace("locked.py:Locked", "fussy.py:make")
    job.write_text(f"{text}env_vars: [SIM_KEY, SIM_LICENCE]\ninclude: [vault]\n")
    monkeypatch.setenv("SIM_KEY", SECRET)
    monkeypatch.setenv("SIM_LICENCE", SECRET)
    return job


def ray_folder(head):
    words = (word for child in head.process.children() for word in child.cmdline())
    return Path(next(word for word in words if word.startswith("--temp_dir=")).partition("=")[2])


def test_variables_and_modes_reach_the_workers_and_secrets_stay_nowhere(head, fussy_job, monkeypatch):
    name = head("submit", fussy_job)
    assert head.until(name)["status"] == "SUCCEEDED", head("logs", name)
    run = head.home / ".rl_cluster/runs" / name
    assert not (run / "code/id_rsa").exists() and (run / "code/vault").stat().st_mode & 0o777 == 0o700
    changes = ["stop.steps=1e6", "env_kwargs.steps_allowed=9", "env_kwargs.password=hunter22", "workers=0"]
    head("submit", "--resume", name, *changes)
    status = head.until(name)
    assert "the key has expired" in status["message"]
    told = json.dumps(status) + head("logs", name) + repr(Service(head.url).list_jobs())
    assert "s3cr3t" not in told and "hunter22" not in told
    assert holding("s3cr3t", head.home) == holding("s3cr3t", ray_folder(head)) == []
    folders = [head.home / ".rl_cluster", ray_folder(head).parent]
    assert [folder.stat().st_mode & 0o777 for folder in folders] == [0o700] * 2
    monkeypatch.delenv("SIM_LICENCE")
    with pytest.raises(JobError, match="SIM_LICENCE, which is not set"):
        head("submit", "--resume", name)


def test_an_unlisted_variable_that_the_head_lacks_is_refused(head, fussy_job):
    with pytest.raises(JobError, match=r"head does not have.*env_vars: \[SIM_LICENCE, SIM_KEY\]"):
        head("submit", fussy_job, "env_vars=[SIM_LICENCE]")


@pytest.mark.slow
def test_a_submitted_sweep_reads_an_unlisted_variable_on_the_head(head, fussy_job, tmp_path):
    name = head("submit", fussy_job, "env_kwargs.key=${HEADS_KEY}", "tune.space.gamma=[0.9]", "tune.seeds=1")
    assert head.until(name)["trials_scored"] == 1, head("logs", name)
    assert holding("s3cr3t", head.home) == holding("s3cr3t", ray_folder(head)) == []
    head("fetch", name, "--out", tmp_path / "fetched")
    assert (tmp_path / "fetched/code/results").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("words", [["train"], ["tune", "tune.seeds=1"]])
def test_variables_reach_the_workers_at_an_address(head, fussy_job, tmp_path, words):
    verb, *keys = words
    keys += ["env_vars=[SIM_LICENCE]", "--out", "run", "--address", head.ray_address]
    result = command(verb, fussy_job, *keys, cwd=tmp_path, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=head.token)
    assert result.returncode == 0, result.stderr
    assert holding("s3cr3t", tmp_path / "run") == holding("s3cr3t", ray_folder(head)) == []


def test_the_head_listens_on_loopback_only(head):
    sockets = []
    for child in head.process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # The last job's processes may be ending.
            sockets += child.net_connections()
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
def test_a_job_brings_its_own_pip_packages(head, job, tmp_path, monkeypatch):
    monkeypatch.setenv("wheels", str(tmp_path))
    wheel = tmp_path / "helper-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.write(job.parent / "helper.py", "helper.py")
        archive.writestr("helper-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: helper\nVersion: 1\n")
        archive.writestr("helper-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("helper-1.dist-info/RECORD", "")
    (job.parent / "helper.py").unlink()
    pip = json.dumps(["--no-index", f"${{wheels}}/{wheel.name}"])
    words = ["submit", str(job), f"pip={pip}", "env_vars=[wheels]", "--address", head.url]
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


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
@pytest.mark.slow
def test_a_signal_to_the_heads_group_saves_its_jobs_and_leaves_no_process(job, tmp_path, name):
    with Head(tmp_path) as head:
        run = head("submit", job, "stop.steps=1e9")
        seen = head.until(run, training)["steps"]
        processes = head.process.children(recursive=True)
        os.killpg(head.process.pid, signal.Signals[name])
        assert head.process.wait(60) == 0
    summary = read_summary(tmp_path / ".rl_cluster/runs" / run)
    assert summary["status"] == "interrupted" and summary["steps"] >= seen > 0
    assert not psutil.wait_procs(processes, 20)[1]


def test_what_is_stored_of_a_submitted_job_is_no_more_open_than_the_job(head, job, tmp_path):
    job.write_text(job.read_text() + "env_kwargs: {password: hunter22}\n")
    code = job.with_name("my_env.py")
    code.write_text(code.read_text().replace("make():", "make(password='hunter22'):"))
    job.parent.chmod(0o700)
    name = head("submit", job, f"storage={tmp_path / 'store'}")
    assert head.until(name)["status"] == "SUCCEEDED", head("logs", name)
    stored = tmp_path / "store" / name
    copies = holding("hunter22", stored) + holding("hunter22", head.home / ".rl_cluster/runs" / name)
    assert {path.stat().st_mode & 0o777 for path in copies} == {0o600}
    assert stored.stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_a_method_and_a_callback_in_the_users_files_are_sent_with_the_job(head, tmp_path):
    project = shutil.copytree(Path(__file__).parents[2] / "jobs", tmp_path / "jobs")
    (project / "steer.py").write_text("def halve(metrics, run):\n    run.set(kl_weight=0.5)\n")
    name = head("submit", project / "own_method.yaml", "workers=1", "stop={steps: 9000}", "callbacks=[steer.py:halve]")
    shutil.rmtree(project)
    assert head.until(name)["status"] == "SUCCEEDED"
    assert head("submit", "--resume", name, "stop.steps=14000", "huber_delta=2") == name
    assert head.until(name)["steps"] >= 14000
    head("fetch", name, "--out", tmp_path / "fetched")
    last = read_metrics(tmp_path / "fetched")[-1]
    assert last["kl_weight"] == 0.5 and last["kl"] > 0
    assert rl_cluster.evaluate(tmp_path / "fetched")["mean_return"] > 50
