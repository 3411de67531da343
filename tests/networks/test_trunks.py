import pytest
import torch
from gymnasium import spaces
from torch import nn

import rl_cluster
from rl_cluster import JobError, RunFailed
from tests.probes import Cue, Recall, small_trunk


def test_a_trunk_gets_normalised_floats_nested_as_the_space_is(train):
    seen = {}

    class Looks(nn.Module):
        def __init__(self, observation_space):
            super().__init__()
            self.layer = nn.Conv2d(3, 2, 3)

        def forward(self, batch):
            seen.update(camera=batch["camera"], room=batch["rest"][0], dial=batch["rest"][1])
            return self.layer(batch["camera"]).view(len(batch["camera"]), -1)

    rest = spaces.Tuple([spaces.Discrete(5), spaces.Box(900, 1100, (2, 2))])
    space = spaces.Dict(camera=spaces.Box(0, 255, (3, 8, 8), "uint8"), rest=rest)
    train(env=Cue, env_kwargs={"observation_space": space}, network={"trunk": Looks}, stop={"steps": 600})
    assert {name: part.shape[1:] for name, part in seen.items()} == {"camera": (3, 8, 8), "room": (5,), "dial": (2, 2)}
    assert all(part.dtype == torch.float32 and part.abs().max() < 5 for part in seen.values())


@pytest.mark.parametrize(
    ("network", "error", "complaint"),
    [
        ({"trunk": lambda space: 3}, JobError, "should make a torch.nn.Module"),
        ({"trunk": lambda space: nn.Flatten(0)}, JobError, r"shape \[batch, features\]"),
        ({"trunk": small_trunk, "trunk_kwargs": {"wide": 1}}, JobError, "trunk_kwargs do not fit small_trunk.*'wide'"),
        ({"trunk": lambda space: nn.Linear(9, 2)}, RunFailed, "building network.trunk failed"),
    ],
)
def test_a_wrong_trunk_is_refused(train, network, error, complaint):
    with pytest.raises(error, match=complaint):
        train(env=Recall, network=network)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has CUDA")
def test_a_gpu_that_is_not_there_is_refused(train, tmp_path):
    with pytest.raises(JobError, match="no CUDA device"):
        train(env=Recall, gpus_per_worker=0.5)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_what_is_learned_on_cuda_works_on_the_cpu(train):
    run = train(env=Recall, gpus_per_worker=0.5, network={"kind": "lstm"}, stop={"return": 0.95, "steps": 60_000})
    assert rl_cluster.evaluate(run, env=Recall)["mean_return"] >= 0.95
