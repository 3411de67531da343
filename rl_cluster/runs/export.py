"""A run's policy as one ONNX file, written only if ONNX Runtime agrees with the trained policy."""

import contextlib
import copy
import json
import logging
import warnings
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from rl_cluster.agent.dense import Memory
from rl_cluster.agent.network import Network
from rl_cluster.envs.observations import MASK, VECTOR
from rl_cluster.envs.spaces import Leaf, describe
from rl_cluster.errors import JobError, RunFailed, import_extra
from rl_cluster.runs.files import write_atomically
from rl_cluster.runs.policies import open_selection, policy_of
from rl_cluster.runs.selection import Wanted

if TYPE_CHECKING:
    from rl_cluster.agent.graph import PolicyGraph

CHECKED_BATCHES = (1, 7, 32)
TOLERANCE = 1e-5
# Rounding may turn a choice between logits that are closer than this.
CLOSE_CALL = 1e-4


def export(
    path: str | PathLike[str],
    onnx: str | PathLike[str],
    *,
    best: bool | None = None,
    latest: bool = False,
    checkpoint: int | None = None,
    trunk: Any = None,
    trunk_kwargs: dict[str, Any] | None = None,
) -> dict[str, list[str]]:
    """Writes the greedy policy to the file `onnx`. Returns a line for each of its inputs and outputs."""
    file = Path(onnx)
    chosen, workdir = open_selection(path, Wanted.of(best, latest, checkpoint), trunk, trunk_kwargs)
    if file.is_dir() or not file.parent.is_dir():
        raise JobError(f"cannot write {file}: it should be a file in a folder that exists")
    runtime = import_extra("onnxruntime", "export", "onnx")
    import_extra("onnxscript", "export", "onnx")
    from rl_cluster.agent.graph import PolicyGraph

    trained = policy_of(chosen.checkpoint, workdir).network
    graph = PolicyGraph(policy_of(chosen.checkpoint, workdir, use_torch=True).network).eval()
    if len(set(graph.input_names + graph.output_names)) < len(graph.input_names + graph.output_names):
        raise JobError(f"two parts of a space would share a name: {graph.input_names + graph.output_names}")
    rng = np.random.default_rng(0)
    content = _converted(graph, _inputs(graph, trained, 3, rng))
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for count in CHECKED_BATCHES:
        inputs = _inputs(graph, trained, count, rng)
        _compare(graph, trained, inputs, dict(zip(graph.output_names, session.run(None, inputs), strict=True)))
    try:
        write_atomically(file, content)
    except OSError as error:
        raise JobError(f"cannot write {file}: {error.strerror}") from None
    ports = {"inputs": session.get_inputs(), "outputs": session.get_outputs()}
    return {side: [f"{port.name} {port.type} {port.shape}" for port in listed] for side, listed in ports.items()}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on its own internals, and on packages that we do not use."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _converted(graph: "PolicyGraph", example: dict[str, np.ndarray]) -> bytes:
    import torch

    batch = torch.export.Dim("batch")
    try:
        with _quietly(), torch.no_grad():
            program: Any = torch.onnx.export(
                graph,
                tuple(torch.from_numpy(example[name]) for name in graph.input_names),
                input_names=graph.input_names,
                output_names=graph.output_names,
                dynamic_shapes=(tuple({0: batch} for _ in example),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise RunFailed(f"torch cannot express this network in ONNX: {error.__cause__ or error}") from error
    model = program.model_proto
    # The exporter's notes hold tracebacks with this machine's paths.
    for part in (model.graph, *model.graph.node):
        part.ClearField("metadata_props")
    for name, space in (("observation_space", graph.observations.space), ("action_space", graph.actions.space)):
        model.metadata_props.add(key=name, value=json.dumps(describe(space)))
    return model.SerializeToString()


def _sample(network: Network, leaf: Leaf, count: int, rng: np.random.Generator) -> np.ndarray:
    """Numbers come from about where training saw them: the bounds of a Box say little."""
    space, normaliser = copy.deepcopy(leaf.space), network.normaliser
    if not isinstance(space, spaces.Box):
        space.seed(int(rng.integers(2**31)))
        return np.array([space.sample() for _ in range(count)], space.dtype)
    place: Any = {seen.name: place for seen, place in network.observations.columns}.get(leaf.name)
    name, place = (leaf.name, ...) if place is None else (VECTOR, place)
    values = normaliser.shift[name][place] + rng.standard_normal((count, leaf.size)) / normaliser.scale[name][place]
    return values.reshape(count, *leaf.shape).clip(space.low, space.high).astype(space.dtype)


def _inputs(graph: "PolicyGraph", network: Network, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    inputs = {graph.port(leaf): _sample(network, leaf, count, rng) for leaf in network.observations.leaves}
    for name, (shape, dtype) in graph.masks.items():
        inputs[name] = (rng.random((count, *shape)) < 0.7).astype(dtype)
    if graph.tower.state_size:
        inputs["state"] = rng.uniform(-1, 1, (count, graph.tower.state_size)).astype(np.float32)
    return inputs


def _compare(graph: "PolicyGraph", network: Network, inputs: dict[str, Any], got: dict[str, np.ndarray]) -> None:
    codec, actions = network.observations, network.actions
    features = codec.encode({leaf.name: inputs[graph.port(leaf)] for leaf in codec.leaves})
    if graph.masks:
        flags = np.hstack([inputs[name].reshape(len(inputs[name]), -1) for name in graph.masks])
        features[MASK] = actions.legal(flags, acting=False)
    outputs = network.forward(features, Memory(inputs["state"]) if "state" in inputs else None, critic=False)
    ranked = np.sort(outputs.policy.logits)
    clear = (np.diff(ranked[..., -2:]) > CLOSE_CALL).all((1, 2))
    wanted = actions.decode(outputs.policy.mode())
    # Each output, what it should be, the rows to compare, and the absolute and relative slack.
    checks: list[Any] = [("next_state", outputs.state, ..., TOLERANCE, TOLERANCE)] if "state" in inputs else []
    for leaf in actions.leaves:
        name = graph.port(leaf, "action")
        if span := actions.ranges.get(leaf.path):
            slack = TOLERANCE * np.maximum(span.scale, 1).reshape(leaf.shape) + span.whole
            checks.append((name, wanted[leaf.path], ..., slack, max(TOLERANCE, _rounding(leaf))))
        else:
            checks.append((name, wanted[leaf.path], clear, 0, 0))
    for name, expected, rows, slack, relative in checks:
        gaps = np.abs(got[name].astype(float) - expected)[rows]
        if not (gaps <= slack + relative * np.abs(expected[rows].astype(float))).all():
            raise RunFailed(f"ONNX Runtime's {name} is {gaps.max():.3g} from the trained policy's; nothing was written")


def _rounding(leaf: Leaf) -> float:
    return float(np.finfo(leaf.space.dtype).eps) if leaf.space.dtype.kind == "f" else 0
