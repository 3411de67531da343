from rl_cluster.training.pacing import PROBE_EVERY, Pace


def paced(pace, work, round_trips):
    for round_trip in round_trips:
        pace.worked(work)
        if not pace.overlaps:
            pace.waited(round_trip)
    return pace.overlaps


def test_a_near_server_changes_nothing_even_after_a_hiccup():
    assert paced(Pace(True), 0.005, [0.001] * 10 + [0.5, 0.5]) is False


def test_a_round_trip_is_hidden_behind_the_next_rollout():
    assert paced(Pace(True), 0.05, [0.02] * 10) is True


def test_the_pace_returns_when_the_server_recovers():
    assert paced(Pace(True), 0.005, [0.05] * 10 + [0.001] * 4 * PROBE_EVERY) is False


def test_a_fixed_rollout_is_never_changed():
    assert paced(Pace(False), 0.005, [0.05] * 10) is False
