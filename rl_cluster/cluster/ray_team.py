"""Starts the actors, and replaces those that fail.

The job's maximum number of workers is requested at once. Those without room wait in Ray's queue, where
the autoscaler sees them, and they start when a node joins.
"""

import contextlib
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rl_cluster.clock import awake_time
from rl_cluster.cluster.actors import AWAITED, RemoteServer, RemoteWorker, pack
from rl_cluster.cluster.capacity import may_grow, shortage
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.training.messages import Snapshot, Status, Steering
from rl_cluster.training.plan import CLOSE_SECONDS, Plan
from rl_cluster.training.team import POLL_SECONDS, ServerLost

# This many failures of one worker in a row end the run. Training for HEALTHY_SECONDS resets the count.
FAILURE_LIMIT, HEALTHY_SECONDS = 3, 600.0
# A worker that has no process after this long is assumed to be waiting for resources.
PLACING_SECONDS = 20.0
# How long to wait for nodes, and for an answer from the server.
PATIENCE_SECONDS = 600.0


@dataclass
class Slot:
    actor: Any
    incarnation: int
    placing: Any  # Resolves once the actor has a process.
    lost_nodes: int  # How many nodes the cluster was known to have lost when this worker was requested.
    node: tuple[str, str] | None = None  # Id and address.
    running: Any = None
    due_since: float = 0.0  # When the worker could first have joined the server.
    failures: int = 0
    follows_exception: bool = False  # The worker before it raised, and was not killed or hung.


class RayTeam:
    def __init__(self, plan: Plan, spares: dict[str, list[Any]] | None = None) -> None:
        """Teams that follow one another can share `spares`: each leaves its actors there for the next."""
        if (lack := shortage(plan.job)) and not may_grow():
            raise JobError(lack)
        self.plan, self._spares = plan, spares
        self.incidents: list[dict[str, Any]] = []
        self.server: Any = None
        self.slots: dict[int, Slot] = {}
        self._packed = pack(plan)
        self._incarnations: dict[int, count] = defaultdict(count)
        self._lost_nodes = 0
        self._was_whole = False
        self._whole_at = self._served_at = awake_time()
        self._told_of_wait = self._interrupted = self._episodes_end = False

    def start(self, snapshot: Snapshot) -> None:
        fewest, most = self.plan.job.worker_range
        # A first synchronous round waits for every worker, so that a run repeats.
        expected = list(range(most)) if fewest == most and not self.server else []
        if self.server:
            ray.kill(self.server)
        # The driver's node is the head, for a submitted job; and if that node goes, the run goes anyway.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self.server = self._spare("server") or RemoteServer.options(scheduling_strategy=here).remote()
        self._generation = snapshot.record["generation"]
        self.slots = self.slots or {index: self._new_slot(index) for index in range(most)}
        with contextlib.suppress(ServerLost):  # The next poll finds that out too, where the driver expects it.
            self._ask(self.server.start.remote(self._packed, snapshot, expected))
        for index in self.slots:
            self._run(index)

    def _spare(self, kind: str) -> Any:
        return self._spares[kind].pop() if self._spares and self._spares[kind] else None

    def _new_slot(self, index: int) -> Slot:
        job = self.plan.job
        actor = (
            self._spare("worker")
            or RemoteWorker.options(
                num_cpus=job.cpus_per_worker,
                num_gpus=job.gpus_per_worker,
                # A trial's workers belong in the room that Tune has reserved for it.
                scheduling_strategy=None if ray.util.get_current_placement_group() else "SPREAD",
            ).remote()
        )
        return Slot(actor, next(self._incarnations[index]), actor.node.remote(), self._lost_nodes)

    def _run(self, index: int) -> None:
        slot = self.slots[index]
        slot.due_since = awake_time()
        slot.running = slot.actor.run.remote(self.server, self._packed, index, slot.incarnation, self._generation)

    def _ask(self, call: Any) -> Any:
        try:
            return ray.get(call, timeout=max(PATIENCE_SECONDS, self.plan.step_timeout))
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, JobError | RunFailed):
                raise error.cause from None
            raise RunFailed(f"the server failed:\n{error}") from None
        except ray.exceptions.RuntimeEnvSetupError as error:
            raise RunFailed(f"the job's files or pip packages could not be set up:\n{error}") from None
        except ray.exceptions.RayError as error:
            raise ServerLost(type(error).__name__) from None

    def _resolved(self) -> set[Any]:
        """The workers' calls that have returned. Notes where each new worker has been placed."""
        calls = [slot.running for slot in self.slots.values() if slot.running]
        calls += [slot.placing for slot in self.slots.values() if not slot.node]
        resolved = set(ray.wait(calls, num_returns=len(calls), timeout=0)[0]) if calls else set()
        for slot in self.slots.values():
            if slot.placing in resolved:
                with contextlib.suppress(ray.exceptions.RayError):  # `slot.running` fails too, and is handled there.
                    slot.node, slot.due_since = ray.get(slot.placing), awake_time()
        return resolved

    def advance(self, seconds: float = POLL_SECONDS) -> Status:
        status = self._ask(self.server.poll.remote(seconds))
        if status.stop_reason or self._interrupted:  # After a signal, workers that die are not replaced.
            return status
        resolved, plan = self._resolved(), self.plan
        self._episodes_end = self._episodes_end or any(status.episodes.values())
        start_limit = PLACING_SECONDS + plan.step_timeout + 10 * plan.envs_per_worker * plan.task.start_seconds
        for index, slot in list(self.slots.items()):
            if self._has_recovered(slot, status.pushes.get(index, 0), status.episodes.get(index, 0)):
                slot.failures = 0
            if slot.running in resolved:
                self._review(index)
            elif status.silence.get(index, 0) > plan.step_timeout:
                self._replace(index, f"worker {index} hung for over {plan.step_timeout:g} s (step_timeout)")
            elif slot.node and index not in status.silence and awake_time() - slot.due_since > start_limit:
                self._replace(index, f"worker {index} hung for {start_limit:.0f} s at its start (step_timeout)")
        self._mind_room()
        return status

    def _has_recovered(self, slot: Slot, pushes: int, episodes: int) -> bool:
        """Whether to reset the worker's failures. Pushes alone prove little: a simulator may crash as episodes end."""
        lasted = self.plan.job.continuing or awake_time() - slot.due_since > HEALTHY_SECONDS
        only_unlucky = self._episodes_end and not slot.follows_exception
        return bool(episodes or (pushes and (lasted or only_unlucky)))

    def _review(self, index: int) -> None:
        slot, raised = self.slots[index], False
        try:
            outcome = ray.get(slot.running)
            raised = True
        except ray.exceptions.RuntimeEnvSetupError as error:
            outcome = RunFailed(f"worker {index} could not get the job's files or pip packages:\n{error}")
        except ray.exceptions.RayError as error:
            outcome = RunFailed(f"worker {index} died ({type(error).__name__})")
            lost = {node["NodeID"] for node in ray.nodes() if not node["Alive"]}
            self._lost_nodes = len(lost)
            if slot.node and slot.node[0] in lost:
                outcome, slot.failures = RunFailed(f"worker {index} was lost with its node, {slot.node[1]}"), -1
            elif not slot.node and len(lost) > slot.lost_nodes:  # The worker was only queued on the lost node.
                self.slots[index] = self._new_slot(index)
                self._run(index)
                return
        if isinstance(outcome, JobError):
            raise outcome
        if isinstance(outcome, Exception):
            self._replace(index, str(outcome))
            self.slots[index].follows_exception = raised
        elif outcome == "server lost":
            # Either the server failed on this worker's push, or the link broke for a while.
            self._replace(index, f"worker {index} lost the server")

    def _replace(self, index: int, cause: str) -> None:
        old = self.slots[index]
        # The server is called first, so that its own death is not counted as a failure of the worker.
        self._ask(self.server.leave.remote(index, AWAITED, old.incarnation))
        ray.kill(old.actor)
        if old.failures + 1 >= FAILURE_LIMIT:
            raise RunFailed(f"{FAILURE_LIMIT} times in a row, {cause}")
        self.slots[index] = self._new_slot(index)
        self.slots[index].failures = old.failures + 1
        self._run(index)
        message = f"{cause}\nworker {index} is being replaced"
        self.incidents.append({"kind": "worker_restart", "worker": index, "message": message})

    def _mind_room(self) -> None:
        """Reports why a run is short of workers, and fails it if no nodes join in time."""
        job, now = self.plan.job, awake_time()
        missing = job.worker_range[0] - sum(slot.node is not None for slot in self.slots.values())
        if missing <= 0:
            self._was_whole, self._whole_at, self._told_of_wait = True, now, False
        # A run that once had its minimum of workers goes on as long as it has any.
        if self._was_whole and missing < job.worker_range[0]:
            self._served_at = now
        if now - self._whole_at > PLACING_SECONDS and not self._told_of_wait:
            self._told_of_wait, lack = True, shortage(job)
            limit = "" if self._served_at == now else f", for at most {PATIENCE_SECONDS:.0f} s"
            awaited = f"nodes to join{limit}: {lack}" if lack else "room that other jobs hold, or for a slow node"
            self.incidents.append({"kind": "wait", "message": f"{missing} of the workers wait for {awaited}"})
            for index, slot in self.slots.items():
                if not slot.node:
                    self._ask(self.server.leave.remote(index, AWAITED))
        if now - self._served_at > PATIENCE_SECONDS:
            if lack := shortage(job):
                raise RunFailed(f"waited {PATIENCE_SECONDS:.0f} s for nodes to join: {lack}")
            self._served_at = now

    def reject_target(self) -> None:
        self._ask(self.server.reject_target.remote())

    def steer(self, steering: Steering) -> None:
        self._ask(self.server.steer.remote(steering))

    def snapshot(self, rows_from: dict[str, int] | None = None) -> Snapshot:
        return self._ask(self.server.snapshot.remote(rows_from))

    def interrupt(self) -> None:
        self._interrupted = True

    def halt(self, reason: str) -> Status:
        if self.server is None:
            raise ServerLost("it never started")
        return self._ask(self.server.halt.remote(reason))

    def close(self) -> None:
        """Gives workers time to close their environments. Those that never got a place are not waited for."""
        idle = []
        with contextlib.suppress(ray.exceptions.RayError):
            self._resolved()
            if closing := {slot.actor.close.remote(): slot.actor for slot in self.slots.values() if slot.node}:
                seconds = CLOSE_SECONDS + 2 * self.plan.task.step_seconds
                closed = ray.wait(list(closing), num_returns=len(closing), timeout=seconds)[0]
                if self._spares is not None and len(ray.get(closed)) == len(closing):
                    self._spares |= {"server": [self.server], "worker": list(closing.values())}
                    idle = [self.server, *closing.values()]
        for actor in [self.server, *(slot.actor for slot in self.slots.values())]:
            if actor and actor not in idle:
                ray.kill(actor)
        self.server, self.slots = None, {}
