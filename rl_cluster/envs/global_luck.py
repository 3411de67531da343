"""Gives each copy of a simulator that draws from `np.random` or `random` streams of its own, which its seed starts.

Copies would otherwise share one stream, so a seed would not fix an episode, and twins would not meet the same luck.
"""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


class GlobalLuck(NamedTuple):
    modules: frozenset[str] = frozenset()  # Those whose global generator the simulator uses.
    needs_seeds: bool = False  # Whether a reset without a seed has the operating system seed such a generator.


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


def needs_seeds(env: Any) -> bool:
    """It does if it calls `np.random.seed(seed)` or `random.seed(seed)` even when the seed is None."""

    def states_after_a_reset() -> bytes:
        with global_draws():
            env.reset()
            return pickle.dumps((np.random.get_state(legacy=False), random.getstate()))

    return states_after_a_reset() != states_after_a_reset()


class _Bits(np.random.MT19937):
    """NumPy makes normal draws in pairs, and keeps the spare one outside the bit generator, where a swap loses it.

    Only `get_state` and `set_state` reach it. They would also copy the generator's state, at the cost of a cheap step,
    so that is hidden from them except while the simulator runs.
    """

    is_hidden = False

    @property
    def state(self) -> Any:
        return {"bit_generator": "", "state": None} if self.is_hidden else super().state

    @state.setter
    def state(self, state: Any) -> None:
        if not self.is_hidden:
            vars(np.random.MT19937)["state"].__set__(self, state)


# A stored state names its generator's class, and is refused by any other.
_Bits.__name__ = np.random.MT19937.__name__


class _Streams:
    def __init__(self, modules: frozenset[str], *seed: int) -> None:
        # A spawn key keeps these apart from `self.np_random`, which starts from the same seed.
        self._bits = _Bits(np.random.SeedSequence(seed, spawn_key=(0,)))
        self._state = random.Random(int(self._bits.random_raw())).getstate() if "random" in modules else None
        self._spare_normal: Any = None

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """With these streams in the place of the global ones."""
        outer_bits, outer_state = get_bit_generator(), self._state and random.getstate()
        set_bit_generator(self._bits)
        if self._spare_normal:
            np.random.set_state(self._spare_normal)
        if self._state:  # Copying this one costs more than a cheap step, so only a simulator that needs it pays.
            random.setstate(self._state)
        self._bits.is_hidden = False
        try:
            return function(*arguments, **keywords)
        finally:
            self._bits.is_hidden = True
            self._spare_normal = np.random.get_state(legacy=False)
            set_bit_generator(outer_bits)
            if outer_state:
                self._state = random.getstate()
                random.setstate(outer_state)


class OwnLuck(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Makes, resets and steps the simulator with streams of its own. `seed` serves until a reset brings one."""

    def __init__(self, make: Callable[[], Any], luck: GlobalLuck, *seed: int) -> None:
        self._luck, self._streams = luck, _Streams(luck.modules, *seed)
        self._later_seeds = np.random.default_rng(seed)
        super().__init__(self._streams.call(make))

    def reset(self, **keywords: Any) -> Any:
        if (seed := keywords.get("seed")) is not None:
            self._streams, self._later_seeds = _Streams(self._luck.modules, seed), np.random.default_rng(seed)
        elif self._luck.needs_seeds:
            keywords["seed"] = int(self._later_seeds.integers(2**31))
        return self._streams.call(self.env.reset, **keywords)

    def step(self, action: Any) -> Any:
        return self._streams.call(self.env.step, action)
