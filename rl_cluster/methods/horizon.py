"""Finds out from training's episodes whether they all have one length, as a simulated day, week or season has."""

import numpy as np

from rl_cluster.maths.moments import EMPTY, EXPERIENCE, Moments, Statistics
from rl_cluster.rollout import Episode, Rollout

LENGTHS, TERMINATIONS = EXPERIENCE + "lengths", EXPERIENCE + "terminations"
FEWEST_EPISODES = 8
ROUNDING = 1e-12  # A smaller variance comes from rounding, and not from values that differ.


def lengths_of(rollout: Rollout, episodes: list[Episode]) -> Statistics:
    """The moments of the episodes' lengths, and of whether they terminated."""
    ended = rollout.real & (rollout.terminated | rollout.truncated)
    lengths = np.array([episode.length for episode in episodes], float)
    return {LENGTHS: Moments.of(lengths), TERMINATIONS: Moments.of(rollout.terminated[ended])}


def episodes_have_one_length(statistics: Statistics) -> bool:
    lengths = statistics.get(LENGTHS, EMPTY)
    return bool(lengths.size >= FEWEST_EPISODES and lengths.variance < ROUNDING)


def ends_on_time(statistics: Statistics) -> bool:
    """Whether every episode has terminated at the same step. A constant in the rewards then favours no action.

    It would only give the critic a large value to learn, which runs down with the time that is left.
    """
    return episodes_have_one_length(statistics) and bool(statistics[TERMINATIONS].mean > 1 - ROUNDING)
