import dataclasses

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import rl_cluster
from rl_cluster.runs.checkpoints import load_checkpoint, save_checkpoint

SEARCHES = ["hill-climbing", "genetic", "nelder-mead"]


class Partly(nn.Sequential):
    """A frozen layer, a BatchNorm with buffers, and a layer that learns unless `thawed` says otherwise."""

    thawed = ("2.weight", "2.bias")

    def __init__(self, space):
        super().__init__(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))
        for name, parameter in self.named_parameters():
            parameter.data = torch.linspace(0.1, 0.9, parameter.numel()).view(parameter.shape)
            parameter.requires_grad_(name in self.thawed)


def tensors(run):
    """Of the policy's trunk and the critic's, as the latest checkpoint has them."""
    made = []
    rl_cluster.load_policy(run, latest=True, trunk=lambda space: made.append(Partly(space)) or made[-1])
    return [trunk.state_dict() for trunk in made]


def moved(after, before=None):
    pairs = zip(after, before or [Partly(None).state_dict()] * len(after), strict=True)
    return {name for now, then in pairs for name in now if not torch.equal(now[name], then[name])}


def cartpole(train, algorithm, steps=2500, **settings):
    network = {"trunk": Partly, "hidden": [] if algorithm in SEARCHES else [8]}
    return train(env="CartPole-v1", algorithm=algorithm, network=network, stop={"steps": steps}, **settings)


def resumed(run, steps):
    more = {"network.trunk": Partly, "stop.steps": run.summary["steps"] + steps}
    return rl_cluster.resume(run, progress=False, **more)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        *((name, {}) for name in [*SEARCHES, "a3c", "a3c-ppo", "ppo", "natural-gradient", "trpo", "q-learning"]),
        ("quasi-newton", {"critic_fit": "lbfgs"}),
        ("a2c", {"optimizer": "rmsprop"}),
        ("reinforce", {"optimizer": "sgd"}),
    ],
)
def test_only_the_weights_that_are_not_frozen_move(train, algorithm, settings):
    assert moved(tensors(cartpole(train, algorithm, **settings))) == set(Partly.thawed)


@pytest.mark.slow
def test_they_stay_through_resume_init_from_and_export(train, tmp_path):
    run = cartpole(train, "genetic", init_from=str(resumed(cartpole(train, "genetic"), 2500).path))
    assert moved(tensors(run)) == set(Partly.thawed)
    rl_cluster.export(run, tmp_path / "policy.onnx", latest=True, trunk=Partly)
    seen = np.random.default_rng(0).normal(0, 0.2, (20, 4)).astype(np.float32)
    exported = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], {"observation": seen})[0]
    np.testing.assert_array_equal(
        exported, rl_cluster.load_policy(run, latest=True, trunk=Partly).act(seen, greedy=True)
    )


@pytest.mark.parametrize("algorithm", [*SEARCHES, "a3c", "ppo"])
def test_weights_that_are_frozen_before_a_resume_stay_as_they_were_saved(train, monkeypatch, algorithm):
    with monkeypatch.context() as patch:
        patch.setattr(Partly, "thawed", ("0.weight", *Partly.thawed))
        run = cartpole(train, algorithm)
    before = tensors(run)
    assert "0.weight" in moved(before)
    after = resumed(run, 4000)
    assert after.summary["status"] == "finished" and moved(tensors(after), before) <= set(Partly.thawed)
    if algorithm in SEARCHES:  # The best weights may not have been bettered. The first layer's come first.
        saved = load_checkpoint(after.path).snapshot
        assert (saved.rule["candidates"][:, :12] == saved.weights[:12]).all()


def test_a_checkpoint_whose_frozen_weights_have_been_moved_loads_as_it_was_saved(train):
    checkpoint = load_checkpoint((run := cartpole(train, "hill-climbing", 100)).path)
    snapshot = dataclasses.replace(checkpoint.snapshot, weights=checkpoint.snapshot.weights + 1)
    save_checkpoint(run.path, "latest", checkpoint.architecture, snapshot)
    assert tensors(run)[0]["1.running_var"].tolist() == [2, 2, 2]
