"""A worker's side of the exchange, against a real server that is a simulated distance away."""

import pytest

from rl_cluster.training.exchange import PROBE_EVERY, exchange
from tests.training.test_many_workers import team_of


def staleness_behind(round_trips, work_seconds=0.005, **settings):
    """Of each push of one worker, whose round trips take so long."""
    team, now, replies, staleness = team_of(2, backend="plain", envs_per_worker=1, **settings), [0.0], [], []
    worker, server, delays = team.workers[0], team.server, iter(round_trips)
    work = worker.work

    def timed_work(reply):
        now[0] += work_seconds
        return work(reply)

    def send(push):
        staleness.append(server.version - push.contribution.version)
        replies.append((now[0] + next(delays), server.push(push)[0], push.stats.steps))

    worker.work = timed_work
    loop = exchange(worker, send, lambda: now[0])
    next(loop)
    loop.send(server.join(0, 0))
    steps = set()
    while len(staleness) < len(round_trips):
        [(arrival, reply, rollout)], replies[:] = replies, []
        now[0] = max(now[0], arrival)
        steps.add(rollout)
        loop.send(reply)
    assert len(steps) == 1, "the length of a rollout must not follow the clock"
    return staleness


def test_a_near_server_is_waited_for_even_after_a_hiccup():
    assert set(staleness_behind([0.001] * 10 + [0.5, 0.5] + [0.001] * 5)) == {0}


@pytest.mark.parametrize("round_trip", [0.02, 10])
def test_a_long_round_trip_is_hidden_behind_the_next_rollout_with_one_push_in_flight(round_trip):
    assert staleness_behind([round_trip] * 12, work_seconds=0.05)[-5:] == [1] * 5


def test_the_worker_waits_again_when_the_server_recovers():
    staleness = staleness_behind([0.05] * 10 + [0.001] * 4 * PROBE_EVERY)
    assert staleness[9] == 1 and set(staleness[-10:]) == {0}


def test_a_job_that_fixes_its_rollouts_never_overlaps():
    assert set(staleness_behind([0.05] * 12, rollout_steps=8)) == {0}
