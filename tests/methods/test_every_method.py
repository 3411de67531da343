"""Every method learns, on every space and network that suits it, and reads every setting that it accepts."""

from typing import Literal, get_args, get_origin

import numpy as np
import onnxruntime
import pytest

import rl_cluster
from rl_cluster.errors import JobError
from rl_cluster.job_file import plain
from rl_cluster.job_loading import load_job, make_job
from rl_cluster.methods.table import methods_by_key
from rl_cluster.runs.checkpoints import load_checkpoint
from tests.methods.probes import CLASSES, OURS, Match, prepared, server_after

MATCH = "tests.methods.probes:Match"


def weights_of(run):
    return load_checkpoint(run.path).snapshot.weights


def score(run, **options):
    return rl_cluster.evaluate(run, 20, **options)["mean_return"]


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        pytest.param(name, settings, id=f"{name} {label}")
        for name in OURS
        for label, settings in {
            "discrete": {},
            "continuous": {"env_kwargs": {"does": "box", "sees": "dict"}},
            "table": {"env_kwargs": {"sees": "discrete"}, "network": {"kind": "table"}},
        }.items()
        if (name, label) not in [("q-learning", "continuous"), ("sac", "table")]
    ],
)
def test_it_learns_on_its_defaults_and_resumes(train, algorithm, settings):
    budgets = (700, 1000, 3000) if algorithm == "sac" else (3000, 7000, 20_000, 60_000)
    run = train(env=MATCH, algorithm=algorithm, stop={"steps": budgets[0]}, **settings)
    first = run.summary
    for steps in budgets[1:]:
        rl_cluster.resume(run, progress=False, stop={"steps": steps})
        if score(run) == 4:
            break
    assert score(run) == 4
    assert run.summary["updates"] > first["updates"]


NETWORKS = {
    "shared": {"network": {"shared": True}},
    "mixed": {"env_kwargs": {"does": "mixed", "sees": "dict"}},
    "masked": {"env_kwargs": {"masked": True}},
    "cnn": {"env_kwargs": {"sees": "image"}},
    "lstm": {"network": {"kind": "lstm", "lstm_size": 2}},
}
CAN_SHARE = ("a2c", "a3c", "ppo", "a3c-ppo", "q-learning")
SENSELESS = {("q-learning", "mixed"), ("actor-critic", "lstm"), ("nelder-mead", "cnn"), ("sac", "lstm")}
SENSELESS |= {(name, "shared") for name in OURS if name not in CAN_SHARE}


def small(algorithm):
    settings = {"envs_per_worker": 4, "rollout_steps": 6, "warm_up_steps": 8}
    return {key: value for key, value in settings.items() if key in (*CLASSES[algorithm].job_keys(), "envs_per_worker")}


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("algorithm", OURS)
def test_it_trains_each_network_or_refuses_it(algorithm, network):
    settings = {"env": Match, "algorithm": algorithm, "interleave": 2} | small(algorithm) | NETWORKS[network]
    if (algorithm, network) in SENSELESS:
        with pytest.raises(JobError, match=r"network|discrete"):
            prepared(**settings)
        return
    server = server_after(3, **settings)
    assert server.progress.counts["gradients_dropped"] == 0
    assert (server.learner.state.get("candidates", server.weights) != prepared(**settings).snapshot.weights).any()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", OURS)
def test_its_export_acts_as_the_policy_does(train, tmp_path, algorithm):
    run = train(env=MATCH, algorithm=algorithm, stop={"steps": 3000})
    rl_cluster.export(run, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    seen = np.random.default_rng(0).uniform(3, 7, (20, 2)).astype(np.float32)
    actions = session.run(None, {session.get_inputs()[0].name: seen})[0]
    np.testing.assert_array_equal(actions, rl_cluster.load_policy(run).act(seen))


# A gradient, a change in weights and scores: the rest are slow.
@pytest.mark.parametrize("algorithm", OURS)
@pytest.mark.slow
def test_on_ray_it_learns_and_resumes_and_if_synchronous_gives_the_same_weights(ray_here, train, algorithm):
    settings = {"env": MATCH, "algorithm": algorithm, "stop": {"steps": 5000}}
    run = train(workers=2, **settings)
    if not CLASSES[algorithm].asynchronous:
        np.testing.assert_array_equal(weights_of(run), weights_of(train(interleave=2, **settings)))
    rl_cluster.resume(run, progress=False, stop={"steps": 20_000})
    assert score(run) == 4
    assert run.metrics[-1]["workers"] == 2


class Rich(Match):
    """Rewards large enough to clip, and varied enough that candidates do not tie."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 3 * reward + self.np_random.random(), *rest


def other_values(key, method):
    kind, value = type(method).model_fields[key].annotation, getattr(method, key)
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    special = {
        "rollout_steps": [3] if method.buffer_bytes else ["episode", 3],
        "clip_rewards": [True],
        "critic_learning_rate": [0.02],
        "pushes_per_update": [3],
        "batch_steps": [24],
        "window": [1],
        "max_staleness": [0],
        "minibatch_size": [8],
        "max_grad_norm": [1e-9],
        "clip": [1e-3],
        "cg_iterations": [1],
        "lbfgs_iterations": [1],
        "epsilon": [1],
        "momentum": [0.3],
        "exploration_steps": [10],
        "target_period": [1],
        "temperature": [100],
        "log_std_learning_rate": [0.1],
        "warm_up_steps": [100],
        "choice_entropy": [0.999],
    }
    if key in special or choices:
        return [other for other in special.get(key, choices) if other != value]
    return [not value] if isinstance(value, bool) else [value // 2 if isinstance(value, int) else value / 2 or 0.1]


# Each needs a task or a length of its own, which the tests of its method give it.
TESTED_APART = {"pair_episodes", "correlated_noise_steps", "kl_target", "hold_when_flawless"}
TESTED_APART |= {"bound_weight", "coverage_weight", "log_std_learning_rate"}
TESTED_APART |= {"replay_bytes", "replay_on_change", "hindsight_goals", "number_entropy", "correlated_noise"}
VARIANTS = [{"algorithm": name} for name in OURS] + [
    {"algorithm": "reinforce", "baseline": "critic"},
    {"algorithm": "a3c-ppo", "workers": 0, "interleave": 4, "epochs": 2},
    {"algorithm": "q-learning", "exploration": "softmax"},
    {"algorithm": "q-learning", "exploration": "greedy"},
    *({"algorithm": name, "critic_fit": "lbfgs"} for name in ("vpg", "ppo", "trpo")),
]


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: " ".join(map(str, variant.values())))
def test_each_setting_changes_the_training_or_is_refused(variant):
    base = {"env": Rich, "workers": 0, "interleave": 2, "network": {"hidden": [4]}, "stop": {"steps": 10**4}}
    base |= small(variant["algorithm"]) | variant
    job = load_job(None, base)

    def outcome(**change):
        server = server_after(3 * job.interleave if job.method.asynchronous else 2, **base | change)
        return np.append(server.weights, server.learner.state.get("candidates", [])).tobytes(), server.progress.steps

    accepted, unchanged = job.method.settings(), outcome()
    for key, (user, *_) in methods_by_key().items():
        if key not in accepted and (variant["algorithm"], key) != ("q-learning", "replay_bytes"):
            with pytest.raises(JobError, match=f"{key}: .*ignore"):
                load_job(None, base | {key: CLASSES[user].model_fields[key].default})
    for key in sorted(accepted):
        for value in other_values(key, job.method):
            if key in TESTED_APART:
                continue
            if (key, value) == ("optimizer", "muon"):
                deep = {"network": {"hidden": [4, 4]}}
                assert outcome(**deep, optimizer=value) != outcome(**deep, momentum=0.9)
            elif key == "epsilon":  # It shows only once ε has fallen that far.
                assert outcome(exploration_steps=10, epsilon=value) != outcome(exploration_steps=10)
            elif key == "entropy_schedule":
                assert outcome(entropy_weight=0.5, entropy_schedule=value) != outcome(entropy_weight=0.5)
            elif key == "clip_schedule":
                near_the_end = {
                    "clip": 3e-3,
                    "stop": {"steps": 150 * job.interleave**2 // 2},
                    "epochs": 2,
                    "minibatch_size": 12,
                }
                assert outcome(**near_the_end, clip_schedule=value) != outcome(**near_the_end)
            elif (key, value) != ("critic_targets", "lambda"):  # Refused where it is not the default.
                assert outcome(**{key: value}) != unchanged, f"{key}: {value} changed nothing"


@pytest.mark.parametrize(
    "variant", [*VARIANTS, *({"algorithm": name} for name in CLASSES if name not in OURS)], ids=str
)
def test_a_job_with_its_defaults_filled_in_is_the_same_job(variant):
    job = load_job(None, {"env": "CartPole-v1"} | variant)
    assert plain(make_job(plain(job))) == plain(job)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"algorithm": "ppo2"}, "did you mean ppo"),
        ({"algorithm": "a3c", "clip": 0.2}, "a3c would ignore it; it is a setting of ppo"),
        ({"algorithm": "a3c", "clip_schedule": "linear"}, "it is a setting of ppo, a3c-ppo$"),
        ({"entropy_schedule": "linear", "stop": {"return": 5}}, "entropy_schedule: linear needs stop.steps"),
        ({"algorithm": "reinforce", "episodes": 1}, "episodes must be 2 or more"),
        ({"algorithm": "reinforce", "baseline": "mean", "normalize_advantages": True}, "cancels a constant"),
        ({"algorithm": "vpg", "critic_targets": "lambda"}, "has no gae_lambda"),
        ({"algorithm": "trpo", "critic_learning_rate": "auto"}, "give a number"),
        ({"objective": "average-reward", "rollout_steps": "episode"}, "cannot use whole episodes"),
        ({"objective": "average-value", "gamma": 1}, "gamma must be below 1"),
        ({"objective": "average-reward", "stop": {"return": 1}}, "use stop.reward_per_step"),
        ({"objective": "average-reward", "clip_rewards": True}, "change the very average"),
        ({"algorithm": "ppo", "critic_fit": "lbfgs", "network": {"shared": True}}, "steps of its own"),
        ({"algorithm": "genetic", "network": {"activation": "relu"}}, "no hidden layer"),
        ({"algorithm": "genetic", "env": "Pendulum-v1", "network": {"log_std": 0}}, "samples no continuous"),
        ({"network": {"log_std": 0}}, "samples no continuous"),
        ({"algorithm": "nelder-mead", "network": {"kind": "mlp"}}, "can search 256 weights"),
        ({"algorithm": "q-learning", "env": "Pendulum-v1"}, "needs one discrete choice"),
        ({"algorithm": "sac", "network": {"kind": "lstm"}}, "FrameStackObservation"),
        ({"algorithm": "sac", "env": "Pendulum-v1", "network": {"log_std": 0}}, "from number_entropy"),
        ({"algorithm": "sac", "env": "Pendulum-v1", "network": {"hidden": []}}, "needs a hidden layer"),
        ({"algorithm": "sac", "hindsight_goals": 8}, "hindsight_goals would be ignored"),
        (
            {"algorithm": "sac", "replay_bytes": 1000},
            "the buffer needs at least 4,100",
        ),
        ({"algorithm": "sac", "replay_bytes": 1e14}, "more than this machine can hold"),
        ({"algorithm": "q-learning", "replay_bytes": 1e6, "target_period": 2}, "ignored with replay_bytes"),
        ({"algorithm": "q-learning", "updates_per_step": 1}, "ignored without replay_bytes"),
        ({"algorithm": "sac", "number_entropy": 0}, "number_entropy would be ignored"),
        ({"algorithm": "sac", "rollout_steps": 1000}, "would hold the learner"),
        ({"network": {"kind": "table"}}, "needs a Discrete observation"),
        ({"algorithm": "rllib-ppo"}, "cannot run with workers: 0"),
        ({"algorithm": "rllib-ppo", "workers": 1, "network": {"kind": "lstm"}}, "cannot run with images, an LSTM"),
        ({"algorithm": "rllib-appo", "workers": 1, "env": "Taxi-v3"}, "cannot run with action masks"),
        ({"algorithm": "rllib-impala", "workers": 1, "epochs": 2}, "rllib-impala would ignore it"),
    ],
)
def test_a_senseless_job_is_refused_with_the_reason(settings, reason):
    with pytest.raises(JobError, match=reason):
        prepared(**{"env": "CartPole-v1"} | settings)


@pytest.mark.parametrize("algorithm", ["ppo", "a3c-ppo"])
def test_the_entropy_weight_and_the_clip_fall_with_the_budget_and_the_clip_never_turns_off(train, algorithm):
    schedules = {"entropy_weight": 0.1, "entropy_schedule": "linear", "clip": 0.3, "clip_schedule": "linear"}
    run = train(env=MATCH, algorithm=algorithm, stop={"steps": 8192}, **schedules)
    assert [line["entropy_weight"] for line in run.metrics] == pytest.approx([0.075, 0.05, 0.025, 0])
    assert [line["clip"] for line in run.metrics] == pytest.approx([0.225, 0.15, 0.075, 0], abs=1e-9)
    assert run.metrics[-1]["clip"] > 0 and {line["learning_rate"] for line in run.metrics} == {1e-3}
