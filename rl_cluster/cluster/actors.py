"""The Ray actors: thin wrappers round the server and the worker."""

import asyncio
import contextlib
import dataclasses
import pickle
import sys
import threading
from collections.abc import Iterator
from time import monotonic, perf_counter
from typing import Any

import ray
from ray import cloudpickle

from rl_cluster.cluster.handover import collect_from_driver
from rl_cluster.cluster.shipping import workdir_here
from rl_cluster.envs.batch import Halted, Watch
from rl_cluster.envs.loading import users_code, working_in
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.training.messages import Reply, Snapshot, Status
from rl_cluster.training.pacing import Pace
from rl_cluster.training.plan import Plan
from rl_cluster.training.server import ParameterServer
from rl_cluster.training.threads import compute_threads
from rl_cluster.training.worker import Worker

HEARTBEAT_SECONDS = 1.0
AWAITED = -1  # The incarnation that keeps a worker's place until it joins.
INLINE_BYTES = 100_000  # Past this, Ray moves a message through shared memory.
Parcel = tuple[str, list[str], bytes]


def pack(plan: Plan) -> Parcel:
    """The plan may name the user's classes, so it opens only after their folders are on the path."""
    try:
        return plan.job.workdir, list(sys.path), cloudpickle.dumps(plan)
    except Exception as error:
        raise JobError(
            f"the job cannot be sent to the workers ({error}); make such objects inside the environment"
        ) from None


@contextlib.contextmanager
def unpacked(parcel: Parcel) -> Iterator[Plan]:
    workdir, path, content = parcel
    sys.path += [entry for entry in path if entry not in sys.path]
    collect_from_driver()
    workdir = workdir_here(workdir)
    with working_in(workdir):
        plan = pickle.loads(content)
        plan = dataclasses.replace(plan, job=plan.job.model_copy(update={"workdir": workdir}))
        with compute_threads(plan.job, plan.architecture.needs_torch):
            yield plan


def sealed(message: Any, weights: Any) -> Any:
    """Ray passes bytes on faster than its serialiser does objects; but it shares a large array without a copy."""
    return message if getattr(weights, "nbytes", 0) > INLINE_BYTES else pickle.dumps(message, -1)


def opened(message: Any) -> Any:
    return pickle.loads(message) if isinstance(message, bytes) else message


class ServerActor:
    """Its methods run one at a time on an event loop; a held reply is a future, and blocks nothing."""

    def __init__(self) -> None:
        self._context = contextlib.ExitStack()

    async def start(self, parcel: Parcel, snapshot: Snapshot, expected: list[int]) -> None:
        self._context.close()
        self.server = ParameterServer(self._context.enter_context(unpacked(parcel)), snapshot)
        for worker in expected:
            self.server.expect(worker, AWAITED)
        self._waiting: dict[int, asyncio.Future[Reply]] = {}
        self._stopped = asyncio.Event()

    async def join(self, worker: int, incarnation: int) -> Reply:
        return self.server.join(worker, incarnation)

    async def push(self, message: Any) -> Any:
        push = opened(message)
        replies = self.server.push(push)
        if (reply := replies.pop(push.worker, None)) is None:
            due = self._waiting.setdefault(push.worker, asyncio.get_running_loop().create_future())
            self._deliver(replies)
            reply = await due
        else:
            self._deliver(replies)
        return sealed(reply, reply.weights)

    def _deliver(self, replies: dict[int, Reply]) -> None:
        for worker, reply in replies.items():
            if due := self._waiting.pop(worker, None):
                due.set_result(reply)
        if self.server.stop_reason:
            self._stopped.set()

    async def heartbeat(self, worker: int, incarnation: int, stuck_seconds: float) -> bool:
        return self.server.heartbeat(worker, incarnation, stuck_seconds)

    async def leave(self, worker: int, *incarnations: int) -> None:
        for incarnation in incarnations:
            self._deliver(self.server.leave(worker, incarnation))

    async def poll(self, seconds: float) -> Status:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stopped.wait(), seconds)
        return self.server.poll()

    async def snapshot(self) -> Snapshot:
        return self.server.snapshot()

    async def halt(self, reason: str) -> Status:
        self._deliver(self.server.halt(reason))
        return self.server.poll()


class WorkerActor:
    """Environments run on the main thread, as simulators that set signal handlers or open windows need."""

    def __init__(self) -> None:
        self._context = contextlib.ExitStack()
        self._worker: Worker | None = None
        self._watch = Watch()

    def node(self) -> tuple[str, str]:
        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()

    def run(self, server: Any, parcel: Parcel, index: int, incarnation: int, generation: int) -> Exception | str:
        """Trains until told to stop. Returns "stopped", "server lost", or the error, free of Ray's wrapping.

        After "server lost" the environments stay open, for a call with the next server.
        """
        outcome: Exception | str = "stopped"
        done = threading.Event()
        self._watch.halted = False
        threading.Thread(target=self._beat, args=(server, index, incarnation, done), daemon=True).start()
        try:
            with users_code(f"worker {index}"):
                if self._worker is None:
                    plan = self._context.enter_context(unpacked(parcel))
                    self._worker = Worker(plan, index, incarnation, generation, self._watch)
                    self._context.callback(self._worker.close)
            self._exchange(self._worker, server)
        except Halted:
            pass
        except ray.exceptions.RayError:
            return "server lost"
        except (JobError, RunFailed) as error:
            outcome = error
        finally:
            done.set()
        self.close()
        return outcome

    def _exchange(self, worker: Worker, server: Any) -> None:
        job = worker.plan.job
        pace = Pace(job.preset.asynchronous and job.rollout_steps == "auto" and job.worker_range[1] > 1)
        reply = ray.get(server.join.remote(worker.index, worker.incarnation))
        in_flight, waited = None, 0.0
        while not reply.stop:
            started = perf_counter()
            with users_code(f"worker {worker.index}"):
                push = worker.work(reply, pace.stretch)
            worked = perf_counter()
            pace.worked(worked - started)
            if in_flight:
                reply = opened(ray.get(in_flight))
            push.tally.seconds["waiting"], sent = waited, perf_counter()
            in_flight = server.push.remote(sealed(push, push.payload))
            if not pace.overlaps:
                reply, in_flight = opened(ray.get(in_flight)), None
                pace.waited(perf_counter() - sent)
            waited = perf_counter() - worked

    def _beat(self, server: Any, index: int, incarnation: int, done: threading.Event) -> None:
        """Tells the server how long the present call into a simulator has taken, and learns when to stop."""
        watch, calls, moved_at = self._watch, -1, monotonic()
        while not done.wait(HEARTBEAT_SECONDS):
            if watch.calls != calls or not watch.in_environment:
                calls, moved_at = watch.calls, monotonic()
            try:
                stop = ray.get(server.heartbeat.remote(index, incarnation, monotonic() - moved_at))
            except ray.exceptions.RayError as error:
                # No later server takes this rollout, and a long one would keep the worker from joining it.
                stop = isinstance(error, ray.exceptions.ActorDiedError)
            if stop and not done.is_set():
                watch.halted = True

    def close(self) -> None:
        self._worker = None
        with contextlib.suppress(Exception):  # The run's own outcome matters more than a failed close.
            self._context.close()


# Task events feed the dashboard, at a cost on every push.
_remote: Any = ray.remote
RemoteServer = _remote(num_cpus=0, max_concurrency=10_000, enable_task_events=False)(ServerActor)
RemoteWorker = _remote(enable_task_events=False)(WorkerActor)
