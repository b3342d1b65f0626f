import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from mprunner import RewardNorm
from tests.envs import Counting
from tests.learning.batches import collected, one_env


@pytest.mark.parametrize(
    ("rewards", "flags", "returns"),
    [
        ([4, 2, 6], {}, [4, 4, 8]),
        ([4, 2, 6], {"terminated": [0]}, [4, 2, 7]),
        ([4, 2, 6], {"truncated": [1]}, [4, 4, 6]),
        ([4, 2, 6], {"first": [1]}, [4, 2, 7]),
        ([4, np.nan, 6], {"terminated": [0], "invalid": [1], "first": [2]}, [4, 6]),
    ],
)
def test_the_spread_is_that_of_each_episodes_discounted_sums(rewards, flags, returns):
    norm = RewardNorm(0.5)
    norm.update(one_env(rewards, **flags))
    assert norm.std == pytest.approx(np.std(returns))


def test_it_scales_and_clips_without_shifting_or_updating():
    norm, reward = RewardNorm(0, clip=3), np.array([0, 4, -100], np.float32)
    assert norm(reward).tolist() == [0, 3, -3]
    norm.update(one_env([1, 5]).torch())
    assert norm(reward).tolist() == [0, 2, -3] and norm(reward).dtype == np.float32
    assert torch.equal(norm(torch.from_numpy(reward)), torch.tensor([0.0, 2, -3]))
    assert reward.tolist() == [0, 4, -100] and norm.std == pytest.approx(2)


def test_across_batches_it_agrees_with_sb3():
    norm, theirs = RewardNorm(0.9), VecNormalize(DummyVecEnv([lambda: gym.Wrapper(Counting())] * 6), gamma=0.9)
    theirs.seed(1)
    theirs.reset()
    for batch in collected(Counting, 4, count=10):
        norm.update(batch)
        for action in batch.action:
            theirs.step(action)
    assert norm.std == pytest.approx(theirs.ret_rms.var**0.5, rel=1e-4)


def test_a_saved_one_goes_on_alike_in_mid_episode():
    (before, after), saved, loaded = collected(Counting, 5, count=2), RewardNorm(0.9), RewardNorm(0.9)
    saved.update(before)
    loaded.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    saved.update(after)
    loaded.update(after)
    assert loaded.std == saved.std != 1


def test_bad_input_is_refused_and_changes_nothing():
    norm = RewardNorm(0.5)
    norm.update(one_env([1, 2]))
    state = norm.state_dict()
    with pytest.raises(ValueError, match=r"batch\.reward: expected finite"):
        norm.update(one_env([1, np.nan]))
    with pytest.raises(ValueError, match="expected 1 envs as before, found 6"):
        norm.update(*collected(Counting, 2))
    with pytest.raises(TypeError, match="batch: expected a Rollout"):
        norm.update(np.zeros((2, 1)))
    with pytest.raises(TypeError, match=r"such as batch\.reward"):
        norm(one_env([1]))
    with pytest.raises(ValueError, match="in format 1"):
        norm.load_state_dict(state | {"format": 2, "count": 9})
    with pytest.raises(ValueError, match="gamma: expected"):
        RewardNorm(1.5)
    assert norm.state_dict() == state


def test_arrays_need_no_torch():
    script = """
import sys
from mprunner import RewardNorm, gae
from tests.learning.batches import one_env
batch, norm = one_env([1, 2]), RewardNorm(0.9)
norm.update(batch)
gae(batch, batch.reward, lambda obs: obs, reward=norm(batch.reward))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
