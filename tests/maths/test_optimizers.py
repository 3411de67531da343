import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_cluster.errors import NonFinite
from rl_cluster.maths.optimizers import MatrixPlace, Optimizer, orthogonalised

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


@given(
    seed=st.integers(0, 2**32), shape=st.sampled_from([(8, 8), (4, 12), (12, 4)]), scale=st.sampled_from([1e-6, 1e3])
)
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(seed, shape, scale):
    left, _, right = np.linalg.svd(np.random.default_rng(seed).normal(size=shape), full_matrices=False)
    values = scale * np.geomspace(1, 0.03, min(shape))
    in_its_basis = left.T @ orthogonalised(left * values @ right) @ right.T
    np.testing.assert_allclose(in_its_basis, np.eye(min(shape)), atol=0.35)
    np.testing.assert_allclose(in_its_basis, np.diag(in_its_basis.diagonal()), atol=1e-6)


def test_muon_is_adam_outside_its_matrices():
    muon, adam = Optimizer("muon", 20, [MatrixPlace(2, 4, 4)]), Optimizer("adam", 20)
    for gradient in np.random.default_rng(0).normal(size=(3, 20)).astype(np.float32):
        differs = muon.step(gradient) != adam.step(gradient)
        assert differs.nonzero()[0].tolist() == list(range(2, 18))


def test_muon_stands_still_once_a_sure_policys_gradient_has_vanished():
    step = Optimizer("muon", 16, [MatrixPlace(0, 4, 4)]).step(np.full(16, 1e-24, np.float32))
    assert np.abs(step).max() < 1e-6
