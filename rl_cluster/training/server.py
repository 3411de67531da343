"""The parameter server: master weights, optimiser, statistics and counters. It never waits for a worker."""

from collections import deque
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from rl_cluster.clock import awake_time
from rl_cluster.errors import NonFinite
from rl_cluster.maths.moments import Statistics, merged
from rl_cluster.methods.learner import Context
from rl_cluster.methods.updates import Contribution, Order, Updater
from rl_cluster.training.candidates import Freezer
from rl_cluster.training.messages import Push, Reply, Snapshot, Status, WorkerStats
from rl_cluster.training.plan import Plan
from rl_cluster.training.progress import REWARD_WINDOW, Progress

# So many non-finite pushes within so many end the run.
FAULT_LIMIT, FAULT_WINDOW = 5, 1000
# A push this many times as stale as the usual one is dropped.
STALENESS_MARGIN = 16


@dataclass
class Member:
    incarnation: int
    joined: bool = False
    sequence: int = 0
    pushes: int = 0
    episodes: int = 0
    unlearned: WorkerStats | None = None  # A rollout whose change in weights is still to come.
    moved_at: float = field(default_factory=awake_time)


class ParameterServer:
    """Calls that can end a synchronous round return the replies that are now due, by worker."""

    def __init__(self, plan: Plan, start: Snapshot) -> None:
        self.job = job = plan.job
        self.generation: int = start.record["generation"]
        self.weights, self.statistics = start.weights, dict(start.statistics)
        self.progress = Progress(job, start)
        state = {name: array.copy() for name, array in start.rule.items()}
        sizes = (plan.actor_size, len(self.weights))
        self.updater = Updater(job, plan.architecture, sizes, state, plan.rng(self.generation))
        self.members: dict[int, Member] = {}
        self.stop_reason: str | None = self.progress.stop_reason()
        self.failure: str | None = None
        self.reports: list[dict[str, Any]] = []
        self.freezer = Freezer(self.progress)
        self._pauses_for_claims = plan.repeats
        self._notices: list[str] = []
        self._incidents: list[dict[str, str]] = []
        self._faults: deque[int] = deque(maxlen=FAULT_LIMIT)
        self._retired: dict[int, int] = {}
        self._orders: dict[int, list[Order]] = {}
        self._gathered: list[tuple[Push, int]] = []  # With its staleness: waiting for the next update.
        self._held: dict[int, Push] = {}  # Synchronous methods: this round's pushes, unanswered.
        self._paused: set[int] = set()  # Synchronous methods: workers whose reply awaits the verdict on a claim.

    @property
    def version(self) -> int:
        return self.progress.counts["updates"]

    def expect(self, worker: int, incarnation: int) -> None:
        """Makes the first synchronous round wait for this worker, so that runs repeat."""
        self.members.setdefault(worker, Member(incarnation))

    def join(self, worker: int, incarnation: int) -> Reply:
        if incarnation > self._retired.get(worker, -1):
            self.members[worker] = Member(incarnation, joined=True)
            self.progress.start_clock()
        return self._reply(worker, incarnation)

    def leave(self, worker: int, incarnation: int) -> dict[int, Reply]:
        self._retired[worker] = max(incarnation, self._retired.get(worker, -1))
        if self._member(worker, incarnation):
            del self.members[worker]
            self._paused.discard(worker)
            if self._held.pop(worker, None):
                self.progress.counts["gradients_dropped"] += 1
        return self._close_round()

    def heartbeat(self, worker: int, incarnation: int, stuck_seconds: float) -> bool:
        """Returns whether the worker should stop."""
        if member := self._member(worker, incarnation):
            member.moved_at = max(member.moved_at, awake_time() - stuck_seconds)
        return self.stop_reason is not None or incarnation <= self._retired.get(worker, -1)

    def _member(self, worker: int, incarnation: int) -> Member | None:
        member = self.members.get(worker)
        return member if member and member.incarnation == incarnation else None

    def push(self, push: Push) -> dict[int, Reply]:
        counts, member = self.progress.counts, self._member(push.worker, push.incarnation)
        if self.stop_reason:
            return {push.worker: self._reply(push.worker, push.incarnation)}
        counted = push.payload is not None or push.fault is not None
        counts["gradients_pushed"] += counted
        if not member or push.sequence <= member.sequence or push.generation != self.generation:
            # From a replaced worker, a repeat, or from before a rollback.
            counts["gradients_dropped"] += counted
            waits = member and (push.worker in self._held or push.worker in self._paused)
            return {} if waits else {push.worker: self._reply(push.worker, push.incarnation)}
        member.sequence, member.moved_at = push.sequence, awake_time()
        member.pushes += 1
        member.episodes += len(push.stats.episodes)
        self._incidents += push.stats.incidents
        if not self.job.preset.asynchronous:
            self._held[push.worker] = push
            return self._close_round()
        if member.unlearned:  # Counted only now, so that the run does not end before the rollout has had its say.
            self.progress.add(member.unlearned, None)
        member.unlearned = None if counted else push.stats
        if counted:
            self._gather(push)
        else:
            self._absorb(push.stats.statistics)
        if len(self._gathered) >= self._pushes_per_update():
            self._update()
        self._review()
        return {push.worker: self._reply(push.worker, push.incarnation)}

    def _pushes_per_update(self) -> int:
        """Averaging half the workers' pushes keeps staleness near two updates, however many workers there are."""
        if not self.job.preset.asynchronous:
            return len(self.members)
        if self.job.preset.sends == "change":
            return 1
        return max(1, len(self.members) // 2) if self.job.pushes_per_update == "auto" else self.job.pushes_per_update

    def _max_staleness(self) -> int:
        if self.job.max_staleness != "auto":
            return self.job.max_staleness
        return STALENESS_MARGIN * max(2, len(self.members) // self._pushes_per_update())

    def _close_round(self) -> dict[int, Reply]:
        if not self._held or self._held.keys() != self.members.keys():
            return {}
        held, self._held = self._held, {}
        for worker in sorted(held):
            self._gather(held[worker])
        self._update()
        self._orders = self.updater.orders(sorted(self.members))
        self._review()
        self._paused |= held.keys()
        # Were training to go on meanwhile, the step at which the run ends would depend on the clock.
        return (
            {} if self._pauses_for_claims and self.freezer.claim_is_open and not self.stop_reason else self._release()
        )

    def _release(self) -> dict[int, Reply]:
        paused, self._paused = self._paused, set()
        return {worker: self._reply(worker, self.members[worker].incarnation) for worker in sorted(paused)}

    def reject_claim(self) -> dict[int, Reply]:
        self.freezer.reject_claim()
        return self._release()

    def _gather(self, push: Push) -> None:
        staleness = self.version - push.version
        with np.errstate(all="ignore"):
            broken = isinstance(push.payload, np.ndarray) and not np.isfinite(push.payload @ push.payload)
        if push.fault or broken:
            self._fault(f"worker {push.worker}: {push.fault or 'the gradient is not finite'}", 1)
            return
        self.progress.add(push.stats, staleness)
        if staleness > self._max_staleness():
            self.progress.counts["gradients_dropped"] += 1
            self._absorb(push.stats.statistics)
        else:
            self._gathered.append((push, staleness))

    def _fault(self, message: str, pushes: int) -> None:
        counts = self.progress.counts
        counts["gradients_dropped"] += pushes
        self._faults.append(counts["gradients_pushed"])
        self._notices.append(f"{message}; that rollout was dropped")
        if len(self._faults) == FAULT_LIMIT and self._faults[-1] - self._faults[0] < FAULT_WINDOW:
            self.failure = f"{message}. That has happened {FAULT_LIMIT} times, so the run ends"

    def _update(self) -> None:
        gathered, self._gathered = self._gathered, []
        if not gathered:
            return
        started = awake_time()
        own: Statistics = reduce(merged, (push.stats.statistics for push, _ in gathered))
        parts = [
            Contribution(push.payload, age * push.stats.reused / self.job.minibatch_size) for push, age in gathered
        ]
        try:
            with np.errstate(all="ignore"):
                weights = self.updater.update(self.weights, parts, self._context(), own)
                if not np.isfinite(weights @ weights):
                    raise NonFinite("the updated weights are not finite")
        except NonFinite as error:
            self._fault(f"worker {', '.join(str(push.worker) for push, _ in gathered)}: {error}", len(gathered))
            return
        # Replaced, never changed in place: replies and snapshots hold on to the old ones.
        self.weights = weights
        self._absorb(own)
        self.progress.counts["gradients_applied"] += len(gathered)
        self.progress.counts["updates"] += 1
        self.progress.add_losses(self.updater.losses)
        if (busy := awake_time() - started) > 1:  # No heartbeat could get through meanwhile.
            for member in self.members.values():
                member.moved_at += busy

    def _absorb(self, statistics: Statistics) -> None:
        self.statistics = merged(self.statistics, statistics)
        if advantages := statistics.get("advantages"):
            window = advantages.size * (self._context().peers if self.job.preset.sends == "change" else 1)
            self.statistics["advantages"] = self.statistics["advantages"].at_most(window)
        if rewards := self.statistics.get("rewards"):
            self.progress.rewards = self.statistics["rewards"] = rewards.at_most(REWARD_WINDOW)

    def _review(self) -> None:
        self.failure = self.failure or self.progress.unseen_stop_key()
        if reason := "failure" if self.failure else self.progress.stop_reason():
            self.halt(reason)
        else:
            # An evaluation that was asked for gets a line of metrics to itself.
            self._report(forced=self.freezer.review(self.weights, self.statistics, ended=False))

    def _report(self, forced: bool) -> None:
        if self.progress.report_due(forced):
            self.reports.append(self.progress.report(self._live_workers(), self._rate()))

    def halt(self, reason: str) -> dict[int, Reply]:
        if not self.stop_reason:
            self.stop_reason = reason
            self.progress.stop_clock()
            self._update()
            self.freezer.review(self.weights, self.statistics, ended=True)
            self._report(forced=True)
        held, self._held = self._held, {}
        self.progress.counts["gradients_dropped"] += len(held)
        self._paused |= held.keys()
        return self._release()

    def _rate(self) -> float:
        return 1 - self.progress.fraction if self.job.schedule == "linear" else 1.0

    def _context(self) -> Context:
        peers = {"batch": 1, "change": len(self.members)}.get(self.job.preset.sends, self._pushes_per_update())
        return Context(self.version, self.statistics, self._rate(), peers)

    def _reply(self, worker: int, incarnation: int) -> Reply:
        stop = self.stop_reason is not None or not self._member(worker, incarnation)
        orders = self._orders.get(worker, [])
        return Reply(self.generation, self.weights, self._context(), self.progress.steps, orders, stop)

    def _live_workers(self) -> int:
        return sum(member.joined for member in self.members.values())

    def poll(self) -> Status:
        """Time can be up while no push comes; the driver, told so, calls `halt`."""
        status = Status(
            steps=self.progress.steps,
            seconds=self.progress.seconds,
            workers=self._live_workers(),
            reports=self.reports,
            notices=self._notices,
            frozen=self.freezer.take(),
            silence={
                worker: awake_time() - member.moved_at for worker, member in self.members.items() if member.joined
            },
            pushes={worker: member.pushes for worker, member in self.members.items()},
            episodes={worker: member.episodes for worker, member in self.members.items()},
            stop_reason=self.stop_reason or self.progress.stop_reason(),
            failure=self.failure,
            incidents=self._incidents,
        )
        self.reports, self._notices, self._incidents = [], [], []
        return status

    def snapshot(self) -> Snapshot:
        record = self.progress.record() | {"generation": self.generation}
        # A run that starts from this snapshot has lost the pushes that now wait.
        record["gradients_dropped"] += len(self._gathered) + len(self._held)
        return Snapshot(
            self.weights,
            self.statistics,
            {name: array.copy() for name, array in self.updater.state.items()},
            record,
        )
