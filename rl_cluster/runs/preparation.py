"""All that can refuse a job, done before Ray starts and before anything is written."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from rl_cluster.cores import usable_memory
from rl_cluster.envs.loading import working_in
from rl_cluster.envs.task import check_task
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.evaluation.environment import checked_test, evaluation_job, first_scenario
from rl_cluster.job import ENVIRONMENT_KEYS, Job, NetworkSettings, refuse
from rl_cluster.job_file import PYTHON_OBJECT, anchored, plain, read_settings, refuse_lost_objects, with_overrides
from rl_cluster.job_loading import make_job
from rl_cluster.maths.moments import without
from rl_cluster.methods.table import is_users_own, method_class
from rl_cluster.networks.architecture import Architecture, design
from rl_cluster.networks.network import Network
from rl_cluster.runs.callbacks import found_callbacks
from rl_cluster.runs.checkpoints import Checkpoint, has_checkpoint, load_checkpoint
from rl_cluster.runs.choosing import as_chosen_before, settled, with_step_cost
from rl_cluster.runs.replay_files import resumed_replay
from rl_cluster.runs.run_folder import JOB
from rl_cluster.runs.saved_policy import with_trunk
from rl_cluster.training.messages import Snapshot, Steering
from rl_cluster.training.plan import Plan, env_indices
from rl_cluster.training.progress import Progress
from rl_cluster.training.threads import compute_threads
from rl_cluster.variables import changed_variables, value_digests, variables_in

# The stored weights and statistics mean something only while these keys, and the method's `permanent_keys`, stay.
PERMANENT_KEYS = ("algorithm", "network", "init_from", "demonstrations", "normalize_observations")
BUFFER_SHARE = 0.75  # Of the memory, for a replay buffer at most.


class Prepared(NamedTuple):
    plan: Plan
    snapshot: Snapshot
    notices: list[str]


def prepare(job: Job, first_env_index: int = 0, only_checks: bool = False) -> Prepared:
    """A new run. With `only_checks`, it will be prepared again where it trains, which may be another machine."""
    job.require_variables()
    source = load_checkpoint(Path(job.init_from)) if job.init_from else None
    with working_in(job.workdir):
        task = check_task(job, first_env_index)
        if task.drifting_wrapper:
            raise JobError(
                f"the wrapper {task.drifting_wrapper} keeps statistics from one episode to the next, which each copy "
                "would have for itself and no saved policy would have. Remove it: rl_cluster normalises observations "
                "and rewards itself, and saves that with the policy"
            )
        job, choice, announcement = settled(job, task, source and source.architecture)
        if not only_checks:
            _check_machine(job)
        architecture = design(job, task, source and source.architecture)
        network = Network(architecture, job.workdir, job.seed)
        test = checked_test(job, architecture, first_env_index)
        found_callbacks(job)
    _check_network(job, network)
    plan = Plan(
        job, task, architecture, network.actor.stop, first_env_index, test, choice=choice, announcement=announcement
    )
    refuse(job.method.workload_faults(plan.workload))
    start = _inherited(source, plan, network) if source else Snapshot(network.initial_weights(job.network.log_std), {})
    if job.demonstrations:
        from rl_cluster.runs.demonstrated import with_demonstrations

        with working_in(job.workdir), compute_threads(job, architecture.needs_torch):
            start = with_demonstrations(plan, network, start, only_checks)
    return Prepared(*_with_digests(plan, start), source.skipped if source else [])


def _inherited(source: Checkpoint, plan: Plan, network: Network) -> Snapshot:
    job = plan.job
    _check_same_network(source.architecture, plan)
    stale = {"rewards", "advantages"} | (set() if job.method.normalize_returns else {"returns"})
    statistics = without(source.snapshot.statistics, stale)
    if bool(statistics.keys() - {"returns"}) > job.normalize_observations:
        raise JobError("init_from: those weights need normalize_observations: true")
    network.load(source.snapshot.weights)
    weights = network.weights.copy()
    if not job.inherits_log_std:
        weights[network.log_stds] = job.network.log_std
    return Snapshot(weights, statistics)


def _check_network(job: Job, network: Network) -> None:
    name, given = job.algorithm_name, job.network
    faults = {
        "network.activation would be ignored: this network has no hidden layer": (
            given.activation != "auto" and not network.architecture.hidden
        ),
        "network.normalize_critic needs a critic with hidden layers of its own": (
            given.normalize_critic is True and not network.architecture.critic_has_hidden_layers
        ),
        f"network.log_std would be ignored: {name} samples no continuous action here": (
            given.log_std != NetworkSettings().log_std and not (network.actions.numbers and job.method.samples_actions)
        ),
    }
    refuse(job.method.network_faults(name, network) | faults)


def _stored_digests(snapshot: Snapshot) -> dict[str, str]:
    return snapshot.record.get("history", {}).get("variable_digests", {})


def _with_digests(plan: Plan, snapshot: Snapshot) -> tuple[Plan, Snapshot]:
    """Notes what the environments' variables hold now, since the job's text does not tell."""
    if not (digests := value_digests(plan.job.environments(), _stored_digests(snapshot))):
        return plan, snapshot
    tested = variables_in(plan.job.for_evaluation().environments())
    plan = dataclasses.replace(plan, tested_values="".join(digests[name] for name in digests if name in tested))
    history = snapshot.record.get("history", {}) | {"variable_digests": digests}
    return plan, dataclasses.replace(snapshot, record=snapshot.record | {"history": history})


def _check_machine(job: Job) -> None:
    if job.method.buffer_bytes and job.method.buffer_bytes > (room := int(BUFFER_SHARE * usable_memory())):
        raise JobError(
            f"replay_bytes: {job.method.buffer_bytes:,} is more than this machine can hold beside the run; "
            f"set it to {room // 10**6}e6 or less"
        )
    if job.gpus_per_worker and not job.workers:
        from rl_cluster.networks.torch_tower import require_cuda

        require_cuda()


def _check_same_network(stored: Architecture, plan: Plan) -> None:
    stored.check_fits(plan.task)
    if stored.soft != plan.architecture.soft:
        raise JobError(
            "init_from: that run is of sac, whose network suits no other method; set algorithm=sac"
            if stored.soft
            else "init_from: sac has a network of its own kind, and can start only from another run of sac"
        )
    theirs, ours = stored.to_json(), plan.architecture.to_json()
    for key in theirs.keys() - {"observation_space", "action_space", "trunk"}:
        if not _same(theirs[key], ours[key]):
            raise JobError(f"init_from: that run's network has {key}: {theirs[key]}, and this job's has {ours[key]}")


def stored_job(path: Path, overrides: dict[str, Any], trains: bool = True) -> Job:
    """A job that only plays its policy needs neither its callbacks nor the code of a method of the user's own."""
    if not (path / JOB).is_file():
        raise JobError(f"{path} is not a run folder: it has no {JOB}")
    stored = read_settings(path / JOB)
    # A key of the network that is newer than the run was left to `auto`.
    stored["network"] = {"normalize_critic": "auto"} | (stored.get("network") or {})
    if not trains:
        stored = _for_playing(stored, overrides)
    settings = with_overrides(stored, overrides)
    # This check comes first, or the error would name stored keys that another algorithm or optimiser ignores.
    words = {key: name for key, name in overrides.items() if isinstance(name, str) and key in stored}
    _refuse_changes(stored, words, PERMANENT_KEYS)
    refuse_lost_objects({"algorithm": settings.get("algorithm")})
    kind = method_class(anchored(settings, Path()))
    _refuse_changes(stored, words, kind.permanent_keys)
    if not is_users_own(stored) and method_class(stored) is not kind:
        raise JobError("these keys would change the method of a run that has begun; train a new one, with init_from")
    # Stored keys that the overrides leave without effect are not the user's fault.
    idle = [*kind.idle_keys({key: item for key, item in settings.items() if item is not None})]
    idle += ["interleave"] * (settings.get("workers") != 0)
    job = make_job({key: value for key, value in settings.items() if key in overrides or key not in idle})
    _refuse_changes(stored, plain(job), (*PERMANENT_KEYS, *(kind.permanent_keys if trains else ("objective",))))
    return job


def _for_playing(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """If the code of the user's method is missing or has changed, a2c stands in with the keys that scores need."""
    stored = stored | {"callbacks": None}
    if is_users_own(stored):
        try:
            make_job(with_overrides(stored, overrides))
        except (JobError, RunFailed):
            kept = (*Job.job_keys(), "gamma", "objective")
            return {key: value for key, value in stored.items() if key in kept} | {"algorithm": "a2c"}
    return stored


def free_env_index(path: Path) -> int:
    """The first `env_index` that neither a stored run's workers nor its periodic evaluation can hold."""
    stored = read_settings(path / JOB)
    job = make_job({"env": "any"} | {key: stored.get(key) for key in ("workers", "interleave", "envs_per_worker")})
    return env_indices(job).stop


def _refuse_changes(before: dict[str, Any], after: dict[str, Any], keys: tuple[str, ...]) -> None:
    for key in keys:
        if key in after and not _same(before.get(key), after[key]):
            raise JobError(f"{key} cannot change in a run that has begun; train a new one, perhaps with init_from")


def _same(before: Any, after: Any) -> bool:
    if isinstance(before, dict) and isinstance(after, dict):
        return all(_same(before.get(key), after.get(key)) for key in before.keys() | after.keys())
    if isinstance(before, list | tuple) and isinstance(after, list | tuple):
        return len(before) == len(after) and all(map(_same, before, after))
    return before in (after, PYTHON_OBJECT)


def reopen(path: Path, job: Job, first_env_index: int = 0) -> tuple[Plan, Checkpoint]:
    """The plan for a stored run, and its latest checkpoint."""
    checkpoint = load_checkpoint(path)
    plan = stored_plan(job, checkpoint, first_env_index)
    with working_in(job.workdir):
        plan = dataclasses.replace(plan, test=checked_test(job, plan.architecture, first_env_index))
    return _with_digests(plan, checkpoint.snapshot)[0], checkpoint._replace(architecture=plan.architecture)


def stored_plan(job: Job, checkpoint: Checkpoint, first_env_index: int, options: dict[str, Any] | None = None) -> Plan:
    """The plan's network is the checkpoint's, whatever today's defaults would choose."""
    architecture = with_trunk(checkpoint.architecture, job.network.trunk, job.network.trunk_kwargs)
    with working_in(job.workdir):
        task = check_task(job, first_env_index, options)
        architecture.check_fits(task)
        network = Network(architecture, job.workdir)
    network.load(checkpoint.snapshot.weights)
    return Plan(with_step_cost(job, task), task, architecture, network.actor.stop, first_env_index)


def plan_to_evaluate(path: Path, overrides: dict[str, Any], checkpoint: Checkpoint) -> Plan:
    """A plan for the run's test environment. `overrides` also replace the stored `evaluation`'s values."""
    job, before = stored_job(path, overrides, trains=False), read_settings(path / JOB)
    after, changes = plain(job), with_overrides({}, overrides)
    given, changed = changes.get("evaluation") or {}, changes.get("env_kwargs") or {}
    own: dict[str, Any] = {
        key: None for key in ("env", "wrappers") if key not in given and not _same(before.get(key), after[key])
    }
    if "env_kwargs" not in given:
        own["env_kwargs"] = {
            key: value
            for key, value in (job.evaluation.env_kwargs or {}).items()
            if key not in changed or PYTHON_OBJECT in repr(before["env_kwargs"].get(key))
        }
    # Python objects have to be given again, so giving them does not ask for another environment.
    other_env = any(PYTHON_OBJECT not in repr(before.get(key)) for key in changes.keys() & ENVIRONMENT_KEYS)
    as_trained = job.is_tested_where_it_trains and not other_env and has_checkpoint(path)
    env_calls = Steering.of(load_checkpoint(path).snapshot.record).calls_in_training if as_trained else []
    job = job.model_copy(update={"evaluation": job.evaluation.model_copy(update=own)})
    with working_in(job.workdir):
        job = evaluation_job(job)
    plan = stored_plan(job, checkpoint, free_env_index(path), first_scenario(job))
    return dataclasses.replace(plan, env_calls=tuple(env_calls))


def prepare_resume(path: Path, job: Job, first_env_index: int = 0, given: Collection[str] | None = None) -> Prepared:
    """`given` names the keys that the user has set for this resume. None: a sweep resumes its trial."""
    job.require_variables()
    _check_machine(job := as_chosen_before(job, path))
    plan, checkpoint = reopen(path, job, first_env_index)
    if job.algorithm == plan.job.algorithm == "auto":  # Ray Tune has brought a checkpoint, but not its job.
        plan = dataclasses.replace(plan, job=settled(plan.job, plan.task, plan.architecture)[0])
    job = plan.job
    if plan.architecture.shared and job.method.separate_critic:
        raise JobError("critic_learning_rate would be ignored: this run's critic shares its weights with the actor")
    refuse(job.method.workload_faults(plan.workload))
    if job.method.buffer_bytes:  # Its size may have changed.
        with working_in(job.workdir):
            refuse(job.method.network_faults(job.algorithm_name, Network(plan.architecture, job.workdir)))
    notices = [f"{problem}; going on from {checkpoint.path.name}" for problem in checkpoint.skipped]
    after = plain(job)
    before = read_settings(path / JOB) if (path / JOB).is_file() else after
    changed = changed_variables({key: after[key] for key in ENVIRONMENT_KEYS}, _stored_digests(checkpoint.snapshot))
    plan, snapshot = _with_digests(plan, checkpoint.snapshot)
    with working_in(job.workdir):
        found_callbacks(job)
    changed_keys = {key for key in after if not _same(before.get(key, after[key]), after[key])}
    steering = Steering.of(snapshot.record)
    if steering.env_calls and changed_keys.intersection(ENVIRONMENT_KEYS):
        notices.append("the callbacks' calls might undo the change of the environment, so they start afresh")
        steering = Steering(steering.settings)
    # A key that the user sets replaces a callback's value, and a user who resumes wants the run to go on.
    steering.settings = {
        key: item for key, item in steering.settings.items() if key not in {*changed_keys, *(given or ())}
    }
    steering.stopped &= given is None
    snapshot = dataclasses.replace(snapshot, record=snapshot.record | {"steering": dataclasses.asdict(steering)})
    env_has_changed = bool(changed or changed_keys.intersection(ENVIRONMENT_KEYS))
    snapshot, of_replay = resumed_replay(path, snapshot, dict(job.method).get("replay_on_change"), env_has_changed)
    notices += of_replay
    if not env_has_changed:
        return Prepared(plan, snapshot, notices)
    notices += [f"{name} has another value than before" for name in changed]
    notices.append(
        "the environment has changed, so the recent scores start afresh, and the best policy is scored again"
    )
    return Prepared(plan, _without_scores(snapshot), notices)


def _without_scores(snapshot: Snapshot) -> Snapshot:
    history = snapshot.record.get("history", {}) | {"env_changed_at": snapshot.record["steps"]}
    return dataclasses.replace(
        snapshot,
        statistics=without(snapshot.statistics, {"rewards"}),
        record=snapshot.record | {"recent_episodes": [], "confirmed": None, "history": history},
    )


def already_reached(prepared: Prepared) -> str | None:
    """The stop condition that holds before any more training, if one does."""
    return Progress(prepared.plan.job, prepared.snapshot).stop_reason()
