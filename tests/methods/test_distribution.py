"""The action distribution and its written-out derivatives, against torch.distributions and autograd."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import Categorical, Normal, kl_divergence

from rl_cluster.envs.actions import ActionCodec
from rl_cluster.networks.distribution import Distribution, Exploration

ROWS = 3
close = lambda found, expected: np.testing.assert_allclose(found, expected.detach(), rtol=2e-4, atol=2e-4)  # noqa: E731


class Case:
    """Some choices, perhaps masked, and some numbers."""

    def __init__(self, counts, numbers, masked, seed):
        parts = [spaces.Discrete(count) for count in counts] + [spaces.Box(-1, 1, (numbers,))] * bool(numbers)
        self.codec, self.rng = ActionCodec(spaces.Tuple(parts)), np.random.default_rng(seed)
        self.legal = np.tile(self.codec.exists, (ROWS, 1, 1))
        if masked and counts:
            self.legal[..., 1:] &= self.rng.random(self.legal[..., 1:].shape) < 0.6
        self.mask = self.legal if masked and counts else None

    def draw(self):
        """Ours, and its parameters as a tensor with a row for each row."""
        outputs = self.rng.standard_normal((ROWS, self.codec.outputs), np.float32)
        log_std = self.rng.normal(0, 0.4, self.codec.numbers).astype(np.float32)
        parameters = torch.tensor(np.hstack([outputs, np.tile(log_std, (ROWS, 1))]), dtype=torch.float64)
        return Distribution(self.codec, outputs, log_std, self.mask), parameters.requires_grad_()

    def theirs(self, parameters):
        """One torch distribution for each column of an action."""
        codec = self.codec
        logits, means, log_std = parameters.split([codec.groups * codec.options, codec.numbers, codec.numbers], 1)
        logits = logits.view(self.legal.shape).masked_fill(torch.tensor(~self.legal), -500)
        choices = [Categorical(logits=logits[:, group]) for group in range(codec.groups)]
        return choices + [Normal(means[:, i], log_std[:, i].exp()) for i in range(codec.numbers)]

    def kl(self, old, new):
        return sum(map(kl_divergence, self.theirs(old.detach()), self.theirs(new)))


shapes = st.tuples(st.lists(st.integers(1, 4), max_size=3), st.integers(0, 2)).filter(any)
cases = st.builds(lambda shape, *rest: Case(*shape, *rest), shapes, st.booleans(), st.integers(0, 2**32))


@given(cases)
def test_log_probability_entropy_and_their_gradients(case):
    ours, parameters = case.draw()
    actions, theirs = ours.sample(case.rng), case.theirs(parameters)
    log_prob = sum(part.log_prob(column) for part, column in zip(theirs, torch.tensor(actions).T, strict=True))
    entropy = sum(part.entropy() for part in theirs)
    close(ours.log_prob(actions), log_prob)
    close(ours.entropy(), entropy)
    by_log_prob, by_entropy = case.rng.normal(size=(2, ROWS))
    plain = log_prob @ torch.tensor(by_log_prob)
    close(ours.gradients(actions, by_log_prob), torch.autograd.grad(plain, parameters, retain_graph=True)[0])
    with_bonus = plain + entropy @ torch.tensor(by_entropy)
    close(ours.gradients(actions, by_log_prob, by_entropy), torch.autograd.grad(with_bonus, parameters)[0])


@given(cases)
def test_kl_and_its_gradients(case):
    (old, old_parameters), (new, parameters) = case.draw(), case.draw()
    kl = case.kl(old_parameters, parameters)
    close(new.kl_from(old), kl)
    close(new.kl_gradients(old), torch.autograd.grad(kl.sum(), parameters)[0])


@given(cases)
def test_the_fisher_matrix_is_the_curvature_of_the_kl(case):
    ours, parameters = case.draw()
    tangent = case.rng.normal(size=parameters.shape)
    kl = lambda new: case.kl(parameters, new).sum()  # noqa: E731
    close(ours.fisher(tangent), torch.autograd.functional.vhp(kl, parameters, torch.tensor(tangent))[1])


def repeated(space, outputs, log_std=(), mask=None, rows=20_000):
    masks = None if mask is None else np.tile(np.array(mask, bool), (rows, 1, 1))
    return Distribution(ActionCodec(space), np.tile(np.float32(outputs), (rows, 1)), np.float32(log_std), masks)


@pytest.mark.parametrize(
    ("exploration", "probabilities"),
    [
        (None, [1 / 7, 2 / 7, 4 / 7]),
        (Exploration(), [0, 0, 1]),
        (Exploration(epsilon=0.3), [0.1, 0.1, 0.8]),
        (Exploration(temperature=0.5), [1 / 21, 4 / 21, 16 / 21]),
    ],
)
def test_choices_are_drawn_with_the_right_chances_and_never_illegally(exploration, probabilities):
    policy = repeated(spaces.Discrete(4), np.log([1, 2, 4, 100]), mask=[1, 1, 1, 0])
    counts = np.bincount(policy.sample(np.random.default_rng(0), exploration)[:, 0].astype(int), minlength=4)
    assert counts[3] == 0
    assert counts[:3] / counts.sum() == pytest.approx(probabilities, abs=0.012)
    assert (policy.mode() == 2).all()


def test_numbers_are_drawn_from_the_normal_distribution():
    numbers = repeated(spaces.Box(-1, 1, (1,)), [0.3], [np.log(2)]).sample(np.random.default_rng(0))
    assert stats.kstest(numbers[:, 0], stats.norm(0.3, 2).cdf).pvalue > 0.01
