"""Search without gradients: workers score candidate weights, and the learner proposes the next ones."""

import math
from collections import defaultdict
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from rl_cluster.job import Constant, Positive, Width
from rl_cluster.methods.base import Acting, Context, Contribution, Learner, Method, Metrics, Setup, State, WorkerRule
from rl_cluster.networks.network import Network

Population = Annotated[Width, Field(ge=2)]
Proposal = tuple[np.ndarray, np.ndarray]  # The weights that stand for the policy, and the candidates to score next.
MAX_POPULATION_WEIGHTS = 100_000_000
MAX_SIMPLEX_WEIGHTS = 256  # A simplex has a corner for each weight.


class Search(Method):
    has_critic: ClassVar = False
    uses_gradients: ClassVar = False
    permanent_keys: ClassVar = ("population",)

    rollout_steps: Constant[Literal["episode"]] = "episode"
    gamma: Constant[float] = 1.0
    episodes: Width = 8
    noise: Positive = 0.5
    population: Population = 8

    def propose(
        self, state: State, weights: np.ndarray, scores: np.ndarray | None, rng: np.random.Generator
    ) -> Proposal:
        """`scores` are those of `state["candidates"]`, and there are none at the start."""
        raise NotImplementedError

    def worker(self, setup: Setup, network: Network) -> WorkerRule[Any]:
        return Scorer(self, setup, network)

    def learner(self, setup: Setup, state: State) -> Learner[Any]:
        return SearchLearner(self, setup, state)

    def envs_per_worker(self, workers: int, cheap_steps: bool) -> int:
        return self.episodes

    @property
    def samples_actions(self) -> bool:
        return False

    @property
    def most_weights(self) -> int:
        return MAX_POPULATION_WEIGHTS // self.population

    def network_faults(self, name: str, network: Network) -> dict[str, Any]:
        size = int((~network.frozen()).sum())
        reason = f"{name} can search {self.most_weights:,} weights, and this network has {size:,}"
        return {f"{reason}; use a smaller one, or a gradient method": size > self.most_weights}


class HillClimbing(Search):
    def propose(
        self, state: State, weights: np.ndarray, scores: np.ndarray | None, rng: np.random.Generator
    ) -> Proposal:
        """The incumbent is scored again in each round, so that one lucky score cannot keep it in place."""
        reach = state.setdefault("reach", np.ones(1))
        if scores is not None:
            weights = state["candidates"][scores.argmax()]
            # Look further after a gain, or where nothing makes a difference; closer after a loss.
            further = scores.argmax() > 0 or np.ptp(scores) == 0
            reach[:] = np.clip(reach * (1.25 if further else 0.7), 0.02, 2)
        noise = rng.normal(0, self.noise * reach, (self.population, len(weights)))
        noise[0] = 0
        return weights, weights + noise


class Genetic(Search):
    population: Population = 16

    def propose(
        self, state: State, weights: np.ndarray, scores: np.ndarray | None, rng: np.random.Generator
    ) -> Proposal:
        if scores is None:
            return weights, weights + rng.normal(0, self.noise, (self.population, len(weights)))
        # The champion comes first and wins its ties. Other ties go to the newcomers: where many score the
        # most, the population then draws together, on weights whose children score the most too.
        newest_first = np.r_[0, len(scores) - 1 : 0 : -1]
        ranked = state["candidates"][newest_first[np.argsort(-scores[newest_first], kind="stable")]]
        elites = ranked[: max(1, self.population // 4)]
        count = self.population - len(elites)
        mothers, fathers = ranked[rng.integers(len(ranked), size=(2, count, 3)).min(-1)]  # Tournaments of three.
        children = np.where(rng.random(mothers.shape) < 0.5, mothers, fathers)
        # Mutations of many sizes serve both the early search and the late polish.
        sizes = self.noise * 10 ** rng.uniform(-2, 0, (count, 1))
        return ranked[0], np.vstack([elites, children + rng.normal(0, sizes, children.shape)])


class _Unscored(Exception):
    pass


class NelderMead(Search):
    population: Constant[int] = 1

    def envs_per_worker(self, workers: int, cheap_steps: bool) -> int:
        return math.ceil(self.episodes / workers)

    @property
    def most_weights(self) -> int:
        return MAX_SIMPLEX_WEIGHTS

    def propose(
        self, state: State, weights: np.ndarray, scores: np.ndarray | None, rng: np.random.Generator
    ) -> Proposal:
        """SciPy wants to drive the loop, so it is replayed over the scores so far until it asks for a new one.

        Noisy scores make a simplex collapse, so each has a budget, and the next one starts from its best corner.
        """
        from scipy.optimize import minimize

        if scores is None:
            state["simplex"] = weights + np.vstack([0 * weights, rng.normal(0, self.noise, (len(weights),) * 2)])
            state["scores"] = np.zeros(0)
        else:
            if scores[0] > state["scores"].max(initial=-np.inf):
                weights = state["candidates"][0]
            state["scores"] = np.append(state["scores"], scores)
        known = iter(state["scores"].tolist())

        def cost(point: np.ndarray) -> float:
            if (score := next(known, None)) is None:
                raise _Unscored(point.copy())
            return -score

        options = {"initial_simplex": state["simplex"], "maxfev": 8 * len(state["simplex"]), "adaptive": True}
        try:
            minimize(cost, state["simplex"][0], method="Nelder-Mead", options=options)
        except _Unscored as wanted:
            return weights, wanted.args[0][None]
        return self.propose(state, weights, None, rng)


class Order(NamedTuple):
    """A candidate for a worker to score."""

    candidate: int
    weights: np.ndarray
    episodes: int


class Scorer(WorkerRule[Search]):
    def work(self, acting: Acting, context: Context, assignment: list[Order] | None) -> Contribution:
        returns: dict[int, list[float]] = defaultdict(list)
        for order in assignment or ():
            self.network.load(order.weights)
            returns[order.candidate] += acting.greedy_returns(order.episodes)
        return Contribution(returns, context.version)


class SearchLearner(Learner[Search]):
    def __init__(self, method: Search, setup: Setup, state: State) -> None:
        super().__init__(method, setup, state)
        self._returns: dict[int, list[float]] = defaultdict(list)

    def step(self, weights: np.ndarray, context: Context) -> tuple[np.ndarray, Metrics]:
        for contribution in self.take():
            for candidate, returns in contribution.payload.items():
                self._returns[candidate] += returns
        free = np.ones(len(weights), bool) if self.setup.frozen is None else ~self.setup.frozen
        scores = None
        if not self._state_fits(weights, free):
            self.state.clear()
        if "candidates" in self.state:
            if self._unscored():  # A worker was lost: its candidates go out again.
                return weights, {}
            scores = np.array([np.mean(self._returns[i]) for i in range(len(self.state["candidates"]))])
            self.state["candidates"] = self.state["candidates"][:, free]
        # The search sees only the weights that may move.
        best, candidates = self.method.propose(self.state, weights[free], scores, self.setup.rng)
        whole = np.tile(weights, (1 + len(candidates), 1))
        whole[0, free], whole[1:, free] = best, candidates
        self.state["candidates"] = whole[1:]
        self._returns.clear()
        return whole[0], {}

    def _state_fits(self, weights: np.ndarray, free: np.ndarray) -> bool:
        """A search from a checkpoint may have moved other weights than those that are free now."""
        if "simplex" in self.state:
            return self.state["simplex"].shape[1] == free.sum()
        return "candidates" not in self.state or bool((self.state["candidates"][:, ~free] == weights[~free]).all())

    def _unscored(self) -> list[int]:
        return [i for i in range(len(self.state.get("candidates", ()))) if not self._returns[i]]

    def assignments(self, workers: list[int]) -> dict[int, list[Order]]:
        """Deals out the candidates. With fewer candidates than workers, it deals out their episodes."""
        unscored, orders = self._unscored(), defaultdict(list)
        if unscored and workers:
            parts = np.array_split(range(self.method.episodes), max(1, len(workers) // len(unscored)))
            wanted = [Order(i, self.state["candidates"][i], len(part)) for i in unscored for part in parts if len(part)]
            for place, order in enumerate(wanted):
                orders[workers[place % len(workers)]].append(order)
        return orders
