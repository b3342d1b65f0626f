"""The results that a `ReplayBuffer` returns."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self

import numpy as np

from mprunner import tree
from mprunner.results.base import A, Result

if TYPE_CHECKING:
    from torch import Tensor


class _Fields(NamedTuple, Generic[A]):
    obs: A
    action: A
    reward: A
    next_obs: A
    terminated: A
    discount: A
    index: A  # type: ignore[assignment]  # which hides the tuple's method


class Sample(Result, _Fields[A]):
    """A named tuple of B transitions from a `ReplayBuffer`, in private memory.

    It unpacks as `obs, action, reward, next_obs, terminated, discount, index`, and has `extras` and `weight` beside the
    tuple. A transition spans up to `n_step` steps, and its target is always `reward + discount * value(next_obs)`.
    Spaces and type annotations work as for a `Rollout`.

    Attributes:
        obs: `[B, ...]`. The observation of the first step.
        action: `[B, ...]`. The action of the first step.
        reward: `[B]` float32, or `[B, k]` for vector rewards. The discounted sum of the steps' rewards.
        next_obs: `[B, ...]`. The observation that the last step led to.
        terminated: `[B]` bool. Whether the last step terminated the episode. This is False after a truncation.
        discount: `[B]` float32. This is `gamma` to the power of the number of steps, or 0 after a termination.
        index: `[B]` int64. The transition's place in the buffer, from 0 to `capacity - 1`.
    """

    _origin: tuple[int, np.ndarray] | None = None  # the buffer's key and the rows' numbers, which are never reused

    @functools.cached_property
    def extras(self) -> dict[str, A]:
        """The extras of each transition's first step, as a dict of `[B, ...]` by the names in the buffer's `extras`."""
        self._require_whole("extras")
        return {}

    @functools.cached_property
    def weight(self) -> A:
        """The importance weights, `[B]` float32. They are all 1 unless the transitions were drawn by priority."""
        self._require_whole("weight")
        like: Any = self.discount
        ones: Any = np.ones(like.shape, np.float32) if isinstance(like, np.ndarray) else like.new_ones(like.shape)
        return ones  # type: ignore[no-any-return]

    def _require_whole(self, name: str) -> None:
        if self._origin is None:
            raise AttributeError(
                f"this Sample has only its seven fields, and no {name}. Either it was put together from those, as a "
                f"tree map does: then pass sample.{name} along by itself. Or it was pickled before samples had {name}"
            )

    if TYPE_CHECKING:

        def torch(self, device: Any = None, dtype: Any = None) -> Sample[Tensor]: ...

    def _map(self, function: Callable[[Any], Any]) -> Self:
        mapped = type(self)(*[tree.apply(function, field) for field in self])
        for name, value in vars(self).items():
            setattr(mapped, name, tree.apply(function, value) if name in ("extras", "weight") else value)
        return mapped

    def _replace(self, /, **fields: Any) -> Self:
        replaced: Self = _Fields._replace(self, **fields)  # type: ignore[type-var]
        vars(replaced).update(vars(self))
        return replaced

    __replace__ = _replace

    def __repr__(self) -> str:
        return f"Sample({len(tree.leaves(self.reward)[0])} transitions)"


def new_sample(fields: tuple[Any, ...], key: int, numbers: np.ndarray) -> Sample:
    """Make a sample that knows its buffer's `key` and the `numbers` of its rows."""
    sample = tuple.__new__(Sample, fields)
    sample._origin = key, numbers
    return sample


def numbers_of(sample: Any, key: int) -> np.ndarray:
    """Return the numbers of a sample's rows. Raises unless it came whole from the buffer with this key."""
    if not isinstance(sample, Sample) or sample._origin is None:
        raise TypeError(
            "sample: expected the very Sample that sample or gather returned, or its .torch(), since it knows which "
            f"rows have been overwritten. Found {type(sample).__name__}. For indices, pass buffer.gather(index)"
        )
    if sample._origin[0] != key:
        raise ValueError("sample: expected a Sample of this buffer, found one of another")
    if tuple(sample.index.shape) != sample._origin[1].shape:
        raise ValueError("sample: expected all of its rows. For some of them, pass buffer.gather(index)")
    return sample._origin[1]


@dataclass(eq=False, repr=False)
class Sequences(Result, Generic[A]):
    """Holds B sequences of T consecutive steps from a `ReplayBuffer`, in private memory.

    Each row is one step, whatever the buffer's `n_step`. Spaces and type annotations work as for a `Rollout`.

    Attributes:
        obs: `[T, B, ...]`. The observations on which the policy acted.
        action: `[T, B, ...]`. The actions.
        reward: `[T, B]` float32, or `[T, B, k]` for vector rewards.
        next_obs: `[T, B, ...]`. The observations that the steps led to.
        terminated: `[T, B]` bool. True where the episode reached a terminal state.
        truncated: `[T, B]` bool. True where the episode was cut short.
        done: `[T, B]` bool. True where `terminated` or `truncated` is True.
        first: `[T, B]` bool. True where the step begins an episode.
        valid: `[T, B]` bool, and always True.
        extras: A dict of `[T, B, ...]`, by the names in the buffer's `extras`.
        index: `[T, B]` int64. Each step's place in the buffer.
    """

    obs: A
    action: A
    reward: A
    next_obs: A
    terminated: A
    truncated: A
    done: A
    first: A
    valid: A
    extras: dict[str, A]
    index: A

    if TYPE_CHECKING:

        def torch(self, device: Any = None, dtype: Any = None) -> Sequences[Tensor]: ...

    def __repr__(self) -> str:
        return f"Sequences({' x '.join(map(str, tree.leaves(self.done)[0].shape))} steps)"
