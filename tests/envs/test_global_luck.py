"""A simulator that draws from a global generator is treated like one that draws from its own."""

import random

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rl_cluster
from rl_cluster.envs.task import check_task, make_copy
from rl_cluster.job_loading import make_job
from tests.probes import Clock

DRAWS = {"numpy": lambda: np.random.normal(), "random": lambda: random.gauss()}


class Market(gymnasium.Env):
    """Saying what is shown earns 1, and the rest of the reward is luck."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, module, noise=1.0, fixed_seed=None):
        self.draw, self.noise, self.fixed_seed = DRAWS[module], noise, fixed_seed

    def reset(self, *, seed=None, options=None):
        if self.fixed_seed is not None:
            np.random.seed(self.fixed_seed)
            random.seed(self.fixed_seed)
        self.day, self.shown = 0, 0
        return 0, {}

    def step(self, action):
        reward = (action == self.shown) + self.noise * self.draw()
        self.day, self.shown = self.day + 1, int(self.draw() > 0)
        return self.shown, reward, self.day == 10, False, {}


@pytest.mark.parametrize("module", DRAWS)
def test_a_seed_fixes_the_run_and_each_episode(train, module):
    first, second = (train(env=Market, env_kwargs={"module": module}, stop={"steps": 600}) for _ in range(2))
    assert np.array_equal(*(rl_cluster.load_policy(run, latest=True).network.weights for run in (first, second)))

    means = [rl_cluster.evaluate(first, 8, seed=seed, greedy=True, env=Market)["mean_return"] for seed in (3, 3, 4)]
    assert means[0] == means[1] != means[2]


@pytest.mark.parametrize("module", DRAWS)
def test_a_simulator_that_seeds_itself_gets_the_same_episode_in_every_copy(train, module):
    run = train(env=Market, env_kwargs={"module": module, "fixed_seed": 42}, stop={"steps": 300})
    score = rl_cluster.evaluate(run, 8, greedy=True, env=Market)
    assert (score["episodes_played"], score["episodes"]) == (8, 1)


@pytest.mark.parametrize("module", DRAWS)
def test_the_callers_own_draws_do_not_start_again_after_each_evaluation(train, module):
    run = train(env=Market, env_kwargs={"module": module}, stop={"steps": 300})
    draws = {rl_cluster.evaluate(run, 2, seed=0, env=Market) and DRAWS[module]() for _ in range(3)}
    assert len(draws) == 3


@pytest.mark.parametrize("module", DRAWS)
def test_a_simulator_that_seeds_the_global_generator_is_noticed_by_every_check(module):
    job = make_job({"env": Market, "env_kwargs": {"module": module, "fixed_seed": 42}})
    assert all(module in check_task(job).global_luck.modules for _ in range(2))


@pytest.mark.parametrize("module", DRAWS)
def test_copies_that_take_turns_draw_what_the_simulator_draws_under_plain_python(module):
    def rewards(*envs):
        for env in envs:
            env.reset()
        return [[env.step(0)[1] for env in envs] for _ in range(6)]

    job = make_job({"env": OneDrawAStep, "env_kwargs": {"module": module, "fixed_seed": 9}})
    copies = [make_copy(job, check_task(job), index) for index in range(2)]
    assert rewards(*copies) == [row * 2 for row in rewards(OneDrawAStep(module, fixed_seed=9))]


class OneDrawAStep(Market):
    def step(self, action):
        return 0, self.draw(), False, False, {}


class MarketThatSeedsAlways(Market):
    """With a seed of None, the operating system seeds it."""

    def reset(self, *, seed=None, options=None):
        (np.random.seed if self.draw is DRAWS["numpy"] else random.seed)(seed)
        return super().reset()


class MarketMadeAtRandom(Market):
    def __init__(self, module):
        super().__init__(module)
        self.noise = self.draw()


@pytest.mark.parametrize("env", [MarketThatSeedsAlways, MarketMadeAtRandom])
@pytest.mark.parametrize("module", DRAWS)
def test_a_run_repeats_whatever_else_the_simulator_does_with_the_generator(train, module, env):
    keys = {"env": env, "env_kwargs": {"module": module}, "stop": {"steps": 600}}
    first, second = (rl_cluster.load_policy(train(**keys)).network.weights for _ in range(2))
    assert np.array_equal(first, second)


class MarketWithNewGenerators(Market):
    """Without a seed, each copy and episode has other luck. Its source is fixed, so that the test repeats."""

    def __init__(self, module, noise, env_index):
        super().__init__(module, noise)
        self.entropy = np.random.SeedSequence(env_index)

    def reset(self, *, seed=None, options=None):
        self.draw = np.random.default_rng(self.entropy.spawn(1)[0] if seed is None else seed).normal
        return super().reset()


class MarketWithLateLuck(MarketWithNewGenerators):
    def reset(self, *, seed=None, options=None):
        start = super().reset(seed=seed)
        draw, self.draw = self.draw, lambda: draw() if self.day > 4 else 0
        return start


@pytest.mark.parametrize(("env", "paired"), [(MarketWithLateLuck, True), (MarketWithNewGenerators, False)])
def test_the_metrics_show_that_twins_share_luck_even_if_it_comes_late(train, env, paired):
    keys = {"env_kwargs": {"module": "numpy", "noise": 300}, "evaluation": {"seconds": 0}, "pair_episodes": paired}
    last = train(env=env, stop={"steps": 13_000}, **keys).metrics[-1]
    assert last["shared_luck"] > 0.5 if paired else "shared_luck" not in last


@pytest.mark.parametrize(("env", "module"), [(Market, "numpy"), (Market, "random"), (MarketWithNewGenerators, "numpy")])
def test_twins_see_past_such_luck(train, env, module):
    keys = {"env_kwargs": {"module": module, "noise": 300}, "evaluation": {"seconds": 0}}
    policy = rl_cluster.load_policy(train(env=env, stop={"steps": 30_000}, **keys), seed=0)
    for shown in (0, 1):
        assert np.mean([policy.act(shown, greedy=False) == shown for _ in range(300)]) > 0.95


class RecordedDays(gymnasium.Env):
    """A seed starts its list of days again. Each episode is the next day, whose number is the reward."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.day = 0 if seed is not None else (self.day + 1) % 20
        return 0, {}

    def step(self, action):
        return 0, self.day, True, False, {}


def test_twins_go_on_through_a_list_of_scenarios(train):
    run = train(env=RecordedDays, stop={"steps": 20_000}, evaluation={"seconds": 0})
    assert run.summary["return_mean"] > 2


class LateLuck(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(Clock(length=12))

    def step(self, action):
        observation, _, *others = self.env.step(action)
        return observation, np.random.normal() if self.env.time > 6 else 0.0, *others


def test_a_run_repeats_although_the_first_global_draw_comes_late(train):
    first, second = (train(env=LateLuck, stop={"steps": 500}, step_cost="cheap") for _ in range(2))
    assert first.summary["return_mean"] == second.summary["return_mean"] != 0
