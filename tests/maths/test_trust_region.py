import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_cluster.maths.trust_region import backtrack, conjugate_gradient


@given(st.integers(1, 8), st.integers(0, 2**32), st.sampled_from([1e-8, 1, 1e8]))
def test_conjugate_gradient_solves_the_system_at_any_scale(size, seed, scale):
    rng = np.random.default_rng(seed)
    root, target = rng.normal(size=(size, size)), rng.normal(size=size)
    matrix = root @ root.T + np.eye(size)
    found = conjugate_gradient(matrix.dot, scale * target, size)
    np.testing.assert_allclose(found / scale, np.linalg.solve(matrix, target), atol=1e-4)


@pytest.mark.parametrize(("matrix", "target"), [(np.eye(2), np.zeros(2)), (np.zeros((2, 2)), np.ones(2))])
def test_no_gradient_or_no_curvature_gives_no_step(matrix, target):
    assert not conjugate_gradient(matrix.dot, target, 10).any()


def test_backtracking_takes_the_longest_step_allowed_or_none():
    assert backtrack(lambda fraction: fraction < 0.3, shrink=0.5) == 0.25
    assert backtrack(lambda fraction: False) == 0
