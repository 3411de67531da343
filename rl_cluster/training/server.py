"""The parameter server: master weights, statistics, membership and counters. It never waits for a worker."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np

from rl_cluster.clock import awake_time
from rl_cluster.envs.loading import users_code
from rl_cluster.errors import JobError, NonFinite, RunFailed
from rl_cluster.maths.moments import merged
from rl_cluster.methods.base import Context, Regime
from rl_cluster.training.learner_checks import Outcome, check_state, checked_step, saved_state
from rl_cluster.training.messages import Push, Reply, Snapshot, Status, Steering
from rl_cluster.training.plan import Plan
from rl_cluster.training.progress import REWARD_WINDOW, Progress
from rl_cluster.training.snapshotter import Snapshotter

# So many non-finite pushes within so many end the run.
FAULT_LIMIT, FAULT_WINDOW = 5, 1000
# A learner that is always due would otherwise keep workers that take turns with it from ever stepping again.
MOST_UPDATES_PER_STEP = 32


@dataclass
class Member:
    incarnation: int
    joined: bool = False
    sequence: int = 0
    pushes: int = 0
    episodes: int = 0
    env_calls_sent: int = 0
    moved_at: float = field(default_factory=awake_time)


class ParameterServer:
    """Calls that can end a synchronous round or a learner's step return the replies that are now due, by worker.

    If it is given `in_background`, a learner with a clock of its own takes its steps there, and whoever runs one passes
    its outcome to `stepped`. Otherwise the learner takes all the steps that are due before a call returns.
    """

    def __init__(
        self, plan: Plan, start: Snapshot, in_background: Callable[[Callable[[], Outcome]], None] | None = None
    ) -> None:
        self.job, self.steering = plan.job, Steering.of(start.record)
        self.method = plan.job.method.changed(self.steering.settings)
        self.generation: int = start.record["generation"]
        self.weights, self.statistics = start.weights, dict(start.statistics)
        self.progress = Progress(plan.job, start)
        self._setup = plan.setup(plan.rng(self.generation))
        with users_code("starting the learner"):
            self.learner = self.method.learner(self._setup, {name: array.copy() for name, array in start.rule.items()})
        for rows in chain((read() for read in start.stored_rows), [start.rows]):
            for name in rows:
                self.learner.rings[name].restore(rows[name])
        self._acting_size = plan.actor_size if plan.architecture.soft else None
        self._in_background = in_background if self.learner.own_clock else None
        self._is_stepping = self._is_behind = self._round_is_closed = False
        self.members: dict[int, Member] = {}
        self.stop_reason: str | None = self.progress.stop_reason()
        self.failure: str | None = None
        self.reports: list[dict[str, Any]] = []
        self.snapshotter = Snapshotter(self.progress)
        self.awaits_callbacks = False
        self._repeats, self._env_calls_made = plan.repeats, 0
        self._notices: list[str] = []
        self._incidents: list[dict[str, str]] = []
        self._faults: deque[int] = deque(maxlen=FAULT_LIMIT)
        self._retired: dict[int, int] = {}
        self._assignments: dict[int, Any] = {}
        self._gathered: list[Push] = []  # Waiting to go to the learner.
        self._received: list[Push] = []  # With the learner, and waiting for its next step.
        self._held: dict[int, Push] = {}  # Synchronous methods: this turn's pushes, unanswered.
        self._round: list[Push] = []  # Those of the round's earlier turns, if it has too few workers for one.
        self._paused: set[int] = set()  # Synchronous methods: workers whose reply awaits the update or the driver.
        self._ahead: dict[int, float] = {}  # Asynchronous methods: workers that wait for the learner, and since when.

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
            self._ahead.pop(worker, None)
            if self._held.pop(worker, None):
                self.progress.counts["gradients_dropped"] += 1
        return self._close_round() | self._pace()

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
        if self._is_over:
            return {push.worker: self._reply(push.worker, push.incarnation)}
        counted = push.contribution.payload is not None or push.fault is not None
        counts["gradients_pushed"] += counted
        if not member or push.sequence <= member.sequence or push.generation != self.generation:
            # From a replaced worker, a repeat, or from before a rollback.
            counts["gradients_dropped"] += counted
            waits = member and push.worker in {*self._held, *self._paused, *self._ahead}
            return {} if waits else {push.worker: self._reply(push.worker, push.incarnation)}
        member.sequence, member.moved_at = push.sequence, awake_time()
        if counted:  # A worker has not shown that it is healthy until it has learned from what it played.
            member.pushes += 1
            member.episodes += len(push.stats.episodes)
        self._incidents += push.stats.incidents
        self._env_calls_made = max(self._env_calls_made, push.stats.env_calls_made)
        if not self.method.asynchronous:
            self._held[push.worker] = push
            return self._close_round()
        if counted:
            self._gather(push)
        else:
            self.progress.add(push.stats, None)
            self._absorb([push])
        self._ahead[push.worker] = awake_time()
        self._learn()
        self._review()
        return self._pace()

    @property
    def _is_over(self) -> bool:
        """The budget can run out during the learner's step, whose result still counts."""
        return bool(self.stop_reason or (self._is_stepping and self.progress.stop_reason()))

    def _pace(self) -> dict[int, Reply]:
        """While a paced learner is behind, only the workers that its next batch needs go on, the longest waiting first.

        More would only make the experience stale, and fill the server's memory.
        """
        count = len(self._ahead)
        if self._ahead and self._is_stepping and (regime := self._regime()).paced and not self._is_over:
            missing = regime.pushes_per_update - len(self._gathered)
            if self._is_behind or missing <= 0:
                count = missing - (self._live_workers() - len(self._ahead))
        replies = {}
        for worker in list(self._ahead)[: max(0, count)]:
            replies[worker] = self._reply(worker, self.members[worker].incarnation)
            replies[worker].held_seconds = awake_time() - self._ahead.pop(worker)
        return replies

    def _close_round(self) -> dict[int, Reply]:
        if not (self._held or self._round) or self.members.keys() - self._held.keys() - self._paused:
            return {}
        held, self._held, regime = self._held, {}, self._regime()
        self._round += [held[worker] for worker in sorted(held)]
        self._paused |= held.keys()
        size = regime.pushes_per_update if regime.paced else len(self._round)
        if (missing := size - len(self._round)) > 0:  # Those who are there stand in for absent workers.
            return self._resume(sorted(self._paused)[:missing])
        pushes, self._round = self._round, []
        self.progress.counts["gradients_dropped"] += len(pushes[size:])  # A newcomer's, which no absent worker needs.
        for push in pushes[:size]:
            self._gather(push)
        self._round_is_closed = True
        self._learn()
        return self._open_round()

    def _open_round(self) -> dict[int, Reply]:
        if self._is_stepping or not self._round_is_closed:
            return {}
        self._round_is_closed = False
        self._assignments = self.learner.assignments(sorted(self.members))
        self._review()
        return self._release()

    def _release(self) -> dict[int, Reply]:
        # Were training to go on while the driver decides, what it decides would take effect at a step set by the clock.
        awaits_driver = self._repeats and (self.snapshotter.awaits_confirmation or self.awaits_callbacks)
        if (awaits_driver or self._round_is_closed) and not self.stop_reason:
            return {}
        return {} if self._round else self._resume(sorted(self._paused))

    def _resume(self, workers: list[int]) -> dict[int, Reply]:
        self._paused -= set(workers)
        return {worker: self._reply(worker, self.members[worker].incarnation) for worker in workers}

    def reject_target(self) -> dict[int, Reply]:
        self.snapshotter.reject_target()
        return self._release()

    def steer(self, steering: Steering) -> dict[int, Reply]:
        """The callbacks have had the reports so far."""
        self.steering, self.method = steering, self.job.method.changed(steering.settings)
        self.awaits_callbacks = bool(self.reports)
        return self._release()

    def _gather(self, push: Push) -> None:
        contribution = push.contribution
        with np.errstate(all="ignore"):
            payload = contribution.payload
            broken = isinstance(payload, np.ndarray) and not np.isfinite(np.vdot(payload, payload))
        if push.fault or broken:
            self._fault(f"worker {push.worker}: {push.fault or 'the gradient is not finite'}", 1)
            return
        self.progress.add(push.stats, self.version - contribution.version)
        self.progress.add_losses(contribution.metrics)
        if self.version - contribution.version > self._regime().max_staleness:
            self.progress.counts["gradients_dropped"] += 1
            self._absorb([push])
        else:
            self._gathered.append(push)

    def _fault(self, message: str, pushes: int) -> None:
        counts = self.progress.counts
        counts["gradients_dropped"] += pushes
        self._faults.append(counts["gradients_pushed"])
        self._notices.append(f"{message}; that rollout was dropped")
        if len(self._faults) == FAULT_LIMIT and self._faults[-1] - self._faults[0] < FAULT_WINDOW:
            self.failure = f"{message}. That has happened {FAULT_LIMIT} times, so the run ends"

    def _learn(self, ending: bool = False) -> None:
        """Hands the learner the pushes for an update, and has it step for as long as it has work to do."""
        enough = 1 if ending or self._round_is_closed else self._regime().pushes_per_update
        while not (self._is_stepping or self.failure or (self.stop_reason and not ending)):
            if not self.learner.own_clock and len(self._gathered) < enough:
                return
            context = self._context()
            if not self._hand_over(enough, context):
                return
            step = partial(checked_step, self.learner, self.weights, context, self._setup.frozen)
            if self._in_background and not ending:
                self._is_stepping = True
                self._in_background(step)
            else:
                self._publish(step())
                if ending or (self.job.stop.seconds and self.progress.seconds >= self.job.stop.seconds):
                    return

    def _hand_over(self, enough: int, context: Context) -> bool:
        """Returns whether a step is due."""
        try:
            with users_code("the learner"):
                self.learner.method = self.method.at(context)
                if fresh := len(self._gathered) >= enough:
                    exact = self.method.asynchronous and self._regime().paced and not self.stop_reason
                    count = enough if exact else len(self._gathered)
                    self._received, self._gathered = self._gathered[:count], self._gathered[count:]
                    self.learner.receive([push.contribution for push in self._received], context)
                check_state(self.learner.state)
                if (fresh or self.version < MOST_UPDATES_PER_STEP * context.steps) and self.learner.is_due(context):
                    return True
        except (RunFailed, JobError) as error:
            self.failure = str(error)
        self._accept()
        return False

    def stepped(self, outcome: Outcome) -> dict[int, Reply]:
        self._is_stepping = False
        if not self.stop_reason:  # Or else the last weights have been frozen, and must stay the last.
            self._publish(outcome)
            if self.method.asynchronous:
                self._review()
            self._learn()
        self._is_behind = self._is_stepping  # The next batch was there before the learner was ready for it.
        if self.failure:
            return self.halt("failure")
        return self._open_round() | self._pace()

    def _publish(self, outcome: Outcome) -> None:
        if isinstance(outcome, NonFinite):
            senders = ", ".join(str(push.worker) for push in self._received)
            self._fault(f"{f'worker {senders}' if senders else 'the learner'}: {outcome}", len(self._received))
            self._received = []
        elif isinstance(outcome, Exception):
            self.failure = str(outcome)
        else:
            self.weights, metrics = outcome
            self._accept()
            self.progress.counts["updates"] += 1
            self.progress.add_losses(metrics)

    def _accept(self) -> None:
        if self._received:
            self._absorb(self._received)
            self.progress.counts["gradients_applied"] += len(self._received)
            self._received = []

    def _absorb(self, pushes: list[Push]) -> None:
        own = reduce(merged, (push.stats.statistics | push.contribution.moments for push in pushes))
        self.statistics = self.method.merge(self.statistics, own)
        if rewards := self.statistics.get("rewards"):
            self.progress.rewards = self.statistics["rewards"] = rewards.at_most(REWARD_WINDOW)

    def _review(self) -> None:
        self.failure = self.failure or self.progress.unseen_stop_key()
        if reason := "failure" if self.failure else self.progress.stop_reason():
            if self.failure or not self._is_stepping:
                self._stop(reason)
        else:
            # An evaluation that was asked for gets a line of metrics to itself.
            self._report(forced=self.snapshotter.review(self.weights, self.statistics, ended=False))

    def _report(self, forced: bool) -> None:
        if self.progress.report_due(forced):
            self.awaits_callbacks = bool(self.job.callbacks)
            settings = self.steering.settings | self.method.at(self._context()).reported_settings()
            self.reports.append(self.progress.report(self._live_workers(), settings))

    def _stop(self, reason: str) -> None:
        if not self.stop_reason:
            self.stop_reason = reason
            self.progress.stop_clock()
            self._learn(ending=True)
            self.snapshotter.review(self.weights, self.statistics, ended=True)
            self._report(forced=True)

    def halt(self, reason: str) -> dict[int, Reply]:
        self._stop(reason)
        held, self._held = self._held, {}
        self.progress.counts["gradients_dropped"] += len(held) + len(self._round)
        self._round = []
        self._paused |= held.keys()
        return self._release() | self._pace()

    def _regime(self) -> Regime:
        return self.method.regime(self._setup.workload)

    def _context(self) -> Context:
        progress = self.progress
        remaining = 1 - progress.fraction, 1 - progress.fraction_of_steps
        return Context(self.version, self.statistics, progress.steps, len(self.members), *remaining)

    def _reply(self, worker: int, incarnation: int) -> Reply:
        member, calls = self._member(worker, incarnation), self.steering.env_calls
        stop, assignment = self._is_over or not member, self._assignments.get(worker)
        weights = self.weights[: self._acting_size] if self._acting_size else self.weights
        reply = Reply(self.generation, weights, self._context(), stop, assignment, self.steering.settings)
        if member:
            reply.env_calls = {place: calls[place] for place in range(member.env_calls_sent, len(calls))}
            member.env_calls_sent = len(calls)
        return reply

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
            frozen=self.snapshotter.take(),
            silence={
                worker: awake_time() - member.moved_at for worker, member in self.members.items() if member.joined
            },
            pushes={worker: member.pushes for worker, member in self.members.items()},
            episodes={worker: member.episodes for worker, member in self.members.items()},
            stop_reason=self.stop_reason or self.progress.stop_reason(),
            failure=self.failure,
            incidents=self._incidents,
            env_calls_made=self._env_calls_made,
        )
        self.reports, self._notices, self._incidents = [], [], []
        return status

    def snapshot(self, rows_from: dict[str, int] | None = None) -> Snapshot:
        """Only between the learner's steps. `rows_from` asks for the rows of its rings, from these numbers on."""
        record = self.progress.record() | {"generation": self.generation}
        # A run that starts from this snapshot has lost the pushes that now wait.
        record["gradients_dropped"] += len(self._gathered) + len(self._received) + len(self._held) + len(self._round)
        rings = {} if rows_from is None else self.learner.rings
        rows = {name: ring.since((rows_from or {}).get(name, 0)) for name, ring in rings.items()}
        return Snapshot(self.weights, self.statistics, saved_state(self.learner.state), record, rows)
