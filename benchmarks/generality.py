"""What generality costs, on one core: python -m benchmarks.generality [plain] [train] [act] [memory]

Trainers take turns, and are timed by the processor time of whole updates after a first one.
"""

import argparse
import os
import tracemalloc
from statistics import median
from time import perf_counter, process_time

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.screens import Screens
from rl_cluster.envs.observations import VECTOR
from rl_cluster.job_loading import make_job
from rl_cluster.networks.network import Network
from rl_cluster.policy.policy import Policy
from rl_cluster.rollout import Episode, Rollout
from rl_cluster.runs.preparation import prepare
from rl_cluster.training.local_team import LocalTeam

STEPS = 16


def cartpole():
    return gymnasium.make("CartPole-v1", disable_env_checker=True)


def cartpole_in_parts():
    pair = spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(
        cartpole(),
        lambda x: {"cart": x[:2], "pole": x[2:], "side": int(x[0] > 0)},
        spaces.Dict(cart=pair, pole=pair, side=spaces.Discrete(2)),
    )


# Environment, how many, our network, and the peer's settings for the same one.
CASES = {
    "Dict": (cartpole_in_parts, 32, {"hidden": [64, 64], "shared": False}, "MultiInputPolicy"),
    "image": (Screens, 16, {"hidden": [512], "shared": True}, "CnnPolicy"),
    "recurrent": (cartpole, 32, {"kind": "lstm", "lstm_size": 64, "hidden": [64, 64], "shared": False}, None),
}


class Ours:
    def __init__(self, env, count, network):
        settings = {"env": env, "network": network, "envs_per_worker": count, "rollout_steps": STEPS}
        self.plan, snapshot, _ = prepare(
            make_job(settings | {"algorithm": "a3c", "workers": 0, "stop": {"steps": 10**12}})
        )
        self.team = LocalTeam(self.plan)
        snapshot.record["generation"] = 0
        self.team.start(snapshot)
        self.team._start_workers()
        self.worker = self.team.workers[0]

    def update(self):
        self.team.turn()
        self.team.turn()

    def policy(self):
        snapshot = self.team.snapshot()
        return Policy(Network(self.plan.architecture), snapshot.weights, snapshot.statistics)


class Peer:
    """One gradient a rollout, as ours takes. It is spared the normalisation of observations and rewards."""

    def __init__(self, env, count, _, policy):
        envs, self.steps = DummyVecEnv([env] * count), count * STEPS
        if policy:
            self.model = A2C(policy, envs, n_steps=STEPS, use_rms_prop=False, device="cpu", seed=0)
        else:
            settings = {"n_epochs": 1, "batch_size": self.steps, "policy_kwargs": {"lstm_hidden_size": 64}}
            self.model = RecurrentPPO("MlpLstmPolicy", envs, n_steps=STEPS, device="cpu", seed=0, **settings)
        self.callback = self.model._setup_learn(10**12)[1]

    def update(self):
        self.model.collect_rollouts(self.model.env, self.callback, self.model.rollout_buffer, STEPS)
        self.model.train()


class BareCollector:
    """The rollout loop cut down to one Box observation and one Discrete action, with no checks."""

    def __init__(self, collector):
        self.envs, self.network = collector.batch.envs, collector.network
        collector._reset()
        self.seen = collector._features[VECTOR]
        self.totals, self.lengths = np.zeros((2, len(self.envs)))

    def steps(self, choose, count, exploration=None):
        size, seen = len(self.envs), self.seen
        observations, actions = np.empty((count, *seen.shape), np.float32), np.empty((count, size, 1), np.float32)
        rewards, (terminated, truncated) = np.empty((count, size)), np.zeros((2, count, size), bool)
        cuts = {}
        for time in range(count):
            observations[time] = seen
            actions[time] = choose(self.network.forward({VECTOR: seen}, critic=False).policy)
            ended = []
            for row, (env, action) in enumerate(zip(self.envs, actions[time, :, 0].astype(int).tolist(), strict=True)):
                observation, rewards[time, row], over, cut, _ = env.step(action)
                if over or cut:
                    terminated[time, row], truncated[time, row] = over, not over
                    if not over:
                        cuts[time, row] = observation
                    ended.append(row)
                    observation = env.reset()[0]
                seen[row] = observation
            self.totals += rewards[time]
            self.lengths += 1
            for row in ended:
                self.episodes.append(Episode(float(self.totals[row]), int(self.lengths[row]), {}))
                self.totals[row] = self.lengths[row] = 0
        cuts |= {(count - 1, row): seen[row] for row in range(size) if not truncated[-1, row]}
        return Rollout(
            *({VECTOR: observations}, actions, None, rewards, terminated, truncated, np.ones_like(terminated)),
            *(np.zeros((size, 0)), np.array(list(cuts)).T, {VECTOR: np.array(list(cuts.values()))}, np.zeros(0)),
        )


def in_turns(first, second, rounds, calls=1):
    """The median seconds that a call of each takes."""
    times = [], []
    for _ in range(rounds + 1):
        for call, spent in zip((first, second), times, strict=True):
            started = process_time()
            for _ in range(calls):
                call()
            spent.append((process_time() - started) / calls)
    return [median(spent[1:]) for spent in times]


def kernel_shares(update):
    """The shares of an update that torch spends in convolutions and in matrix products."""
    with torch.profiler.profile() as profile:
        started = perf_counter()  # The profiler's own clock.
        update()
        seconds = perf_counter() - started
    shares = {event.key: event.cpu_time_total / 1e6 / seconds for event in profile.key_averages()}
    return shares["aten::convolution"] + shares["aten::convolution_backward"], shares["aten::mm"] + shares.get(
        "aten::addmm", 0
    )


def plain(scale):
    general, bare = Ours(cartpole, 32, {}), Ours(cartpole, 32, {})
    bare.worker.collector = BareCollector(bare.worker.collector)
    ours, theirs = in_turns(general.update, bare.update, int(800 * scale))
    assert np.allclose(general.worker.network.weights, bare.worker.network.weights), "the two should do the same work"
    print(f"plain vector: {32 * STEPS / ours:,.0f} steps/s, bare loop {32 * STEPS / theirs:,.0f}", end="; ")
    print(f"loses {1 - theirs / ours:.1%}")


def train(scale):
    for name, case in CASES.items():
        ours, peer = Ours(*case[:3]), Peer(*case)
        mine, theirs = in_turns(ours.update, peer.update, max(1, int(scale * (15 if name == "image" else 60))))
        weights = ours.worker.network.size, sum(tensor.numel() for tensor in peer.model.policy.parameters())
        print(f"{name}: {peer.steps / mine:,.0f} steps/s, peer {peer.steps / theirs:,.0f}", end="; ")
        print(f"{theirs / mine:.2f}x; weights {weights[0]:,} and {weights[1]:,}")
        if name == "image":
            for owner, trainer in (("our", ours), ("the peer's", peer)):
                print(
                    "  {} time: {:.0%} convolutions, {:.0%} matrix products".format(
                        owner, *kernel_shares(trainer.update)
                    )
                )


def act(scale):
    for name, case in ({"vector": (cartpole, 1, {}, "MlpPolicy")} | CASES).items():
        ours, peer = time_one_action(case[0], *case[2:], max(1, int(20 * scale)))
        print(f"act, {name}: {ours * 1e6:.0f} µs, peer's predict {peer * 1e6:.0f} µs")


def time_one_action(env, network, peer_policy, rounds):
    policy, model = Ours(env, 1, network).policy(), Peer(env, 1, network, peer_policy).model
    observation = env().reset(seed=0)[0]
    state = model.predict(observation)[1]
    return in_turns(
        lambda: policy.act(observation), lambda: model.predict(observation, state, deterministic=True), rounds, 20
    )


def memory(scale):
    ours, steps = Ours(*CASES["image"][:3]), max(2, int(128 * scale))
    ours.update()
    collector = ours.worker.collector
    tracemalloc.start()
    rollout = collector.steps(lambda policy: policy.mode(), steps)
    held, peak = (size / (steps * 16 * Screens.screens[0].nbytes) for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()
    kind = rollout.features["observation"].dtype
    print(f"a rollout of 16 × {steps} images, as {kind}: {held:.2f} bytes a pixel held, {peak:.2f} at the peak")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (plain, train, act, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rounds")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.parts:
        parts[name](arguments.scale)
