"""Environments with goals, as Gymnasium-Robotics and Stable-Baselines3 define them."""

from typing import Any

from gymnasium import spaces

ACHIEVED, DESIRED, COMPUTE_REWARD = "achieved_goal", "desired_goal", "compute_reward"


def has_goals(env: Any) -> bool:
    """Whether it shows goals, and can reward any pair of them."""
    return shows_goals(env.observation_space) and env.has_wrapper_attr(COMPUTE_REWARD)


def shows_goals(space: Any) -> bool:
    """Whether such observations hold a goal and what has been achieved, as arrays of one shape."""
    if not (isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.spaces.keys()):
        return False
    achieved, desired = space[ACHIEVED], space[DESIRED]
    alike = type(achieved) is type(desired) and achieved.shape == desired.shape
    is_array = isinstance(achieved, spaces.Box | spaces.MultiBinary) and len(achieved.shape) <= 1
    return alike and is_array
