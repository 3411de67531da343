"""`sac`'s gradient steps a second on one core, against SBX and Stable-Baselines3: python -m benchmarks.updates

An update samples 256 of HalfCheetah's transitions, and fits two critics of two layers of 128. Beside SBX, the policy
learns at every second update. Stable-Baselines3 has no such setting, so beside it ours learns at each. The entrants
take turns, so that a machine whose speed varies treats them alike. It fails if a lead is under its mark.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any
from unittest.mock import patch

os.environ["OPENBLAS_NUM_THREADS"] = "1"

from rl_cluster.job_loading import load_job
from rl_cluster.methods import sac
from rl_cluster.runs.preparation import prepare
from rl_cluster.training.local_team import LocalTeam

TASK, HIDDEN, MINIBATCH_SIZE, STORED_STEPS = "HalfCheetah-v5", [128, 128], 256, 4000
UPDATES_AT_ONCE, CALLS_IN_A_TURN = 16, 8
LEAST_LEADS, POLICY_PERIODS = {"SBX": 2, "Stable-Baselines3": 4}, {"SBX": 2, "Stable-Baselines3": 1}
Updates = Callable[[], Any]


def ours(policy_period: int) -> Updates:
    job = {"env": TASK, "algorithm": "sac", "workers": 0, "stop.steps": STORED_STEPS, "warm_up_steps": STORED_STEPS}
    plan, start, _ = prepare(load_job(None, job | {"network.hidden": HIDDEN, "minibatch_size": MINIBATCH_SIZE}))
    start.record, team = {"generation": 0}, LocalTeam(plan)
    team.start(start)
    while not team.advance().stop_reason:
        pass
    team.close()
    server, context = team.server, team.server._context()

    def updates() -> None:
        with patch.object(sac, "POLICY_PERIOD", policy_period):
            minibatches = server.learner._minibatches(UPDATES_AT_ONCE, context)
            server.weights = server.learner.learn(server.weights, minibatches, context)[0].copy()

    return updates


def peer(name: str) -> Updates:
    """Stable-Baselines3's critics have no normalisation, and neither peer normalises its inputs or sums rewards."""
    settings: dict[str, Any] = {"buffer_size": STORED_STEPS, "learning_starts": STORED_STEPS, "device": "cpu"}
    if name == "SBX":
        import jax
        from sbx import SAC

        network = {"net_arch": HIDDEN, "layer_norm": True}
        model = SAC("MlpPolicy", TASK, policy_kwargs=network, policy_delay=POLICY_PERIODS[name], **settings)
    else:
        from stable_baselines3 import SAC

        model = SAC("MlpPolicy", TASK, policy_kwargs={"net_arch": HIDDEN}, **settings)
    model.learn(STORED_STEPS)

    def updates() -> None:
        model.train(gradient_steps=UPDATES_AT_ONCE, batch_size=MINIBATCH_SIZE)
        if name == "SBX":
            jax.block_until_ready(model.policy.qf_state)

    return updates


def rate(updates: Updates) -> float:
    began = time.perf_counter()
    for _ in range(CALLS_IN_A_TURN):
        updates()
    return UPDATES_AT_ONCE * CALLS_IN_A_TURN / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=15)
    turns, missed = parser.parse_args().turns, []
    # Before the peers are imported, since they size their pools of threads by the cores that they may use.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print("| peer | its updates a second | ours | lead | mark |\n" + "| --- " * 5 + "|")
    for name, mark in LEAST_LEADS.items():
        entrants = peer(name), ours(POLICY_PERIODS[name])
        _compiling, *rates = ([rate(updates) for updates in entrants] for _ in range(turns + 1))
        theirs, our_rate = map(median, zip(*rates, strict=True))
        print(f"| {name} | {theirs:.0f} | {our_rate:.0f} | {our_rate / theirs:.2f}x | {mark}x |", flush=True)
        missed += [name] * (our_rate < mark * theirs)
    if missed:
        sys.exit(f"marks missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
