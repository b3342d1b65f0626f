"""What a graph draws, against torch's own samplers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D

from mprunner import accelerate
from tests.acceleration.zoo import module

ROWS = 20_000


def draws(self, x):
    ones, weights = torch.ones_like(x[:, 0]), x[:, 1:].softmax(1) * torch.tensor([1.0, 0, 1, 1])
    return {
        "categorical": D.Categorical(weights).sample(),
        "with replacement": weights.multinomial(3, True).diff(),
        "without replacement": weights.multinomial(2),
        "bernoulli": D.Bernoulli(ones * 0.2).sample(),
        "normal": D.Normal(ones, 2).sample(),
        "reparametrised": D.Normal(ones, 2).rsample(),
        "normal of a size": torch.normal(1.0, 3.0, ones.shape),
        "filled": torch.stack([ones.clone().uniform_(2, 5), ones.clone().normal_(1, 2), ones.clone().random_(4)], 1),
        "log-normal": ones.clone().log_normal_(0, 1),
        "randint": torch.randint(-2, 5, ones.shape),
        "large randint": torch.randint(2**40, ones.shape) % 5,
        "randint_like": torch.randint_like(ones, 3),
        "randperm": torch.randperm(len(x)).diff(prepend=torch.zeros(1, dtype=torch.long)),
        "gamma": D.Gamma(ones[:, None] * torch.tensor([0.1, 1, 30]), 2).sample(),
        "beta": D.Beta(ones[:, None] * torch.tensor([0.3, 1, 50]), torch.tensor([0.6, 4, 20])).sample(),
        "dirichlet": D.Dirichlet(weights + 0.4).sample(),
        "student": D.StudentT(ones * 3).sample(),
        "exponential": D.Exponential(ones * 3).sample(),
        "cauchy": D.Cauchy(ones, 2).sample(),
        "laplace": D.Laplace(ones, 2).sample(),
        "gumbel": F.gumbel_softmax(x[:, 1:]),
        "dropout": F.dropout(ones, 0.3),
    }


def distance(one, other):
    """Kolmogorov and Smirnov's."""
    one, other = np.sort(one), np.sort(other)
    both = np.concatenate([one, other])
    return np.abs(one.searchsorted(both, "right") - other.searchsorted(both, "right")).max() / len(one)


def test_each_distribution_is_torchs():
    torch.manual_seed(0)
    policy, obs = module(draws), torch.tensor([0.0, 1, 2, 0, -1]).repeat(ROWS, 1)
    found, expected = accelerate(policy)(obs), policy(obs)
    for name, tensor in found.items():
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape)
        for one, other in zip(tensor.reshape(ROWS, -1).T, expected[name].reshape(ROWS, -1).T, strict=True):
            assert distance(one.numpy(), other.numpy()) < 0.022, name  # exceeded once in 8,000 by chance
    assert 1 not in found["categorical"] and 1 not in found["without replacement"]
    assert sorted(found["randperm"].cumsum(0).tolist()) == list(range(ROWS))
    assert abs(np.corrcoef(found["normal"], found["reparametrised"])[0, 1]) < 0.03
    assert distance(found["normal"].numpy(), expected["normal"].numpy() * 1.15) > 0.022


def test_the_densities_of_beta_and_gamma():
    values = torch.cat([torch.logspace(-3, 4, 50), torch.linspace(-5, 0, 21)])[:, None]
    found = accelerate(module(lambda self, x: (x.lgamma(), x.digamma())))(values)
    torch.testing.assert_close(found, (values.lgamma(), values.digamma()), equal_nan=True)


@pytest.mark.parametrize(
    "sample", [lambda out: D.Categorical(logits=out).sample(), lambda out: D.Normal(out, 1).rsample()]
)
def test_weights_that_have_diverged_raise_as_in_torch(sample):
    policy = module(lambda self, x: sample(self.net(x)), net=torch.nn.Linear(2, 3))
    fast, obs = accelerate(policy), np.ones((4, 2), np.float32)
    fast(obs)
    policy.net.bias.data[1] = torch.nan
    with pytest.raises(ValueError, match="to satisfy the constraint"):
        fast(obs)


@pytest.mark.parametrize("choices", [3, 40])
@pytest.mark.parametrize("wrong", [[torch.nan], [torch.inf], [-torch.inf] * 40])
@pytest.mark.parametrize(
    "sample", [lambda out: D.Categorical(logits=out).sample(), lambda out: torch.multinomial(out.softmax(1), 1)]
)
def test_logits_that_give_no_distribution_raise_as_in_torch(sample, wrong, choices):
    fast, logits = accelerate(module(lambda self, x: sample(x))), np.zeros((4, choices), np.float32)
    fast(logits)
    logits[2, : len(wrong)] = wrong[:choices]
    with pytest.raises((ValueError, RuntimeError), match=r"to satisfy the constraint|probability tensor contains"):
        fast(logits)


def test_part_of_a_softmax_may_sum_to_nothing():
    fast = accelerate(module(lambda self, x: torch.multinomial(x.softmax(1)[:, :2], 1)))
    fast(np.zeros((1, 3), np.float32))
    with pytest.raises(RuntimeError, match="invalid multinomial"):
        fast(np.array([[0, 0, 1e4]], np.float32))
