"""Never run. mypy must find each mistake, since it reports an `ignore` that silences nothing."""

from typing import assert_type

import numpy as np
import torch

import mprunner
from mprunner import Comparison, EpisodeStats, Evaluation, MultiEpisodeRunner, datasets
from mprunner.replay import ReplayBuffer
from mprunner.vector import ShmVectorEnv


def mistakes(runner: MultiEpisodeRunner, buffer: ReplayBuffer, dataset: datasets.Dataset, net: torch.nn.Module) -> None:
    print(mprunner.Nope)  # type: ignore[attr-defined]
    print(mprunner.remote.Nope)  # type: ignore[attr-defined]
    MultiEpisodeRunner("CartPole-v1", start_method="spwan")  # type: ignore[arg-type]
    MultiEpisodeRunner("CartPole-v1", inference="gpu")  # type: ignore[arg-type]
    MultiEpisodeRunner("CartPole-v1", backend="dask")  # type: ignore[arg-type]
    ShmVectorEnv([], context="thread")  # type: ignore[arg-type]
    datasets.record(runner, net, "a-v0", compression="zip")  # type: ignore[arg-type]

    batch = runner.rollout(net, 8)
    print(batch.rewards)  # type: ignore[attr-defined]
    batch.obs.cuda()  # type: ignore[attr-defined]
    batch.flat().next_obs.detach()  # type: ignore[attr-defined]
    batch.torch().reward.astype(float)  # type: ignore[attr-defined]
    torch.mean(batch.extras["value"])  # type: ignore[call-overload]
    buffer.sample(8).weight.detach()  # type: ignore[attr-defined]
    buffer.sample_sequences(8, 8).torch().first.astype(int)  # type: ignore[attr-defined]
    dataset[0].action.float()  # type: ignore[attr-defined]
    print(dataset[:2].reward)  # type: ignore[attr-defined]

    print(runner.collect(net)[0].obs)  # type: ignore[attr-defined]
    print(runner.evaluate(net, 8).differences)  # type: ignore[attr-defined]
    print(runner.evaluate({"net": net}, 8).mean)  # type: ignore[attr-defined]
    print(runner.fill(buffer, net, 8).obs)  # type: ignore[attr-defined]


def no_mistakes(runner: MultiEpisodeRunner, buffer: ReplayBuffer, net: torch.nn.Module) -> None:
    batch = runner.rollout(net, 8)
    assert_type(batch.reward, np.ndarray)
    assert_type(batch.torch().flat().copy().obs, torch.Tensor)
    nested: mprunner.Rollout = batch.torch()
    print(batch.obs["image"].shape, nested.obs["image"].float())
    assert_type(runner.collect(net, store=True)[0].torch().next_obs, torch.Tensor)
    assert_type(next(runner.episodes(net, 1)).torch().obs, torch.Tensor)
    obs, *_ = buffer.sample(8).torch()
    assert_type(obs, torch.Tensor)
    assert_type(runner.evaluate(net, 8), Evaluation)
    assert_type(runner.evaluate({"net": net, "random": "random"}, 8), Comparison)
    assert_type(runner.fill(buffer, net, 8), EpisodeStats)
