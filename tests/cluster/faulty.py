"""CartPole, with the faults of real simulators."""

import os
import time

import gymnasium


class Faulty(gymnasium.Wrapper):
    """The fault comes at the 50th step: in every copy, or, given a `marker` file, only in the first."""

    def __init__(self, env_index, fault=None, marker=None, start_seconds=0, step_seconds=0, slow_from=0):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.fault, self.marker, self.steps = fault, marker, 0
        self.step_seconds = step_seconds if env_index >= slow_from else 0
        time.sleep(start_seconds)

    def step(self, action):
        self.steps += 1
        if self.step_seconds:
            time.sleep(self.step_seconds)
        if self.fault and self.steps == 50 and self._is_first():
            if self.fault == "exit":
                os._exit(1)
            time.sleep(3600 if self.fault == "hang" else 0)
            raise RuntimeError("the solver diverged")
        return self.env.step(action)

    def _is_first(self):
        try:
            if self.marker:
                open(self.marker, "x").close()
        except FileExistsError:
            return False
        return True
