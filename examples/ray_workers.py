"""Collect on Ray actors. Needs the `ray` extra.

Call `ray.init(address=...)` first to use your cluster. Without that, mprunner starts a local one
and ends it with the runner.
"""

from typing import Literal

import numpy as np

from mprunner import MultiEpisodeRunner, Rollout


def balance(obs: np.ndarray) -> np.ndarray:
    return (obs[:, 2] + obs[:, 3] + np.random.normal(0, 0.3, len(obs)) > 0).astype(np.int64)


def collect(backend: Literal["process", "ray"]) -> Rollout:
    with MultiEpisodeRunner("CartPole-v1", n_runners=2, envs_per_runner=8, backend=backend, max_restarts=3) as runner:
        return runner.rollout(balance, steps=500)


if __name__ == "__main__":
    local, remote = collect("process"), collect("ray")
    print(f"{remote}, mean return {remote.episode_returns.mean():.1f}")
    print("the same bits as local workers:", np.array_equal(local.obs, remote.obs))
