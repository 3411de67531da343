"""Which team trains a plan, and which evaluator scores it."""

import os
from typing import Any

from rl_cluster.evaluation.evaluator import Evaluator
from rl_cluster.evaluation.process import AnyEvaluator, EvaluatorProcess
from rl_cluster.training.local_team import LocalTeam
from rl_cluster.training.plan import Plan
from rl_cluster.training.team import Team


def team_for(plan: Plan, spares: dict[str, list[Any]] | None = None) -> Team:
    """Ray must be running, unless the job has `workers: 0`; then it is not even imported."""
    if not plan.job.workers:
        return LocalTeam(plan)
    if plan.job.method.external:
        from rl_cluster.cluster.rllib_team import RllibTeam

        return RllibTeam(plan)
    from rl_cluster.cluster.ray_team import RayTeam

    return RayTeam(plan, spares)


def evaluator_for(plan: Plan, process: EvaluatorProcess) -> AnyEvaluator:
    if not plan.job.workers:
        return Evaluator(plan)
    import ray

    # A simulator that calls Ray itself then joins this cluster, instead of starting one of its own.
    context = ray.get_runtime_context()
    return process.assign(plan, os.environ | {"RAY_ADDRESS": context.gcs_address, "RAY_NAMESPACE": context.namespace})
