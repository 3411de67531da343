"""A server with its workers, as the driver sees them; and the team that runs in one process."""

import heapq
from time import monotonic
from typing import Any, Protocol

from rl_cluster.envs.env_batch import Halted, Watch
from rl_cluster.envs.loading import users_code
from rl_cluster.training.messages import Push, Reply, Snapshot, Status
from rl_cluster.training.plan import Plan
from rl_cluster.training.server import ParameterServer
from rl_cluster.training.worker import Worker

POLL_SECONDS = 0.25
# In simulated time, learning from a sample once costs this share of an environment step.
SAMPLE_EFFORT = 0.15


class ServerLost(Exception):
    """The driver answers by calling `start` again with the last checkpoint."""


class Team(Protocol):
    incidents: list[dict[str, Any]]  # Losses and restarts, each with `kind` and `message`; the driver takes them.

    def start(self, snapshot: Snapshot) -> None: ...

    def advance(self, seconds: float = POLL_SECONDS) -> Status:
        """Lets training go on for about so long at most."""

    def reject_claim(self) -> None:
        """The frozen weights did not meet the target, so training goes on."""

    def snapshot(self) -> Snapshot: ...

    def interrupt(self) -> None:
        """Makes `advance` return soon. Safe in a signal handler."""

    def halt(self, reason: str) -> Status:
        """Ends training; a snapshot can still be taken."""

    def close(self) -> None: ...


class LocalTeam:
    """Workers take turns. Each push takes a seeded, simulated time, which gives staleness as on a cluster."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.incidents: list[dict[str, Any]] = []
        self.workers: list[Worker] = []
        self._watch = Watch()
        self._now = 0.0
        self._ready: list[tuple[int, Reply]] = []
        self._in_flight: list[tuple[float, int, Push]] = []

    def start(self, snapshot: Snapshot) -> None:
        self.server = ParameterServer(self.plan, snapshot)
        self._rng = self.plan.rng(self.server.generation, 0)

    def _hire(self) -> None:
        indices = range(self.plan.job.worker_range[1])
        for index in indices:
            with users_code(f"starting worker {index}"):
                self.workers.append(Worker(self.plan, index, 0, self.server.generation, self._watch))
            self.server.expect(index, 0)
        self._ready = [(index, self.server.join(index, 0)) for index in indices]

    def advance(self, seconds: float = POLL_SECONDS) -> Status:
        server, deadline = self.server, monotonic() + seconds
        try:
            if not self.workers and not server.stop_reason:
                self._hire()
            while not (server.stop_reason or server.reports or server.freezer.has_news) and monotonic() < deadline:
                self.turn()
        except Halted:
            pass
        return server.poll()

    def turn(self) -> None:
        """One worker works, or one push arrives."""
        if self._ready:
            index, reply = self._ready.pop(0)
            with users_code(f"worker {index}"):
                push = self.workers[index].work(reply)
            effort = 1 + push.stats.steps + SAMPLE_EFFORT * push.stats.reused
            heapq.heappush(self._in_flight, (self._now + effort * self._rng.lognormal(0, 0.2), index, push))
        else:
            self._now, _, push = heapq.heappop(self._in_flight)
            self._ready += self.server.push(push).items()

    def reject_claim(self) -> None:
        self._ready += self.server.reject_claim().items()

    def snapshot(self) -> Snapshot:
        return self.server.snapshot()

    def interrupt(self) -> None:
        self._watch.halted = True

    def halt(self, reason: str) -> Status:
        self.server.halt(reason)
        return self.server.poll()

    def close(self) -> None:
        with users_code("closing an environment"):
            while self.workers:
                self.workers.pop().close()
