"""What `algorithm: auto` chooses for a task. docs/auto.md gives the reason for each choice."""

import math
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from rl_cluster.envs.actions import ActionCodec
from rl_cluster.envs.task import Task
from rl_cluster.job import Job
from rl_cluster.methods.asynchronous_ppo import A3CPPO, USUAL_BATCH_STEPS, USUAL_WINDOW
from rl_cluster.methods.horizon import gamma_for
from rl_cluster.methods.table import auto_method, method_class
from rl_cluster.networks.architecture import Architecture, design

Settings = dict[str, Any]
SMALLEST_BATCH_STEPS = 256
FEWEST_UPDATES = 64  # A small budget gets smaller batches, so that it has room for about so many.
# By the cost of a step: the largest batch, and the epochs. Learning may take longer where steps do.
BATCHES = {"cheap": (USUAL_BATCH_STEPS, 6), "moderate": (512, 12), "expensive": (SMALLEST_BATCH_STEPS, 20)}
NOISE_SHARE, MOST_NOISE_STEPS = 0.5, 200_000  # Of the budget, for correlated noise.
LONG_EPISODE_STEPS = 1000
SMALL_IMAGE_NUMBERS, DENSE = 512, {"kind": "mlp"}  # Dense layers learn such a grid sooner than convolutions do.


class Choice(NamedTuple):
    settings: Settings  # The job's own keys replace these.
    reasons: list[str]


def choose(job: Job, task: Task, source: Architecture | None = None) -> Choice:
    """It depends on the clock only through `job.step_cost`. `source` is the network that the run starts from."""
    method, name = job.method, auto_method(job.settings())
    if not isinstance(method, A3CPPO):
        keys = sorted(method.model_fields_set - set(A3CPPO.job_keys()))
        return Choice({"algorithm": name}, [f"the job's {' and '.join(keys)}"])
    if (reason := _reason_for_sac(job, task, source)) and allows_sac(job):
        return Choice({"algorithm": "sac"}, [reason])
    architecture = design(job, task, source if job.init_from else None)
    if flattens := _has_small_images(job, architecture):
        architecture = design(job.model_copy(update={"network": job.network.model_copy(update=DENSE)}), task)
    actions, budget = ActionCodec(task.action_space), job.stop.steps or math.inf
    settings: Settings = {
        "algorithm": name,
        "schedule": "decay",
        "entropy_schedule": "decay",
        "gamma": gamma_for(task.time_limit or 0) if task.time_limit or method.continuing else "auto",
        "gae_lambda": 0.97 if (task.time_limit or 0) >= LONG_EPISODE_STEPS else 0.95,
        "entropy_weight": 0.01 if actions.groups else round(0.04 / math.sqrt(actions.numbers), 5),
        "correlated_noise_steps": round(min(MOST_NOISE_STEPS, NOISE_SHARE * budget)) * (not job.init_from),
        "bound_weight": 1.0 if actions.numbers else 0.0,
        "log_std_learning_rate": 0.05 if actions.numbers else "auto",
        "coverage_weight": 0.3 if actions.groups and not job.init_from else 0.0,
        "pair_episodes": True,
        "hold_when_flawless": True,
        "network": _network(job, architecture, actions) | (DENSE if flattens else {}),
    }
    settings |= _learning(job, architecture, budget)
    if method.whole_episodes or method.rollout_steps != "auto":  # The job has said what a batch is.
        settings.pop("batch_steps", None)
    return Choice(settings, _reasons(job, task, architecture, actions))


def _reason_for_sac(job: Job, task: Task, source: Architecture | None) -> str | None:
    if source:
        return "the network that it starts from" if source.soft else None
    is_bounded = np.isfinite(ActionCodec(task.action_space).limits).all()
    return "a task with goals" if task.has_goals and is_bounded else None


def allows_sac(job: Job) -> bool:
    """Whether `sac` has all the keys that the job gives, and accepts their values."""
    kind, given = method_class({"algorithm": "sac"}), job.method.model_dump(exclude_unset=True)
    try:
        return given.keys() <= set(kind.job_keys()) and not any(kind.model_validate(given).faults(job).values())
    except ValidationError:
        return False


def _has_small_images(job: Job, architecture: Architecture) -> bool:
    """Whether it has images, all of them small, and the job leaves it open how they are read."""
    sizes = [leaf.size for leaf, _ in architecture.observation_codec().images.values()]
    is_open = job.network.kind == job.network.image_layout == "auto" and not (job.network.trunk or job.init_from)
    return is_open and 0 < sum(sizes) <= SMALL_IMAGE_NUMBERS


def _learning(job: Job, architecture: Architecture, budget: float) -> Settings:
    largest, epochs = BATCHES[job.step_cost]
    batch = max(SMALLEST_BATCH_STEPS, 2 ** round(math.log2(min(largest, budget / FEWEST_UPDATES))))
    settings = {"batch_steps": batch, "window": USUAL_WINDOW * USUAL_BATCH_STEPS // batch, "epochs": epochs}
    if not architecture.needs_torch:
        optimizer = "adam" if "momentum" in job.method.model_fields_set else "muon"
        minibatch, learning_rate = (512, 3e-3) if batch > 512 else (256, 2e-3)
        steps = {"minibatch_size": minibatch, "learning_rate": learning_rate, "kl_target": 0.02}
        return settings | steps | {"optimizer": optimizer}
    # Every update runs the trunk over the whole window, which costs more than cheap steps are worth.
    settings["window"] = 1 if job.step_cost == "cheap" else USUAL_WINDOW
    images = {"learning_rate": 7e-4, "epochs": epochs // 2, "clip": 0.15, "gamma": 0.99, "gae_lambda": 0.95}
    return settings | (images if architecture.images else {})


def _network(job: Job, architecture: Architecture, actions: ActionCodec) -> Settings:
    if job.init_from:
        return {}
    # The more numbers an action has, the less noise in each makes it as wild as a whole.
    network: Settings = (
        {"log_std": round(-0.3 - 0.4 * math.log(min(actions.numbers, 20)), 1)} if actions.numbers else {}
    )
    if architecture.hidden and not architecture.needs_torch:
        network |= {"activation": "relu", "normalize_critic": architecture.critic_has_hidden_layers}
    return network


def _reasons(job: Job, task: Task, architecture: Architecture, actions: ActionCodec) -> list[str]:
    kinds = ["discrete"] * bool(actions.groups) + [f"{actions.numbers} continuous"] * bool(actions.numbers)
    return [
        f"{job.step_cost} steps",
        f"{' and '.join(kinds)} action{'s' * (kinds != ['1 continuous'])}",
        *["images"] * bool(architecture.images),
        *[f"episodes of up to {task.time_limit or 0:,} steps"] * bool(task.time_limit),
        f"a budget of {job.stop.steps:,} steps" if job.stop.steps else "no budget of steps",
    ]
