import zipfile
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from rl_cluster.cluster.shipping import SHIPPED_CODE, runtime_env
from rl_cluster.cluster.submission import checked, checked_resume
from rl_cluster.errors import JobError
from rl_cluster.job_file import load_job
from rl_cluster.runs.storage import Stored
from tests.cluster.service import write_project
from tests.sweeps.scored import open_sweep

ROOT = Path(__file__).parents[2]


def sent(path, **overrides):
    with runtime_env(load_job(path, overrides)) as env, zipfile.ZipFile(env["working_dir"]) as archive:
        names = archive.namelist()
    assert "rl_cluster/cluster/actors.py" in names
    return {name.partition("/")[2] for name in names if name.startswith(f"{SHIPPED_CODE.name}/")}


def put(path, size=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)


def test_ignored_data_goes_and_old_runs_stay_and_it_says_so(tmp_path, capsys):
    job = write_project(tmp_path)
    for name in ("runs/old/job.yaml", ".env", "venv/pyvenv.cfg", "videos/a.mp4"):
        put(tmp_path / name)
    put(tmp_path / "runs/old/checkpoints/latest-000001/state.safetensors", 200_000_000)
    (tmp_path / ".rayignore").write_text("videos/\n")
    (tmp_path / "data/up").symlink_to(tmp_path)
    assert sent(job) == {"job.yaml", "my_env.py", "helper.py", "data/map.csv"}
    said = capsys.readouterr().err
    assert all(name in said for name in ("(runs): runs/old", ".env", "venv", "videos", "data/up"))


def test_a_folder_is_sent_only_if_the_job_names_something_in_it(tmp_path):
    job = write_project(tmp_path)
    assert sent(job, env="CartPole-v1") == set()
    assert "helper.py" in sent(job, env="my_env:make")
    assert "data/map.csv" in sent(job, env="Installed-v0", env_kwargs={"map": "data/map.csv"})


def test_what_cannot_be_sent_is_refused_by_name(tmp_path):
    job = write_project(tmp_path)
    with pytest.raises(JobError, match=r"\.\./other.py lies outside"):
        sent(job, env="../other.py:make")
    put(tmp_path / "videos/a.mp4", 150_000_000)
    with pytest.raises(JobError, match=r"videos \(150 MB\).*\.rayignore"):
        sent(job)


def test_data_outside_the_folder_is_refused(tmp_path):
    job = write_project(tmp_path / "project")
    put(tmp_path / "shared/d.csv")
    with pytest.raises(JobError, match=r"\.\./shared/d.csv lies outside"):
        sent(job, env_kwargs={"path": "../shared/d.csv"})
    assert sent(job, env_kwargs={"tiles": ["..", "../"]})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"storage": "s3://key:secret@bucket/runs"}, "password"),
        ({"storage": "s3://key:sec/ret@bucket/runs", "tune.seeds": 1}, "password"),
        ({"tune.space.init_from": ["a", "b"]}, "init_from cannot be an axis"),
    ],
)
def test_submit_refuses_here_what_the_head_could_not_run(overrides, message):
    with pytest.raises(JobError, match=message):
        checked(None, {"env": "CartPole-v1"} | overrides)


def test_a_continuation_is_checked_here(train, tmp_path):
    run, sweep = train(env="CartPole-v1", stop={"steps": 100}).path, tmp_path / "sweep"
    (sweep / "000-seed1").mkdir(parents=True)
    (sweep / "000-seed1" / "summary.json").write_text('{"steps": 5000}')
    open_sweep(sweep, {"seeds": 1})
    for folder, spent in ((run, "already reached stop.steps"), (sweep, ": sweep/000-seed1 has trained past")):
        for overrides, message in [
            ({"network.hidden": [8]}, "network cannot change"),
            ({"storage": "s3://key:secret@bucket/runs"}, "password"),
            ({"stop.steps": 50}, spent),
        ]:
            with pytest.raises(JobError, match=message):
                checked_resume(Stored(str(folder)), overrides)
        assert checked_resume(Stored(str(folder)), {"stop.steps": 20_000}).stop.steps == 20_000


@pytest.mark.parametrize("name", ["cluster.yaml", "cluster-aws.yaml"])
def test_cluster_files_pass_rays_schema_and_keep_the_door_shut(name):
    config = prepare_config(yaml.safe_load((ROOT / name).read_text()))
    validate_config(config)
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())
