"""From a run folder to a policy. Nothing here needs Ray or the environment."""

import dataclasses
import warnings
from os import PathLike
from pathlib import Path
from typing import Any

from rl_cluster.envs.loading import working_in
from rl_cluster.job_file import read_settings, refuse_lost_objects
from rl_cluster.networks.architecture import Architecture
from rl_cluster.networks.distribution import Exploration
from rl_cluster.networks.network import Network
from rl_cluster.policy.policy import Policy
from rl_cluster.runs.checkpoints import Checkpoint
from rl_cluster.runs.run_folder import JOB
from rl_cluster.runs.selection import Selection, Wanted, select_checkpoint


def with_trunk(architecture: Architecture, trunk: Any, trunk_kwargs: dict[str, Any] | None) -> Architecture:
    """A checkpoint names the user's trunk; it cannot hold one that was a Python object."""
    architecture = dataclasses.replace(
        architecture,
        trunk=trunk or architecture.trunk,
        trunk_kwargs=trunk_kwargs or architecture.trunk_kwargs,
    )
    refuse_lost_objects({"trunk": architecture.trunk, "trunk_kwargs": architecture.trunk_kwargs})
    return architecture


def policy_of(
    checkpoint: Checkpoint, workdir: str, seed: int | None = None, use_torch: bool = False, greedy: bool = True
) -> Policy:
    with working_in(workdir):
        network = Network(checkpoint.architecture, workdir, use_torch=use_torch)
    snapshot = checkpoint.snapshot
    stored = snapshot.record.get("exploration")
    return Policy(network, snapshot.weights, snapshot.statistics, stored and Exploration(*stored), seed, greedy)


def load_policy(
    path: str | PathLike[str],
    *,
    best: bool | None = None,
    latest: bool = False,
    checkpoint: int | None = None,
    seed: int | None = None,
    trunk: Any = None,
    trunk_kwargs: dict[str, Any] | None = None,
) -> Policy:
    """A run's best policy, acting in the way that scored best. `seed` fixes sampled actions."""
    chosen, workdir = open_selection(path, Wanted.of(best, latest, checkpoint), trunk, trunk_kwargs)
    return policy_of(chosen.checkpoint, workdir, seed, greedy=chosen.greedy)


def open_selection(
    path: str | PathLike[str], wanted: Wanted, trunk: Any, trunk_kwargs: dict[str, Any] | None
) -> tuple[Selection, str]:
    """The checkpoint that is wanted, and the folder in which to look for its trunk."""
    chosen = select_checkpoint(Path(path), wanted)
    for notice in chosen.notices:
        warnings.warn(notice, stacklevel=3)
    architecture = with_trunk(chosen.checkpoint.architecture, trunk, trunk_kwargs)
    # A trunk that the caller names is relative to the caller's folder.
    stored = isinstance(architecture.trunk, str) and trunk is None
    workdir = read_settings(Path(path, JOB))["workdir"] if stored else "."
    return chosen._replace(checkpoint=chosen.checkpoint._replace(architecture=architecture)), workdir
