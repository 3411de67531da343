"""A worker's side of the exchange: the one loop that runs on Ray and in the one-process team."""

from collections import deque
from collections.abc import Callable, Generator
from statistics import median

from rl_cluster.envs.loading import users_code
from rl_cluster.training.messages import Push, Reply
from rl_cluster.training.worker import Worker

# A round trip on one machine takes less than this even when it is busy, and hiding it would gain nothing.
QUICK_SECONDS = 0.008
PROBE_EVERY = 25


def exchange(worker: Worker, send: Callable[[Push], None], clock: Callable[[], float]) -> Generator[None, Reply, None]:
    """Yields whenever it waits for the server's next reply, the first of which answers the worker's joining.

    While an asynchronous method's server is far away or busy, the worker keeps one push in flight as it works.
    """
    job = worker.plan.job
    may_overlap = job.method.asynchronous and job.method.rollout_steps == "auto" and job.worker_range[1] > 1
    round_trips: deque[float] = deque(maxlen=5)
    in_flight = overlaps = False
    usual_work = waited = 0.0
    pushes = 0
    reply = yield
    while not reply.stop:
        started = clock()
        with users_code(f"worker {worker.index}"):
            push = worker.work(reply)
        worked, pushes = clock(), pushes + 1
        usual_work += (worked - started - usual_work) / min(pushes, 10)
        if in_flight:
            reply = yield
        push.stats.seconds["waiting"], sent = waited, clock()
        send(push)
        # With a push in flight the round trip cannot be timed, so now and then one is waited for.
        if not (in_flight := overlaps and pushes % PROBE_EVERY != 0):
            reply = yield
            round_trips.append(clock() - sent - reply.held_seconds)
            timed = may_overlap and len(round_trips) == round_trips.maxlen
            overlaps = timed and median(round_trips) > max(QUICK_SECONDS, usual_work / 8)
        waited = clock() - worked
