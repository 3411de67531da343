import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_cluster.maths.losses import squared_error, surrogate

samples = st.integers(0, 2**32).map(lambda seed: np.random.default_rng(seed).normal(0, 0.5, (2, 50)))


def assert_matches(found, losses, inputs):
    np.testing.assert_allclose(found[0], losses.detach(), atol=1e-12)
    np.testing.assert_allclose(found[1], torch.autograd.grad(losses.sum(), inputs)[0], atol=1e-12)


@given(samples, st.sampled_from([0, 0.05, 0.2, 1.5]))
def test_the_surrogate_is_ppos_with_autograds_derivative(sample, clip):
    log_ratio, advantages = torch.tensor(sample[0], requires_grad=True), torch.tensor(sample[1])
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - clip, 1 + clip) if clip else ratio
    assert_matches(surrogate(*sample, clip), -torch.min(ratio * advantages, clipped * advantages), log_ratio)


def test_a_huge_ratio_stays_finite():
    assert np.isfinite(surrogate(np.float32([500, 500]), np.float32([1, -1]), 0.2)).all()


@given(samples)
def test_squared_error_is_torchs(sample):
    values = torch.tensor(sample[0], requires_grad=True)
    losses = torch.nn.functional.mse_loss(values, torch.tensor(sample[1]), reduction="none")
    assert_matches(squared_error(*sample), losses, values)
