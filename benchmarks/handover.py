"""Whether runs hand over a good policy, and whether its reported score is true. Fails if a mark is missed.

`collapse`: every default CartPole run of 1e6 steps must hand over a policy that scores 475 on 100 fresh episodes.
`honesty`: over runs of mixed tasks and methods, the reported score must be unbiased against a fresh evaluation,
and the two 95% intervals must overlap in 85% of them.

The fresh episodes are played here, in plain Gymnasium, by the policy that `load_policy` gives.
"""

import argparse
import itertools
import math
import sys
import tempfile
from pathlib import Path
from statistics import fmean, stdev

import gymnasium
import numpy as np
from scipy import stats

import rl_cluster

FRESH_EPISODES, GOOD_SCORE, OVERLAP_SHARE = 100, 475, 0.85
# The budgets are short, so that the policies are imperfect and their scores vary from one episode to the next.
MIXED = [
    ("CartPole-v1", "a3c", 15_000),
    ("CartPole-v1", "nelder-mead", 30_000),
    ("CartPole-v1", "q-learning", 60_000),
    ("Acrobot-v1", "a2c", 60_000),
    ("Acrobot-v1", "trpo", 60_000),
    ("Pendulum-v1", "a3c-ppo", 60_000),
    ("LunarLander-v3", "ppo", 80_000),
    ("LunarLanderContinuous-v3", "a3c-ppo", 80_000),
    ("FrozenLake-v1", "reinforce", 60_000),
    ("Blackjack-v1", "a3c", 30_000),
]


def fresh_returns(run: rl_cluster.Run, task: str, seed: int, **choice: bool) -> list[float]:
    policy, env, returns = rl_cluster.load_policy(run, seed=seed, **choice), gymnasium.make(task), []
    for episode_seed in np.random.default_rng(seed).integers(2**31, size=FRESH_EPISODES).tolist():
        observation, total, over = env.reset(seed=episode_seed)[0], 0.0, False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
            total, over = total + reward, terminated or truncated
        returns.append(total)
    return returns


def collapse(folder: Path, seeds: range) -> list[str]:
    scores = []
    print("| seed | the policy handed over | its steps | the last weights |\n| --- | --- | --- | --- |")
    for seed in seeds:
        run = rl_cluster.train(env="CartPole-v1", seed=seed, out=folder / str(seed), progress=False)
        scores.append(fmean(fresh_returns(run, "CartPole-v1", seed)))
        last = rl_cluster.evaluate(run, FRESH_EPISODES, latest=True, seed=seed)["score"]
        print(f"| {seed} | {scores[-1]:.1f} | {run.summary['best']['steps']:,} | {last:.1f} |", flush=True)
    return [f"a run handed over a policy that scores {score:.1f}" for score in scores if score < GOOD_SCORE]


def honesty(folder: Path, seeds: range) -> list[str]:
    errors, overlaps = [], 0
    print("| task | method | workers | reported | fresh | overlap |\n" + "| --- " * 6 + "|")
    for number, (seed, (task, algorithm, steps)) in enumerate(zip(seeds, itertools.cycle(MIXED))):
        team = {"workers": 0} if number // len(MIXED) % 2 else {}
        settings = {"env": task, "algorithm": algorithm, "seed": seed, "stop": {"steps": steps}} | team
        run = rl_cluster.train(**settings, out=folder / str(seed), progress=False)
        best, returns = run.summary["best"], fresh_returns(run, task, seed)
        mean, spread = fmean(returns), stdev(returns)
        margin = stats.t.ppf(0.975, len(returns) - 1) * spread / math.sqrt(len(returns))
        low, high = best["interval"] or [best["score"]] * 2
        overlaps += (overlap := low <= mean + margin and mean - margin <= high)
        # In standard errors of the difference, so that tasks of any scale can be pooled.
        errors.append((best["score"] - mean) / (spread * math.sqrt(1 / best["episodes"] + 1 / len(returns)) or 1))
        cells = [task, algorithm, team.get("workers", "default"), f"{best['score']:.4g}", f"{mean:.4g}", overlap]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    test = stats.ttest_1samp(errors, 0)
    low, high = test.confidence_interval()
    print(f"Reported less fresh: {fmean(errors):.2f} standard errors (95% interval {low:.2f} to {high:.2f}).")
    print(f"The intervals overlap in {overlaps} of {len(errors)} runs.")
    biased, apart = test.pvalue < 0.05, overlaps < OVERLAP_SHARE * len(errors)
    faults = {"the reported score is biased": biased, "too few intervals overlap": apart}
    return [fault for fault, found in faults.items() if found]


MARKS = {"collapse": (collapse, 20), "honesty": (honesty, 40)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--marks", nargs="+", choices=MARKS, default=list(MARKS))
    parser.add_argument("--first-seed", type=int, default=401)
    options, missed = parser.parse_args(), []
    for name in options.marks:
        measure, runs = MARKS[name]
        with tempfile.TemporaryDirectory() as folder:
            missed += measure(Path(folder), range(options.first_seed, options.first_seed + runs))
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
