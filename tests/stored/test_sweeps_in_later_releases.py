"""A stored sweep keeps its configurations and its defaults, whatever keys a later release adds or changes."""

import json
import shutil
from pathlib import Path

import pydantic
import pytest
from pydantic import Field

import rl_cluster
from rl_cluster import job as model
from rl_cluster.job_file import dump_job, plain, read_settings
from rl_cluster.methods.table import METHODS, method_class
from rl_cluster.runs.checkpoints import load_checkpoint
from rl_cluster.sweeps.defaults import TUNE_DEFAULTS
from rl_cluster.sweeps.ranking import rank, verdicts
from rl_cluster.sweeps.schedule import due
from tests.sweeps.scored import play, reopen_sweep

STORED = Path(__file__).parent
RECORDS = json.loads((STORED / "sweep-records.json").read_text())


def change_defaults(monkeypatch):
    keys = {"learning_rate", "noise", "temperature", "momentum", "gae_lambda"}
    for kind in [method_class({"algorithm": name}) for name in METHODS]:
        fields = dict.fromkeys(keys & set(kind.job_keys()), (float | str, 0.0123))
        later = pydantic.create_model(kind.__name__, __base__=kind, __module__=kind.__module__, **fields)
        monkeypatch.setattr(f"{kind.__module__}.{kind.__name__}", later)


def upgrade(monkeypatch, novelty=1):
    """Makes this a release with a new key in every section, another default method and other defaults."""

    class Network(model.NetworkSettings):
        new: int = novelty
        activation: str = "relu"

    class Evaluation(model.EvaluationSettings):
        new: int = novelty
        episodes: int = 77
        every_steps: int = 5000

    class Stop(model.Stop):
        new: int = novelty

        @classmethod
        def _with_defaults(cls, given):
            return given or {"steps": 5}

    class Wrapper(model.Wrapper):
        new: int = novelty

    class Job(model.Job):
        new: int = novelty
        algorithm: str = "trpo"
        seed: int = 40
        normalize_observations: bool = False
        network: Network = Field(default_factory=Network)
        evaluation: Evaluation = Field(default_factory=Evaluation)
        stop: Stop = Field(default_factory=lambda: Stop.model_validate({}))
        wrappers: list[Wrapper] = Field(default_factory=list)

        @classmethod
        def _with_defaults(cls, given):
            wrappers = model._with_bare_names(given.get("wrappers", []))
            return super()._with_defaults(given | {"wrappers": wrappers})

    for module in ("job_loading", "methods.table", "sweeps.defaults"):
        monkeypatch.setattr(f"rl_cluster.{module}.Job", Job)
    monkeypatch.setattr("rl_cluster.sweeps.sweep_folder.Stop", Stop)
    monkeypatch.setattr("rl_cluster.sweeps.sweep_folder.EvaluationSettings", Evaluation)
    change_defaults(monkeypatch)
    for key, value in {"seeds": 5, "samples": 2, "scheduler": "asha"}.items():
        monkeypatch.setitem(TUNE_DEFAULTS, key, value)


def unpack(name, path):
    (path / "job.yaml").write_text(RECORDS[name]["job.yaml"])
    for file, content in RECORDS[name]["files"].items():
        (path / file).parent.mkdir(exist_ok=True)
        (path / file).write_text(json.dumps(content))


def holds(settings, earlier):
    """Whether every earlier key, at any depth, has the value that it had."""
    if isinstance(earlier, dict):
        return all(holds(settings.get(key), value) for key, value in earlier.items())
    if isinstance(earlier, list):
        return len(settings) == len(earlier) and all(map(holds, settings, earlier))
    return settings == earlier


def jobs(sweep):
    return {item.number: plain(sweep.job(item)) for item in sweep.configurations}


@pytest.mark.parametrize("file", ["job.yaml", "original.yaml"])
@pytest.mark.parametrize("writer", ["0.1.0", "this release"])
@pytest.mark.parametrize("name", RECORDS)
def test_only_the_missing_work_is_due_and_it_has_the_first_defaults(tmp_path, monkeypatch, name, writer, file):
    original = RECORDS[name]["given"]
    if writer == "0.1.0":
        unpack(name, tmp_path)
        # In a user's own file, text such as ${LABEL} needs the escape that the stored job gets when it is read.
        original = original | {"env_kwargs": read_settings(tmp_path / "job.yaml").get("env_kwargs")}
    (tmp_path / "original.yaml").write_text(dump_job(original))
    if writer == "this release":
        (tmp_path / "original.yaml").write_text(dump_job({"algorithm": "a3c"} | original))
        play(reopen_sweep(tmp_path, "original.yaml"), lambda values, seed: 1)
    index, job = ((tmp_path / stored).read_text() for stored in ("sweep.json", "job.yaml"))
    first = reopen_sweep(tmp_path)
    assert len(first.configurations) == len(json.loads(index)["configurations"])
    (tmp_path / "sweep.json").write_text(index)
    (tmp_path / "job.yaml").write_text(job)
    before = jobs(first)

    upgrade(monkeypatch)
    later = reopen_sweep(tmp_path, file)
    assert not list(due(later)) and holds(jobs(later), before) and jobs(later).keys() == before.keys()
    assert jobs(later)[0]["network"]["new"] == 1

    seeds, samples = len(first.design.seeds), first.design.samples
    if name == "pbt":
        more, wanted = {"stop.steps": 12_000}, {f"00{number}-seed1" for number in before}
    elif samples > 1:
        more, wanted = {"tune.samples": samples + 1}, {f"{samples:03d}-seed1"}
    else:
        more, wanted = {"tune.seeds": seeds + 1}, {f"{number:03d}-seed{seeds + 1}" for number in before}
    grown = reopen_sweep(tmp_path, file, more)
    assert {rung_trial.trial for rung_trial in due(grown)} == wanted
    kept = ("algorithm", "learning_rate", "network", "evaluation")
    assert holds(list(jobs(grown).values())[-1], {key: list(before.values())[-1][key] for key in kept})


def test_a_key_keeps_the_default_with_which_it_joined_and_a_new_sweep_takes_the_new_defaults(tmp_path, monkeypatch):
    unpack("grid", tmp_path)
    upgrade(monkeypatch, novelty=1)
    reopen_sweep(tmp_path)
    upgrade(monkeypatch, novelty=2)
    sweep = reopen_sweep(tmp_path)
    assert not list(due(sweep)) and jobs(sweep)[0]["new"] == 1
    # As an axis, the new key needs trials only for its other values.
    assert len(list(due(reopen_sweep(tmp_path, overrides={"tune.space.network.new": [1, 2]})))) == 6

    (fresh := tmp_path / "fresh").mkdir()
    (fresh / "original.yaml").write_text(dump_job(RECORDS["random"]["given"]))
    assert holds(jobs(reopen_sweep(fresh, "original.yaml"))[0], {"algorithm": "trpo", "new": 2, "seed": 40})


def test_a_job_may_write_out_the_defaults_of_its_sweep_but_not_the_new_ones(tmp_path, monkeypatch):
    unpack("grid", tmp_path)
    upgrade(monkeypatch)
    with pytest.raises(rl_cluster.JobError, match="algorithm cannot change"):
        reopen_sweep(tmp_path, overrides={"algorithm": "ppo"})
    spelt_out = {"algorithm": "a3c", "momentum": 0.5, "max_staleness": "auto", "evaluation.episodes": 20}
    assert not list(due(reopen_sweep(tmp_path, overrides=spelt_out)))


def test_the_ranking_says_which_scores_are_of_the_latest_weights(tmp_path):
    unpack("grid", tmp_path)
    sweep = reopen_sweep(tmp_path, overrides={"tune.seeds": 4, "tune.space.learning_rate": [0.001, 0.1]})
    play(sweep, lambda values, seed: {"score": 9, "actions": "sampled"})
    rows = rank(sweep)
    assert [row["status"].partition(";")[0] for row in rows] == [
        "",
        "3 of 4 seeds scored on the latest weights with greedy actions",
    ]
    assert "0.1.0 were scored on the latest weights" in verdicts(rows)[-1]
    play(sweep := reopen_sweep(tmp_path, overrides={"evaluation.episodes": 5}), lambda values, seed: 1)
    assert "latest" not in str([*rank(sweep), *verdicts(rank(sweep))])


def test_a_new_trial_trains_as_the_stored_ones_did(tmp_path, monkeypatch):
    """This also fails if `auto` comes to mean another network or batch, which the sweep must then write out."""
    sweep = shutil.copytree(STORED / "format-1" / "grid", tmp_path / "grid")
    change_defaults(monkeypatch)
    rl_cluster.resume(sweep, progress=False, **{"tune.seeds": 3, "tune.space.learning_rate": [0.001]})
    old, new = sweep / "000-seed1", sweep / "000-seed3"
    assert holds(read_settings(new / "job.yaml"), read_settings(old / "job.yaml") | {"seed": 3})
    assert load_checkpoint(new).architecture.to_json() == load_checkpoint(old).architecture.to_json()
    assert rl_cluster.Run(new).summary["updates"] == rl_cluster.Run(old).summary["updates"]


def test_a_job_whose_text_now_reads_as_a_variable_is_told_of_the_escape(tmp_path):
    unpack("grid", tmp_path)
    job = tmp_path / "job.yaml"
    job.write_text(job.read_text() + "env_kwargs: {tag: '${HOME}/x'}\n")
    with pytest.raises(rl_cluster.JobError, match=r"write \$\$\{HOME\}"):
        reopen_sweep(tmp_path, overrides={"env_kwargs.tag": "${HOME}/x"})
    assert not reopen_sweep(tmp_path, overrides={"env_kwargs.tag": "$${HOME}/x"}).design.as_job.variables()
