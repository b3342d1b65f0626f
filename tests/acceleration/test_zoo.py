import functools
import re

import numpy as np
import pytest
import torch

from mprunner import MultiEpisodeRunner, Policy, accelerate, tree
from tests.acceleration import zoo

pytestmark = pytest.mark.filterwarnings("ignore:the policy .* changes")


def parameters(policy):
    obj = Policy(policy).obj
    return (obj if isinstance(obj, torch.nn.Module) else obj.net).parameters()


def columns(batch):
    return {"action": batch.action, **batch.extras, "final_state": batch.final_state}


def assert_drawn_alike(one, other):
    """Both have a row of draws for each step, from distributions that should be the same."""
    one, other = (np.tanh(array.astype(float) / 2).reshape(len(array), -1) for array in (one, other))
    assert not np.array_equal(one, other)
    for power in (1, 2):
        difference = (one**power - other**power).mean(1)
        assert abs(difference.mean()) < 4.5 * difference.std() / len(difference) ** 0.5


@pytest.mark.parametrize("name", zoo.ACCELERATED)
def test_acts_as_the_policy_itself_also_with_new_weights(name):
    torch.manual_seed(0)
    case = zoo.ACCELERATED[name]
    policy = case.make()
    fast, env = accelerate(policy), functools.partial(zoo.Weather, case.observations, case.actions)
    with MultiEpisodeRunner(env, n_runners=1, envs_per_runner=8, n_workers=0) as runner:
        for seed in range(2):
            batches = []
            for one in (fast, policy):
                runner.reset(seed=seed)
                batches.append(columns(runner.rollout(one, 60)))
            assert batches[0].keys() == batches[1].keys()
            for key, found in batches[0].items():
                compare = assert_drawn_alike if key in case.samples else assert_close
                tree.apply_with_lists(compare, found, batches[1][key])
            for parameter in parameters(policy):
                parameter.data.mul_(1.2).add_(torch.randn_like(parameter) * 0.02)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4, strict=True)


@pytest.mark.parametrize("forward", zoo.REFUSED, ids=lambda forward: forward.__name__)
def test_the_rest_say_which_line_is_in_the_way(forward):
    reason, line = map(re.escape, zoo.REFUSED[forward])
    with MultiEpisodeRunner(zoo.Weather, n_runners=1, envs_per_runner=4, n_workers=0) as runner:
        with pytest.raises(TypeError, match=rf"cannot be accelerated, since .*{reason}.*zoo.py:\d+.*\n.*{line}"):
            runner.rollout(accelerate(zoo.in_the_way(forward)), 1)
        assert runner.rollout(zoo.in_the_way(forward), 2).action.shape == (2, 4)


def test_a_refusal_in_a_worker_names_the_users_line_and_not_a_librarys():
    class Clipping(torch.nn.Linear):
        def forward(self, obs):
            return np.clip(super().forward(obs), -1, 1)

    refused = pytest.raises(TypeError, match=r"test_zoo.py:\d+.*\n.*np.clip")
    with MultiEpisodeRunner("Pendulum-v1", n_runners=1) as runner, refused:
        runner.rollout(accelerate(Clipping(3, 1)), 1)
