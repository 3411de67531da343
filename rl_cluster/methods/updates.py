"""What the server does with each kind of payload: gradients, changes in weights, batches or scores."""

from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rl_cluster.job import Job
from rl_cluster.maths.moments import Statistics
from rl_cluster.methods.batch_rules import improve
from rl_cluster.methods.learner import Context, Descent, Learner
from rl_cluster.methods.reuse import damping
from rl_cluster.methods.search import SEARCHES
from rl_cluster.networks.architecture import Architecture
from rl_cluster.networks.network import Network
from rl_cluster.rollout import Rollout


class Contribution(NamedTuple):
    payload: Any
    delay: float  # For a change in weights: the full steps that it is behind, if others' changes were as long.


class Order(NamedTuple):
    """A candidate for a worker to score."""

    candidate: int
    weights: np.ndarray
    episodes: int


class Updater:
    """`state` is all that a checkpoint must keep of the rule."""

    def __init__(
        self,
        job: Job,
        architecture: Architecture,
        sizes: tuple[int, int],
        state: dict[str, np.ndarray],
        rng: np.random.Generator,
    ) -> None:
        self.job, self.architecture, self.state, self.rng = job, architecture, state, rng
        self.descent = Descent(*sizes, state)
        self.losses: dict[str, float] = {}
        self._returns: dict[int, list[float]] = defaultdict(list)

    def update(self, weights: np.ndarray, parts: list[Contribution], context: Context, own: Statistics) -> np.ndarray:
        """The new weights. `own` holds the statistics of the experience behind `parts`."""
        updated = self._updated(weights, parts, context, own)
        # A frozen weight has no gradient, but it may have momentum from before it was frozen.
        if self._frozen is not None and updated is not weights:
            np.copyto(updated, weights, where=self._frozen)
        return updated

    @cached_property
    def _frozen(self) -> np.ndarray | None:
        """Only the user's own trunk can freeze weights."""
        if self.architecture.trunk and (mask := Network(self.architecture, self.job.workdir).frozen()).any():
            return mask
        return None

    def _updated(self, weights: np.ndarray, parts: list[Contribution], context: Context, own: Statistics) -> np.ndarray:
        payloads = [part.payload for part in parts]
        match self.job.preset.sends:
            case "gradient":
                change = self.descent.change(self.job, _mean(payloads), context.rate)
                return np.add(change, weights, out=change)
            case "change":
                return weights + sum(damping(part.delay) * part.payload for part in parts)
            case "batch" if not any(rollout.real.any() for rollout in payloads):
                return weights  # Every environment spent this short rollout on its reset.
            case "batch":
                learner = self._learner
                learner.network.load(weights)
                learner.begin(context, own)
                improve(learner, Rollout.join(payloads))
                self.losses = learner.losses
                return learner.network.weights.copy()
            case "weights":  # Another library has made the update.
                weights, state = payloads[0]
                self.state |= state
                return weights
            case "score":
                return self._search(weights, payloads)

    @cached_property
    def _learner(self) -> Learner:
        return Learner(self.job, Network(self.architecture, self.job.workdir), self.rng, self.state)

    def _search(self, weights: np.ndarray, payloads: list[dict[int, list[float]]]) -> np.ndarray:
        for payload in payloads:
            for candidate, returns in payload.items():
                self._returns[candidate] += returns
        free = np.ones(len(weights), bool) if self._frozen is None else ~self._frozen
        scores = None
        if not self._search_fits(weights, free):
            self.state.clear()
        if "candidates" in self.state:
            if self._unscored():  # A worker was lost: its candidates go out again.
                return weights
            scores = np.array([np.mean(self._returns[i]) for i in range(len(self.state["candidates"]))])
            self.state["candidates"] = self.state["candidates"][:, free]
        # The rule sees only the weights that may move.
        best, candidates = SEARCHES[self.job.preset.rule](self.job, self.state, weights[free], scores, self.rng)
        whole = np.tile(weights, (1 + len(candidates), 1))
        whole[0, free], whole[1:, free] = best, candidates
        self.state["candidates"] = whole[1:]
        self._returns.clear()
        return whole[0].copy()

    def _search_fits(self, weights: np.ndarray, free: np.ndarray) -> bool:
        """A search from a checkpoint may have moved other weights than those that are free now."""
        if "simplex" in self.state:
            return self.state["simplex"].shape[1] == free.sum()
        return "candidates" not in self.state or bool((self.state["candidates"][:, ~free] == weights[~free]).all())

    def _unscored(self) -> list[int]:
        return [i for i in range(len(self.state.get("candidates", ()))) if not self._returns[i]]

    def orders(self, workers: list[int]) -> dict[int, list[Order]]:
        """Deals out the candidates. With fewer candidates than workers, it deals out their episodes."""
        unscored, orders = self._unscored(), defaultdict(list)
        if unscored and workers:
            shares = np.array_split(range(self.job.episodes), max(1, len(workers) // len(unscored)))
            jobs = [(candidate, len(share)) for candidate in unscored for share in shares if len(share)]
            for i, (candidate, episodes) in enumerate(jobs):
                orders[workers[i % len(workers)]].append(
                    Order(candidate, self.state["candidates"][candidate], episodes)
                )
        return orders


def _mean(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else sum(arrays[1:], arrays[0]) / len(arrays)
