from pathlib import Path

import rl_cluster

JOBS = Path(__file__).parents[2] / "jobs"


def test_the_shop_learns_to_follow_the_week(train):
    run = train(JOBS / "shop.yaml", stop={"steps": 50_000})
    policy = rl_cluster.load_policy(run)
    tuesday, saturday = (policy.act({"stock": 0, "weekday": day}, [True] * 16) for day in (1, 5))
    assert saturday > tuesday + 3
    assert run.metrics[-1]["info/served"] > 0.8


def test_pong_takes_a_step_on_preprocessed_frames(train):
    run = train(JOBS / "pong.yaml", envs_per_worker=1, stop={"steps": 10}, evaluation={"max_steps": 5, "episodes": 2})
    assert run.summary["backend"] == "ale" and run.summary["gradients_applied"] >= 1
    assert rl_cluster.load_policy(run).observation_space.shape == (4, 44, 44)
