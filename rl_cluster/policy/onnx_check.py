"""Compares an exported graph, as ONNX Runtime runs it, with the trained policy."""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_cluster.envs.observations import MASK, VECTOR
from rl_cluster.envs.spaces import Leaf
from rl_cluster.errors import RunFailed
from rl_cluster.networks.dense import Memory
from rl_cluster.networks.distribution import Distribution
from rl_cluster.networks.network import Network
from rl_cluster.policy.onnx_graph import NORMAL, SMALLEST_UNIFORM, UNIFORM, PolicyGraph
from rl_cluster.policy.policy import Policy

CHECKED_BATCHES = (1, 7, 32)
TOLERANCE = 1e-5
# Rounding may change the argmax of logits that are closer than this.
NEAR_TIE = 1e-4
Arrays = dict[str, np.ndarray]


def check_session(session: Any, graph: PolicyGraph, policy: Policy) -> None:
    """Raises unless the session acts as the policy does. It must also output its noise, for the policy to reuse."""
    rng, names, drawn = np.random.default_rng(0), [*graph.output_names, *graph.noise], []
    for count in CHECKED_BATCHES:
        inputs = random_inputs(graph, policy.network, count, rng)
        got = dict(zip(names, session.run(names, inputs), strict=True))
        _compare(graph, policy, inputs, got)
        drawn += [np.hstack([got[name] for name in graph.noise])] if graph.noise else []
    # One repeat is allowed, since two rows of a single number may be equal by chance.
    if drawn and len(np.unique(np.vstack(drawn), axis=0)) < sum(CHECKED_BATCHES) - 1:
        raise RunFailed("ONNX Runtime repeats its random numbers between rows or calls; nothing was written")


def _sample(network: Network, leaf: Leaf, count: int, rng: np.random.Generator) -> np.ndarray:
    """Random observations. A Box is sampled from the normaliser's statistics, as its bounds may be far too wide."""
    space, normaliser = copy.deepcopy(leaf.space), network.normaliser
    if not isinstance(space, spaces.Box):
        space.seed(int(rng.integers(2**31)))
        return np.array([space.sample() for _ in range(count)], space.dtype)
    columns: Any = {seen.name: columns for seen, columns in network.observations.columns}.get(leaf.name)
    name, columns = (leaf.name, ...) if columns is None else (VECTOR, columns)
    values = normaliser.shift[name][columns] + rng.standard_normal((count, leaf.size)) / normaliser.scale[name][columns]
    values += network.observations.origins.get(leaf.name, 0)
    return values.reshape(count, *leaf.shape).clip(space.low, space.high).astype(space.dtype)


def random_inputs(graph: PolicyGraph, network: Network, count: int, rng: np.random.Generator) -> Arrays:
    inputs = {graph.port(leaf): _sample(network, leaf, count, rng) for leaf in network.observations.leaves}
    for name, (shape, dtype) in graph.masks.items():
        inputs[name] = (rng.random((count, *shape)) < 0.7).astype(dtype)
    if graph.tower.state_size:
        inputs["state"] = rng.uniform(-1, 1, (count, graph.tower.state_size)).astype(np.float32)
    return inputs


class _RecordedNoise:
    """Stands in for the policy's generator, and gives it the numbers that the graph has drawn."""

    def __init__(self, got: Arrays) -> None:
        self._got = got

    def gumbel(self, size: tuple[int, ...]) -> np.ndarray:
        return -np.log(-np.log(self._got[UNIFORM][:, 1:].clip(SMALLEST_UNIFORM, 1 - SMALLEST_UNIFORM))).reshape(size)

    def random(self, size: tuple[int, ...]) -> np.ndarray:
        return self._got[UNIFORM][:, 0].reshape(size)

    def standard_normal(self, size: tuple[int, ...], dtype: Any) -> np.ndarray:
        return self._got[NORMAL]


def _choose(distribution: Distribution, policy: Policy, noise: Any) -> tuple[np.ndarray, np.ndarray]:
    """The actions, and which are not near ties: those that stay the same if the winning logits drop a little."""

    def rows() -> np.ndarray:
        return distribution.mode() if policy.greedy else distribution.sample(noise, policy.exploration)

    chosen = rows()
    won = np.arange(distribution.logits.shape[2]) == chosen[:, : distribution.groups, None]
    distribution.logits = distribution.logits - NEAR_TIE * won
    return chosen, (rows() == chosen).all(1)


def _compare(graph: PolicyGraph, policy: Policy, inputs: Arrays, got: Arrays) -> None:
    network = policy.network
    codec, actions = network.observations, network.actions
    features = codec.encode({leaf.name: inputs[graph.port(leaf)] for leaf in codec.leaves})
    if graph.masks:
        flags = np.hstack([inputs[name].reshape(len(inputs[name]), -1) for name in graph.masks])
        features[MASK] = actions.legal(flags, acting=False)
    outputs = network.forward(features, Memory(inputs["state"]) if "state" in inputs else None, critic=False)
    chosen, clear = _choose(outputs.policy, policy, _RecordedNoise(got))
    wanted = actions.decode(chosen)
    # Each output, what it should be, the rows to compare, and the absolute and relative tolerance.
    checks: list[Any] = [("next_state", outputs.state, ..., TOLERANCE, TOLERANCE)] if "state" in inputs else []
    for leaf in actions.leaves:
        name = graph.port(leaf, "action")
        if span := actions.ranges.get(leaf.path):
            atol = TOLERANCE * np.maximum(span.scale, 1).reshape(leaf.shape) + span.integer
            checks.append((name, wanted[leaf.path], ..., atol, max(TOLERANCE, _machine_epsilon(leaf))))
        else:
            checks.append((name, wanted[leaf.path], clear, 0, 0))
    for name, expected, rows, atol, rtol in checks:
        gaps = np.abs(got[name].astype(float) - expected)[rows]
        if not (gaps <= atol + rtol * np.abs(expected[rows].astype(float))).all():
            raise RunFailed(f"ONNX Runtime's {name} is {gaps.max():.3g} from the trained policy's; nothing was written")


def _machine_epsilon(leaf: Leaf) -> float:
    return float(np.finfo(leaf.space.dtype).eps) if leaf.space.dtype.kind == "f" else 0
