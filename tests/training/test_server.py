"""The exchange, seen from the server. With SGD at a step size of 1, the weights show exactly what was applied."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_cluster.job_loading import make_job
from rl_cluster.maths.moments import Moments
from rl_cluster.methods.base import Contribution
from rl_cluster.runs.preparation import prepare
from rl_cluster.training.messages import Push, Snapshot, WorkerStats
from rl_cluster.training.server import FAULT_LIMIT, ParameterServer

JOB = {"env": "tests.witnesses:Witness", "algorithm": "a3c", "workers": 0, "network": {"hidden": []}}
JOB |= {"optimizer": "sgd", "learning_rate": 1, "critic_learning_rate": 1, "max_grad_norm": 0}


def serving(workers=2, **settings):
    defaults = {} if "algorithm" in settings else {"pushes_per_update": 1}
    plan, start, _ = prepare(make_job(JOB | defaults | {"interleave": workers} | settings))
    server = ParameterServer(plan, Snapshot(np.zeros_like(start.weights), {}, {}, {"generation": 1}))
    for worker in range(workers):
        server.join(worker, 0)
    return server


def push(server, worker, gradient=1.0, version=None, **fields):
    member = server.members.get(worker)
    stats = WorkerStats(steps=10, statistics={"returns": Moments.of(np.ones(10))})
    contribution = Contribution(np.full_like(server.weights, gradient), server.version if version is None else version)
    fresh = Push(worker, 0, member.sequence + 1 if member else 1, server.generation, contribution, stats)
    return server.push(dataclasses.replace(fresh, **fields))


def books(server):
    record = server.snapshot().record
    return tuple(record[f"gradients_{name}"] for name in ("pushed", "applied", "dropped"))


def test_a_push_is_applied_at_once_and_answered_with_fresh_weights():
    server = serving()
    first, second = push(server, 0, 2)[0], push(server, 0, 3)[0]
    assert (first.weights[0], first.context.version, first.stop) == (-2, 1, False)
    assert (second.weights[0], second.context.version) == (-5, 2)


def test_a_repeat_is_answered_but_not_applied():
    server = serving()
    push(server, 0, sequence=1)
    push(server, 0, sequence=2)
    assert [push(server, 0, sequence=again)[0].weights[0] for again in (2, 1)] == [-2, -2]
    assert (books(server), server.progress.steps) == ((4, 2, 2), 20)


def test_a_push_from_before_a_rollback_is_dropped():
    server = serving()
    reply = push(server, 0, generation=0)[0]
    assert (reply.weights[0], reply.generation, books(server)) == (0, 1, (1, 0, 1))


def test_a_replaced_worker_is_told_to_stop_and_cannot_return():
    server = serving()
    server.leave(0, 0)
    server.join(0, 1)
    assert server.join(0, 0).stop and server.heartbeat(0, 0, 0)
    assert push(server, 0, incarnation=0)[0].stop
    assert not push(server, 0, incarnation=1)[0].stop
    assert books(server) == (2, 1, 1)


def test_staleness_is_measured_and_bounded():
    server = serving(max_staleness=2)
    for _ in range(2):
        push(server, 0)
    push(server, 1, version=0)
    assert books(server) == (3, 3, 0)
    push(server, 1, version=0)
    assert (books(server), server.version) == ((4, 3, 1), 3)
    server.halt("steps")
    report = server.poll().reports[-1]
    assert (report["staleness_mean"], report["staleness_max"], report["steps"]) == ((0 + 0 + 2 + 3) / 4, 3, 40)


def test_pushes_can_be_averaged_and_still_nobody_waits():
    server = serving(pushes_per_update=2)
    assert push(server, 0, 2)[0].weights[0] == 0
    assert push(server, 1, 4)[1].weights[0] == -3


def test_a_falling_step_size_follows_the_steps():
    server = serving(schedule="linear", stop={"steps": 40})
    replies = [push(server, 0)[0] for _ in range(4)]
    assert [reply.context.remaining for reply in replies] == [0.75, 0.5, 0.25, 0]
    assert [reply.weights[0] for reply in replies] == [-0.75, -1.25, -1.5, -1.5]
    assert [reply.stop for reply in replies] == [False, False, False, True]


def test_a_long_gradient_is_clipped():
    server = serving(max_grad_norm=0.5)
    assert np.linalg.norm(push(server, 0, 100)[0].weights) == pytest.approx(0.5)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_gradient_that_is_not_finite_touches_nothing_and_repeats_end_the_run(value):
    server = serving(optimizer="adam")
    push(server, 0)
    before = server.snapshot()
    push(server, 1, value)
    after, status = server.snapshot(), server.poll()
    np.testing.assert_equal(
        (after.weights, after.rule, after.statistics), (before.weights, before.rule, before.statistics)
    )
    assert "worker 1: the gradient is not finite" in status.notices[0] and not status.stop_reason
    replies = [push(server, 1, value)[1] for _ in range(FAULT_LIMIT - 1)]
    assert replies[-1].stop and "worker 1: the gradient" in server.poll().failure


def test_a_synchronous_round_waits_for_all_and_adds_in_worker_order():
    gradients, results = {0: 1e8, 1: -1e8, 2: 3}, set()  # In float32, any other order loses the 3.
    for order in ([0, 1, 2], [2, 0, 1], [1, 2, 0]):
        server = serving(3, algorithm="a2c")
        *early, last = [push(server, worker, gradients[worker]) for worker in order]
        assert early == [{}, {}] and last.keys() == {0, 1, 2}
        results |= {float(reply.weights[0]) for reply in last.values()}
    assert results == {-1}


def test_those_who_are_left_fill_a_round_so_that_its_batch_stays_the_same():
    server = serving(3, algorithm="a2c")
    push(server, 0, 2)
    push(server, 1, 100)
    assert server.leave(1, 0) == {}
    assert [server.leave(2, 0)[0].weights[0], push(server, 0, 3)[0].weights[0]] == [0, 0]
    assert (push(server, 0, 7)[0].weights[0], books(server)) == (-4, (4, 3, 1))


def test_a_worker_that_joins_a_round_that_is_being_filled_does_not_make_it_larger():
    server = serving(3, algorithm="a2c")
    server.leave(2, 0)
    push(server, 0, 3)
    assert list(push(server, 1, 3)) == [0]
    server.join(2, 1)
    assert push(server, 0, 6) == {}
    replies = push(server, 2, 100, incarnation=1)
    assert (list(replies), replies[0].weights[0], books(server)) == ([0, 1, 2], -4, (4, 3, 1))


def test_an_update_averages_as_many_gradients_however_many_workers_are_alive():
    server = serving(8, pushes_per_update="auto")
    for worker in range(1, 8):
        server.leave(worker, 0)
    assert [push(server, 0)[0].context.version for _ in range(8)] == [0, 0, 0, 1, 1, 1, 1, 2]


def test_a_decaying_step_size_follows_the_steps_and_not_the_seconds():
    server = serving(schedule="decay", stop={"steps": 40, "seconds": 1000})
    server.progress._earlier_seconds = 900
    assert [push(server, 0)[0].weights[0] for _ in range(4)] == pytest.approx([-0.75, -1.25, -1.5, -1.55])


def test_a_repeat_does_not_fill_a_round_and_a_halt_releases_it():
    server = serving(algorithm="a2c")
    assert push(server, 0, sequence=1) == push(server, 0, sequence=1) == {}
    assert server.halt("signal")[0].stop
    assert books(server) == (2, 0, 2)


EVENTS = st.sampled_from(["push"] * 5 + ["repeat", "stale", "rolled back", "nan", "replace"])


@pytest.mark.parametrize("settings", [{}, {"pushes_per_update": 2}, {"algorithm": "a2c"}])
@given(events=st.lists(st.tuples(EVENTS, st.integers(0, 2)), min_size=10, max_size=40))
def test_pushed_is_always_applied_plus_dropped(settings, events):
    server, waiting = serving(3, **settings), set()
    for event, worker in events:
        member = server.members[worker]
        if event == "replace":
            waiting -= {worker, *server.leave(worker, member.incarnation)}
            server.join(worker, member.incarnation + 1)
        elif event == "repeat" or worker not in waiting:
            changes = {
                "repeat": {"sequence": member.sequence},
                "stale": {"version": server.version - 1000},
                "rolled back": {"generation": 0},
                "nan": {"gradient": np.nan},
            }
            answered = push(server, worker, incarnation=member.incarnation, **changes.get(event, {}))
            waiting = (waiting | {worker}) - answered.keys()
        pushed, applied, dropped = books(server)
        assert pushed == applied + dropped and np.isfinite(server.weights).all()
    assert server.halt("signal").keys() == waiting
    pushed, applied, dropped = books(server)
    assert pushed == applied + dropped
