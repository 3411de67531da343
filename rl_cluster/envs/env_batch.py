"""Several environments stepped as one: the interface, and the plain back end."""

import contextlib
import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from rl_cluster.envs.actions import ActionCodec, flat_mask
from rl_cluster.envs.env_calls import make_call
from rl_cluster.envs.interface import MASK_METHOD, checked_reset, checked_step, one_number
from rl_cluster.envs.observations import MASK, Features, ObservationCodec
from rl_cluster.errors import JobError

MAX_INFO_KEYS = 64
PLAIN_NUMBERS = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_})


class Halted(BaseException):
    """The run is over: leave the rollout unfinished."""


class Watch:
    """Shared with another thread or a signal handler, to see a hung simulator and to stop a slow one."""

    def __init__(self) -> None:
        self.calls = 0
        self.in_environment = False
        self.halted = False

    def tick(self) -> None:
        self.calls += 1
        if self.halted:
            raise Halted


class Step(NamedTuple):
    features: Features  # What each environment shows next: after an episode's end, the new episode's start.
    rewards: np.ndarray  # 0 where the step is not `real`.
    terminated: np.ndarray
    truncated: np.ndarray
    real: np.ndarray  # False where the environment was paused, or spent the step on a reset.
    last_features: Features | None  # The true last observations: a row for each of `truncated`.
    infos: dict[int, dict[str, float]]  # The numbers in `info`, for each episode that ended.


def info_numbers(info: dict[str, Any]) -> dict[str, float]:
    numbers = {
        str(key): float(number)
        for key, value in info.items()
        for number in [value.item() if isinstance(value, np.ndarray) and value.size == 1 else value]
        if isinstance(number, Real | np.bool_) and math.isfinite(number)
    }
    return dict(list(numbers.items())[:MAX_INFO_KEYS])


class EnvBatch:
    """Environments reset themselves when an episode ends."""

    can_pause = False

    def __init__(
        self,
        size: int,
        observations: ObservationCodec,
        actions: ActionCodec,
        mask_source: str | None,
        watch: Watch,
    ) -> None:
        self.size = size
        self.observations = observations
        self.actions = actions
        self.mask_source = mask_source
        self.watch = watch
        self.envs: list[Any] = []  # The single environments, or the one vector environment.
        self.calls_made = 0
        # For each single environment: where its later episodes get their seeds, if they get any.
        self.seed_sources: list[np.random.Generator] = []

    def make_calls(self, calls: Iterable[tuple[int, str]]) -> None:
        """Of the callbacks' calls, each with its place in their order, makes those that are new."""
        for place, call in calls:
            if place == self.calls_made:
                self.watch.in_environment = True
                for env in self.envs:
                    self.watch.tick()
                    make_call(env, call)
                self.calls_made, self.watch.in_environment = place + 1, False

    def reset(self, seeds: list[Any]) -> Features:
        raise NotImplementedError

    def begin_episodes(self, seeds: list[Any], options: list[Any]) -> Features:
        """Resets the first environments for one episode each. After it, they need not reset themselves."""
        return self.reset(seeds)

    def step(self, actions: np.ndarray, active: np.ndarray) -> Step:
        """Takes the network's action rows. What a step does to environments that are not `active` is ignored.

        Neither side changes `active`, or an array of the step, afterwards.
        """
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def features(self, parts: Features, masks: Any, acting: bool = True) -> Features:
        features = self.observations.encode(parts)
        if self.mask_source:
            features[MASK] = self.actions.legal(masks, acting)
        return features


def read_mask(source: str, env: Any, observation: Any, info: dict[str, Any]) -> Any:
    if source == "method":
        return env.get_wrapper_attr(MASK_METHOD)()
    holder = observation if source == "observation" else info
    if MASK not in holder:
        raise JobError(f"action_mask must be in the {source} of every reset and step, but one lacks it")
    return holder[MASK]


class PlainBatch(EnvBatch):
    """Any Gymnasium environments, one after another."""

    can_pause = True

    def __init__(self, make: Callable[[int], Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._parts = self.observations.buffers(self.size)
        self._all_legal = np.ones(self.actions.mask_size)
        self._masks = [self._all_legal] * self.size
        # An observation that is one array needs no taking apart, unless it is an image, whose cast is checked.
        self._whole: Any = None if self.mask_source or self.observations.images else self._parts.get("observation")
        self._nobody = self._active = np.zeros(self.size, bool)
        self._rows: list[int] = []
        self._resets_itself = True
        with contextlib.ExitStack() as opened:
            for row in range(self.size):
                self.watch.tick()
                self.envs.append(make(row))
                opened.callback(self.envs[-1].close)
            self._opened = opened.pop_all()

    def _see(self, row: int, observation: Any, info: dict[str, Any]) -> None:
        self.observations.write(self._parts, row, observation)
        if self.mask_source:
            self._masks[row] = flat_mask(read_mask(self.mask_source, self.envs[row], observation, info))

    def reset(self, seeds: list[Any]) -> Features:
        for row, env in enumerate(self.envs):
            self.watch.tick()
            self._see(row, *checked_reset(env.reset(seed=seeds[row])))
        return self.features(self._parts, self._masks)

    def begin_episodes(self, seeds: list[Any], options: list[Any]) -> Features:
        # A simulator may move on to its next scenario at each reset, so none may be reset twice for an episode.
        self._resets_itself = False
        for row, (seed, scenario) in enumerate(zip(seeds, options, strict=True)):
            self.watch.tick()
            self._see(row, *self.envs[row].reset(seed=seed, **({} if scenario is None else {"options": scenario})))
        return self.features(self._parts, self._masks)

    def step(self, actions: np.ndarray, active: np.ndarray) -> Step:
        rewards, terminated, truncated = [0.0] * self.size, self._nobody, self._nobody
        infos, last_rows = {}, []
        # The loop runs for every step of every environment, so it calls as little as it can.
        each, envs, watch, whole, array = self.actions.each(actions), self.envs, self.watch, self._whole, np.ndarray
        shape = None if whole is None else whole.shape[1:]
        if active is not self._active:
            self._active, self._rows = active, active.nonzero()[0].tolist()
        for row in self._rows:
            watch.calls += 1
            if watch.halted:
                raise Halted
            result = envs[row].step(each[row])
            try:
                observation, reward, over, cut, info = result
                ended = bool(over or cut)
            except (TypeError, ValueError):
                checked_step(result)
                raise
            rewards[row] = reward if type(reward) in PLAIN_NUMBERS else one_number(reward)
            if ended:
                checked_step((*result[:4], info or {}))
                infos[row] = info_numbers(info) if info else {}
                if over:
                    terminated = terminated.copy()
                    terminated[row] = True
                else:
                    truncated = truncated.copy()
                    truncated[row] = True
                    if self._resets_itself:
                        last_rows.append(self._last_features(row, observation, info))
                if not self._resets_itself:
                    continue
                observation, info = self._next_episode(row)
            if type(observation) is array and observation.shape == shape:
                whole[row] = observation
            else:
                self._see(row, observation, info)
        last = {name: np.concatenate([row[name] for row in last_rows]) for name in last_rows[0]} if last_rows else None
        features = self.features(self._parts, self._masks)
        return Step(features, np.fromiter(rewards, float, self.size), terminated, truncated, active, last, infos)

    def _next_episode(self, row: int) -> Any:
        seeding = {"seed": int(self.seed_sources[row].integers(2**31))} if self.seed_sources else {}
        return checked_reset(self.envs[row].reset(**seeding))

    def _last_features(self, row: int, observation: Any, info: dict[str, Any]) -> Features:
        # Nobody acts on a last observation, so its mask may be absent or empty.
        self._see(row, observation, {MASK: self._all_legal, **(info or {})})
        parts = {name: part[row : row + 1] for name, part in self._parts.items()}
        return self.features(parts, self._masks[row : row + 1], acting=False)

    def close(self) -> None:
        self._opened.close()
