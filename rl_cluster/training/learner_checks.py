"""Holds a learner, which may be a user's own, to what the server counts on: finite weights, and a state to save."""

from typing import Any

import numpy as np

from rl_cluster.envs.loading import users_code
from rl_cluster.errors import JobError, NonFinite, RunFailed
from rl_cluster.methods.base import Context, Learner, Metrics

Outcome = tuple[np.ndarray, Metrics] | Exception  # Of one step of the learner.


def checked_step(learner: Learner[Any], weights: np.ndarray, context: Context, frozen: np.ndarray | None) -> Outcome:
    """It may run in another thread, so it touches nothing but the learner."""
    weights.flags.writeable = False  # Replies and the candidates for evaluation hold the same array.
    try:
        with users_code("the learner"), np.errstate(all="ignore"):
            result = learner.step(weights, context)
            if not (isinstance(result, tuple) and np.shape(result[0]) == weights.shape):
                raise JobError(f"the learner's step should return {weights.size:,} weights and a dict of metrics")
            # A learner with a network of its own may go on changing the array that it has returned.
            updated = np.array(result[0], np.float32, copy=learner.own_clock or None)
            if not np.isfinite(updated @ updated):
                raise NonFinite("the updated weights are not finite")
            # A frozen weight has no gradient, but it may have momentum from before it was frozen.
            if updated is not weights and frozen is not None:
                np.copyto(updated, weights, where=frozen)
            return updated, {name: float(value) for name, value in result[1].items()}
    except (RunFailed, JobError) as error:
        return error


def check_state(state: dict[str, Any]) -> None:
    for name, value in state.items():
        if not _is_numeric(value):
            raise JobError(f"the learner's state[{name!r}] should be a number or a NumPy array, to be saved")


def saved_state(state: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.array(value, order="C") for name, value in state.items() if _is_numeric(value)}


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf")
