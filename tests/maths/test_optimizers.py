import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_cluster.errors import NonFinite
from rl_cluster.maths.optimizers import Optimizer

TORCH = {"sgd": torch.optim.SGD, "rmsprop": torch.optim.RMSprop, "adam": torch.optim.Adam}


@pytest.mark.parametrize("kind", TORCH)
@given(seed=st.integers(0, 2**32), scale=st.sampled_from([1e-7, 1e-2, 1, 1e3]), max_norm=st.sampled_from([0, 0.5]))
def test_steps_equal_torchs(kind, seed, scale, max_norm):
    ours, weights = Optimizer(kind, 5), torch.zeros(5, requires_grad=True)
    momentum = [0.0, 0.5, 0.9][seed % 3]
    theirs = TORCH[kind]([weights], lr=1, **{"betas": (momentum, 0.999)} if kind == "adam" else {})
    for gradient in np.random.default_rng(seed).normal(0, scale, (8, 5)).astype(np.float32):
        weights.data.zero_()
        weights.grad = torch.tensor(gradient)
        if max_norm:
            torch.nn.utils.clip_grad_norm_(weights, max_norm)
        theirs.step()
        given_gradient = gradient.copy()
        np.testing.assert_allclose(
            -ours.step(gradient, max_norm, momentum), weights.detach(), rtol=1e-3, atol=1e-5 * min(scale, 1)
        )
        np.testing.assert_array_equal(gradient, given_gradient)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_leaves_no_trace(bad):
    optimizer = Optimizer("adam", 2)
    with pytest.raises(NonFinite):
        optimizer.step(np.array([1, bad], np.float32))
    assert not any(array.any() for array in optimizer.state.values())
