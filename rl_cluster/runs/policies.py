"""From a run folder to a policy. Nothing here needs Ray or the environment."""

import dataclasses
import warnings
from os import PathLike
from pathlib import Path
from typing import Any

from rl_cluster.agent.architecture import Architecture
from rl_cluster.agent.distribution import Exploration
from rl_cluster.agent.network import Network
from rl_cluster.agent.policy import Policy
from rl_cluster.envs.loading import working_in
from rl_cluster.job_file import read_settings, refuse_lost_objects
from rl_cluster.runs.checkpoints import Checkpoint, load_checkpoint
from rl_cluster.runs.folder import JOB


def with_trunk(architecture: Architecture, trunk: Any, trunk_kwargs: dict[str, Any] | None) -> Architecture:
    """A checkpoint names the user's trunk; it cannot hold one that was a Python object."""
    architecture = dataclasses.replace(
        architecture,
        trunk=trunk or architecture.trunk,
        trunk_kwargs=trunk_kwargs or architecture.trunk_kwargs,
    )
    refuse_lost_objects({"trunk": architecture.trunk, "trunk_kwargs": architecture.trunk_kwargs})
    return architecture


def policy_of(checkpoint: Checkpoint, workdir: str, seed: int | None = None, use_torch: bool = False) -> Policy:
    with working_in(workdir):
        network = Network(checkpoint.architecture, workdir, use_torch=use_torch)
    snapshot = checkpoint.snapshot
    exploration = snapshot.record.get("exploration")
    return Policy(network, snapshot.weights, snapshot.statistics, exploration and Exploration(*exploration), seed)


def load_policy(
    path: str | PathLike[str],
    *,
    best: bool = False,
    seed: int | None = None,
    trunk: Any = None,
    trunk_kwargs: dict[str, Any] | None = None,
) -> Policy:
    """The latest policy of a run, or its best. `seed` fixes sampled actions."""
    return policy_of(*open_checkpoint(path, best, trunk, trunk_kwargs), seed)


def open_checkpoint(
    path: str | PathLike[str], best: bool, trunk: Any, trunk_kwargs: dict[str, Any] | None
) -> tuple[Checkpoint, str]:
    """The checkpoint, and the folder in which to look for its trunk."""
    checkpoint = load_checkpoint(Path(path), "best" if best else "latest")
    for problem in checkpoint.skipped:
        warnings.warn(f"{problem}; using {checkpoint.path.name}", stacklevel=3)
    architecture = with_trunk(checkpoint.architecture, trunk, trunk_kwargs)
    # A trunk that the caller names is relative to the caller's folder.
    stored = isinstance(architecture.trunk, str) and trunk is None
    return checkpoint._replace(architecture=architecture), read_settings(Path(path, JOB))["workdir"] if stored else "."
