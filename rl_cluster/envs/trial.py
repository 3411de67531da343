"""Plays a few steps at random, to find what the first reset cannot show."""

import contextlib
import copy
import os
import re
import signal
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from multiprocessing import Pipe
from typing import Any, NamedTuple

import numpy as np

from rl_cluster.envs.actions import ActionCodec, flat_mask
from rl_cluster.envs.env_batch import read_mask
from rl_cluster.envs.global_luck import global_draws
from rl_cluster.envs.interface import checked_step, layers_of
from rl_cluster.envs.spaces import leaves_of

STATISTIC_NAME = re.compile(r"mean|var|std|rms|running|stat|scale|norm|moment|min|max|low|high|sum|avg|average", re.I)


class Seen(NamedTuple):
    """After a reset or a step."""

    parts: dict[str, np.ndarray]  # Of the observation. A terminal one need not be valid, so it has none.
    reward: float


class Findings(NamedTuple):
    seen: list[Seen]
    disturbed: bool  # Whether a second copy in the process changes what the first does.
    raised: bool = False  # Whether that showed as an exception.
    global_draws: frozenset[str] = frozenset()  # The modules whose global generator was used.


class Trial(NamedTuple):
    mask_source: str | None
    scenario: dict[str, Any]  # The keywords of a reset, besides its seed.
    steps: int

    def play(self, env: Any, seed: int) -> Iterator[Seen]:
        """The same seed gives the same episodes and actions."""
        left = self.steps
        leaves, actions = leaves_of(env.observation_space, "observation"), ActionCodec(env.action_space)
        rng = np.random.default_rng(seed)
        while True:
            observation, info = env.reset(seed=int(rng.integers(2**31)), **copy.deepcopy(self.scenario))
            reward, terminated, truncated = 0.0, False, False
            while True:
                yield Seen({leaf.name: leaf.take(observation).copy() for leaf in leaves if not terminated}, reward)
                if not left:
                    return
                if terminated or truncated:
                    break
                row, legal = rng.uniform(-1, 1, (1, actions.groups + actions.numbers)), actions.exists[None]
                if self.mask_source:
                    legal = actions.legal([flat_mask(read_mask(self.mask_source, env, observation, info))])
                if actions.groups:
                    row[:, : actions.groups] = (legal * rng.uniform(1, 2, legal.shape)).argmax(-1)
                observation, reward, terminated, truncated, info = checked_step(env.step(actions.each(row)[0]))
                left -= 1

    def findings(self, first: Any, make_second: Callable[[], Any] | None) -> Findings:
        with global_draws() as modules:
            findings = self._beside(first, make_second)
        return findings._replace(global_draws=frozenset(modules))

    def _beside(self, first: Any, make_second: Callable[[], Any] | None) -> Findings:
        """An exception counts as a disturbance only if it comes with the second copy."""
        alone = list(self.play(first, 0))
        if not make_second:
            return Findings(alone + list(self.play(first, 1)), False)
        repeats = _same(alone, list(self.play(first, 0)))
        try:
            with contextlib.closing(make_second()) as second:
                others, own, seconds = self.play(second, 1), [], list[Seen]()
                for seen in self.play(first, 0):
                    own.append(seen)
                    seconds += islice(others, 1)
            after = list(self._replace(steps=1).play(first, 0))
        except Exception:
            return Findings(alone, True, raised=True)
        return Findings([*alone, *seconds], repeats and not _same([*alone, *alone[:2]], [*own, *after]))

    def drifting_wrapper(self, env: Any, before: list[dict[str, Any]]) -> str | None:
        """A wrapper whose statistics outlive an episode and change what it shows or pays.

        `before` is from `wrapper_statistics`, before the environment's first steps.
        """
        if before == wrapper_statistics(env):
            return None
        earlier, statistics = list(self.play(env, 0)), wrapper_statistics(env)
        list(self.play(env, 1))
        if _same(earlier, list(self.play(env, 0))) or not _same(*(list(self.play(env.unwrapped, 0)) for _ in "12")):
            return None
        pairs = zip(layers_of(env), statistics, wrapper_statistics(env), strict=False)
        return next((type(wrapper).__name__ for wrapper, then, now in pairs if then != now), None)


def wrapper_statistics(env: Any) -> list[dict[str, Any]]:
    """For each wrapper, the numbers under each of its attributes that is named like a statistic."""
    return [
        {name: _numbers(value) for name, value in vars(wrapper).items() if STATISTIC_NAME.search(name)}
        for wrapper in list(layers_of(env))[:-1]
    ]


def _numbers(value: Any, depth: int = 2) -> Any:
    if isinstance(value, int | float | np.ndarray | np.generic):
        return np.asarray(value).tobytes()
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return [_numbers(part, depth - 1) for part in parts.values()] if depth else None


def _same(first: list[Seen], second: list[Seen]) -> bool:
    def content(seen: Seen) -> list[bytes]:
        return [np.asarray(value, float).tobytes() for value in (*seen.parts.values(), seen.reward)]

    return list(map(content, first)) == list(map(content, second))


def in_a_fork(find: Callable[[], Findings], seconds: float) -> Findings | None:
    """None if it fails or takes longer. Training meets such a fault under supervision, and reports it."""
    ours, theirs = Pipe(duplex=False)
    with warnings.catch_warnings(action="ignore"):  # A lock that another thread holds can only cost those seconds.
        child = os.fork()
    if not child:
        try:
            os.setsid()
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            theirs.send(find())
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)
    try:
        theirs.close()
        with ours, contextlib.suppress(EOFError):
            return ours.recv() if ours.poll(seconds) else None
        return None
    finally:
        for kill in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
