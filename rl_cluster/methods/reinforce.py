"""REINFORCE and the vanilla policy gradient: one step for each batch of whole episodes."""

import math
from typing import Any, ClassVar, Literal

import numpy as np

from rl_cluster.job import Constant, Job, Positive, Width
from rl_cluster.maths.returns import lambda_returns, mean_of_others
from rl_cluster.methods.base import Method, Objective, Workload
from rl_cluster.methods.full_batch import Epochs, FullBatchMethod
from rl_cluster.methods.policy_gradient import CriticTargets, PolicyUpdate
from rl_cluster.networks.network import Network, Outputs
from rl_cluster.rollout import Rollout

Baseline = Literal["none", "mean", "optimal", "time", "critic"]


class VPG(FullBatchMethod):
    rollout_steps: Constant[Literal["episode"]] = "episode"
    objective: Constant[Objective] = "start-value"
    gae_lambda: Constant[float] = 1.0
    episodes: Width = 16
    critic_targets: CriticTargets = "monte-carlo"
    normalize_advantages: bool = False
    learning_rate: Positive = 5e-3
    epochs: Epochs = 2

    def envs_per_worker(self, workers: int, cheap_steps: bool) -> int:
        return math.ceil(self.episodes / workers)

    def episodes_of(self, worker: int, workload: Workload) -> int:
        return max(1, len(range(worker, self.episodes, workload.workers)))

    def faults(self, job: Job) -> dict[str, Any]:
        reason = f"critic_targets: {job.algorithm_name} has no gae_lambda; choose monte-carlo or bellman"
        return super().faults(job) | {reason: self.critic_targets == "lambda"}


class ReinforceWithCritic(VPG):
    permanent_keys: ClassVar = (*VPG.permanent_keys, "baseline")

    credit: Literal["episode", "to-go"] = "to-go"
    baseline: Baseline = "critic"

    def credited(self, returns: np.ndarray) -> np.ndarray:
        return returns if self.credit == "to-go" else np.broadcast_to(returns[0], returns.shape)


class Reinforce(ReinforceWithCritic):
    """Its baseline comes from the other episodes of the batch, each of which is a column of the rollout."""

    has_critic: ClassVar = False

    baseline: Baseline = "time"
    critic_targets: Constant[CriticTargets] = "monte-carlo"
    critic_fit: Constant[Literal["adam"]] = "adam"
    critic_learning_rate: Constant[Literal["auto"]] = "auto"
    epochs: Constant[int] = 1
    minibatch_size: Constant[int] = 1

    @classmethod
    def variant(cls, given: dict[str, Any]) -> type[Method]:
        return ReinforceWithCritic if cls is Reinforce and given.get("baseline") == "critic" else cls

    def advantages(
        self, update: PolicyUpdate, rollout: Rollout, rewards: np.ndarray, outputs: Outputs
    ) -> tuple[np.ndarray, np.ndarray]:
        to_go = lambda_returns(rewards, np.zeros_like(rewards), rollout.terminated, rollout.truncated, self.gamma, 1.0)
        credit = self.credited(to_go)
        if self.baseline == "time":
            credit = credit - mean_of_others(credit, rollout.real)
        elif self.baseline == "optimal":
            credit = credit - mean_of_others(to_go[0], _squared_scores(update.network, rollout, outputs))
        elif self.baseline == "mean":
            credit = credit - mean_of_others(to_go[0], rollout.real[0])
        return credit, credit

    def faults(self, job: Job) -> dict[str, Any]:
        baseline = f"baseline: {self.baseline}"
        return super().faults(job) | {
            f"{baseline} comes from the other episodes, so episodes must be 2 or more": (
                self.baseline != "none" and self.episodes < 2
            ),
            f"{baseline} would be ignored: normalize_advantages cancels a constant": (
                self.normalize_advantages and self.baseline in ("mean", "optimal")
            ),
        }


def _squared_scores(network: Network, rollout: Rollout, outputs: Outputs) -> np.ndarray:
    """Each episode's ‖∇log p(τ)‖²."""
    actions, columns = rollout.actions.reshape(rollout.real.size, -1), np.arange(rollout.real.shape[1])
    episodes = ((rollout.real & (columns == column)).ravel().astype(np.float32) for column in columns)
    scores = (network.backward(outputs.policy.gradients(actions, steps)) for steps in episodes)
    return np.array([score @ score for score in scores])
