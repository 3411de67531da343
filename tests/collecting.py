"""A rollout loop by itself, with an untrained network."""

import contextlib

import numpy as np

from rl_cluster.envs.env_batch import Watch
from rl_cluster.envs.task import open_batch
from rl_cluster.job_loading import make_job
from rl_cluster.networks.network import Network
from rl_cluster.rollout import Collector
from rl_cluster.runs.preparation import prepare


@contextlib.contextmanager
def collecting(size=2, seed=0, **settings):
    plan, snapshot, _ = prepare(make_job(settings | {"workers": 0}))
    network = Network(plan.architecture)
    network.load(snapshot.weights)
    with contextlib.closing(open_batch(plan.job, plan.task, network.observations, size, 0, Watch())) as batch:
        yield Collector(batch, network, np.random.default_rng(seed))
