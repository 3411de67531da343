"""Plots the variance of each estimator's policy gradient, for one half-trained CartPole policy and its critic."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import rl_cluster
from benchmarks.stopwatch import ROOT
from rl_cluster.envs.env_batch import Watch
from rl_cluster.job_loading import load_job
from rl_cluster.methods.policy_gradient import PolicyUpdate
from rl_cluster.networks.distribution import Distribution
from rl_cluster.runs.checkpoints import load_checkpoint
from rl_cluster.runs.preparation import prepare
from rl_cluster.training.worker import Worker

EPISODES = 16
COMMON = {"env": "CartPole-v1", "workers": 0, "gamma": 1, "normalize_advantages": False, "envs_per_worker": EPISODES}
_REINFORCE = {"algorithm": "reinforce", "episodes": EPISODES}
_BOOTSTRAPPED = {"algorithm": "a2c", "rollout_steps": "episode"}
ESTIMATORS = {
    "whole return": _REINFORCE | {"credit": "episode", "baseline": "none"},
    "return-to-go": _REINFORCE | {"baseline": "none"},
    "whole return − mean": _REINFORCE | {"credit": "episode", "baseline": "mean"},
    "whole return − optimal constant": _REINFORCE | {"credit": "episode", "baseline": "optimal"},
    "return-to-go − mean at time t": _REINFORCE | {"baseline": "time"},
    "return-to-go − V(s)": _REINFORCE | {"baseline": "critic"},
    "GAE, λ = 0.95": _BOOTSTRAPPED | {"gae_lambda": 0.95},
    "one step, λ = 0": _BOOTSTRAPPED | {"gae_lambda": 0},
}


def gradients(batches: int) -> dict[str, np.ndarray]:
    """Every estimator on the same batches."""
    with tempfile.TemporaryDirectory() as folder:
        settings = COMMON | {"algorithm": "vpg", "progress": False, "out": folder}
        run = rl_cluster.train(stop={"return": 50}, **settings)
        # Freeze the policy while the critic catches up with it.
        rl_cluster.resume(run, progress=False, learning_rate=1e-12, stop={"steps": run.summary["steps"] + 40_000})
        snapshot = load_checkpoint(run.path).snapshot
        print(f"mean return of the policy: {run.summary['return_mean']:.0f}")
    workers = {
        name: Worker(prepare(load_job(None, COMMON | job)).plan, 0, 0, 0, Watch()) for name, job in ESTIMATORS.items()
    }
    for worker in workers.values():
        worker.network.load(snapshot.weights[: worker.network.size])
        worker.network.normaliser.load(snapshot.statistics)
    actor, found = workers["whole return"], {name: [] for name in workers}
    for _ in range(batches):
        rollout = actor.collector.whole_episodes(partial(Distribution.sample, rng=actor.rng), EPISODES)
        for name, worker in workers.items():
            update = PolicyUpdate(worker.plan.job.method, worker.network, worker.rng, {})
            gradient = update.gradient(*update.estimate(rollout, snapshot.statistics), "actor")
            found[name].append(gradient[actor.network.actor])
    return {name: np.array(rows) for name, rows in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--out", type=Path, default=ROOT / "docs/images/variance.png")
    options = parser.parse_args()
    variances = {name: rows.var(0, ddof=1).sum() for name, rows in gradients(options.batches).items()}
    shares = {name: variance / variances["whole return"] for name, variance in variances.items()}
    figure = Figure(figsize=(7.5, 3.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for label, algorithm, colour in (("unbiased", "reinforce", "#3b6ea5"), ("biased by the critic", "a2c", "#e08a3c")):
        names = [name for name in shares if ESTIMATORS[name]["algorithm"] == algorithm]
        bars = axes.barh(names, [shares[name] for name in names], color=colour, label=label, log=True)
        axes.bar_label(bars, fmt="%.2g", padding=3)
    axes.invert_yaxis()
    axes.set(xlim=(min(shares.values()) / 3, 2), xlabel="variance of the gradient, relative to the whole return's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(options.out)
    for name, share in shares.items():
        print(f"{name}: {share:.2g}")


if __name__ == "__main__":
    main()
