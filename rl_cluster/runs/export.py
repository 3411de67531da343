"""A run's policy as one ONNX file, written only if ONNX Runtime agrees with the trained policy."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_cluster.envs.spaces import describe
from rl_cluster.errors import JobError, RunFailed, import_extra
from rl_cluster.runs.deferred_evaluation import evaluate_if_due
from rl_cluster.runs.files import write_atomically
from rl_cluster.runs.saved_policy import open_selection, policy_of
from rl_cluster.runs.selection import Wanted

if TYPE_CHECKING:
    from rl_cluster.policy.onnx_graph import PolicyGraph


def export(
    path: str | PathLike[str],
    onnx: str | PathLike[str],
    *,
    best: bool | None = None,
    latest: bool = False,
    checkpoint: int | None = None,
    greedy: bool | None = None,
    trunk: Any = None,
    trunk_kwargs: dict[str, Any] | None = None,
) -> dict[str, list[str]]:
    """Writes the best policy to the file `onnx`, acting in the way that scored best unless `greedy` says otherwise.

    Returns a line for each of its inputs and outputs.
    """
    file = Path(onnx)
    wanted = Wanted.of(best, latest, checkpoint)
    trunks = {"network.trunk": trunk, "network.trunk_kwargs": trunk_kwargs}
    if wanted.is_best:
        for problem in evaluate_if_due(Path(path).absolute(), {key: part for key, part in trunks.items() if part}):
            warnings.warn(problem, stacklevel=2)
    chosen, workdir = open_selection(path, wanted, trunk, trunk_kwargs)
    if file.is_dir() or not file.parent.is_dir():
        raise JobError(f"cannot write {file}: it should be a file in a folder that exists")
    runtime = import_extra("onnxruntime", "export", "onnx")
    import_extra("onnxscript", "export", "onnx")
    from rl_cluster.policy.onnx_check import check_session, random_inputs
    from rl_cluster.policy.onnx_graph import PolicyGraph

    greedy = chosen.greedy if greedy is None else greedy
    trained = policy_of(chosen.checkpoint, workdir, greedy=greedy)
    graph = PolicyGraph(policy_of(chosen.checkpoint, workdir, use_torch=True, greedy=greedy)).eval()
    if len(set(graph.input_names + graph.output_names)) < len(graph.input_names + graph.output_names):
        raise JobError(f"two parts of a space would share a name: {graph.input_names + graph.output_names}")
    model = _converted(graph, random_inputs(graph, trained.network, 3, np.random.default_rng(0)))
    model.metadata_props.add(key="actions", value="greedy" if greedy else "sampled")
    noise = _draw_noise_inside(model, graph)
    content = model.SerializeToString()
    model.graph.output.extend(noise)
    session = runtime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    check_session(session, graph, trained)
    try:
        write_atomically(file, content)
    except OSError as error:
        raise JobError(f"cannot write {file}: {error.strerror}") from None
    ports = {"inputs": session.get_inputs(), "outputs": session.get_outputs()[: len(graph.output_names)]}
    return {side: [f"{port.name} {port.type} {port.shape}" for port in listed] for side, listed in ports.items()}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silences torch's exporter, which warns about its own internals and about packages that we do not use."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _converted(graph: "PolicyGraph", example: dict[str, np.ndarray]) -> Any:
    import torch

    rows = len(example[graph.input_names[0]])
    example = example | {name: np.full((rows, width), 0.5, np.float32) for name, width in graph.noise.items()}
    names = [*graph.input_names, *graph.noise]
    batch = torch.export.Dim("batch")
    try:
        with _quietly(), torch.no_grad():
            program: Any = torch.onnx.export(
                graph,
                tuple(torch.from_numpy(example[name]) for name in names),
                input_names=names,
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
    return model


def _draw_noise_inside(model: Any, graph: "PolicyGraph") -> list[Any]:
    """Puts random nodes, with a row for each observation, in place of the noise inputs. Returns those inputs."""
    from onnx.helper import make_node

    ports = [model.graph.input.pop() for _ in graph.noise]
    nodes = []
    for name, width in graph.noise.items():
        nodes += [
            make_node("Shape", graph.input_names[:1], [f"{name}.rows"], end=1),
            make_node("Constant", [], [f"{name}.width"], value_ints=[width]),
            make_node("Concat", [f"{name}.rows", f"{name}.width"], [f"{name}.shape"], axis=0),
            make_node("ConstantOfShape", [f"{name}.shape"], [f"{name}.zeros"]),
            make_node(f"{name}Like", [f"{name}.zeros"], [name]),
        ]
    for index, node in enumerate(nodes):
        model.graph.node.insert(index, node)
    return ports
