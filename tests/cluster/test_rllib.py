"""Real RLlib behind the same job and run folder, and RLlib's own maths as an oracle for ours."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_cluster
from rl_cluster.cluster.rllib_team import configuration, places, simple_spaces
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.maths.returns import lambda_returns
from rl_cluster.networks.network import Network
from rl_cluster.runs.checkpoints import load_checkpoint
from tests.methods.probes import Match, prepared

MATCH = "tests.methods.probes:Match"
QUICK = {"env": MATCH, "workers": 1, "envs_per_worker": 8, "rollout_steps": 20, "learning_rate": 3e-3}


@pytest.mark.parametrize("lam", [0, 0.8, 1])
def test_our_returns_are_rllibs(lam):
    from ray.rllib.utils.postprocessing.value_predictions import compute_value_targets

    rewards, values = np.random.default_rng(0).normal(size=(2, 12))
    # RLlib gives each episode one more step, which holds its last value: here steps 4 and 11.
    terminated, truncated = np.isin(range(12), [3, 4]), np.isin(range(12), [10, 11])
    rewards[[4, 11]] = 0
    theirs = compute_value_targets(values, rewards, terminated, truncated, 0.9, lam)
    real = np.delete(np.arange(12), [4, 11])
    columns = (array[:, None] for array in (rewards[real], values[real + 1], terminated[real], truncated[real]))
    np.testing.assert_allclose(lambda_returns(*columns, 0.9, lam)[:, 0], theirs[real], atol=1e-5)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("does", ["discrete", "choices", "box"])
def test_the_same_weights_give_the_same_policy_and_values_in_rllib(does, shared):
    settings = {"algorithm": "rllib-ppo", "workers": 1, "network": {"hidden": [5, 4, 3], "shared": shared}}
    plan, rng = prepared(env=Match, env_kwargs={"does": does}, **settings).plan, np.random.default_rng(0)
    network = Network(plan.architecture)
    network.load(rng.normal(0, 0.5, network.size))
    config = configuration(plan, network, 0)
    module = config.get_rl_module_spec(spaces={"default_policy": simple_spaces(network)}).build()
    for name, parameter in module.named_parameters():
        parameter.data.copy_(torch.from_numpy(network.weights[places(network)[name]]))

    def both(seen):
        inputs = module.forward_train({"obs": torch.from_numpy(seen)})["action_dist_inputs"]
        return network.forward({"vector": seen}).policy, module.get_train_action_dist_cls().from_logits(inputs)

    seen = rng.standard_normal((2, 6, 2), np.float32)
    (ours, theirs), (our_other, their_other) = both(seen[0]), both(seen[1])
    actions = ours.sample(rng)
    their_actions = actions[:, 0] if isinstance(config.action_space, spaces.Discrete) else actions
    for found, expected in [
        (ours.log_prob(actions), theirs.logp(torch.from_numpy(their_actions))),
        (ours.entropy(), theirs.entropy()),
        (our_other.kl_from(ours), theirs.kl(their_other)),
        (network.forward({"vector": seen[0]}).values, module.compute_values({"obs": torch.from_numpy(seen[0])})),
    ]:
        np.testing.assert_allclose(found, expected.detach().reshape(6, -1).sum(1), atol=1e-5)


def test_more_env_runners_than_cores_are_refused(ray_here, train):
    with pytest.raises(JobError, match="CPUs are needed"):
        train(env=MATCH, algorithm="rllib-ppo", workers=50)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "does"), [("rllib-appo", "discrete"), ("rllib-impala", "box")])
def test_it_learns_and_writes_what_our_methods_write(ray_here, train, algorithm, does):
    run = train(algorithm=algorithm, env_kwargs={"does": does}, stop={"return": 3.5, "steps": 60_000}, **QUICK)
    ours = train(env=MATCH, algorithm="a3c", stop={"steps": 3000})
    assert run.summary["stop_reason"] == "return"
    assert run.summary.keys() == ours.summary.keys()
    assert set().union(*run.metrics) == ours.metrics[-1].keys()
    assert run.summary["steps"] == pytest.approx(4 * run.summary["episodes"], abs=4 * 8)
    assert rl_cluster.evaluate(run)["mean_return"] == 4


@pytest.mark.slow
def test_the_first_iterations_learn_under_the_normaliser_that_is_saved(ray_here, train):
    class Far(Match):
        def next_cue(self):
            observation, info = super().next_cue()
            return observation / 100 + 9, info

    settings = QUICK | {"env": Far, "rollout_steps": 250, "gamma": 0}
    run = train(algorithm="rllib-ppo", stop={"steps": 4000}, **settings)
    assert rl_cluster.evaluate(run, env=Far)["mean_return"] == 4


@pytest.mark.slow
def test_a_trial_of_a_sweep_can_be_resumed_with_its_weights_and_optimiser(ray_here, tmp_path):
    tune = {"space": {"algorithm": ["rllib-ppo", "ppo"]}, "seeds": 1}
    settings = {"epochs": 4, "minibatch_size": 160, "stop": {"steps": 3200}}
    rl_cluster.tune(out=tmp_path / "sweep", progress=False, tune=tune, **QUICK, **settings)
    rows = (tmp_path / "sweep" / "ranking.csv").read_text().splitlines()[1:]
    assert len(rows) == 2
    (job,) = (
        path
        for path in (tmp_path / "sweep").glob("*/**/job.yaml")
        if path.parent.name[:10] != "checkpoint" and "algorithm: rllib-ppo" in path.read_text()
    )
    before = load_checkpoint(job.parent).snapshot
    assert rl_cluster.evaluate(job.parent)["mean_return"] == 4

    run = rl_cluster.resume(job.parent, progress=False, workers=2, stop={"steps": before.record["steps"] + 1})
    after = load_checkpoint(run.path).snapshot
    assert run.metrics[-1]["workers"] == 2
    assert run.metrics[-1]["return_mean"] > 3.5
    assert 0 < after.rule["step"] - before.rule["step"] < before.rule["step"]
    assert 0 < np.abs(after.weights - before.weights).max() < 0.1


@pytest.mark.slow
def test_a_broken_environment_ends_the_run_with_its_traceback(ray_here, train, tmp_path):
    class Broken(Match):
        def step(self, action):
            if self.steps == 3:
                raise OSError("the licence has expired")
            return super().step(action)

    with pytest.raises(RunFailed, match="the licence has expired"):
        train(algorithm="rllib-impala", **QUICK | {"env": Broken})
    assert rl_cluster.Run(tmp_path / "run0").summary["status"] == "failed"
