"""Whether the cluster has room for a job's workers, and whether it may get more."""

import json
from pathlib import Path
from typing import Any

import ray

from rl_cluster.job import Job


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def shortage(job: Job, nodes: list[dict[str, float]] | None = None) -> str | None:
    """Why the job's minimum of workers would not fit, even with nothing else running. `nodes`: their resources."""
    workers, nodes = job.worker_range[0], nodes or [node["Resources"] for node in live_nodes()]
    needs = {kind: each for kind, each in (("CPU", job.cpus_per_worker), ("GPU", job.gpus_per_worker)) if each}
    for kind, each in needs.items():
        available = sum(node.get(kind, 0) for node in nodes)
        if workers * each > available + 1e-9:
            return (
                f"{workers} workers × {each:g} = {workers * each:g} {kind}s are needed, and there are {available:g}; "
                f"lower workers or {kind.lower()}s_per_worker"
            )
    room = sum(min(int(node.get(kind, 0) / each + 1e-9) for kind, each in needs.items()) for node in nodes)
    if room < workers:
        size = " and ".join(f"{each:g} {kind}s" for kind, each in needs.items())
        return f"a worker needs {size} on one node, so the nodes hold {room} workers, not {workers}"
    return None


def may_grow() -> bool:
    """Whether nodes may still join. Only Ray's launchers add any, and from a list of machines only until all have."""
    nodes = live_nodes()
    if not any("ray.io/node-group" in node["Labels"] for node in nodes):
        return False
    launched_from = Path.home() / "ray_bootstrap_config.yaml"  # `ray up` writes it as JSON.
    config = json.loads(launched_from.read_bytes()) if launched_from.exists() else {}
    machines = config.get("provider", {}).get("worker_ips")
    return machines is None or len(nodes) <= len(machines)
