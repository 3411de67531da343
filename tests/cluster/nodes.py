"""A Ray cluster of several nodes in this process, and a run that a test steps by hand."""

import contextlib
import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import ray
from ray._private import node, ray_constants
from ray.cluster_utils import Cluster

from rl_cluster.cluster.ray_team import RayTeam
from rl_cluster.cluster.roles import evaluator_for
from rl_cluster.cluster.startup import EMBEDDED_VARIABLES, QUIET
from rl_cluster.evaluation.process import EvaluatorProcess
from rl_cluster.job_loading import make_job
from rl_cluster.runs.driver import Driver
from rl_cluster.runs.preparation import prepare


@contextlib.contextmanager
def cluster_of(*cpus):
    """On loopback, and without the API server, which would call cloud metadata addresses."""
    with (
        tempfile.TemporaryDirectory(prefix="rl", dir="/tmp") as scratch,
        patch.dict(os.environ, EMBEDDED_VARIABLES | {"RAY_TMPDIR": scratch}),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(node.Node, "start_api_server"),
        patch.object(node.Node, "start_monitor"),
        patch.object(node.Node, "start_log_monitor"),
    ):
        checks = {"health_check_period_ms": 500, "health_check_timeout_ms": 3000, "enable_worker_prestart": False}
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=cpus[0], dashboard_agent_listen_port=0, _system_config=checks)
            for count in cpus[1:]:
                cluster.add_node(num_cpus=count)
            ray.init(address=cluster.address, **QUIET)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


class LiveRun(Driver):
    def __init__(self, folder, env_kwargs=None, **settings):
        defaults = {"env": "faulty.py:Faulty", "workdir": str(Path(__file__).parent), "workers": 2}
        defaults |= {"envs_per_worker": 2, "stop": {"steps": 10**9}, "env_kwargs": env_kwargs}
        defaults["evaluation"] = {"seconds": 0}  # A fault that comes once must reach a worker.
        prepared = prepare(make_job(defaults | settings))
        folder.mkdir(exist_ok=True)
        self.evaluator = EvaluatorProcess()
        super().__init__(folder, prepared, RayTeam(prepared.plan), evaluator_for(prepared.plan, self.evaluator))
        self.notices = []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        with self.evaluator:
            self.finish()
        counts = self.summary
        assert counts["gradients_pushed"] == counts["gradients_applied"] + counts["gradients_dropped"]

    def until(self, condition, timeout=150):
        deadline = time.monotonic() + timeout
        while True:
            if status := self.step():
                self.notices += status.notices
                if condition(status):
                    return status
            assert time.monotonic() < deadline, (status, self.notices)

    def until_training(self, workers):
        """Until exactly so many workers are there, and each has pushed again."""
        before = self.until(lambda status: status.workers == workers).pushes
        return self.until(
            lambda status: (
                status.workers == workers
                and all(pushes not in (0, before.get(worker)) for worker, pushes in status.pushes.items())
            )
        )

    def pid(self, actor):
        return ray._private.state.actors(actor._actor_id.hex())["Pid"]
