"""What the lengths of training's episodes say about a task: how far to look ahead, and whether they keep in step."""

import numpy as np

from rl_cluster.maths.moments import EMPTY, EXPERIENCE, Moments, Statistics
from rl_cluster.rollout import Episode

LENGTHS = EXPERIENCE + "lengths"
FEWEST_EPISODES = 8
ROUNDING = 1e-12  # A smaller variance comes from rounding, and not from values that differ.
# The discount looks ahead for this share of an episode, within these steps. A longer horizon is a noisier one.
HORIZON_SHARE, SHORTEST_HORIZON, LONGEST_HORIZON = 1 / 3, 100, 500


def lengths_of(episodes: list[Episode]) -> Statistics:
    return {LENGTHS: Moments.of(np.array([episode.length for episode in episodes], float))} if episodes else {}


def episodes_have_one_length(statistics: Statistics) -> bool:
    lengths = statistics.get(LENGTHS, EMPTY)
    return bool(lengths.size >= FEWEST_EPISODES and lengths.variance < ROUNDING)


def gamma_for(episode_steps: float) -> float:
    return round(1 - 1 / min(max(HORIZON_SHARE * episode_steps, SHORTEST_HORIZON), LONGEST_HORIZON), 4)
