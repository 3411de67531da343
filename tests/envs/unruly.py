"""Simulators as people write them: with one engine for a process, with child processes, or just off the interface."""

import ctypes
import multiprocessing
import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces

ENGINE = {"cue": 0, "open": 0}


class Guess(gymnasium.Env):
    """Pays 1 for repeating a cue. Chance earns 0.5."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self):
        self.engine = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.engine["cue"] = int(self.np_random.integers(2))
        return self.engine["cue"], {}

    def step(self, action):
        return 0, float(action == self.engine["cue"]), True, False, {"process": os.getpid()}


class SharedEngine(Guess):
    def __init__(self, start_seconds=0):
        time.sleep(start_seconds)
        self.engine = ENGINE


class OnlyOne(Guess):
    def __init__(self):
        super().__init__()
        if ENGINE["open"]:
            raise RuntimeError("the engine is running already")
        ENGINE["open"] = 1

    def close(self):
        ENGINE["open"] = 0


class ClosesForAll(Guess):
    def __init__(self):
        super().__init__()
        ENGINE["open"] = 1

    def step(self, action):
        assert ENGINE["open"], "the engine is shut down"
        return super().step(action)

    def close(self):
        ENGINE["open"] = 0


class Unseeded(Guess):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int.from_bytes(os.urandom(3)))


class Failing(Guess):
    """At a step that the check's first copy does not reach."""

    def __init__(self, how, at=20):
        super().__init__()
        self.how, self.at, self.steps = how, at, 0

    def step(self, action):
        self.steps += 1
        if self.steps == self.at:
            os.write(2, b"licence expired\n")
            {"raise": lambda: 1 / 0, "exit": lambda: os._exit(3), "hang": lambda: time.sleep(600)}[self.how]()
        return super().step(action)


def echo(pipe):
    while True:
        pipe.send(pipe.recv())


class WithChild(Guess):
    def __init__(self, method):
        super().__init__()
        context = multiprocessing.get_context(method)
        self.pipe, far = context.Pipe()
        self.child = context.Process(target=echo, args=(far,), daemon=True)
        self.child.start()
        far.close()

    def step(self, action):
        self.pipe.send(action)
        return super().step(self.pipe.recv())

    def close(self):
        self.child.terminate()
        self.child.join()


class Chatty(Guess):
    def __init__(self):
        super().__init__()
        ctypes.CDLL(None).puts(b"engine ready")


class Reading(gymnasium.Env):
    """Pays 1 for saying whether a reading lies in the upper half of its span."""

    action_space = spaces.Discrete(2)

    def __init__(self, origin=0, span=60, dtype="float64"):
        self.origin, self.span = origin, span
        self.observation_space = spaces.Box(0, 2**62, (1,), np.dtype(dtype).type)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.share = self.np_random.random()
        self.shown = np.array([self.origin + self.share * self.span], self.observation_space.dtype)
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == (self.share > 0.5)), True, False, {}
