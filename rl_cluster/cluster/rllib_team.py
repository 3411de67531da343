"""RLlib as a team.

One actor holds RLlib's algorithm, with its learner and its env runners. After each iteration it pushes its weights,
in our layout, to an ordinary server. So the books, the checkpoints and the saved policy are those of any other run.
"""

import contextlib
import math
from collections.abc import Iterator
from functools import partial, reduce
from itertools import count
from time import perf_counter
from typing import Any, cast

import gymnasium
import numpy as np
import ray
from gymnasium import spaces

from rl_cluster.cluster.actors import pack, unpacked
from rl_cluster.cluster.capacity import shortage
from rl_cluster.envs.env_batch import info_numbers
from rl_cluster.envs.observations import VECTOR
from rl_cluster.envs.task import make_copy
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.maths.moments import Moments, Statistics, merged
from rl_cluster.methods.base import Contribution, State
from rl_cluster.methods.rllib import RllibMethod
from rl_cluster.networks.network import Network
from rl_cluster.rollout import Episode, check_return
from rl_cluster.runs.signals import accept_sigterm
from rl_cluster.training.messages import Push, Reply, Snapshot, Status, Steering, WorkerStats
from rl_cluster.training.packed_plan import PackedPlan
from rl_cluster.training.plan import CLOSE_SECONDS, Plan
from rl_cluster.training.screening import Screen
from rl_cluster.training.server import ParameterServer
from rl_cluster.training.team import POLL_SECONDS, ServerLost

# APPO and IMPALA report this often. Each report drains their queue of rollouts, so more would slow them.
ITERATION_SECONDS = 2.0
FIRST_SAMPLE_STEPS = 256  # Of each env runner, for the normaliser to start from.
MODULE = "default_policy"
SETTINGS = {
    "gamma": "gamma",
    "learning_rate": "lr",
    "entropy_weight": "entropy_coeff",
    "value_weight": "vf_loss_coeff",
    "gae_lambda": "lambda_",
    "epochs": "num_epochs",
    "minibatch_size": "minibatch_size",
    "clip": "clip_param",
}
# IMPALA's `vf_loss` is a sum, so its mean comes later and replaces it.
METRICS = {
    "policy_loss": "policy_loss",
    "mean_pi_loss": "policy_loss",
    "vf_loss": "value_loss",
    "mean_vf_loss": "value_loss",
    "entropy": "entropy",
}
# It counts the update that uses the experience too, so it is 1 where ours is 0.
LAG = "diff_num_grad_updates_vs_sampler_policy"
ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


def simple_spaces(network: Network) -> tuple[Any, Any]:
    """The spaces as our networks see them: one vector in; choices from 0, or numbers near ±1, out."""
    actions, observation = network.actions, spaces.Box(-np.inf, np.inf, (network.observations.width,))
    if actions.numbers:
        return observation, spaces.Box(-np.inf, np.inf, (actions.numbers,))
    counts = actions.exists.sum(1)
    return observation, spaces.MultiDiscrete(counts) if actions.groups > 1 else spaces.Discrete(counts[0])


class Ledger:
    """What the environments of one env runner share: the plan, the normaliser, and what they have seen."""

    def __init__(self, packed: PackedPlan, worker: int, generation: int) -> None:
        accept_sigterm()
        self._context = contextlib.ExitStack()  # For as long as the process lives.
        self.plan = plan = self._context.enter_context(unpacked(packed))
        self.network = Network(plan.architecture)
        self._screen = Screen(self.network.observations, normalises=True)
        self.rng, self.indices = plan.rng(generation, worker, 0), count(plan.env_index(worker))
        self._begin()

    def _begin(self) -> None:
        self.vectors: list[np.ndarray] = []
        self.rewards: list[float] = []
        self.episodes: list[Episode] = []
        self.seconds = 0.0

    def exchange(self, statistics: Statistics) -> WorkerStats:
        """Takes the latest statistics, and hands over all that was seen since the last call."""
        self.network.normaliser.load(statistics)
        own = {"rewards": Moments.of(np.array(self.rewards))}
        stats = WorkerStats(
            steps=len(self.rewards), episodes=self.episodes, statistics=own, seconds={"environment": self.seconds}
        )
        if self.plan.job.normalize_observations and self.vectors:
            seen = np.stack(self.vectors)
            self._screen.begin(statistics, stats)
            self._screen.observations({VECTOR: seen}, np.ones(seen.shape[:2], bool))
        self._begin()
        return stats


class SimpleEnv(gymnasium.Env):
    """The job's environment behind `simple_spaces`."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, plan = ledger, ledger.plan
        self.observation_space, self.action_space = simple_spaces(ledger.network)
        self._env = make_copy(plan.job, plan.task, next(ledger.indices))
        # RLlib's own seeds overlap between env runners.
        self._seed: int | None = int(ledger.rng.integers(2**31))
        self._parts = ledger.network.observations.buffers(1)

    def _see(self, observation: Any) -> np.ndarray:
        network = self.ledger.network
        network.observations.write(self._parts, 0, observation)
        self._features = network.observations.encode(self._parts)
        return network.normaliser.vector(self._features)[0]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        observation, _ = self._env.reset(seed=self._seed)
        self._seed, self._total, self._length = None, 0.0, 0
        return self._see(observation), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        ledger, started = self.ledger, perf_counter()
        action = ledger.network.actions.each(np.reshape(action, (1, -1)))[0]
        observation, reward, terminated, truncated, info = self._env.step(action)
        ledger.seconds += perf_counter() - started
        reward = float(np.asarray(reward).item())
        self._total, self._length = self._total + reward, self._length + 1
        check_return(self._total)
        ledger.vectors.append(self._features[VECTOR])
        ledger.rewards.append(reward)
        if terminated or truncated:
            ledger.episodes.append(Episode(self._total, self._length, info_numbers(info)))
        return self._see(observation), reward, bool(terminated), bool(truncated), {}

    def close(self) -> None:
        self._env.close()


_ledgers: list[Ledger] = []  # An env runner is a process, and has one.


def _make_env(packed: PackedPlan, generation: int, context: Any) -> SimpleEnv:
    if not _ledgers:
        _ledgers.append(Ledger(packed, context.worker_index - 1, generation))
    return SimpleEnv(_ledgers[0])


def _exchange(statistics: Statistics, steps: int, runner: Any) -> WorkerStats:
    if steps:
        runner.sample(num_timesteps=steps)
    return _ledgers[0].exchange(statistics)


def places(network: Network) -> dict[str, np.ndarray]:
    """For each parameter of RLlib's default module, where its numbers lie in our flat weights."""
    everywhere, actions = np.arange(network.size), network.actions
    actor = network.towers[0].shape.views(everywhere[network.actor])
    if network.architecture.shared:
        critic, layers = actor, {"encoder.encoder": actor[:-1]}
    else:
        critic = network.towers[1].shape.views(everywhere[network.critic])
        layers = {"encoder.actor_encoder": actor[:-1], "encoder.critic_encoder": critic[:-1]}
    # RLlib does not pad its choices to one width.
    outputs = np.arange(actions.numbers) if actions.numbers else np.flatnonzero(actions.exists)
    layers |= {"pi": [[part[..., outputs] for part in actor[-1]]], "vf": [[part[..., -1:] for part in critic[-1]]]}
    found = {"pi.log_std": everywhere[network.log_stds]}
    for name, stack in layers.items():
        for depth, (matrix, bias) in enumerate(stack):
            found |= {f"{name}.net.mlp.{2 * depth}.weight": matrix.T, f"{name}.net.mlp.{2 * depth}.bias": bias}
    return found


def rollout_steps(plan: Plan) -> int:
    return plan.regime.rollout_steps or 0


def sample_seconds(plan: Plan) -> float:
    """An env runner that takes longer over one rollout has hung."""
    return plan.step_timeout + rollout_steps(plan) * plan.envs_per_worker * (10 * plan.task.step_seconds + 0.01)


def configuration(plan: Plan, network: Network, generation: int) -> Any:
    """RLlib's defaults, but for what the job says."""
    from ray.rllib import algorithms
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    class Runner(SingleAgentEnvRunner):
        def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
            """RLlib's own would exit on an error, and so lose its traceback."""
            return func(self, *args, **kwargs)

    job, method, architecture = plan.job, cast(RllibMethod, plan.job.method), plan.architecture
    workers, (observation_space, action_space) = job.worker_range[0], simple_spaces(network)
    training = {theirs: getattr(method, ours) for ours, theirs in SETTINGS.items() if ours in method.job_keys()}
    batch = rollout_steps(plan) * plan.envs_per_worker * (1 if method.asynchronous else workers)
    if "minibatch_size" in training:
        # By default the critic learns nothing from an error above √10, whatever the rewards' scale.
        training |= {"minibatch_size": min(training["minibatch_size"], batch), "vf_clip_param": math.inf}
    model = {
        "fcnet_hiddens": architecture.hidden,
        "fcnet_activation": architecture.activation,
        "vf_share_layers": architecture.shared,
        "free_log_std": bool(network.actions.numbers),
    }
    return (
        getattr(algorithms, f"{method.their_name}Config")()
        .environment(
            observation_space=observation_space,
            action_space=action_space,
            normalize_actions=False,
            disable_env_checking=True,
        )
        .env_runners(
            env_runner_cls=Runner,
            num_env_runners=workers,
            num_envs_per_env_runner=plan.envs_per_worker,
            num_cpus_per_env_runner=job.cpus_per_worker,
            rollout_fragment_length=rollout_steps(plan),
            sample_timeout_s=sample_seconds(plan),
        )
        # The learner stays in this process, which claims no core, as our server claims none.
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=batch, grad_clip=method.max_grad_norm or None, **training)
        .rl_module(model_config=model)
        # RLlib would restart a broken simulator for ever.
        .fault_tolerance(restart_failed_env_runners=False)
        .reporting(min_time_s_per_iteration=ITERATION_SECONDS if method.asynchronous else None)
        .debugging(seed=int(plan.rng(generation).integers(2**30)))
    )


class Trainer:
    """RLlib's algorithm, in the place of a worker."""

    def __init__(self) -> None:
        self._context = contextlib.ExitStack()
        self._sequence = count(1)

    def start(self, packed: PackedPlan, snapshot: Snapshot) -> None:
        import torch  # noqa: F401  Before the plan opens, so that torch's threads are limited too.
        from ray.tune import register_env

        self.plan = plan = self._context.enter_context(unpacked(packed))
        network, generation = Network(plan.architecture), snapshot.record["generation"]
        self.places, config = places(network), configuration(plan, network, generation)
        # The registry is shared by all the runs on a cluster.
        name = f"rl_cluster-{ray.get_runtime_context().get_actor_id()}"
        register_env(name, partial(_make_env, packed, generation))
        # Left alone, it makes a folder under ~/ray_results.
        quiet = type(config.algo_class.__name__, (config.algo_class,), {"_setup_logdir": lambda self: None})
        self.algorithm = algorithm = quiet(config.environment(name))
        self._context.callback(algorithm.stop)
        self.learner = algorithm.learner_group._learner
        self._load(snapshot.weights, snapshot.rule)
        algorithm.env_runner_group.sync_weights(
            from_worker_or_learner_group=algorithm.learner_group, inference_only=True, timeout_seconds=None
        )
        self._normalises = plan.job.normalize_observations and network.observations.numbers

    def _parameters(self) -> Iterator[tuple[Any, np.ndarray, bool]]:
        """Each parameter, its place, and whether it learns: APPO keeps old copies as its target network."""
        for name, parameter in self.learner.module[MODULE].named_parameters():
            yield parameter, self.places[name.removeprefix("_old_")], not name.startswith("_old_")

    def _load(self, weights: np.ndarray, state: State) -> None:
        import torch

        adam = self.learner.get_optimizer().state
        for parameter, place, learns in self._parameters():
            parameter.data.copy_(torch.from_numpy(weights[place]))
            if learns and state:
                adam[parameter] = {name: torch.tensor(state[name][place]) for name in ADAM_MOMENTS}
                adam[parameter]["step"] = torch.tensor(float(state["step"][0]))

    def _saved(self, earlier: np.ndarray) -> tuple[np.ndarray, State]:
        adam, weights = self.learner.get_optimizer().state, earlier.copy()
        state = {name: np.zeros_like(weights) for name in ADAM_MOMENTS} | {"step": np.zeros(1)}
        for parameter, place, learns in self._parameters():
            if learns:
                weights[place] = parameter.detach().numpy()
                for name, value in dict(adam.get(parameter, {})).items():
                    state[name][0 if name == "step" else place] = value.numpy()
        return weights, state

    def _exchange(self, statistics: Statistics, steps: int = 0) -> list[WorkerStats]:
        parts = self.algorithm.env_runner_group.foreach_env_runner(
            partial(_exchange, statistics, steps), local_env_runner=False, timeout_seconds=sample_seconds(self.plan)
        )
        if len(parts) < self.plan.job.worker_range[0]:
            raise RunFailed("an env runner died, or hung for longer than step_timeout allows")
        return parts

    def iterate(self, reply: Reply) -> Push:
        plan, started, statistics, parts = self.plan, perf_counter(), reply.context.statistics, []
        if self._normalises and VECTOR not in statistics:  # Weights learned on raw inputs would not fit the normaliser.
            parts = self._exchange(statistics, min(FIRST_SAMPLE_STEPS, rollout_steps(plan) * plan.envs_per_worker))
            statistics = reduce(merged, (stats.statistics for stats in parts), statistics)
        parts += self._exchange(statistics)
        theirs = self.algorithm.train().get("learners", {}).get(MODULE, {})
        parts += self._exchange(statistics)
        environment = sum(stats.seconds["environment"] for stats in parts) / plan.job.worker_range[0]
        stats = WorkerStats(
            steps=sum(stats.steps for stats in parts),
            episodes=[episode for stats in parts for episode in stats.episodes],
            statistics=reduce(merged, (stats.statistics for stats in parts)),
            seconds={"environment": environment, "gradient": perf_counter() - started - environment},
            incidents=[incident for stats in parts for incident in stats.incidents],
        )
        metrics = {
            ours: float(theirs[name]) for name, ours in METRICS.items() if math.isfinite(theirs.get(name, math.nan))
        }
        metrics["staleness_mean"] = max(float(theirs.get(LAG, 0)) - 1, 0)
        contribution = Contribution(self._saved(reply.weights), reply.context.version, metrics=metrics)
        return Push(0, 0, next(self._sequence), reply.generation, contribution, stats)

    def close(self) -> None:
        self._context.close()


class RllibTeam:
    def __init__(self, plan: Plan) -> None:
        if lack := shortage(plan.job):  # RLlib would wait for all its env runners, without a word or a deadline.
            raise JobError(lack)
        self.plan = plan
        self.incidents: list[dict[str, Any]] = []
        self.trainer: Any = None
        self._packed = pack(plan)

    def start(self, snapshot: Snapshot) -> None:
        self.close()
        self.server = ParameterServer(self.plan, snapshot)
        self.trainer = ray.remote(num_cpus=0)(Trainer).remote()
        self._call = self.trainer.start.remote(self._packed, snapshot)

    def advance(self, seconds: float = POLL_SECONDS) -> Status:
        if not self.server.stop_reason and ray.wait([self._call], timeout=seconds)[0]:
            try:
                push = ray.get(self._call)
            except ray.exceptions.RayTaskError as error:
                raise RunFailed(f"RLlib failed:\n{error}") from None
            except ray.exceptions.RayError as error:
                raise ServerLost(type(error).__name__) from None
            reply = self.server.push(push)[0] if push else self.server.join(0, 0)
            if not reply.stop:
                self._call = self.trainer.iterate.remote(reply)
        return self._status()

    def _status(self) -> Status:
        """The server sees one worker, which stands for all the env runners."""
        status, runners = self.server.poll(), self.plan.job.worker_range[0]
        status.workers *= runners
        for report in status.reports:
            report["workers"] *= runners
            report["staleness_max"] = None  # RLlib gives only a mean.
        return status

    def reject_target(self) -> None:
        self.server.reject_target()

    def steer(self, steering: Steering) -> None:
        self.server.steer(steering)

    def snapshot(self, rows_from: dict[str, int] | None = None) -> Snapshot:
        return self.server.snapshot(rows_from)

    def interrupt(self) -> None:
        """`advance` never takes long here."""

    def halt(self, reason: str) -> Status:
        if self.trainer is None:
            raise ServerLost("it never started")
        self.server.halt(reason)
        return self._status()

    def close(self) -> None:
        """The env runners end with the actor that owns them."""
        if self.trainer:
            ray.wait([self.trainer.close.remote()], timeout=CLOSE_SECONDS)
            ray.kill(self.trainer)
            self.trainer = None
