"""A CartPole that is shoved at random, and a curriculum that shoves harder as the policy copes."""

import gymnasium


class Shoved(gymnasium.Wrapper):
    def __init__(self, env, strength=0.0):
        super().__init__(env)
        self.strength = strength

    def set_strength(self, strength):
        self.strength = strength

    def step(self, action):
        if self.np_random.random() < 0.05:
            self.unwrapped.state[3] += self.np_random.normal(0, self.strength)  # The pole's angular velocity.
        *outcome, info = self.env.step(action)
        return *outcome, info | {"strength": self.strength}


class Harder:
    """Its attributes are saved with the run, so a resume goes on at the same level."""

    def __init__(self, strengths, good_enough):
        self.strengths, self.good_enough = strengths, good_enough
        self.level = self.episodes_before = 0

    def __call__(self, metrics, run):
        # return_mean covers the last 100 episodes, so it speaks for a level only after so many.
        if metrics["episodes"] < self.episodes_before + 100 or metrics["return_mean"] < self.good_enough:
            return
        if self.level == len(self.strengths):
            run.stop()
            return
        run.call_envs("set_strength", self.strengths[self.level])
        self.level, self.episodes_before = self.level + 1, metrics["episodes"]
