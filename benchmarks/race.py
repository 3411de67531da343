"""Seconds from launch until the last 100 training episodes average the target, for each task and entrant.

The ratio is an entrant's median over the first entrant's.
Each race is appended to --results as it ends, and is not run again until the code or a job changes.
"""

import argparse
import json
import math
import sys
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.peers import FOREVER, PEERS
from benchmarks.results import Results
from benchmarks.stopwatch import COMMAND, WRAPPER, Timing, time_to_target
from rl_cluster.job_loading import make_job
from rl_cluster.runs.preparation import prepare

TARGETS = {
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "Pendulum-v1": -250,
    "LunarLander-v3": 200,
    "HalfCheetah-v5": 1500,
    "Walker2d-v5": 1500,
}
OURS = ("auto", "a3c")
# The lead over the quicker tuned peer that `auto` has to keep, which 0.1.0 had with settings for each task.
LEADS = dict(zip(TARGETS, (1.8, 1.6, 2.1, 2.6, 2.2, 2.1), strict=True))
Races = dict[tuple[str, str], list[Timing]]  # By task and entrant: a timing for each seed.


def matched(task: str) -> dict[str, Any]:
    """The settings that `auto` chooses, as far as Stable-Baselines3's PPO has them."""
    plan = prepare(make_job({"env": task, "workers": 2, "stop": {"steps": FOREVER}})).plan
    job = plan.job
    return {
        "envs": plan.envs_per_worker * job.workers,
        "n_steps": plan.regime.rollout_steps,
        "batch_size": job.method.minibatch_size,
        "n_epochs": job.method.epochs,
        "learning_rate": job.method.learning_rate,
        "critic_learning_rate": job.method.critic_rate,
        "gamma": job.method.gamma,
        "gae_lambda": job.method.gae_lambda,
        "ent_coef": job.method.entropy_weight,
        "clip_range": job.method.clip,
        "normalize": True,
        "relu": job.network.activation == "relu",
        "policy_kwargs": {"log_std_init": job.network.log_std, "net_arch": plan.architecture.hidden},
    }


def command(entrant: str, task: str, seed: int, overrides: list[str], peer_changes: dict[str, Any]) -> list[str]:
    if entrant in OURS:
        job = [f"env={task}", f"algorithm={entrant}", "workers=2"]
        job += [f"seed={seed}", f"wrappers=[{WRAPPER}]", f"stop={{steps: {FOREVER}}}"]
        # The stopwatch counts training episodes only. Evaluation plays an unlogged copy, and its time counts.
        return [COMMAND, "train", *job, "evaluation.wrappers=[]", *overrides]
    settings = matched(task) if entrant == "sb3-ppo-matched" else {}
    return [sys.executable, "-m", "benchmarks.peers", entrant, task, str(seed), json.dumps(settings | peer_changes)]


def row(task: str, entrant: str, timings: list[Timing], leader: list[Timing], limit: float) -> str:
    def seconds(value: float) -> str:
        return f"{value:.1f}" if math.isfinite(value) else f"over {limit:g}"

    times = [timing.target for timing in timings]
    steps = median(timing.steps if math.isfinite(timing.target) else math.inf for timing in timings)
    ratio = min(median(times), limit) / median(timing.target for timing in leader)
    cells = [
        task,
        f"`{entrant}`",
        f"{seconds(median(times))} ({seconds(min(times))} to {seconds(max(times))})",
        f"{sum(map(math.isfinite, times))} of {len(times)}",
        f"{steps / 1000:.0f}k" if math.isfinite(steps) else "",
        f"{median(timing.steps_per_second for timing in timings) / 1000:.1f}k",
        seconds(median(timing.first_step for timing in timings)),
        f"{'over ' * (median(times) > limit)}{ratio:.1f}×" if ratio and entrant != "bare" else "",
    ]
    return f"| {' | '.join(cells)} |"


def plot(races: Races, limits: dict[tuple[str, str], float], file: Path) -> None:
    from matplotlib.figure import Figure

    tasks, entrants = (list(dict.fromkeys(names)) for names in zip(*races, strict=True))
    figure = Figure((10, 1.9 * math.ceil(len(tasks) / 2)), layout="constrained")
    figure.supxlabel(
        "seconds from launch: a dot for each seed, a bar for the median if most arrive, an arrow at the limit"
    )
    for panel, task in enumerate(tasks, 1):
        axes = figure.add_subplot(math.ceil(len(tasks) / 2), 2, panel)
        for place, entrant in enumerate(entrants):
            times, colour = [timing.target for timing in races.get((task, entrant), [])], f"C{place}"
            axes.plot(times, [place] * len(times), ".", color=colour)
            if times and math.isfinite(median(times)):
                axes.barh(place, median(times), color=colour, alpha=0.3)
            if math.inf in times:
                axes.plot(limits[task, entrant], place, ">", color=colour)
        axes.set(title=task, yticks=range(len(entrants)), yticklabels=entrants, ylim=(len(entrants) - 0.4, -0.6))
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TARGETS, default=list(TARGETS))
    entrants = [*OURS, *PEERS]
    parser.add_argument("--entrants", nargs="+", choices=entrants, default=entrants[:4])
    parser.add_argument("--seeds", type=int, default=9)
    parser.add_argument("--first-seed", type=int, default=201)
    parser.add_argument("--limit", type=float, default=120, help="seconds that each race may take")
    parser.add_argument("--target", type=float, help="instead of each task's own")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="job keys for our entrants")
    parser.add_argument("--peer-set", type=json.loads, default={}, help='such as {"threads": 2} or {"processes": true}')
    parser.add_argument("--results", type=Results, default="runs/race.jsonl")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()

    def race(task: str, entrant: str, seed: int, target: float, limit: float, changes: Any) -> dict[str, Any]:
        words = command(entrant, task, seed, options.set, options.peer_set)
        return time_to_target(words, target, limit)._asdict()

    races: Races = {}
    print("| task | entrant | seconds: median (range) | arrive | steps | steps a second | first step, s | ratio |")
    print("| --- " * 8 + "|")
    for task in options.tasks:
        target = TARGETS[task] if options.target is None else options.target
        # Seed by seed, so that a machine whose speed drifts is fair to all.
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            for entrant in options.entrants:
                changes = options.set if entrant in OURS else options.peer_set
                case = {"task": task, "entrant": entrant, "seed": seed, "target": target, "changes": changes}
                result = options.results.of(race, limit=options.limit, **case)
                races.setdefault((task, entrant), []).append(Timing(**result))
        for entrant in options.entrants:
            print(row(task, entrant, races[task, entrant], races[task, options.entrants[0]], options.limit), flush=True)
    if options.plot:
        plot(races, dict.fromkeys(races, options.limit), options.plot)
    medians = {key: median(timing.target for timing in timings) for key, timings in races.items()}
    missed = [
        f"{task} against {peer}"
        for (task, peer), seconds in medians.items()
        if peer.startswith("sb3-ppo-") and min(seconds, options.limit) < LEADS[task] * medians.get((task, "auto"), 0)
    ]
    if missed:
        sys.exit(f"marks missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
