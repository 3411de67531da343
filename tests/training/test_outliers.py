import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rl_cluster
from rl_cluster.envs.observations import VECTOR
from rl_cluster.maths.moments import Moments, merged
from rl_cluster.networks.normaliser import return_scale
from rl_cluster.runs.checkpoints import load_checkpoint
from rl_cluster.training.messages import WorkerStats
from rl_cluster.training.screening import Screen


class Dial(gymnasium.Env):
    """Pays `pay` for naming the sign of a dial. At its steps `at`, the first copy gives `value` as its `part`."""

    action_space = spaces.Discrete(2)

    def __init__(self, part=None, value=0.0, at=(), pay=1.0, camera=False, env_index=0):
        self.part, self.value, self.pay, self.time = part, value, pay, 0
        self.at = at if env_index == 0 else ()
        shapes = {"dial": (2,), "flag": (1,)} | ({"camera": (1, 16, 16)} if camera else {})
        boxes = {name: spaces.Box(-np.inf, np.inf, shape) for name, shape in shapes.items()}
        self.observation_space = spaces.Dict(boxes | {"room": spaces.Discrete(2)})

    def show(self):
        self.side = int(self.np_random.random() < 0.5)
        seen = {"dial": np.array([self.np_random.normal(), 2 * self.side - 1]), "flag": np.zeros(1), "room": 0}
        if "camera" in self.observation_space.spaces:
            seen["camera"] = self.np_random.normal(size=(1, 16, 16))
        if self.part in seen and self.time in self.at:
            seen[self.part][-1] = self.value
        return seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        self.time += 1
        wild = self.part == "reward" and self.time in self.at
        reward = self.value if wild else self.pay * (action == self.side)
        return self.show(), reward, self.time % 4 == 0, False, {}


class Levels(Dial):
    """From its step `later` on, every copy shows the dial, or pays, `factor` times as much."""

    def __init__(self, part, factor, later):
        super().__init__()
        self.changed, self.factor, self.later = part, factor, later

    def show(self):
        seen, factor = super().show(), self.factor if self.time >= self.later else 1
        if self.changed == "reward":
            self.pay = factor
        elif self.changed == "dial":
            seen["dial"] *= factor
        elif factor > 1:  # The dial's sign moves to a feature that has always been 0.
            seen["flag"], seen["dial"] = seen["dial"][1:] * factor, seen["dial"] * [1, 0]
        return seen


class WarmingUp(Dial):
    """For its first `steps` steps, every copy shows garbage as its `part`."""

    def __init__(self, part, steps, mean=0.0, spread=1e6):
        super().__init__(camera=part == "camera")
        self.garbled, self.steps, self.garbage = part, steps, (mean, spread)

    def show(self):
        seen = super().show()
        if self.time < self.steps:
            seen[self.garbled][-1] = self.np_random.normal(*self.garbage, seen[self.garbled][-1].shape)
        return seen


class Calming(Dial):
    """The dial reads `factor` times as much, less by `decay` at each step. Episodes of a `length` start afresh."""

    def __init__(self, factor, decay, length=None):
        super().__init__()
        self.factor, self.decay, self.length = factor, decay, length

    def show(self):
        seen = super().show()
        seen["dial"] *= 1 + self.factor * self.decay ** (self.time % self.length if self.length else self.time)
        return seen

    def step(self, action):
        seen, reward, *_ = super().step(action)
        return seen, reward, self.time % (self.length or 4) == 0, False, {}


class Lottery(gymnasium.Env):
    """Action 0 pays `sure`, and action 1 pays `prize` with that `chance`."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, sure, prize, chance):
        self.sure, self.prize, self.chance = sure, prize, chance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.prize * (self.np_random.random() < self.chance) if action else self.sure, True, False, {}


class Jolted(gymnasium.Wrapper):
    """CartPole, whose first copy gives one wild observation or reward."""

    def __init__(self, part, value, env_index=0):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.part, self.value, self.time, self.at = part, value, 0, None if env_index else 1000

    def step(self, action):
        result, self.time = list(self.env.step(action)), self.time + 1
        if self.time == self.at:
            result[self.part] = result[self.part] * 0 + self.value
        return tuple(result)


def reports(run):
    return [incident["message"] for incident in run.summary["incidents"] if incident["kind"] == "outlier"]


def saved(run):
    return load_checkpoint(run.path).snapshot


def accuracy(run, env):
    policy, right = rl_cluster.load_policy(run, latest=True), 0
    for seed in range(50):
        seen, _ = env.reset(seed=seed)
        right += policy.act(seen, greedy=True) == env.side
    return right / 50


def dial(train, steps=2000, envs=4, **settings):
    kwargs = {key: settings.pop(key) for key in ("part", "value", "at", "pay", "camera") if key in settings}
    return train(env=Dial, env_kwargs=kwargs, envs_per_worker=envs, stop={"steps": steps}, **settings)


@pytest.mark.parametrize("algorithm", ["a3c", "ppo", "a3c-ppo", "trpo", "vpg", "q-learning", "genetic"])
@pytest.mark.parametrize(("part", "value", "named"), [("dial", 1e30, "['dial'][1]"), ("reward", -1e9, "the reward")])
def test_glitches_from_the_first_rollout_on_are_survived_and_reported_once(train, algorithm, part, value, named):
    steps = {"q-learning": 25_000, "ppo": 12_000, "a3c-ppo": 12_000}.get(algorithm, 5000) if part == "reward" else 3000
    settings = {"exploration_steps": 1000} if algorithm == "q-learning" else {}
    settings |= {"rollout_steps": 16} if algorithm in ("a3c", "q-learning") else {}
    run = dial(train, steps, part=part, value=value, at=(1, 30, 90), algorithm=algorithm, interleave=2, **settings)
    statistics = saved(run).statistics
    np.testing.assert_allclose(statistics[VECTOR].variance, [1, 1, 0], atol=0.1)
    assert len(reports(run)) == 1 and named in reports(run)[0] and f"{value:.3g}" in reports(run)[0]
    assert return_scale(statistics) < 200
    assert accuracy(run, Dial()) > 0.9


@pytest.mark.parametrize(("part", "value"), [("dial", 1e4), ("flag", -1e4), ("camera", 1e9)])
def test_any_part_of_an_observation_is_guarded_after_a_resume(train, part, value):
    kwargs = {"part": part, "value": value, "at": (48, 49), "camera": part == "camera"}
    run = dial(train, 128, **kwargs)
    assert not reports(run)
    run = rl_cluster.resume(run, env=Dial, env_kwargs=kwargs, progress=False, **{"stop.steps": 500})
    name = "observation['camera']" if part == "camera" else VECTOR
    assert saved(run).statistics[name].variance.max() < 1.3
    assert len(reports(run)) == 1 and part in reports(run)[0]


def test_a_glitch_in_the_only_sample_of_the_first_rollout_is_kept_out(train):
    run = dial(train, 200, envs=1, part="dial", value=1e6, at=(0,), algorithm="actor-critic")
    assert saved(run).statistics[VECTOR].variance.max() < 1.5 and len(reports(run)) == 1


@pytest.mark.parametrize("part", ["dial", "reward"])
def test_adams_moments_survive_where_nothing_is_normalised_or_clipped(train, part):
    raw = dict.fromkeys(["normalize_observations", "normalize_returns", "normalize_advantages"], False)
    network = {"activation": "relu"}
    steps = 40_000 if part == "reward" else 4000  # Learning waits to see whether the two prizes have successors.
    run = dial(train, steps, part=part, value=1e9, at=(1, 161), max_grad_norm=0, network=network, **raw)
    assert saved(run).rule["all.square"].max() < 100 and len(reports(run)) == 1
    assert accuracy(run, Dial()) > 0.9
    assert dial(train, 100, init_from=str(run.path), network=network, **raw).summary["status"] == "finished"


def test_reports_keep_the_environments_own_rewards_and_the_average_that_is_learned_does_not(train):
    run = dial(train, 3000, part="reward", value=-1e9, at=(745,), objective="average-reward")
    assert run.summary["reward_per_step"] == pytest.approx(-1e9 / run.summary["steps"], rel=1e-4)
    assert run.summary["return_mean"] == pytest.approx(-1e7, rel=1e-4)
    early = dial(train, 8000, part="reward", value=-1e9, at=(100,), objective="average-reward")
    assert accuracy(early, Dial()) == 1 and return_scale(saved(early).statistics) < 50


@pytest.mark.parametrize(("part", "value"), [("flag", 1), ("flag", 3000), ("reward", 100)])
def test_a_rare_flag_or_prize_is_no_outlier(train, part, value):
    run = dial(train, part=part, value=value, at=(301, 450), pay=0)
    moments = saved(run).statistics[VECTOR if part == "flag" else "rewards"]
    assert moments.mean.ravel()[-1] * moments.size == pytest.approx(2 * value) and not reports(run)


@pytest.mark.parametrize("part", ["dial", "flag", "reward"])
def test_a_lasting_change_of_scale_is_believed(train, part):
    kwargs = {"part": part, "factor": 1e7, "later": 20}
    run = train(env=Levels, env_kwargs=kwargs, envs_per_worker=4, interleave=2, rollout_steps=16, stop={"steps": 6000})
    statistics = saved(run).statistics
    assert (return_scale(statistics) if part == "reward" else statistics[VECTOR].variance.max() ** 0.5) > 5e6
    assert "count in full" in reports(run)[-1] and len(reports(run)) <= 5
    assert accuracy(run, Levels(part, 1e7, 0)) > 0.9


@pytest.mark.parametrize(
    ("sure", "prize", "chance", "better"),
    [
        (1, 1e6, 0.001, 1),
        pytest.param(0, 1e9, 0.002, 1, marks=pytest.mark.slow),
        pytest.param(1, 1e9, 0.005, 1, marks=pytest.mark.slow),
        pytest.param(-1, -1e6, 0.002, 0, marks=pytest.mark.slow),
    ],
)
def test_a_rare_large_reward_counts_by_its_expectation(train, sure, prize, chance, better):
    run = train(env=Lottery, env_kwargs={"sure": sure, "prize": prize, "chance": chance}, stop={"steps": 100_000})
    assert rl_cluster.load_policy(run, latest=True).act(0, greedy=True) == better


@pytest.mark.parametrize(("algorithm", "seed"), [("actor-critic", 0), ("actor-critic", 1)])
def test_a_sure_reward_does_not_settle_the_policy_while_a_prize_is_doubted(train, algorithm, seed):
    kwargs = {"sure": 1, "prize": 1e6, "chance": 0.001}
    run = train(env=Lottery, env_kwargs=kwargs, algorithm=algorithm, seed=seed, stop={"steps": 80_000})
    assert rl_cluster.load_policy(run, latest=True).act(0, greedy=True) == 1


@pytest.mark.parametrize("prizes", [1, 11, 12, 13])
def test_sure_rewards_count_for_little_from_the_first_prize_until_prizes_are_believed(prizes):
    screen, known = Screen(None, normalises=True), {}
    for largest in [1.0] + [1e9] * prizes + [1.0]:
        rewards = np.append(np.ones(999), largest)[None]
        screen.begin(known, stats := WorkerStats())
        ordinary = screen.rewards(rewards, np.ones_like(rewards, bool), Moments.of(rewards[0]))
        known = merged(known, stats.statistics | {"returns": Moments.of(ordinary[0])})
    assert 0 < rewards.max() / return_scale(known) < 1e-6


@pytest.mark.parametrize("algorithm", ["a3c", "actor-critic", "ppo"])
def test_learning_goes_on_when_a_prize_has_not_come_again(train, algorithm):
    run = dial(train, 30_000, envs=16, part="reward", value=1e9, at=(2,), algorithm=algorithm)
    assert accuracy(run, Dial()) > 0.9 and len(reports(run)) == 1


@pytest.mark.parametrize(
    ("algorithm", "kwargs"),
    [
        ("a3c", {"part": "dial", "steps": 32}),
        ("a3c", {"part": "dial", "steps": 100, "mean": 1e30, "spread": 0}),
        ("ppo", {"part": "dial", "steps": 150}),
        ("actor-critic", {"part": "dial", "steps": 1}),
        ("a3c-ppo", {"part": "dial", "steps": 150, "mean": -1e6, "spread": 1e4}),
        ("a2c", {"part": "flag", "steps": 100}),
        ("a2c", {"part": "camera", "steps": 20}),
    ],
)
def test_garbage_from_a_simulator_that_warms_up_is_forgotten_and_reported(train, algorithm, kwargs):
    steps = 5000 if kwargs["part"] == "camera" else 16_000
    job = {"algorithm": algorithm, "envs_per_worker": 4, "interleave": 2, "stop": {"steps": steps}}
    run = train(env=WarmingUp, env_kwargs=kwargs, **job)
    statistics = saved(run).statistics
    np.testing.assert_allclose(statistics[VECTOR].variance, [1, 1, 0], atol=0.1)
    assert any("at the start" in report and kwargs["part"] in report for report in reports(run))
    if kwargs["part"] == "camera":
        assert statistics["observation['camera']"].variance == pytest.approx(1, abs=0.1)
    else:
        assert accuracy(run, Dial()) > 0.9


@pytest.mark.parametrize(
    "kwargs",
    [
        pytest.param({"factor": 1e6, "decay": 0.95}, id="a scale that shrinks"),
        pytest.param({"factor": 1e6, "decay": 0, "length": 700}, id="a large start to each long episode"),
    ],
)
def test_large_values_that_belong_to_the_task_are_not_taken_for_a_warm_up(train, kwargs):
    run = train(env=Calming, env_kwargs=kwargs, algorithm="actor-critic", envs_per_worker=8, stop={"steps": 16_000})
    assert saved(run).statistics[VECTOR].variance[1] > 1e8 and not reports(run)


@pytest.mark.slow
@pytest.mark.parametrize(("part", "value"), [(0, 1e6), (1, 1e9), (1, -1e9)])
def test_cartpole_is_solved_in_spite_of_a_glitch(train, part, value):
    run = train(env=Jolted, env_kwargs={"part": part, "value": value}, stop={"steps": 200_000})
    assert run.metrics[-1]["length_mean"] > 450 and len(reports(run)) == 1
