"""What newcomers get wrong, and the message that leads each of them to the fix."""

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch

from mprunner import MultiEpisodeRunner, RunningNorm, SpaceMismatch, accelerate, datasets, gae
from mprunner.replay import ReplayBuffer


class WithoutForward(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = torch.nn.Linear(4, 2)


@pytest.fixture(params=["local", "central"])
def runner(request):
    with MultiEpisodeRunner("CartPole-v1", n_runners=1, envs_per_runner=2, inference=request.param) as runner:
        yield runner


@pytest.mark.parametrize("wrap", [lambda policy: policy, accelerate], ids=["eager", "accelerated"])
def test_a_module_without_forward_is_shown_how_to_name_its_method(runner, wrap):
    with pytest.raises(NotImplementedError, match=r'Policy\(agent, "get_action_and_value"'):
        runner.rollout(wrap(WithoutForward()), 2)


@pytest.mark.parametrize(
    ("policy", "kind"),
    [
        (lambda obs: obs[2], IndexError),
        (lambda obs: 1 if obs[0] > 0 else 0, ValueError),
        (lambda obs: 0, SpaceMismatch),
    ],
)
def test_a_policy_for_one_observation_is_told_of_batches(runner, policy, kind):
    with pytest.raises(kind, match="gets a batch of observations"):
        runner.rollout(policy, 2)


def test_another_error_of_a_policy_gets_no_such_note(runner):
    with pytest.raises(IndexError) as caught:
        runner.rollout(lambda obs: [][0], 2)
    assert not any("batch" in note for note in caught.value.__notes__)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: lambda: gym.make("CartPole-v1"), r"make_env\(\.\.\.\)"),
        (lambda: gym.make_vec("CartPole-v1", 2), "native"),
    ],
)
def test_a_function_that_makes_something_other_than_an_env(make, advice):
    with pytest.raises(TypeError, match=advice):
        MultiEpisodeRunner(make)


def test_a_misspelt_attribute_warns_and_a_new_one_does_not(runner, recwarn):
    runner.set_attr("length2", 1)
    runner.set_attr("difficulty", 1)
    assert not recwarn.list
    with pytest.warns(RuntimeWarning, match="Did you mean 'gravity'"):
        runner.set_attr("gravty", 1)


def test_a_whole_checkpoint_in_place_of_the_runners_part(runner):
    with pytest.raises(ValueError, match=r"keys \['runner', 'agent'\]. Pass the entry"):
        runner.load_state_dict({"runner": runner.state_dict(), "agent": {}})


def test_float64_observations_and_a_float32_critic(runner):
    batch = runner.rollout("random", 3).torch(dtype=torch.float64)
    with pytest.raises(RuntimeError, match=r"dtype=torch\.float32"):
        gae(batch, np.zeros((3, 2)), torch.nn.Linear(4, 1))


def test_a_space_in_place_of_its_shape():
    with pytest.raises(TypeError, match=r"Pass its \.shape"):
        RunningNorm(gym.spaces.Box(0, 1, (3,)))


def test_datasets_that_do_not_suit_a_buffer(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with MultiEpisodeRunner("CartPole-v1", n_workers=0) as runner:
        dataset = datasets.record(runner, "random", "slips/few-v0", episodes=3)
        buffer = ReplayBuffer(10, runner.observation_space, runner.action_space)
    with pytest.raises(TypeError, match=r"datasets\.load"):
        buffer.add(minari.load_dataset("slips/few-v0"))
    with pytest.warns(RuntimeWarning, match=f"{dataset.total_steps} steps, of which the buffer keeps only the last 10"):
        buffer.add(dataset)
    assert len(buffer) == 10
