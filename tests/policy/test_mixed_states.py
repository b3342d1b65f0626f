"""A rollout whose runners have policies with different kinds of state."""

import numpy as np
import pytest

from mprunner import MultiEpisodeRunner, SpaceMismatch, tree

PLACES = pytest.mark.parametrize("options", [{}, {"inference": "central", "batch": False}], ids=["local", "central"])


class Counter:
    def __init__(self, nest):
        self.nest = nest

    def initial_state(self, batch_size):
        return self.nest(np.ones((batch_size, 1)))

    def __call__(self, obs, state):
        return {"action": stateless(obs), "state": tree.apply(lambda leaf: leaf + 1, state)}


def stateless(obs):
    return np.zeros(len(obs), int)


@PLACES
@pytest.mark.parametrize("recurrent", [0, 1])
def test_the_envs_of_a_policy_without_a_state_get_zeros(options, recurrent):
    policies, ones = [stateless, stateless], np.eye(2)[recurrent]
    policies[recurrent] = Counter(lambda leaf: leaf)
    with MultiEpisodeRunner("CartPole-v1", n_runners=2, n_workers=0, **options) as runner:
        batch = runner.rollout(policies, 3)
    assert batch.initial_state[:, 0].tolist() == ones.tolist()
    assert batch.final_state[:, 0].tolist() == (4 * ones).tolist()


@PLACES
@pytest.mark.parametrize(
    "nests",
    [
        (lambda leaf: leaf, lambda leaf: (leaf, leaf)),
        (lambda leaf: (leaf, leaf), lambda leaf: leaf),
        (lambda leaf: {"h": leaf, "c": -leaf}, lambda leaf: {"c": -leaf, "h": leaf}),
        (lambda leaf: leaf, lambda leaf: leaf.repeat(2, 1)),
    ],
)
def test_states_that_one_result_cannot_hold_are_refused(options, nests):
    with (
        MultiEpisodeRunner("CartPole-v1", n_runners=2, n_workers=0, **options) as runner,
        pytest.raises(SpaceMismatch, match=r"_state.*expected (the same nesting|one shape)"),
    ):
        runner.rollout(list(map(Counter, nests)), 3)
