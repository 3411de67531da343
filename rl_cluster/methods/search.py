"""Search without gradients. A rule takes the scores of the last candidates, and proposes the next.

Its `state` is what a checkpoint keeps. It gets no scores at the start, and returns the weights that
stand for the policy along with the candidates.
"""

from collections.abc import Callable

import numpy as np

from rl_cluster.job import Job

State = dict[str, np.ndarray]
Proposal = tuple[np.ndarray, np.ndarray]
# A simplex has a corner for each weight.
MAX_SIMPLEX_WEIGHTS = 256


def hill_climbing(
    job: Job, state: State, weights: np.ndarray, scores: np.ndarray | None, rng: np.random.Generator
) -> Proposal:
    """The incumbent is scored again in each round, so that one lucky score cannot keep it in place."""
    reach = state.setdefault("reach", np.ones(1))
    if scores is not None:
        weights = state["candidates"][scores.argmax()]
        # Look further after a gain, or where nothing makes a difference; closer after a loss.
        further = scores.argmax() > 0 or np.ptp(scores) == 0
        reach[:] = np.clip(reach * (1.25 if further else 0.7), 0.02, 2)
    noise = rng.normal(0, job.noise * reach, (job.population, len(weights)))
    noise[0] = 0
    return weights, weights + noise


def genetic(
    job: Job, state: State, weights: np.ndarray, scores: np.ndarray | None, rng: np.random.Generator
) -> Proposal:
    if scores is None:
        return weights, weights + rng.normal(0, job.noise, (job.population, len(weights)))
    # The champion comes first and wins its ties. Other ties go to the newcomers: where many score the
    # most, the population then draws together, on weights whose children score the most too.
    newest_first = np.r_[0, len(scores) - 1 : 0 : -1]
    ranked = state["candidates"][newest_first[np.argsort(-scores[newest_first], kind="stable")]]
    elites = ranked[: max(1, job.population // 4)]
    count = job.population - len(elites)
    mothers, fathers = ranked[rng.integers(len(ranked), size=(2, count, 3)).min(-1)]  # Tournaments of three.
    children = np.where(rng.random(mothers.shape) < 0.5, mothers, fathers)
    # Mutations of many sizes serve both the early search and the late polish.
    sizes = job.noise * 10 ** rng.uniform(-2, 0, (count, 1))
    return ranked[0], np.vstack([elites, children + rng.normal(0, sizes, children.shape)])


class _Unscored(Exception):
    pass


def nelder_mead(
    job: Job, state: State, weights: np.ndarray, scores: np.ndarray | None, rng: np.random.Generator
) -> Proposal:
    """SciPy wants to drive the loop, so it is replayed over the scores so far until it asks for a new one.

    Noisy scores make a simplex collapse, so each has a budget, and the next one starts from its best corner.
    """
    from scipy.optimize import minimize

    if scores is None:
        state["simplex"] = weights + np.vstack([0 * weights, rng.normal(0, job.noise, (len(weights),) * 2)])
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
    return nelder_mead(job, state, weights, None, rng)


SEARCHES: dict[str, Callable[[Job, State, np.ndarray, np.ndarray | None, np.random.Generator], Proposal]] = {
    "hill-climbing": hill_climbing,
    "genetic": genetic,
    "nelder-mead": nelder_mead,
}
