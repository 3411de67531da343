"""RLlib's PPO, APPO and IMPALA. RLlib acts and learns, in cluster/rllib_team.py, and pushes its weights to us."""

from typing import Any, ClassVar

import numpy as np

from rl_cluster.job import Fraction, Job, NonNegative, Positive, Steps, WorkerRange
from rl_cluster.methods.base import Context, Learner, Method, Metrics, Setup, State
from rl_cluster.methods.full_batch import Epochs
from rl_cluster.networks.network import Network


class RllibMethod(Method):
    their_name: ClassVar[str]
    external: ClassVar = True
    job_defaults: ClassVar = {"backend": "plain"}

    learning_rate: Positive = 5e-4
    entropy_weight: NonNegative = 0.01
    value_weight: NonNegative = 0.05
    max_grad_norm: NonNegative = 40.0

    def learner(self, setup: Setup, state: State) -> Learner[Any]:
        return WeightsKeeper(self, setup, state)

    def faults(self, job: Job) -> dict[str, Any]:
        unsupported = {
            "workers: 0": job.workers == 0,
            "a range of workers": isinstance(job.workers, WorkerRange),
            "gpus_per_worker": job.gpus_per_worker,
            "rollout_steps: episode": self.whole_episodes,
            "clip: 0": getattr(self, "clip", None) == 0,
            f"backend: {job.backend}": job.backend != "plain",
        }
        name = job.algorithm_name
        return super().faults(job) | {f"{name} cannot run with {what}": found for what, found in unsupported.items()}

    def network_faults(self, name: str, network: Network) -> dict[str, Any]:
        unsupported = {
            "images, an LSTM or a trunk": network.architecture.needs_torch,
            "a network without hidden layers": not network.architecture.hidden,
            "network.normalize_critic": network.architecture.normalize_critic,
            "action masks": network.architecture.mask_source,
            "actions that mix choices and numbers": network.actions.groups and network.actions.numbers,
        }
        return {f"{name} cannot run with {what}; ppo can": found for what, found in unsupported.items()}


class RllibPPO(RllibMethod):
    their_name: ClassVar = "PPO"
    usual_rollout_steps: ClassVar = 256

    learning_rate: Positive = 3e-4
    entropy_weight: NonNegative = 0.0
    value_weight: NonNegative = 0.01
    max_grad_norm: NonNegative = 0.0
    gae_lambda: Fraction = 0.95
    epochs: Epochs = 6
    minibatch_size: Steps = 128
    clip: NonNegative = 0.3


class RllibIMPALA(RllibMethod):
    their_name: ClassVar = "IMPALA"
    asynchronous: ClassVar = True
    usual_rollout_steps: ClassVar = 50


class RllibAPPO(RllibIMPALA):
    their_name: ClassVar = "APPO"

    clip: NonNegative = 0.4


class WeightsKeeper(Learner[RllibMethod]):
    def step(self, weights: np.ndarray, context: Context) -> tuple[np.ndarray, Metrics]:
        weights, optimizer_state = self.take()[-1].payload
        self.state |= optimizer_state
        return weights, {}
