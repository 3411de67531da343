from rl_cluster.training.pacing import MOST_STRETCH, PROBE_EVERY, Pace


def paced(pace, work, round_trips):
    for round_trip in round_trips:
        pace.worked(work * pace.stretch)
        if not pace.overlaps:
            pace.waited(round_trip)
    return pace.overlaps, pace.stretch


def test_a_near_server_changes_nothing_even_after_a_hiccup():
    assert paced(Pace(True), 0.005, [0.001] * 10 + [0.5, 0.5]) == (False, 1)


def test_a_round_trip_is_hidden_behind_the_next_rollout():
    assert paced(Pace(True), 0.05, [0.02] * 10) == (True, 1)


def test_rollouts_grow_to_cover_a_far_server_up_to_a_limit():
    overlaps, stretch = paced(Pace(True), 0.005, [0.05] * 60)
    assert overlaps and 0.05 <= stretch * 0.005 <= 0.1
    assert paced(Pace(True), 0.005, [10] * 10) == (True, MOST_STRETCH)


def test_the_pace_returns_when_the_server_recovers():
    assert paced(Pace(True), 0.005, [0.05] * 10 + [0.001] * 4 * PROBE_EVERY) == (False, 1)


def test_a_fixed_rollout_is_never_changed():
    assert paced(Pace(False), 0.005, [0.05] * 10) == (False, 1)
