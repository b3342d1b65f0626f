"""What `ReplayBuffer.sample` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from mprunner import tree
from mprunner.results import Result


class _Fields(NamedTuple):
    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    discount: Any
    index: Any


class Sample(Result, _Fields):
    """Transitions that unpack as `obs, action, reward, next_obs, terminated, discount, index`.

    Each field is `[B, ...]` in private memory. A row spans up to `n_step` steps: `reward` (float32)
    is their discounted sum, and `next_obs` and `terminated` belong to the last. `discount`
    (float32) is gamma to the number of steps, or 0 after termination, so a target is
    `reward + discount * value(next_obs)`. `index` is the row's place, from 0 to `capacity - 1`.
    """

    def _map(self, function: Callable[[Any], Any]) -> Self:
        return type(self)(*[tree.apply(function, field) for field in self])

    def __repr__(self) -> str:
        return f"Sample({len(self.reward)} transitions)"
