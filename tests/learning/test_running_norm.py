import io
import math

import numpy as np
import pytest
import torch

from mprunner import MultiEpisodeRunner, RunningNorm, accelerate, make_runner
from tests.envs import Counting
from tests.learning.batches import collected


def test_it_centres_scales_and_clips():
    norm = RunningNorm(2, clip=3)
    assert norm(torch.tensor([2.0, -7.0])).tolist() == [2, -3]
    norm.update(np.array([[1, 10], [3, 30]]))
    assert (norm.count, norm.mean.tolist(), norm.var.tolist()) == (2, [2, 20], [1, 100])
    torch.testing.assert_close(norm(torch.tensor([[4, 5], [9, 20]])), torch.tensor([[2, -1.5], [3, 0]]))


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_any_split_of_the_data_gives_its_statistics(shape):
    data, norm = np.random.default_rng(0).normal(1e6, 0.5, (500, *shape)), RunningNorm(shape)
    for at, part in enumerate(np.split(data, [1, 1, 7, 300])):
        norm.update(torch.from_numpy(part) if at % 2 else part)
    np.testing.assert_allclose(norm.mean, data.mean(0), rtol=1e-13)
    np.testing.assert_allclose(norm.var, data.var(0), rtol=1e-8)


def test_frames_larger_than_a_chunk():
    frames, norm = np.random.default_rng(0).integers(0, 256, (5, 4, 300, 300), np.uint8), RunningNorm((300, 300))
    norm.update(frames)
    np.testing.assert_allclose(norm.var, frames.var((0, 1)))


def test_rows_that_are_not_valid_are_skipped():
    (batch,) = collected("CartPole-v1", 60, native=True)
    assert not batch.valid.all()
    kept = batch.obs[batch.valid].astype(np.float64)
    for given in ([batch], [batch.torch()], [batch.flat()], [batch.obs, batch.valid]):
        norm = RunningNorm(4)
        norm.update(*given)
        assert norm.count == len(kept)
        np.testing.assert_allclose(norm.var, kept.var(0))


def test_it_takes_a_history():
    norm = RunningNorm(4)
    with make_runner(lambda: Counting(9), seed=5) as runner:
        norm.update(runner.collect("random", 3, store=True))
    assert norm.mean[:3].tolist() == [5, 0, 1]


def test_calling_it_changes_nothing_and_keeps_the_kind_of_input():
    norm, x = RunningNorm(2, clip=math.inf).train(), np.array([[50.0, 2.0]])
    assert isinstance(norm(x), np.ndarray) and norm(x).tolist() == [[50, 2]]
    assert norm(torch.from_numpy(x)).dtype == torch.float32
    assert norm.double()(torch.zeros(2)).dtype == torch.float64
    assert norm.count == 0


class Reporting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = RunningNorm(4)

    def forward(self, obs):
        return {"action": torch.zeros(len(obs), dtype=torch.int64), "seen": self.norm(obs)}


def test_workers_act_with_the_latest_update():
    policy = Reporting()
    with MultiEpisodeRunner(Counting, envs_per_runner=2) as runner:
        for _ in range(3):
            batch = runner.rollout(policy, 10)
            np.testing.assert_array_equal(batch.extras["seen"], policy.norm(batch.obs))
            policy.norm.update(batch)
            assert not np.allclose(batch.extras["seen"], policy.norm(batch.obs))


def test_updates_reach_an_accelerated_policy():
    policy = Reporting()
    accelerated = accelerate(policy)
    with MultiEpisodeRunner(Counting, n_runners=1, envs_per_runner=2) as runner:
        policy.norm.update(runner.rollout(accelerated, 10))
        batch = runner.rollout(accelerated, 10)
    np.testing.assert_allclose(batch.extras["seen"], policy.norm(batch.obs), atol=1e-5)


def test_a_saved_one_goes_on_alike():
    data, saved, loaded, file = torch.arange(24.0).reshape(2, 4, 3), RunningNorm(3), RunningNorm(3), io.BytesIO()
    saved.update(data[0])
    torch.save(saved.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(loaded(data), saved(data))
    saved.update(data[1])
    loaded.update(data[1])
    assert torch.equal(loaded(data), saved(data))


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ([np.zeros((5, 3))], ValueError, r"data: expected a shape that ends in \(2,\), found \(5, 3\)"),
        ([np.array([[1, 2], [3, np.inf]])], ValueError, "data: expected finite"),
        ([{"x": np.zeros((5, 2))}], TypeError, r"batch.obs\[key\]"),
        (["obs"], TypeError, "data: expected a result"),
        ([np.zeros((5, 2)), np.ones(4, bool)], ValueError, "valid: expected bools"),
        ([np.zeros((5, 2)), np.ones(5, int)], ValueError, "valid: expected bools"),
    ],
)
def test_bad_data_is_refused_and_changes_nothing(given, error, message):
    norm = RunningNorm(2)
    with pytest.raises(error, match=message):
        norm.update(*given)
    assert norm.count == 0 and norm.mean.tolist() == [0, 0]


def test_bad_shapes_are_refused():
    with pytest.raises(ValueError, match="x: expected a shape that ends in"):
        RunningNorm(2)(torch.zeros(5, 1))
    with pytest.raises(TypeError, match="shape: expected an integer"):
        RunningNorm(Counting().observation_space)
    with pytest.raises(ValueError, match="clip: expected"):
        RunningNorm(2, clip=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_casting_an_agent_leaves_the_statistics_precise(dtype):
    agent = torch.nn.Sequential(RunningNorm(1))
    agent[0].update(np.full((999, 1), 10.001))
    agent.to(dtype)
    agent[0].update(np.full((1, 1), 11.001))
    assert agent[0].mean.item() == pytest.approx(10.002, abs=1e-12)
    assert agent(torch.ones(1)).dtype == dtype


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_an_array_gives_an_array_of_at_least_float32(dtype):
    normed = RunningNorm(1).to(dtype)(np.array([1.5]))
    assert (normed.tolist(), normed.dtype) == ([1.5], np.float64 if dtype is torch.float64 else np.float32)
