"""The Ray actors: thin wrappers round the server and the worker."""

import asyncio
import contextlib
import math
import pickle
import threading
from collections.abc import AsyncIterator, Callable
from time import perf_counter
from typing import Any

import ray
from ray import cloudpickle

from rl_cluster.clock import awake_time
from rl_cluster.envs.env_batch import Halted, Watch
from rl_cluster.envs.loading import users_code
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.runs.signals import accept_sigterm
from rl_cluster.service.handover import collect_from_driver
from rl_cluster.service.shipping import workdir_here
from rl_cluster.training.exchange import exchange
from rl_cluster.training.learner_checks import Outcome
from rl_cluster.training.messages import Push, Reply, Snapshot, Status, Steering
from rl_cluster.training.packed_plan import PackedPlan, pack_with, unpacked_in
from rl_cluster.training.plan import Plan
from rl_cluster.training.server import ParameterServer
from rl_cluster.training.worker import Worker

HEARTBEAT_SECONDS = 1.0
AWAITED = -1  # The incarnation that keeps a worker's place until it joins.
INLINE_BYTES = 100_000  # Past this, Ray moves a message through shared memory.
# A driver that has not asked for news in so long is suspended. Training waits, as it would not be saved.
UNATTENDED_SECONDS = 3.0


def pack(plan: Plan) -> PackedPlan:
    return pack_with(cloudpickle.dumps, plan)


def unpacked(packed: PackedPlan, is_server: bool = False) -> contextlib.AbstractContextManager[Plan]:
    collect_from_driver()
    return unpacked_in(workdir_here(packed.workdir), packed, is_server)


def sealed(message: Any, weights: Any) -> Any:
    """Ray passes bytes on faster than its serialiser does objects; but it shares a large array without a copy."""
    return message if getattr(weights, "nbytes", 0) > INLINE_BYTES else pickle.dumps(message, -1)


def opened(message: Any) -> Any:
    return pickle.loads(message) if isinstance(message, bytes) else message


class ServerActor:
    """Its methods run one at a time on an event loop; a held reply is a future, and the learner has a thread."""

    def __init__(self) -> None:
        self._context = contextlib.ExitStack()
        self._between_steps = asyncio.Lock()

    async def start(self, packed: PackedPlan, snapshot: Snapshot, expected: list[int]) -> None:
        async with self._between_steps:  # The last trial's learner may not have finished.
            self._context.close()
        plan = self._context.enter_context(unpacked(packed, is_server=True))
        self.server = ParameterServer(plan, snapshot, self._start_step)
        for worker in expected:
            self.server.expect(worker, AWAITED)
        self._waiting: dict[int, asyncio.Future[Reply]] = {}
        self._urgent = asyncio.Event()
        self._attended = asyncio.Event()
        self._attended_at = awake_time()

    def _attend(self) -> None:
        """The driver has called. The time that training spent waiting for it is taken off the clock."""
        now = awake_time()
        self.server.progress.discount(max(0, now - self._attended_at - UNATTENDED_SECONDS))
        self._attended_at = now
        self._attended.set()

    def _start_step(self, step: Callable[[], Outcome]) -> None:
        server = self.server

        async def take_step() -> None:
            async with self._between_steps:
                if server is self.server:  # The next trial may have taken this actor over.
                    self._deliver(self.server.stepped(await asyncio.to_thread(step)))

        self._step = asyncio.create_task(take_step())  # The event loop itself holds only a weak reference.

    async def join(self, worker: int, incarnation: int) -> Reply:
        async with self._between_steps:  # A synchronous round's update must come before a newcomer's first rollout.
            return self.server.join(worker, incarnation)

    async def push(self, message: Any) -> Any:
        push = opened(message)
        if awake_time() - self._attended_at > UNATTENDED_SECONDS:
            self._attended.clear()
            await self._attended.wait()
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
        server = self.server
        if server.stop_reason or server.snapshotter.has_target or (server.awaits_callbacks and server.reports):
            self._urgent.set()

    async def heartbeat(self, worker: int, incarnation: int, stuck_seconds: float) -> bool:
        return self.server.heartbeat(worker, incarnation, stuck_seconds)

    async def leave(self, worker: int, *incarnations: int) -> None:
        for incarnation in incarnations:
            self._deliver(self.server.leave(worker, incarnation))

    async def poll(self, seconds: float) -> Status:
        self._attend()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._urgent.wait(), seconds)
        if not self.server.stop_reason:
            self._urgent.clear()
        return self.server.poll()

    async def reject_target(self) -> None:
        self._deliver(self.server.reject_target())

    async def steer(self, steering: Steering) -> None:
        self._deliver(self.server.steer(steering))

    async def snapshot(self, rows_from: dict[str, int] | None = None) -> Snapshot:
        async with self._driver_waiting():
            return self.server.snapshot(rows_from)

    async def halt(self, reason: str) -> Status:
        async with self._driver_waiting():
            self._deliver(self.server.halt(reason))
            return self.server.poll()

    @contextlib.asynccontextmanager
    async def _driver_waiting(self) -> AsyncIterator[None]:
        """Waits for the end of the learner's step, during which the driver does not count as suspended."""
        self._attend()
        self._attended_at = math.inf
        async with self._between_steps:
            self._attend()
            yield


class WorkerActor:
    """Environments run on the main thread, as simulators that set signal handlers or open windows need."""

    def __init__(self) -> None:
        self._context = contextlib.ExitStack()
        self._worker: Worker | None = None
        self._watch = Watch()
        accept_sigterm()

    def node(self) -> tuple[str, str]:
        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()

    def run(self, server: Any, packed: PackedPlan, index: int, incarnation: int, generation: int) -> Exception | str:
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
                    plan = self._context.enter_context(unpacked(packed))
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
        calls = [server.join.remote(worker.index, worker.incarnation)]

        def send(push: Push) -> None:
            calls.append(server.push.remote(sealed(push, push.contribution.payload)))

        loop = exchange(worker, send, perf_counter)
        next(loop)
        with contextlib.suppress(StopIteration):
            while True:
                loop.send(opened(ray.get(calls.pop())))

    def _beat(self, server: Any, index: int, incarnation: int, done: threading.Event) -> None:
        """Tells the server how long the present call into a simulator has taken, and learns when to stop."""
        watch, calls, moved_at = self._watch, -1, awake_time()
        while not done.wait(HEARTBEAT_SECONDS):
            if watch.calls != calls or not watch.in_environment:
                calls, moved_at = watch.calls, awake_time()
            try:
                stop = ray.get(server.heartbeat.remote(index, incarnation, awake_time() - moved_at))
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
