"""A rollout that keeps coming takes short cuts. It gives what a runner that cannot take them gives."""

import copy
import itertools

import pytest
import torch

from mprunner import MultiEpisodeRunner
from tests.envs import Counting
from tests.reference import assert_same, fields


class Weighted(torch.nn.Module):
    """Its actions depend on its weight and on torch's random stream."""

    def __init__(self, with_value):
        super().__init__()
        self.shift, self.with_value = torch.nn.Parameter(torch.zeros(())), with_value

    def forward(self, obs):
        action = (torch.randint(2, (len(obs),)) + self.shift.long()) % 2
        return {"action": action, "value": obs[:, 0] + self.shift} if self.with_value else action


def everything(batch):
    stats = (batch.episode_returns, batch.episode_lengths, batch.episode_envs, batch.episode_steps)
    return fields(batch), stats, batch.done, batch.valid, batch.version


def training(env, n_workers, with_value, steps):
    policy, seen = Weighted(with_value), []
    with MultiEpisodeRunner(env, envs_per_runner=3, n_workers=n_workers) as runner:
        saved = runner.state_dict()
        interludes = [
            lambda: runner.collect(policy),
            lambda: runner.load_state_dict(saved),
            lambda: runner.evaluate(policy, 3),
            lambda: runner.rollout("random", steps),
            lambda: runner.reset(1),
        ]
        for interlude in interludes:
            for call in range(30):
                policy.shift.data += call % 3 == 0
                # Dropping each result lets the next call reuse its memory, and so be the same job.
                seen.append(copy.deepcopy(everything(runner.rollout(policy, steps))))
            seen.append([stats["steps"] for stats in runner.get_stats()])
            interlude()
    return seen


@pytest.mark.parametrize("steps", [1, 20])
@pytest.mark.parametrize("with_value", [False, True])
@pytest.mark.parametrize("env", [Counting, "CartPole-v1"])
def test_repeating_changes_no_bit(env, with_value, steps):
    assert_same(training(env, 2, with_value, steps), training(env, 0, with_value, steps))


def test_a_held_snapshot_keeps_its_weights():
    policy = Weighted(True)
    with MultiEpisodeRunner(Counting) as runner:
        for _ in range(8):
            policy.shift.data += 1
            runner.rollout(policy, 1)
        held = runner.publish(policy)
        for shift in range(9, 30):
            policy.shift.data += 1
            for used, expected in ((policy, shift), (held, 8)):
                batch = runner.rollout(used, 1)
                assert_same(batch.extras["value"], batch.obs[..., 0] + expected)


def test_more_kinds_of_job_than_have_numbers():
    with MultiEpisodeRunner(Counting) as runner:
        held = [runner.rollout("random", 1) for _ in range(200)]
        del held
        for _ in range(3):
            held = [runner.rollout("random", 1) for _ in range(150)]  # each has memory of its own
            for before, after in itertools.pairwise(held):
                assert_same(after.obs[~before.done], before.next_obs[~before.done])
            del held, before, after
