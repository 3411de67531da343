"""Which team trains a plan."""

from typing import Any

from rl_cluster.training.plan import Plan
from rl_cluster.training.team import LocalTeam, Team


def team_for(plan: Plan, spares: dict[str, list[Any]] | None = None) -> Team:
    """Ray must be running, unless the job has `workers: 0`; then it is not even imported."""
    if not plan.job.workers:
        return LocalTeam(plan)
    if plan.job.preset.by_rllib:
        from rl_cluster.cluster.rllib import RllibTeam

        return RllibTeam(plan)
    from rl_cluster.cluster.team import RayTeam

    return RayTeam(plan, spares)
