import zipfile
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from rl_cluster.errors import JobError
from rl_cluster.job_loading import load_job
from rl_cluster.runs.storage import Stored
from rl_cluster.service.shipping import SHIPPED_CODE, runtime_env
from rl_cluster.service.submission import checked, checked_resume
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


KEYS = ["credentials.json", "data/server.PEM", "id_ed25519", "prod.env", "wandb_api_key.txt", "secrets"]
PROJECT = {"job.yaml", "my_env.py", "helper.py", "data/map.csv"}


@pytest.fixture
def private_project(tmp_path):
    job = write_project(tmp_path / "project")
    for name in [*KEYS, "notes.txt", "vault/plan.txt", ".aws/config", ".aws/cache", "../outside/map.csv"]:
        put(job.parent / name)
    (job.parent / "notes.txt").chmod(0o640)
    (job.parent / "vault").chmod(0o700)
    for link, target in {"maps": "../outside", "plan": "vault/plan.txt", "alias.py": "helper.py"}.items():
        (job.parent / link).symlink_to(target)
    return job


def test_keys_private_files_and_links_out_stay_behind_and_are_listed(private_project, capsys):
    harmless = {"secret_door.py", "key.png", "tokens.json", "monkey.txt"}
    for name in harmless:
        put(private_project.parent / name)
    assert sent(private_project) == PROJECT | harmless | {"alias.py"}
    said = capsys.readouterr().err
    assert all(name in said for name in [*KEYS, "job): notes.txt, vault", "workdir): maps", "behind): plan", "include"])


def test_privacy_is_measured_against_the_job_file(private_project):
    private_project.chmod(0o640)
    assert sent(private_project) - PROJECT == {"alias.py", "notes.txt"}


def test_include_sends_what_it_names_and_nothing_beside_it(private_project):
    more = sent(private_project, include=["./credentials.json", "*/*.PEM", "maps/", ".aws/config"]) - PROJECT
    assert more == {"alias.py", "credentials.json", "data/server.PEM", "maps/map.csv", ".aws/config"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"include": ["credential.json"]}, "there is no credential.json"),
        ({"include": ["../outside"]}, "should name something inside"),
        ({"wrappers": ["vault/plan.py:Wrap"]}, r"would stay behind \(more private.*include: \[vault/plan.py\]"),
        ({"demonstrations": "vault/expert.npz"}, r"vault/expert.npz would stay behind"),
        ({"env_vars": ["NOT_SET_HERE"]}, "env_vars needs the environment variable NOT_SET_HERE"),
    ],
)
def test_a_job_that_would_lack_something_is_not_sent(private_project, overrides, message):
    with pytest.raises(JobError, match=message):
        sent(private_project, **overrides)


def test_files_that_only_a_variable_or_the_evaluation_names_are_sent(tmp_path, monkeypatch):
    monkeypatch.setenv("MAP_FILE", "data/map.csv")
    job = write_project(tmp_path)
    assert sent(job, env="Installed-v0", env_kwargs={"map": "${MAP_FILE}"}) == PROJECT
    assert sent(job, env="Installed-v0", evaluation={"env": "my_env.py:make"}) == PROJECT


def test_pip_is_left_to_read_its_variables_and_ray_is_told_no_others(monkeypatch):
    monkeypatch.setenv("index_token", "for-pip")
    monkeypatch.setenv("SIM_LICENCE", "for-the-simulator")
    keys = {"pip": ["sim @ https://${index_token}@host/sim.whl"], "env_vars": ["index_token", "SIM_LICENCE"]}
    with runtime_env(load_job(None, {"env": "CartPole-v1"} | keys)) as env:
        assert env["pip"] == ["sim @ https://${INDEX_TOKEN}@host/sim.whl"]
        assert env["env_vars"] == {"INDEX_TOKEN": "for-pip"}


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
    assert "--temp-dir=/tmp/rl-$(id -un)/ray" in config["head_start_ray_commands"][-1]
    assert all(
        "install -d -m 700 /tmp/rl-$(id -un)" in config[f"{node}_start_ray_commands"] for node in ("head", "worker")
    )
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())


def test_copies_and_collections_of_keys_stay_behind_but_code_and_data_go(tmp_path):
    job = write_project(tmp_path)
    keys = ["sim.key.bak", "tls.pem~", "keys.json", "keys/prod", "privatekey.asc", "rootkey.csv", "me_accessKeys.csv"]
    harmless = {"keys.py", "keyboard.py", "monkey.png", "keypoints.csv", "piano_keys.json", "terrain.asc", "map.bak"}
    harmless |= {"game/keys/__init__.py", "monkeys/a.csv", "door.key.png"}
    for name in [*keys, *harmless]:
        put(tmp_path / name)
    assert sent(job) == PROJECT | harmless


@pytest.mark.parametrize("overrides", [{}, {"env_kwargs.password": "hunter33"}])
def test_a_file_that_spells_out_a_secret_of_the_job_is_sent_as_private(tmp_path, overrides):
    job = write_project(tmp_path)
    job.write_text(job.read_text() + "env_kwargs: {password: hunter22}\n")
    with runtime_env(load_job(job, overrides)) as env, zipfile.ZipFile(env["working_dir"]) as archive:
        entries = [archive.getinfo(f"{SHIPPED_CODE.name}/{name}") for name in ("job.yaml", "helper.py")]
    assert [entry.external_attr >> 16 & 0o777 for entry in entries] == [0o600, 0o644]


def test_a_continuation_with_another_value_of_a_listed_variable_is_refused_here(tmp_path, monkeypatch):
    monkeypatch.setenv("LEVEL", "1")
    open_sweep(tmp_path, {"seeds": 1}, env_kwargs={"level": "${LEVEL}"}, env_vars=["LEVEL"])
    monkeypatch.setenv("LEVEL", "2")
    with pytest.raises(JobError, match="LEVEL has another value"):
        checked_resume(Stored(str(tmp_path)), {})
    checked_resume(Stored(str(tmp_path)), {"env_vars": []})  # Now the head's own value counts.
