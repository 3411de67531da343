"""The evaluator: it plays whole episodes with frozen weights, and decides nothing."""

import copy
import itertools
import operator
import zlib
from collections.abc import Callable, Generator, Hashable
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from rl_cluster.agent.distribution import Distribution
from rl_cluster.agent.network import Network
from rl_cluster.agent.rollout import Collector, Episode
from rl_cluster.clock import awake_time
from rl_cluster.envs.batch import EnvBatch, Watch
from rl_cluster.envs.loading import users_code
from rl_cluster.envs.observations import MASK, Features
from rl_cluster.envs.task import open_batch
from rl_cluster.evaluation.readings import Cost, Reading, Request
from rl_cluster.training.plan import SLOW_START_SECONDS, SLOW_STEP_SECONDS, Plan, exploration
from rl_cluster.variables import expanded

# Copies side by side save a little on each step, which cannot repay a start that takes longer than this.
QUICK_START_SECONDS = 0.2
PROBE_STEPS, SLOW_PROBE_STEPS = 50, 3


class Evaluation(Protocol):
    """An evaluator as the judge sees it, in this process or in another."""

    def play(self, request: Request) -> Generator[None, None, Reading]:
        """Yields until the reading is there, and raises RunFailed if the simulator fails."""

    def wait(self, seconds: float) -> None:
        """Returns early if a reading comes."""

    def interrupt(self) -> None:
        """Safe in a signal handler."""

    def close(self) -> None:
        """Closes the environments."""


class _OverLimit(Exception):
    pass


class Evaluator:
    """Keeps its environments open from one request to the next."""

    def __init__(self, plan: Plan, watch: Watch | None = None) -> None:
        self.plan, self.watch = plan, watch or Watch()
        self.meanwhile: Callable[[], None] = lambda: None  # Called before each step.
        self.opening = False
        self._network: Network | None = None
        self._batch: EnvBatch | None = None
        self._batch_is_for_training_env = False
        # By whether it is the training environment: whether seeds set its episodes, and how many copies to hold.
        self._habits: dict[bool, tuple[bool, int]] = {}

    def play(self, request: Request) -> Generator[None, None, Reading]:
        yield from ()
        return self.read(request.starting_at(awake_time()))

    def wait(self, seconds: float) -> None:
        """`play` never waits here."""

    def interrupt(self) -> None:
        self.watch.halted = True

    def read(self, request: Request) -> Reading:
        try:
            with users_code("evaluation"):
                return self._read(request)
        except Exception:
            self._discard()
            raise
        finally:
            self.watch.in_environment = self.opening = False

    def _read(self, request: Request) -> Reading:
        on_training_env = request.on_training_env or not self.plan.test
        plan = self.plan if on_training_env else self.plan.for_evaluation()
        scenarios = None if request.on_training_env else expanded(plan.job.evaluation.options, "evaluation.options")
        self.opening = self.watch.in_environment = True
        self._network = network = self._network or Network(plan.architecture, plan.job.workdir)
        network.load(request.snapshot.weights)
        network.normaliser.load(request.snapshot.statistics)
        batch, seeded = self._open(plan, on_training_env, request.episodes, scenarios and scenarios[0])
        player = _Player(plan, request, Collector(batch, network, np.random.default_rng(request.seed)), self.meanwhile)
        return player.play(seeded, scenarios)

    def _open(self, plan: Plan, on_training_env: bool, episodes: int, scenario: Any) -> tuple[EnvBatch, bool]:
        def batch_of(size: int) -> EnvBatch:
            if not (self._batch and (self._batch.size, self._batch_is_for_training_env) == (size, on_training_env)):
                assert self._network
                self.close()
                index = self.plan.env_index(self.plan.job.worker_range[1])
                self.opening = True
                self._batch = open_batch(plan.job, plan.task, self._network.observations, size, index, self.watch)
                self._batch_is_for_training_env = on_training_env
            self.opening = False
            return self._batch

        if plan.task.backend != "plain":
            return batch_of(min(episodes, plan.most_envs)), True
        if on_training_env not in self._habits:
            steps = SLOW_PROBE_STEPS if plan.task.step_seconds > SLOW_STEP_SECONDS / 10 else PROBE_STEPS
            seeded, quick = _follows_seeds(batch_of(1), steps, scenario), False
            if plan.task.start_seconds < SLOW_START_SECONDS:
                # A new copy has all its scenarios before it, and its start is timed without the imports.
                self.close()
                began = perf_counter()
                batch_of(1)
                quick = perf_counter() - began < QUICK_START_SECONDS
            self._habits[on_training_env] = seeded, plan.most_envs if seeded and quick else 1
        seeded, most = self._habits[on_training_env]
        return batch_of(min(episodes, most)), seeded

    def _discard(self) -> None:
        """After an error the environments are in no known state, and the error matters more than a failed close."""
        try:
            self.close()
        except Exception:
            self._batch = None

    def close(self) -> None:
        batch, self._batch = self._batch, None
        if batch:
            with users_code("closing an environment"):
                batch.close()


def _follows_seeds(batch: EnvBatch, steps: int, scenario: Any) -> bool:
    """Whether a seed gives the same episode again, and another seed a different one.

    If not, fresh copies might all play the same episode, so one copy has to play them in turn.
    """
    active = np.ones(1, bool)

    def trace(seed: int) -> Generator[Hashable, None, None]:
        features, rng = batch.begin_episodes([seed], [copy.deepcopy(scenario)]), np.random.default_rng(0)
        yield _digest(features, 0)
        outputs, log_std = np.zeros((1, batch.actions.outputs), np.float32), np.zeros(batch.actions.numbers, np.float32)
        for _ in range(steps):
            at_random = Distribution(batch.actions, outputs, log_std, features.get(MASK)).sample(rng)
            step = batch.step(at_random, active)
            features = step.features
            yield _digest(features, 0), step.rewards.item()
            if step.infos:
                return

    first = list(trace(1))

    def repeats(seed: int) -> bool:
        return all(itertools.starmap(operator.eq, itertools.zip_longest(first, trace(seed))))

    return repeats(1) and not all(map(repeats, (2, 3, 4)))


def _digest(features: Features, row: int) -> int:
    return zlib.crc32(b"".join(value[row].tobytes() for value in features.values()))


class _Player:
    """Plays one request, in waves of as many episodes as there are environments."""

    def __init__(self, plan: Plan, request: Request, collector: Collector, meanwhile: Callable[[], None]) -> None:
        self.plan, self.request, self.collector, self.meanwhile = plan, request, collector, meanwhile
        self._exploration = exploration(plan.job)
        self._action_rng = np.random.default_rng([request.seed, 1])
        self._began, self._calls_before = awake_time(), collector.batch.watch.calls
        self._forward_passes = self._resets = 0
        self._actions_digest = 0

    def _cost(self) -> Cost:
        batch = self.collector.batch
        if batch.can_pause:
            steps = batch.watch.calls - self._calls_before - self._resets
        else:  # All of them step together, perhaps for the price of a worker's larger batch.
            steps = self._forward_passes * max(batch.size, self.plan.envs_per_worker)
        return Cost(self._forward_passes, steps, self._resets, awake_time() - self._began)

    def _choose(self, distribution: Distribution) -> np.ndarray:
        self.meanwhile()
        if self._cost().exceeds(self.request.limit):
            raise _OverLimit
        self._forward_passes += 1
        if self.request.greedy:
            return distribution.mode()
        actions = distribution.sample(self._action_rng, self._exploration)
        self._actions_digest = zlib.crc32(actions.tobytes(), self._actions_digest)
        return actions

    def play(self, seeded: bool, scenarios: list[dict[str, Any]] | None) -> Reading:
        request, collector = self.request, self.collector
        episodes: list[Episode] = []
        traces: list[Hashable] = []
        cut_short = 0
        while (left := request.episodes - len(episodes)) and not (
            episodes and self._cost().seconds > request.soft_seconds
        ):
            count = min(left, collector.batch.size)
            # An environment that does not follow seeds may start its scenarios again at each one, so it gets only one.
            seeds = collector.draw_seeds()[:count] if seeded or scenarios or not episodes else [None]
            options = [_scenario(scenarios, len(episodes) + row, request.episodes) for row in range(count)]
            self._resets, self._actions_digest, collector.episodes = self._resets + count, 0, []
            try:
                first, cut = collector.play(self._choose, seeds, options, request.step_limit)
            except _OverLimit:  # The wave's short episodes go too, or they would be favoured.
                break
            episodes, cut_short = episodes + collector.episodes, cut_short + cut
            traces += [
                (_digest(first, row), self._actions_digest, repr(episode))
                for row, episode in enumerate(collector.episodes)
            ]
        differing = len(episodes)
        if not seeded and not scenarios:
            differing = period(traces)
        elif not collector.batch.can_pause and request.greedy and len(set(traces)) == 1:
            differing = 1
        cut_short = min(cut_short, differing)
        job = self.plan.job
        return Reading(
            episodes[:differing],
            len(episodes),
            cut_short,
            request.greedy,
            request.step_limit,
            job.continuing,
            self._cost(),
        )


def _scenario(scenarios: list[dict[str, Any]] | None, episode: int, episodes: int) -> dict[str, Any] | None:
    """Fewer episodes than scenarios are spread over the list, and more go round it."""
    if not scenarios:
        return None
    place = episode * len(scenarios) // episodes if episodes < len(scenarios) else episode % len(scenarios)
    return copy.deepcopy(scenarios[place])


def period(traces: list[Hashable]) -> int:
    """After how many episodes the same ones come round again, or all of them if they do not."""
    for length in range(1, len(traces)):
        repeats = traces[length] == traces[0] and all(map(operator.eq, traces, itertools.islice(traces, length, None)))
        # A short overlap could be chance, unless no episode had come twice before it.
        if repeats and (2 * length <= len(traces) or len(set(traces[:length])) == length):
            return length
    return len(traces)
