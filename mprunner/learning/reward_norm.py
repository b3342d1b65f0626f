"""`RewardNorm`: rewards scaled by the running spread of returns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mprunner import arguments
from mprunner.learning.moments import EPSILON, Moments
from mprunner.learning.signals import like, signals_of
from mprunner.results import Rollout
from mprunner.spaces.casting import as_array

FORMAT = 1


class RewardNorm:
    """Divides rewards by the standard deviation of discounted returns, and keeps them within `±clip`.

    No mean is subtracted, since that would change which policy is best. It stays with the learner:
    `update(batch)` once for each batch, in order, and then call it on `batch.reward`.
    """

    def __init__(self, gamma: float, clip: float = 10.0) -> None:
        self.gamma, self.clip = arguments.fraction("gamma", gamma), arguments.positive("clip", clip)
        self._moments = Moments()
        self._returns = np.zeros(0)  # each env's discounted sum so far, which carries on across batches

    @property
    def std(self) -> float:
        """The number that rewards are divided by, which is 1 before any update."""
        return math.sqrt(self._moments.var + EPSILON) if self._moments.n else 1.0

    def update(self, batch: Rollout) -> None:
        """Add the returns at the `valid` rows of `batch`. With several agents, keep one for each."""
        reward, _, done, first, valid = signals_of(batch)
        running = self._returns if len(self._returns) else np.zeros(reward.shape[1])
        if len(running) != reward.shape[1]:
            raise ValueError(
                f"batch: expected {len(running)} envs as before, found {reward.shape[1]}; use a RewardNorm per runner"
            )
        returns = np.empty(reward.shape)
        for step in range(len(reward)):
            running = np.where(first[step], 0, running)
            returns[step] = np.where(valid[step], self.gamma * running + reward[step], running)
            running = np.where(done[step], 0, returns[step])
        self._moments, self._returns = self._moments.including("batch.reward", returns[valid]), running

    def __call__(self, reward: Any) -> Any:
        """Return a scaled copy of `reward`, which is an array or a tensor. This updates nothing."""
        array = as_array(reward)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"reward: expected numbers, such as batch.reward, found {reward!r:.80}")
        return like(reward, np.clip(array.astype(np.float64) / self.std, -self.clip, self.clip))

    def state_dict(self) -> dict[str, Any]:
        """Return the statistics, as plain numbers that JSON and `torch.load(weights_only=True)` accept."""
        count, mean, var = self._moments
        returns = self._returns.tolist()
        return {"format": FORMAT, "count": count, "mean": float(mean), "var": float(var), "returns": returns}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        if not isinstance(state, Mapping) or state.get("format") != FORMAT or state.keys() != self.state_dict().keys():
            raise ValueError(f"state: expected what state_dict() returned, in format {FORMAT}, found {state!r:.80}")
        moments = Moments(int(state["count"]), float(state["mean"]), float(state["var"]))
        self._moments, self._returns = moments, np.array(state["returns"], np.float64)

    def __repr__(self) -> str:
        return f"RewardNorm(gamma={self.gamma:g}, std={self.std:.4g})"
