import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

import rl_cluster
from tests.probes import Cue, Masked, Recall, parts

NESTED = spaces.Dict(
    z=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(300, 500, (2,))]), a=spaces.MultiBinary(2)
)


@pytest.fixture
def policy_for(train):
    return lambda env, **settings: rl_cluster.load_policy(train(env=env, stop={"steps": 1000}, **settings), seed=0)


def flat(space, value):
    return np.concatenate([part.ravel() for _, part in parts(space, value)])


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize(
    "space", [NESTED, spaces.Box(0, 1, (2,)), spaces.Discrete(4)], ids=["nested", "Box", "Discrete"]
)
def test_a_batch_stacked_or_listed_acts_as_its_rows_do(policy_for, space, count):
    policy = policy_for(Cue, env_kwargs={"observation_space": space, "action_space": space})
    observations = [space.sample() for _ in range(count)]
    singly = [policy.act(observation) for observation in observations]
    assert all(space.contains(action) for action in singly)
    for batch in (observations, concatenate(space, observations, create_empty_array(space, count))):
        actions = iterate(batch_space(space, count), policy.act(batch))
        assert np.allclose([flat(space, action) for action in actions], [flat(space, action) for action in singly])


def test_greedy_repeats_itself_and_sampling_follows_its_seed(train):
    run = train(env=Cue, env_kwargs={"action_space": spaces.Discrete(9)}, stop={"steps": 1})
    first, second = (rl_cluster.load_policy(run, seed=3) for _ in range(2))
    assert len({first.act(0) for _ in range(20)}) == 1
    sampled = [first.act(0, greedy=False) for _ in range(20)]
    assert len(set(sampled)) > 3 and sampled == [second.act(0, greedy=False) for _ in range(20)]


@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_only_legal_actions_come_out(policy_for, source):
    policy, masks = policy_for(Masked, env_kwargs={"source": source}), np.eye(100, dtype=np.int8)

    def act(mask, **how):
        seen = np.zeros(mask.shape[:-1], int)
        return (
            policy.act({"seen": seen, "action_mask": mask}, **how)
            if source == "observation"
            else policy.act(seen, mask, **how)
        )

    assert act(masks[42]) == 42
    assert act(masks).tolist() == act(masks, greedy=False).tolist() == list(range(100))
    with pytest.raises(ValueError, match="action_mask is empty"):
        act(masks[0] * 0)
    with pytest.raises(ValueError, match="trained with an action mask"):
        policy.act({"seen": 0} if source == "observation" else 0)


def test_rows_of_a_recurrent_batch_are_reset_apart(policy_for):
    policy = policy_for(Recall, network={"kind": "lstm"})
    batch = np.float32([[1, 0], [1, 0]])
    fresh = policy.value(batch)
    policy.act(batch)
    policy.reset([True, False])
    assert (policy.value(batch) == fresh).tolist() == [True, False]
    with pytest.raises(ValueError, match=r"call reset\(\) first"):
        policy.act(batch[0])


@pytest.mark.parametrize(
    ("observation", "complaint"),
    [([1, 2, 3], r"shape \(3,\), but its space says \(2,\)"), ([np.nan, 0], "not finite"), ("ab", "has shape")],
)
def test_a_wrong_observation_is_a_value_error(policy_for, observation, complaint):
    with pytest.raises(ValueError, match=complaint):
        policy_for(Recall).act(observation)


def test_a_dense_policy_needs_no_ray_no_torch_and_no_environment(train):
    space = spaces.Box(300, 500, (2,))
    run = train(env=Cue, env_kwargs={"observation_space": space, "action_space": space}, stop={"steps": 2000})
    program = (
        "import sys; sys.modules.update(ray=None, torch=None, tests=None); import rl_cluster\n"
        "print(rl_cluster.load_policy(sys.argv[1]).act([[350, 480]] * 7).tolist())"
    )
    done = subprocess.run([sys.executable, "-c", program, run.path], capture_output=True, text=True, timeout=60)
    assert done.stdout.strip() == str(rl_cluster.load_policy(run).act([[350, 480]] * 7).tolist()), done.stderr


def test_a_tuple_of_another_form_is_not_misread(policy_for):
    policy = policy_for("Blackjack-v1")
    assert policy.act((1, 1, 1)) == policy.act(np.ones(3, int)) == policy.act([[1, 1, 1]] * 2)[0]
    for observation in (np.ones((3, 3), int), np.ones((5, 3), int), (1, 1, 1, 1), [(1, 1, 1, 1)], [(1, 1)] * 3, 1):
        with pytest.raises(ValueError, match="observation"):
            policy.act(observation)
