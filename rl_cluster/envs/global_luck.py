"""Gives each copy of a simulator that draws from `np.random` or `random` streams of its own, which its seed starts.

Copies would otherwise share one stream, so a seed would not fix an episode, and twins would not meet the same luck.
"""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


@contextlib.contextmanager
def global_draws() -> Iterator[set[str]]:
    """After the block, the set names the modules whose global generator was used in it.

    Those are put back. A simulator that seeds them would otherwise leave them where its next check does, unnoticed.
    """
    modules: set[str] = set()
    numpy_state, random_state = np.random.get_state(legacy=False), random.getstate()
    yield modules
    if pickle.dumps(np.random.get_state(legacy=False)) != pickle.dumps(numpy_state):
        modules.add("numpy")
        np.random.set_state(numpy_state)
    if random.getstate() != random_state:
        modules.add("random")
        random.setstate(random_state)


class OwnLuck(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Puts its streams in the place of the global ones for each reset and step."""

    def __init__(self, env: Any, modules: frozenset[str]) -> None:
        super().__init__(env)
        self._modules = modules
        self._start(None)

    def _start(self, seed: int | None) -> None:
        # A spawn key keeps these apart from `self.np_random`, which starts from the same seed.
        self._bits = np.random.MT19937(np.random.SeedSequence(seed, spawn_key=(0,)))
        self._state = random.Random(int(self._bits.random_raw())).getstate() if "random" in self._modules else None

    def _with_own_streams(self, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        outer_bits, outer_state = get_bit_generator(), self._state and random.getstate()
        set_bit_generator(self._bits)
        if self._state:  # Copying this one costs more than a cheap step, so only a simulator that needs it pays.
            random.setstate(self._state)
        try:
            return call(*arguments, **keywords)
        finally:
            set_bit_generator(outer_bits)
            if outer_state:
                self._state = random.getstate()
                random.setstate(outer_state)

    def reset(self, **keywords: Any) -> Any:
        if (seed := keywords.get("seed")) is not None:
            self._start(seed)
        return self._with_own_streams(self.env.reset, **keywords)

    def step(self, action: Any) -> Any:
        return self._with_own_streams(self.env.step, action)
