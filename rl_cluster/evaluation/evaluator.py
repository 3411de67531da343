"""The evaluator: it plays whole episodes with frozen weights, and decides nothing."""

import contextlib
import copy
import math
import zlib
from collections.abc import Callable, Generator, Hashable
from functools import partial
from typing import Any

import numpy as np

from rl_cluster.clock import awake_time
from rl_cluster.envs.env_batch import EnvBatch, Watch
from rl_cluster.envs.loading import users_code
from rl_cluster.envs.task import open_batch
from rl_cluster.evaluation.results import Cost, EvalResult, Request
from rl_cluster.evaluation.seeding import Seeding, digest, period, probe_seeding
from rl_cluster.networks.distribution import Distribution
from rl_cluster.networks.network import Network
from rl_cluster.rollout import Collector, Episode
from rl_cluster.training.plan import Plan
from rl_cluster.variables import expanded

# A round that spans fewer episodes of a simulator's own list may have met only one season of it.
FEWEST_SPANNED = 365


class _OverLimit(Exception):
    pass


class Evaluator:
    """Keeps its environments open from one request to the next."""

    def __init__(self, plan: Plan, watch: Watch | None = None) -> None:
        self.plan, self.watch = plan, watch or Watch()
        self.on_step: Callable[[], None] = lambda: None  # Called before each step.
        self.opening = False
        self._network: Network | None = None
        self._batch: EnvBatch | None = None
        self._batch_is_for_training_env = False
        self._seeding: dict[bool, Seeding] = {}  # By whether it is the training environment.
        self._unfit_strides: set[Hashable] = set()

    def play(self, request: Request) -> Generator[None, None, EvalResult]:
        """A generator like `EvaluatorProcess.play`, though it never has to wait."""
        yield from ()
        return self.evaluate(request.starting_at(awake_time()))

    def wait(self, seconds: float) -> None:
        """`play` never waits here."""

    def interrupt(self) -> None:
        """Safe in a signal handler."""
        self.watch.halted = True

    def evaluate(self, request: Request) -> EvalResult:
        try:
            with users_code("evaluation"):
                return self._evaluate(request)
        except Exception:
            # The environments are now in no known state, and this error matters more than a failed close.
            with contextlib.suppress(Exception):
                self.close()
            raise
        finally:
            self.watch.in_environment = self.opening = False

    def _evaluate(self, request: Request) -> EvalResult:
        on_training_env = request.on_training_env or not self.plan.test
        plan = self.plan if on_training_env else self.plan.for_evaluation()
        scenarios = None if request.on_training_env else expanded(plan.job.evaluation.options, "evaluation.options")
        self.opening = self.watch.in_environment = True
        self._network = network = self._network or Network(plan.architecture, plan.job.workdir)
        network.load(request.snapshot.weights)
        network.normaliser.load(request.snapshot.statistics)

        def batch_of(size: int, new: bool = False) -> EnvBatch:
            wanted = size, on_training_env
            ahead = self._batch and self._batch.calls_made > len(request.env_calls)
            if new or ahead or not (self._batch and (self._batch.size, self._batch_is_for_training_env) == wanted):
                self.close()
                index = self.plan.env_index(self.plan.job.worker_range[1])
                self.opening = True
                self._batch = open_batch(plan.job, plan.task, network.observations, size, index, self.watch)
                self._batch_is_for_training_env = on_training_env
            self._batch.make_calls(enumerate(request.env_calls))
            self.opening, self.watch.in_environment = False, True
            return self._batch

        def play(seeding: Seeding, stride: int = 1) -> EvalResult:
            batch = batch_of(min(request.episodes, seeding.copies), new=seeding.restarts)
            collector = Collector(batch, network, np.random.default_rng(request.seed))
            return _Player(plan, request, collector, self.on_step).play(seeding, stride, scenarios)

        if plan.task.backend != "plain":
            return play(Seeding(True, plan.most_envs))
        if on_training_env not in self._seeding:
            new_copy = partial(batch_of, 1, new=True)
            self._seeding[on_training_env] = probe_seeding(plan, new_copy, scenarios and scenarios[0])
        seeding = self._seeding[on_training_env]
        for stride in seeding.strides(request.episodes, request.reported)[:-1]:
            if (unfit := (on_training_env, stride, request.episodes)) not in self._unfit_strides:
                try:
                    # Episodes come round again if the list is short, or if the stride divides it.
                    if len((result := play(seeding, stride)).episodes) == result.played:
                        return result
                except (LookupError, StopIteration):  # The environment's list of episodes has run out.
                    self.close()
                self._unfit_strides.add(unfit)
        return play(seeding)

    def close(self) -> None:
        batch, self._batch = self._batch, None
        if batch:
            with users_code("closing an environment"):
                batch.close()


class _Player:
    """Plays one request, in waves of as many episodes as there are environments."""

    def __init__(self, plan: Plan, request: Request, collector: Collector, on_step: Callable[[], None]) -> None:
        self.plan, self.request, self.collector, self.on_step = plan, request, collector, on_step
        self._exploration = plan.job.method.exploration_at()
        self._action_rng = np.random.default_rng([request.seed, 1])
        self._began, self._calls_before = awake_time(), collector.batch.watch.calls
        self._forward_passes = self._resets = 0
        self._actions_digest = 0

    def _cost(self) -> Cost:
        batch = self.collector.batch
        if batch.can_pause:
            steps = batch.watch.calls - self._calls_before - self._resets
        else:  # A vector environment steps every copy, which may take as long as a worker's larger batch.
            steps = self._forward_passes * max(batch.size, self.plan.envs_per_worker)
        return Cost(self._forward_passes, steps, self._resets, awake_time() - self._began)

    def _choose(self, distribution: Distribution) -> np.ndarray:
        self.on_step()
        if self._cost().exceeds(self.request.limit):
            raise _OverLimit
        self._forward_passes += 1
        if self.request.greedy:
            return distribution.mode()
        actions = distribution.sample(self._action_rng, self._exploration)
        self._actions_digest = zlib.crc32(actions.tobytes(), self._actions_digest)
        return actions

    def _skip(self, episodes: int, seed: int | None) -> None:
        for place in range(episodes):
            self._resets += 1
            self.collector.batch.begin_episodes([None if place else seed], [None])

    def play(self, seeding: Seeding, stride: int, scenarios: list[dict[str, Any]] | None) -> EvalResult:
        request, collector = self.request, self.collector
        episodes: list[Episode] = []
        traces: list[Hashable] = []
        cut_short = 0
        while left := request.episodes - len(episodes):
            if episodes and self._cost().seconds > request.soft_seconds:
                break
            count = min(left, collector.batch.size)
            # An environment that does not follow seeds may start its scenarios again at each one, so it gets only one.
            seeds: list[Any] = collector.draw_seeds()[:count] if seeding.seeded or scenarios or not episodes else [None]
            if skipped := stride - 1 if episodes else request.seed % stride:
                self._skip(skipped, seeds[0])
                seeds = [None]
            options = [_scenario(scenarios, len(episodes) + row, request.episodes) for row in range(count)]
            self._resets, self._actions_digest, collector.episodes = self._resets + count, 0, []
            try:
                first, cut = collector.play(self._choose, seeds, options, request.step_limit)
            except _OverLimit:  # The wave's finished episodes are dropped too, or short ones would be favoured.
                break
            episodes, cut_short = episodes + collector.episodes, cut_short + cut
            traces += [
                (digest(first, row), self._actions_digest, repr(episode))
                for row, episode in enumerate(collector.episodes)
            ]
        differing = len(episodes)
        if not seeding.seeded:
            differing = min(differing, math.lcm(period(traces), len(scenarios) if scenarios else 1))
        elif not collector.batch.can_pause and request.greedy and len(set(traces)) == 1:
            differing = 1
        return EvalResult(
            episodes[:differing],
            len(episodes),
            min(cut_short, differing),
            request.greedy,
            request.step_limit,
            self.plan.job.continuing,
            self._cost(),
            in_turn=not (seeding.seeded or scenarios) and stride * len(episodes) < FEWEST_SPANNED,
        )


def _scenario(scenarios: list[dict[str, Any]] | None, episode: int, episodes: int) -> dict[str, Any] | None:
    """Fewer episodes than scenarios are spread over the list, and more go round it."""
    if not scenarios:
        return None
    place = episode * len(scenarios) // episodes if episodes < len(scenarios) else episode % len(scenarios)
    return copy.deepcopy(scenarios[place])
