"""Gymnasium's interface, and the names of the things that come close to it."""

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from rl_cluster.envs.observations import MASK
from rl_cluster.errors import JobError
from rl_cluster.secrecy import excerpt

OLD_GYM = (
    "the environment follows the old Gym API. Subclass gymnasium.Env, use gymnasium.spaces, make "
    "reset(self, *, seed=None, options=None) return (observation, info), and make step return "
    "(observation, reward, terminated, truncated, info)"
)
ONE_COPY = "Give one single environment; rl_cluster makes the copies, as envs_per_worker says"
# By attributes that give each away, as its package need not be installed here.
OTHER_INTERFACES = {
    ("possible_agents",): "a PettingZoo environment. Several agents are not supported",
    ("single_action_space", "num_envs"): f"a Gymnasium vector environment. {ONE_COPY}",
    ("step_async", "step_wait"): f"a Stable-Baselines3 VecEnv. {ONE_COPY}",
    ("observation_spec", "action_spec"): "a dm_env environment. Wrap it in shimmy.DmControlCompatibilityV0",
}
MASK_METHOD = "action_masks"
MASK_NAME = re.compile(r"(\w*_)?action_?masks?|((in)?valid|legal|avail(able)?)_?(actions?|moves?)?_?masks?", re.I)
LEGAL_LIST_NAME = re.compile(r"(valid|legal|avail(able)?)_?(actions|moves)", re.I)


def check_kind(env: Any, origin: str = "env") -> None:
    """Refuses an object, or a class, that is not a `gymnasium.Env`."""
    kind = env if isinstance(env, type) else type(env)
    if issubclass(kind, gymnasium.Env):
        return
    for attributes, what in OTHER_INTERFACES.items():
        if all(hasattr(env, name) for name in attributes):
            raise JobError(f"{origin}: {kind.__name__} is {what}")
    if not (hasattr(env, "step") and hasattr(env, "reset")):
        hint = "; a factory has to return the environment that it makes" * (env is None or inspect.isfunction(env))
        raise JobError(f"{origin}: expected a gymnasium.Env, got {kind.__name__}{hint}")
    if kind.__module__.partition(".")[0] != "gym" and accepts(env.reset, "seed") and accepts(env.reset, "options"):
        raise JobError(f"{origin}: {kind.__name__} has to be a subclass of gymnasium.Env")
    raise JobError(OLD_GYM)


def accepts(function: Any, keyword: str) -> bool:
    with contextlib.suppress(TypeError):
        return bool(inspect.signature(function).bind_partial(**{keyword: None}))
    return False


def checked_reset(result: Any) -> tuple[Any, dict[str, Any]]:
    if result is None:
        raise JobError("reset returns None; it should return (observation, info)")
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict | None)):
        raise JobError(OLD_GYM)
    return result[0], _checked_info("reset", result[1])


def checked_step(result: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
    if isinstance(result, tuple | list) and len(result) == 4:
        raise JobError(OLD_GYM)
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise JobError(f"step should return (observation, reward, terminated, truncated, info), not {excerpt(result)}")
    observation, reward, terminated, truncated, info = result
    info = _checked_info("step", info)
    return observation, one_number(reward), _flag("terminated", terminated), _flag("truncated", truncated), info


def one_number(reward: Any) -> float:
    """A list or an array of one number counts too."""
    with contextlib.suppress(ValueError):
        if (array := np.asarray(reward)).size == 1 and array.dtype.kind in "fiub":
            return float(array.item())
    raise JobError(f"the reward should be one number, but is {excerpt(reward)}")


def _flag(name: str, value: Any) -> bool:
    """Python takes `[False]` and `{"agent": False}` to be true, which would end every episode at its first step."""
    if isinstance(value, list | tuple | Mapping | str) or np.size(value) != 1:
        raise JobError(f"{name} should be True or False, but is {excerpt(value)}")
    return bool(value)


def _checked_info(method: str, info: Any) -> dict[str, Any]:
    if not isinstance(info, dict):
        raise JobError(f"the info that {method} returns must be a dict, if only {{}}, but is {excerpt(info)}")
    return info


def find_mask(env: Any, info: dict[str, Any]) -> str | None:
    """Where the action mask comes from, by the first reset."""
    if holds_mask(env.observation_space):
        return "observation"
    if MASK in info:
        return "info"
    if env.has_wrapper_attr(MASK_METHOD) and not callable(env.get_wrapper_attr(MASK_METHOD)):
        raise JobError(f"{MASK_METHOD} is no method; make it one that returns the mask: def {MASK_METHOD}(self)")
    return "method" if env.has_wrapper_attr(MASK_METHOD) else None


def holds_mask(space: Any) -> bool:
    return isinstance(space, gymnasium.spaces.Dict) and MASK in space.spaces


def refuse_unread_mask(env: Any, observation: Any, info: dict[str, Any], mask_size: int) -> None:
    """For an environment in which `find_mask` has found none."""
    if MASK in info:
        raise JobError(f"step gives info[{MASK!r}] and reset does not; return it from reset too")
    for place in _mask_like_places(env, observation, info, mask_size):
        raise JobError(
            f"{place} looks like an action mask, and would be ignored there. Give a flag for each action as "
            f"info[{MASK!r}] or observation[{MASK!r}], or from a method {MASK_METHOD}(). If it is no mask, rename it"
        )


def _mask_like_places(env: Any, observation: Any, info: dict[str, Any], mask_size: int) -> Iterator[str]:
    for root, holder in (("observation", observation), ("info", info)):
        for key, value in holder.items() if isinstance(holder, dict) else ():
            has_a_flag_for_each = key in ("mask", "masks") and np.shape(value) == (mask_size,)
            if has_a_flag_for_each or MASK_NAME.fullmatch(str(key)) or LEGAL_LIST_NAME.fullmatch(str(key)):
                yield f"{root}[{key!r}]"
    for layer in layers_of(env):
        yield from (
            f"{type(layer).__name__}.{name}" for name in dir(layer) if name[0] != "_" and MASK_NAME.fullmatch(name)
        )


def layers_of(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, and then the environment itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers_of(env.env)
