"""All that passes between a worker, the server and the driver."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_cluster.agent.rollout import Episode
from rl_cluster.maths.moments import Statistics
from rl_cluster.methods.learner import Context
from rl_cluster.methods.updates import Order


@dataclass
class Tally:
    """What a worker saw and spent on the way to one push."""

    steps: int = 0
    reused: int = 0  # Samples in the clipped steps behind a change in weights.
    episodes: list[Episode] = field(default_factory=list)
    statistics: Statistics = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    incidents: list[dict[str, str]] = field(default_factory=list)  # For the user, each with `kind` and `message`.


@dataclass
class Push:
    worker: int
    incarnation: int  # Rises when the worker is replaced.
    sequence: int  # Rises with each push, so that a repeat is known.
    generation: int  # Rises when the server starts from a checkpoint, which rolls versions back.
    version: int  # Of the weights that were used.
    payload: Any  # None: only a tally, and a request for fresh weights.
    tally: Tally
    fault: str | None = None  # Why a payload is missing.


@dataclass
class Reply:
    generation: int
    weights: np.ndarray
    context: Context
    steps: int
    orders: list[Order]
    stop: bool


@dataclass
class Snapshot:
    """All that a resume needs, at one instant. A best checkpoint has no `rule`."""

    weights: np.ndarray
    statistics: Statistics
    rule: dict[str, np.ndarray] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)  # JSON: counters and recent episodes.


@dataclass
class Status:
    """The server's answer to a poll. `reports`, `notices` and `best` are handed over once."""

    steps: int
    seconds: float
    workers: int
    reports: list[dict[str, Any]]
    notices: list[str]
    best: Snapshot | None
    silence: dict[int, float]  # For each worker, the seconds since it was known to be moving.
    pushes: dict[int, int]  # For each worker, how many its present incarnation has made.
    stop_reason: str | None
    failure: str | None
    incidents: list[dict[str, str]] = field(default_factory=list)  # From the workers, handed over once.
