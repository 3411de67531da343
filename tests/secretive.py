"""A user's project whose simulator needs a key, and is careless with it."""

import hashlib

SECRET = "s3cr3t-$HOME-0123"
CODE = """import hashlib

import gymnasium


def check(key):
    assert hashlib.sha256(key.encode()).hexdigest() == "DIGEST", f"wrong key {key}"


class Locked(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, key, password=None, steps_allowed=10**9):
        check(key)
        self.key, self.steps_left = key, steps_allowed
        if steps_allowed < 10**9:
            print("logging in with", key)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.steps_left -= 1
        if self.steps_left < 0:
            raise PermissionError(f"the key has expired: {self.key!r}")
        return 0, 1.0, True, False, {}


def wrap(env, key):
    check(key)
    return env


def trunk(space, key):
    import torch

    check(key)
    return torch.nn.Flatten()


def labelled(space, label):
    import torch

    assert label == "${SIM_KEY}"
    return torch.nn.Flatten()
"""
JOB = 'env: locked.py:Locked\nenv_kwargs: {key: "${SIM_KEY}"}\nworkers: 1\nenvs_per_worker: 2\nstop: {steps: 300}\n'


def write_secretive(folder):
    folder.mkdir()
    (folder / "locked.py").write_text(CODE.replace("DIGEST", hashlib.sha256(SECRET.encode()).hexdigest()))
    (folder / "job.yaml").write_text(JOB)
    return folder / "job.yaml"


def holding(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]
