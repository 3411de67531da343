"""The team that runs in one process."""

import heapq
from collections.abc import Generator
from time import monotonic
from typing import Any

from rl_cluster.envs.env_batch import Halted, Watch
from rl_cluster.envs.loading import users_code
from rl_cluster.training.exchange import exchange
from rl_cluster.training.messages import Push, Reply, Snapshot, Status, Steering
from rl_cluster.training.plan import Plan
from rl_cluster.training.server import ParameterServer
from rl_cluster.training.team import POLL_SECONDS
from rl_cluster.training.worker import Worker


class LocalTeam:
    """Workers take turns. Each push takes a seeded, simulated time, which gives staleness as on a cluster."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.incidents: list[dict[str, Any]] = []
        self.workers: list[Worker] = []
        self._exchanges: list[Generator[None, Reply, None]] = []
        self._watch = Watch()
        self._now = 0.0
        self._ready: list[tuple[int, Reply]] = []
        self._in_flight: list[tuple[float, int, Push]] = []

    def start(self, snapshot: Snapshot) -> None:
        self.server = ParameterServer(self.plan, snapshot)
        self._rng = self.plan.rng(self.server.generation, 0)

    def _start_workers(self) -> None:
        indices = range(self.plan.job.worker_range[1])
        for index in indices:
            with users_code(f"starting worker {index}"):
                self.workers.append(Worker(self.plan, index, 0, self.server.generation, self._watch))
            # The simulated server is next door, so no time passes while a worker waits for it.
            self._exchanges.append(exchange(self.workers[index], self._send, clock=lambda: 0.0))
            next(self._exchanges[index])
            self.server.expect(index, 0)
        self._ready = [(index, self.server.join(index, 0)) for index in indices]

    def advance(self, seconds: float = POLL_SECONDS) -> Status:
        server, deadline = self.server, monotonic() + seconds
        try:
            if not self.workers and not server.stop_reason:
                self._start_workers()
            while not (server.stop_reason or server.reports or server.snapshotter.has_news) and monotonic() < deadline:
                self.turn()
        except Halted:
            pass
        return server.poll()

    def turn(self) -> None:
        """One worker works, or one push arrives."""
        if self._ready:
            index, reply = self._ready.pop(0)
            self._exchanges[index].send(reply)
        else:
            self._now, _, push = heapq.heappop(self._in_flight)
            self._ready += self.server.push(push).items()

    def _send(self, push: Push) -> None:
        effort = 1 + push.stats.steps
        heapq.heappush(self._in_flight, (self._now + effort * self._rng.lognormal(0, 0.2), push.worker, push))

    def reject_target(self) -> None:
        self._ready += self.server.reject_target().items()

    def steer(self, steering: Steering) -> None:
        self._ready += self.server.steer(steering).items()

    def snapshot(self, rows_from: dict[str, int] | None = None) -> Snapshot:
        return self.server.snapshot(rows_from)

    def interrupt(self) -> None:
        self._watch.halted = True

    def halt(self, reason: str) -> Status:
        self.server.halt(reason)
        return self.server.poll()

    def close(self) -> None:
        with users_code("closing an environment"):
            while self.workers:
                self.workers.pop().close()
