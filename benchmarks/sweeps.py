"""Sweeps: a grid against other libraries, overhead and memory over many trials, and ASHA against a full search."""

import argparse
import contextlib
import json
import math
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean, median
from typing import Any

import psutil

from benchmarks.peers import start_private_ray
from benchmarks.stopwatch import COMMAND, ROOT, launched

TUNE = [COMMAND, "tune"]
# Every entrant runs PPO with these settings, on two 64 × 64 networks, two trials at a time with one thread each.
RATES, BONUSES, SEEDS = [3e-4, 1e-3, 3e-3, 1e-2], [0, 0.05], [1, 2, 3]
ENVS, ROLLOUT, EPOCHS, MINIBATCH = 16, 64, 6, 256
TRIALS = list(product(RATES, BONUSES, SEEDS))
PATIENCE = 10  # A peer is stopped once it has taken so many times our time.


def _mark_done(*trial: Any) -> None:
    Path(os.environ["TMPDIR"], f"done-{trial}").touch()


def _sb3_trial(steps: int, rate: float, bonus: float, seed: int) -> None:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    settings = {"n_steps": ROLLOUT, "batch_size": MINIBATCH, "n_epochs": EPOCHS, "seed": seed, "device": "cpu"}
    PPO("MlpPolicy", make_vec_env("CartPole-v1", ENVS), learning_rate=rate, ent_coef=bonus, **settings).learn(steps)
    _mark_done(rate, bonus, seed)


def sb3(steps: int, trials_per_process: int | None) -> None:
    with ProcessPoolExecutor(2, max_tasks_per_child=trials_per_process) as pool:
        for future in [pool.submit(_sb3_trial, steps, *trial) for trial in TRIALS]:
            future.result()


def rllib(steps: int) -> None:
    start_private_ray(os.getcwd(), num_cpus=2)
    from ray import tune
    from ray.rllib.algorithms import PPOConfig

    class Mark(tune.Callback):
        def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
            _mark_done(trial.trial_id)

    config = PPOConfig().environment("CartPole-v1").rl_module(model_config={"fcnet_hiddens": [64, 64]})
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=ENVS).debugging(seed=tune.grid_search(SEEDS))
    config.training(lr=tune.grid_search(RATES), entropy_coeff=tune.grid_search(BONUSES))
    config.training(train_batch_size_per_learner=ENVS * ROLLOUT, minibatch_size=MINIBATCH, num_epochs=EPOCHS)
    until = tune.RunConfig(stop={"num_env_steps_sampled_lifetime": steps}, callbacks=[Mark()], verbose=0)
    assert not tune.Tuner("PPO", param_space=config, run_config=until).fit().errors


PEERS = {
    "sb3-warm": lambda steps: sb3(steps, None),
    "sb3-fresh": lambda steps: sb3(steps, 1),
    "rllib": rllib,
}


def _timed(command: list[str], pattern: str, limit: float = math.inf) -> tuple[float, int]:
    """Seconds from launch to exit, or to the limit, and how many trials were done."""
    start = time.monotonic()
    with launched(command) as (process, log):
        while process.poll() is None and time.monotonic() - start < limit:
            time.sleep(0.05)
        return time.monotonic() - start, len(list(log.parent.glob(pattern)))


def grid(options: argparse.Namespace) -> None:
    words = ["env=CartPole-v1", "algorithm=ppo", "workers=0", f"stop.steps={options.steps}", "tune.concurrent=2"]
    words += [f"envs_per_worker={ENVS}", f"rollout_steps={ROLLOUT}", f"epochs={EPOCHS}", f"minibatch_size={MINIBATCH}"]
    words += [f"tune.space.learning_rate={RATES}", f"tune.space.entropy_weight={BONUSES}", f"backend={options.backend}"]
    runs = [_timed([*TUNE, *words, "--out", "sweep"], "sweep/*/scores.json") for _ in range(options.repeats)]
    assert all(done == len(TRIALS) for _, done in runs)
    ours = median(seconds for seconds, _ in runs)
    print(f"rl_cluster: {ours:.1f} s ({', '.join(f'{seconds:.1f}' for seconds, _ in runs)})", flush=True)
    for peer in options.peers:
        command = [sys.executable, "-m", "benchmarks.sweeps", "peer", peer, f"--steps={options.steps}"]
        seconds, done = _timed(command, "done-*", PATIENCE * ours)
        over = "over " * (done < len(TRIALS))
        print(f"{peer}: {over}{seconds:.1f} s, {over}{seconds / ours:.1f}x; {done} of {len(TRIALS)} trials", flush=True)


def many(options: argparse.Namespace) -> None:
    """Overhead is all the time that a trial's place is not training: start-up, evaluation and files included."""
    slots = 1 if options.workers else 2
    words = ["env=CartPole-v1", f"workers={options.workers}", "stop.steps=2000", f"tune.seeds={options.trials}"]
    start, sizes = time.monotonic(), {}
    with launched([*TUNE, *words, f"tune.concurrent={slots + 1}", "--out", "sweep"]) as (process, log):
        root = psutil.Process(process.pid)
        while process.poll() is None:
            done = len(list(log.parent.glob("sweep/*/scores.json")))
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [root, *root.children(recursive=True)]
                sizes.setdefault(done, (sum(member.memory_info().rss for member in family) / 1e6, len(family)))
            time.sleep(0.3)
        seconds = time.monotonic() - start
        trained = [json.loads(file.read_text())["seconds"] for file in log.parent.glob("sweep/*/summary.json")]
    overhead = seconds * slots / len(trained) - fmean(trained)
    print(f"{len(trained)} trials in {seconds:.1f} s: {overhead:.2f} s of overhead a trial")
    for share in (0.1, 0.25, 0.5, 0.75, 0.95):
        done = min(sizes, key=lambda count: abs(count - share * options.trials))
        print("after {} trials: {:.0f} MB resident in {} processes".format(done, *sizes[done]))


def asha(options: argparse.Namespace) -> None:
    import rl_cluster

    with tempfile.TemporaryDirectory() as scratch:
        sweeps = {}
        for scheduler in ("none", "asha"):
            settings = {"seed": options.seed, "tune.scheduler": scheduler, "out": Path(scratch, scheduler)}
            sweeps[scheduler] = sweep = rl_cluster.tune(ROOT / "jobs" / "asha.yaml", progress=False, **settings)
            outcomes = [
                item for file in sweep.path.glob("*/scores.json") for item in json.loads(file.read_text()).values()
            ]
            # CartPole pays 1 a step, so a score tells how long its evaluation was.
            evaluated = sum(item["score"] * item["goal"]["evaluation"]["episodes"] for item in outcomes)
            print(f"{scheduler}: {sweep.summary['steps']:,} steps of training, {evaluated:,.0f} of evaluation")
        full, choice = sweeps["none"].summary["ranking"], sweeps["asha"].summary["ranking"][0]
    (same,) = (row for row in full if row["values"] == choice["values"])
    print(f"full search: best {full[0]['score']:.1f}, median {full[len(full) // 2]['score']:.1f}")
    print(f"ASHA's choice, in the full search: rank {same['rank']}, {same['score']:.1f} {same['status']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def command(name: str, run: Any, **defaults: Any) -> argparse.ArgumentParser:
        own = commands.add_parser(name)
        own.set_defaults(run=run)
        for key, default in defaults.items():
            own.add_argument(f"--{key}", type=type(default), default=default)
        return own

    race = command("grid", grid, steps=30_720, repeats=3, backend="plain")
    race.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    command("many", many, trials=240, workers=0)
    command("asha", asha, seed=1)
    command("peer", lambda options: PEERS[options.name](options.steps), steps=30_720).add_argument(
        "name", choices=PEERS
    )
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
