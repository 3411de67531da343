"""Starts the actors, and replaces those that fail."""

import contextlib
from dataclasses import dataclass
from itertools import count
from typing import Any

import ray

from rl_cluster.cluster.actors import RemoteServer, RemoteWorker, pack
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.training.messages import Snapshot, Status
from rl_cluster.training.plan import Plan
from rl_cluster.training.team import POLL_SECONDS, ServerLost

# A worker that fails so many times in a row, without one push between, will not get better.
FAILURE_LIMIT = 3
CLOSE_SECONDS = 10.0


@dataclass
class Slot:
    actor: Any
    incarnation: int
    running: Any = None
    failures: int = 0


def check_resources(plan: Plan) -> None:
    job, available = plan.job, ray.cluster_resources()
    for kind, each, key in (
        ("CPU", job.cpus_per_worker, "cpus_per_worker"),
        ("GPU", job.gpus_per_worker, "gpus_per_worker"),
    ):
        needed = job.worker_range[0] * each
        if needed > available.get(kind, 0) + 1e-9:
            raise JobError(
                f"{job.worker_range[0]} workers × {each:g} = {needed:g} {kind}s are needed, and there are "
                f"{available.get(kind, 0):g}; lower workers or {key}"
            )


class RayTeam:
    def __init__(self, plan: Plan) -> None:
        check_resources(plan)
        self.plan = plan
        self.incidents: list[dict[str, Any]] = []
        self.server: Any = None
        self.slots: dict[int, Slot] = {}
        self._joined: set[int] = set()
        self._parcel = pack(plan)
        self._incarnations = count()
        self._settings: dict[str, Any] = {}

    def start(self, snapshot: Snapshot) -> None:
        fewest, most = self.plan.job.worker_range
        if self.server:
            ray.kill(self.server)
        self.server, self._generation = RemoteServer.remote(), snapshot.record["generation"]
        self.slots = self.slots or {index: self._new_slot() for index in range(most)}
        expected = {index: self.slots[index].incarnation for index in range(fewest)}
        self._ask(self.server.start.remote(self._parcel, snapshot, expected))
        if self._settings:
            self.configure(self._settings)
        for index in self.slots:
            self._run(index)

    def _new_slot(self) -> Slot:
        job = self.plan.job
        actor = RemoteWorker.options(num_cpus=job.cpus_per_worker, num_gpus=job.gpus_per_worker).remote()
        return Slot(actor, next(self._incarnations))

    def _run(self, index: int) -> None:
        slot = self.slots[index]
        slot.running = slot.actor.run.remote(self.server, self._parcel, index, slot.incarnation, self._generation)

    def _ask(self, call: Any) -> Any:
        try:
            return ray.get(call)
        except ray.exceptions.RayTaskError as error:
            cause = error.cause
            raise (
                cause if isinstance(cause, JobError | RunFailed) else RunFailed(f"the server failed:\n{error}")
            ) from None
        except ray.exceptions.RayError as error:
            raise ServerLost(type(error).__name__) from None

    def advance(self) -> Status:
        status = self._ask(self.server.poll.remote(POLL_SECONDS))
        if status.stop_reason:
            return status
        ended = set(ray.wait([slot.running for slot in self.slots.values()], num_returns=len(self.slots), timeout=0)[0])
        for index, slot in list(self.slots.items()):
            if status.pushes.get(index):
                slot.failures = 0
            if slot.running in ended:
                self._review(index)
            elif status.silence.get(index, 0) > self.plan.step_timeout:
                self._replace(
                    index,
                    RunFailed(f"worker {index} hung for over {self.plan.step_timeout:g} s (step_timeout)"),
                )
        return status

    def _review(self, index: int) -> None:
        try:
            outcome = ray.get(self.slots[index].running)
        except ray.exceptions.RayError as error:
            outcome = RunFailed(f"worker {index} died ({type(error).__name__})")
        if isinstance(outcome, JobError):
            raise outcome
        if isinstance(outcome, Exception):
            self._replace(index, outcome)
        elif outcome == "server lost":
            # Either the server failed on this worker's push, or the link broke for a while.
            self._replace(index, RunFailed(f"worker {index} lost the server"))

    def _replace(self, index: int, cause: Exception) -> None:
        old = self.slots[index]
        ray.kill(old.actor)
        self._ask(self.server.leave.remote(index, old.incarnation))
        if old.failures + 1 >= FAILURE_LIMIT:
            raise RunFailed(f"{FAILURE_LIMIT} times in a row, {cause}")
        self.slots[index] = self._new_slot()
        self.slots[index].failures = old.failures + 1
        self._run(index)
        self.incidents.append(
            {
                "kind": "worker_restart",
                "worker": index,
                "message": f"{cause}\nworker {index} is being replaced",
            }
        )

    def snapshot(self) -> Snapshot:
        return self._ask(self.server.snapshot.remote())

    def configure(self, settings: dict[str, Any]) -> None:
        self._settings = self._settings | settings
        self._ask(self.server.configure.remote(settings))

    def interrupt(self) -> None:
        """`advance` never takes long here."""

    def halt(self, reason: str) -> Status:
        if self.server is None:
            raise ServerLost("it never started")
        status = self._ask(self.server.halt.remote(reason))
        self._joined = set(status.silence)
        return status

    def close(self) -> None:
        """Gives workers time to close their environments. Those that never got a place are not waited for."""
        fewest = self.plan.job.worker_range[0]
        with contextlib.suppress(ray.exceptions.RayError):
            closing = [
                slot.actor.close.remote()
                for index, slot in self.slots.items()
                if index < fewest or index in self._joined
            ]
            ray.wait(closing, num_returns=len(closing), timeout=CLOSE_SECONDS + 2 * self.plan.task.step_seconds)
        for actor in [self.server, *(slot.actor for slot in self.slots.values())]:
            if actor:
                ray.kill(actor)
        self.server, self.slots = None, {}
