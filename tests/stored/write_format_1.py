"""Wrote format-1/. It must run on commit 1371b44, so it is kept only to say what the folders are.

    PYTHONPATH=CHECKOUT_OF_1371b44 python write_format_1.py format-1

Each folder holds its own code, so that it names no path outside itself.
"""

import json
import sys
from pathlib import Path

import rl_cluster
from rl_cluster.envs.spaces import describe, rebuild

CODE = '''import gymnasium
import numpy as np


class Side(gymnasium.Env):
    """Pays 1 for naming the bright half of a picture. `label` is reported as its length."""

    observation_space = gymnasium.spaces.Box(0, 255, (6, 6, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, label=""):
        self.label = label

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        self.picture = self.np_random.integers(100, size=(6, 6, 1), dtype=np.uint8)
        self.picture[3 * self.side : 3 * self.side + 3] += 100
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.side), True, False, {"label": len(self.label)}
'''
SMALL = {"env": "CartPole-v1", "workers": 0, "network": {"hidden": [8]}, "stop": {"steps": 6000}}
RUNS = {
    "a3c": {"workers": 2},
    "a3c-ppo": {"algorithm": "a3c-ppo", "env": "Pendulum-v1", "interleave": 2},
    "lstm": {"network": {"kind": "lstm", "lstm_size": 4, "hidden": [8]}},
    "image": {"env": "side.py:Side", "env_kwargs": {"label": "${LABEL} $${LABEL}"}, "network": {"hidden": [4]}},
    "q-learning": {"algorithm": "q-learning"},
    "genetic": {"algorithm": "genetic", "network": {}},
    "evaluated": {"learning_rate": 0.1, "evaluation": {"every_steps": 1000}},
}
SWEEPS = {
    "grid": {"space": {"learning_rate": [0.001, 0.01]}, "seeds": 2},
    "asha": {
        "space": {"gamma": {"uniform": [0.9, 1]}},
        "samples": 3,
        "seeds": 1,
        "scheduler": "asha",
        "check_steps": 700,
    },
}


def place(folder):
    (folder / "code").mkdir(parents=True)
    return {"out": folder, "workdir": str(folder / "code"), "progress": False}


def behaviour(run, best):
    """What the release itself made of a checkpoint."""
    policy = rl_cluster.load_policy(run, best=best)
    space = rebuild(describe(policy.observation_space))
    space.seed(0)
    observations = [space.sample() for _ in range(6)]
    result = rl_cluster.evaluate(run, 5, best=best)
    return {
        "observations": [observation.tolist() for observation in observations],
        "actions": policy.act(observations).tolist(),
        "steps": result["steps"],
        "mean_return": result["mean_return"],
    }


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    root, seen = Path(sys.argv[1]).resolve(), {}
    for name, settings in RUNS.items():
        where = place(root / name)
        (root / name / "code/side.py").write_text(CODE) if name == "image" else (root / name / "code/.keep").touch()
        run = rl_cluster.train(**SMALL | settings | where)
        seen[name] = {"latest": behaviour(run, False), "best": behaviour(run, True)}
    for name, tune in SWEEPS.items():
        where = place(root / name)
        (root / name / "code/.keep").touch()
        rl_cluster.tune(**SMALL | {"stop": {"steps": 2000}, "tune": tune} | where)
    (root / "behaviour.json").write_text(json.dumps(seen) + "\n")
