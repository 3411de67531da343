import csv
import json
import shutil
import signal
import textwrap

import gymnasium
import numpy as np
import pytest
import ray

import rl_cluster
from rl_cluster.job_loading import load_job
from rl_cluster.runs.checkpoints import load_checkpoint
from tests import commands
from tests.cluster.nodes import cluster_of

SMALL = {"env": "CartPole-v1", "workers": 0, "envs_per_worker": 4, "stop": {"steps": 600}, "progress": False}
SMALL |= {"evaluation": {"episodes": 2}}
MY_ENV = """
    import os, time
    import gymnasium
    from sibling import TASK

    PROCESS = os.getpid()  # The check's short-lived forks count as their parent.

    class Mine(gymnasium.Wrapper):
        def __init__(self, env_index, log, fault=None, pause=0):
            super().__init__(gymnasium.make(TASK + open("data/version.csv").read()))
            self.fault, self.pause, self.steps = fault, pause, 0
            self.port = open(f"{log}/port{env_index}", "a")
            if not fault:  # As a simulator's port would be, it is taken until the environment closes.
                import fcntl
                fcntl.flock(self.port, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with open(f"{log}/pids", "a") as file:
                print(PROCESS, file=file)

        def step(self, action):
            self.steps += 1
            time.sleep(self.pause)
            if self.steps == 20 and self.fault == "exit":
                os._exit(1)
            if self.steps == 20 and self.fault == "raise":
                raise RuntimeError("the solver diverged")
            if self.fault == "endless":
                return self.env.reset()[0], 1000.0, False, False, {}
            return self.env.step(action)

        def close(self):
            self.port.close()
"""


@pytest.fixture
def project(tmp_path):
    """Settings for an uninstalled environment that imports a sibling and opens a data file."""
    (tmp_path / "code" / "data").mkdir(parents=True)
    (tmp_path / "code" / "data" / "version.csv").write_text("v1")
    (tmp_path / "code" / "sibling.py").write_text("TASK = 'CartPole-'")
    (tmp_path / "code" / "my_env.py").write_text(textwrap.dedent(MY_ENV))
    own = {"env": "my_env.py:Mine", "workdir": str(tmp_path / "code"), "env_kwargs": {"log": str(tmp_path)}}
    return SMALL | own | {"out": tmp_path / "sweep"}


def trials(path):
    return {file.parent.name: json.loads(file.read_text()) for file in sorted(path.glob("*/summary.json"))}


def written(path):
    return {file.parent.name: file.stat().st_mtime_ns for file in path.glob("*/summary.json")}


def ranking(path):
    with (path / "ranking.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="class")
def two_cpus():
    from rl_cluster.cluster.startup import embedded_ray

    with embedded_ray(warm_workers=2, cpus=2):
        yield


@pytest.mark.usefixtures("two_cpus")
class TestOnOneRay:
    def test_a_moved_sweep_grows_by_the_missing_work_only(self, tmp_path):
        gymnasium.register("OnlyHere-v0", lambda: gymnasium.make("CartPole-v1"))
        tune = {"space": {"learning_rate": [1e-3, 3e-3], "gamma": [0.9, 0.99]}, "seeds": 3, "concurrent": 1}
        first = rl_cluster.tune(**SMALL | {"env": "OnlyHere-v0"}, tune=tune, out=tmp_path / "first")
        rows = ranking(first.path)
        assert [row["rank"] for row in rows] == ["1", "2", "3", "4"]
        assert all(float(row["low"]) <= float(row["score"]) <= float(row["high"]) for row in rows)
        assert load_job(first.path / "best.yaml").method.gamma == float(rows[0]["gamma"])
        assert not [file for file in first.path.rglob("*") if file.suffix in (".pkl", ".pickle")]

        moved = first.path.rename(tmp_path / "moved")
        before = written(moved)
        rl_cluster.resume(moved, progress=False, **{"tune.space.gamma": [0.5, 0.9, 0.99]})
        assert written(moved).items() > before.items() and len(written(moved)) == 18

        sweep = rl_cluster.resume(moved, progress=False, **{"stop.steps": 900})
        assert (sweep.summary["status"], len(ranking(moved))) == ("finished", 6)
        for name, summary in trials(moved).items():
            assert 900 <= summary["steps"] < 1200 and load_checkpoint(moved / name).snapshot.record["generation"] == 1

    @pytest.mark.slow
    def test_trials_that_crash_or_end_no_episode_leave_the_rest_to_finish(self, project):
        tune = {"space": {"env_kwargs.fault": ["exit", "raise", "endless", None]}, "seeds": 1, "concurrent": 1}
        sweep = rl_cluster.tune(**project, tune=tune)
        assert [(row["rank"], row["status"]) for row in ranking(sweep.path)] == [
            ("1", ""),
            ("", "1 of 1 seeds failed: the trial's process died"),
            ("", "1 of 1 seeds failed: RuntimeError: the solver diverged"),
            ("", "no episode ended, or evaluation failed"),
        ]
        assert [summary["status"] for summary in trials(sweep.path).values()] == ["failed"] * 2 + ["finished"] * 2

    @pytest.mark.slow
    def test_trials_side_by_side_get_different_environment_indices(self, project):
        project["env_kwargs"]["pause"] = 0.001
        sweep = rl_cluster.tune(**project, tune={"seeds": 6})
        assert (sweep.summary["trials_scored"], sweep.summary["trials_failed"]) == (6, 0)
        assert (sweep.path.parent / "port8").exists() and not (sweep.path.parent / "port16").exists()

    def test_trials_that_fill_the_machine_queue_and_share_their_processes(self, project):
        sweep = rl_cluster.tune(**project | {"workers": 2, "algorithm": "a2c"}, tune={"seeds": 4})
        assert [(each["status"], each["worker_restarts"]) for each in trials(sweep.path).values()] == [
            ("finished", 0)
        ] * 4
        # This process, one driver, its evaluator and two workers.
        assert len(set((sweep.path.parent / "pids").read_text().split())) == 5

    def test_what_cannot_run_is_refused_and_leaves_nothing(self, project):
        for space, message in [
            ({"workers": [1, 3]}, "3 workers × 1 = 3 CPUs are needed"),
            ({"env": ["my_env.py:Mine", "my_env.py:Mien"]}, "no class or function 'Mien'"),
        ]:
            with pytest.raises(rl_cluster.JobError, match=message):
                rl_cluster.tune(**project, tune={"space": space})
            assert not project["out"].exists()

    @pytest.mark.slow
    def test_after_an_exploit_a_trial_trains_on_from_its_donor_with_the_reported_values(self, tmp_path, train):
        settings = SMALL | {"algorithm": "a2c", "workers": 1, "gamma": 0.99, "stop": {"steps": 2000}}
        space = {"gamma": {"uniform": [0.99, 1]}, "learning_rate": {"loguniform": [1e-4, 1e-2]}}
        tune = {"space": space, "samples": 3, "seeds": 1, "scheduler": "pbt", "check_steps": 1000, "concurrent": 1}
        sweep = rl_cluster.tune(**settings, tune=tune, out=tmp_path / "sweep")
        members = json.loads((sweep.path / "sweep.json").read_text())["configurations"]
        assert (members[0]["exploits"] or [{"from": members[0]["drawn"]}])[0]["from"]["gamma"] == 0.99
        (member,) = (member for member in members if member["exploits"])
        (row,) = (row for row in sweep.summary["ranking"] if row["configuration"] == member["number"])
        donor, reported = members[member["exploits"][0]["donor"]]["drawn"], row["values"]
        assert 0.99 <= reported["gamma"] <= 1 and reported not in (donor, member["exploits"][0]["from"])

        twin = train(**settings | donor | {"workers": 0, "stop": {"steps": 1000}})
        stale = shutil.copytree(twin.path, tmp_path / "stale")
        rl_cluster.resume(twin, progress=False, stop={"steps": 2000}, **reported)
        rl_cluster.resume(stale, progress=False, stop={"steps": 2000}, **donor)
        live = load_checkpoint(sweep.path / row["trials"][0]).snapshot.weights
        assert np.array_equal(live, load_checkpoint(twin.path).snapshot.weights)
        assert not np.array_equal(live, load_checkpoint(stale).snapshot.weights)

    def test_asha_stops_the_poor_on_the_step(self, tmp_path):
        tune = {"space": {"learning_rate": [1e-6, 1e-5, 5e-3]}, "seeds": 2, "scheduler": "asha", "check_steps": 1280}
        sweep = rl_cluster.tune(**SMALL | {"stop": {"steps": 2560}}, tune=tune | {"concurrent": 1}, out=tmp_path)
        assert [summary["steps"] // 1200 for summary in trials(tmp_path).values()] == [1, 1, 1, 1, 2, 2]
        assert [row["rank"] for row in sweep.summary["ranking"]] == [1, None, None]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_sweep_that_resumes(tmp_path, project, number):
    words = [f"{key}={json.dumps(project[key])}" for key in ("env", "workdir", "env_kwargs", "evaluation")]
    words += ["workers=1", "envs_per_worker=2", "env_kwargs.pause=0.002", "stop.steps=2500", "tune.seeds=3"]
    sweep = tmp_path / "sweep"
    with commands.started("tune", *words, "tune.concurrent=1", "--out", sweep, cwd=tmp_path) as process:
        commands.wait_until(lambda: (sweep / "000-seed2" / "summary.json").exists())
        family = process.children(recursive=True)
        process.send_signal(number)
        stopped = commands.ended(process)
    assert stopped.returncode == 128 + number and "rl-cluster resume sweep" in stopped.stdout
    assert "Traceback" not in stopped.stderr
    commands.wait_until(lambda: not any(map(commands.alive, family)))
    assert [summary["status"] for summary in trials(sweep).values()] == ["finished", "interrupted"]
    assert rl_cluster.Run(sweep).summary["status"] == "interrupted"

    first = written(sweep)["000-seed1"]
    resumed = commands.rl_cluster("resume", "sweep", cwd=tmp_path)
    assert resumed.returncode == 0 and "95% interval" in resumed.stdout
    assert [summary["status"] for summary in trials(sweep).values()] == ["finished"] * 3
    assert written(sweep)["000-seed1"] == first


@pytest.mark.slow
def test_a_sweep_outlives_a_node_and_its_results_reach_the_head(project, monkeypatch):
    from rl_cluster.sweeps.watch import Watcher

    project["env_kwargs"] |= {"pause": 0.002, "fault": "none"}
    heard, workers, hosts = Watcher.heard, [], set()
    with cluster_of(0, 1, 1) as cluster:

        def meddle(self, rung_trial, result):
            """Takes a node away while both workers train, and brings one back once training has gone on without."""
            heard(self, rung_trial, result)
            drivers = [
                actor for actor in ray._private.state.actors().values() if "Trainable" in actor["ActorClassName"]
            ]
            hosts.update(actor["Address"]["NodeID"] for actor in drivers if actor["State"] == "ALIVE")
            if (count := result.get("workers")) and [count] != workers[-1:] and (workers or count == 2):
                workers.append(count)
                if workers == [2]:
                    cluster.remove_node(next(iter(cluster.worker_nodes)))
                elif workers == [2, 1]:
                    cluster.add_node(num_cpus=1)

        monkeypatch.setattr(Watcher, "heard", meddle)
        monkeypatch.setattr("ray._private.utils.set_sigterm_handler", id)  # The node is added from Tune's thread.
        with pytest.raises(rl_cluster.JobError, match="workers: 0 needs 1 CPUs on this node"):
            rl_cluster.tune(**project, tune={"seeds": 2})
        sweep = rl_cluster.tune(**project | {"workers": 2, "stop": {"steps": 20_000}}, tune={"seeds": 2})
        assert hosts == {cluster.head_node.node_id}
    assert workers[:3] == [2, 1, 2]
    summaries = trials(sweep.path)
    assert sorted(summary["worker_restarts"] for summary in summaries.values()) == [0, 1]
    for name, summary in summaries.items():
        assert summary["gradients_pushed"] == summary["gradients_applied"] + summary["gradients_dropped"]
        assert load_checkpoint(sweep.path / name).snapshot.record["steps"] >= 20_000
    assert ranking(sweep.path)[0]["rank"] == "1"


@pytest.mark.slow
def test_the_trainable_works_under_tunes_own_population_based_training(tmp_path):
    from ray import tune

    seen = []

    class Logger(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            seen.append((trial.trial_id, result["config"]["learning_rate"], result["learning_rate"]))

    (tmp_path / "job.yaml").write_text("env: CartPole-v1\nworkers: 0\nschedule: constant")
    scheduler = tune.schedulers.PopulationBasedTraining(
        "steps",
        perturbation_interval=8000,
        hyperparam_mutations={"learning_rate": tune.loguniform(1e-3, 1e-2)},
        synch=True,
    )
    with cluster_of(2):
        results = tune.Tuner(
            rl_cluster.Trainable,
            param_space={
                "job": str(tmp_path / "job.yaml"),
                "stop.steps": 30_000,
                "learning_rate": tune.grid_search([1e-6, 3e-3]),
            },
            tune_config=tune.TuneConfig(metric="score", mode="max", scheduler=scheduler, reuse_actors=True),
            run_config=tune.RunConfig(storage_path=str(tmp_path), callbacks=[Logger()], verbose=0),
        ).fit()
    assert not results.errors and all(result.metrics["evaluation_score"] > 30 for result in results)
    assert all(asked == used for _, asked, used in seen) and len({asked for _, asked, _ in seen}) > 2
    best = results.get_best_result()
    assert rl_cluster.Run(tmp_path / best.metrics["run_folder"]).summary["status"] == "finished"
    assert rl_cluster.load_policy(best.checkpoint.path).act(np.zeros(4)) in (0, 1)
