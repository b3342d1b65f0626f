"""`Minibatch`, which holds some rows of a rollout, and the indices that choose them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from mprunner import arguments
from mprunner.results.base import A, Result, first_shape
from mprunner.spaces.casting import as_array

if TYPE_CHECKING:
    from torch import Tensor

Index = tuple[Any, ...]


@dataclass(eq=False, repr=False)
class Minibatch(Result, Generic[A]):
    """Some rows of a `Rollout`, from `batch[index]` or `batch.minibatches(size)`.

    It has the rollout's per-step fields, with the leading axes that the index leaves. Slices give views, and any other
    index gives copies. Its rows need not follow each other, so `gae` and `ReplayBuffer.add` do not take it.

    Attributes:
        index: the tuple that selects the same rows from an array of your own, as in `advantages[part.index]`.
    """

    obs: A
    action: A
    reward: A
    _next_obs: Any
    terminated: A
    truncated: A
    done: A
    first: A
    valid: A
    extras: dict[str, A]
    inputs: dict[str, Any]
    info: dict[str, Any]
    reset_info: dict[str, Any]
    alive: Any
    index: Index

    _NOT_MAPPED = ("index",)

    if TYPE_CHECKING:

        def torch(self, device: Any = None, dtype: Any = None) -> Minibatch[Tensor]: ...

    @property
    def next_obs(self) -> A:
        """The observation that each step led to, if the rollout stores it."""
        if self._next_obs is None:
            raise AttributeError("next_obs: the rollout was made with next_obs=False. Read batch.next_obs[part.index]")
        return self._next_obs  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"Minibatch({' x '.join(map(str, first_shape(self.done))) or 1} steps)"


def checked_index(index: Any, shape: tuple[int, ...]) -> Index:
    """Return an index of the leading axes `shape` as a tuple of slices, integers and private arrays."""
    parts: list[Any] = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, slice):
            parts.append(part)
            continue
        array = np.array(None if isinstance(part, str) else as_array(part))
        if array.size and (array.dtype.kind not in "biu" or (array.dtype.kind == "b" and not array.ndim)):
            hint = f". Fields are attributes: batch.{part}" if isinstance(part, str) else ""
            raise TypeError(f"index: expected integers, slices or a mask over steps and envs, found {part!r:.80}{hint}")
        parts.append(array if array.dtype.kind == "b" else array.astype(np.int64) if array.ndim else int(array))
    np.broadcast_to(False, shape)[tuple(parts)]  # raises for an index that would reach a field's own axes
    return tuple(parts)


def shuffled_indices(valid: Any, size: int, rng: np.random.Generator | None, whole_envs: bool) -> list[Index]:
    """Divide the valid rows, or the envs, at random into the fewest parts of at most `size`."""
    size = arguments.integer("size", size)
    if not (rng is None or isinstance(rng, np.random.Generator)):
        raise TypeError(f"rng: expected a numpy.random.Generator, such as default_rng(seed), found {rng!r:.80}")
    if whole_envs:
        if len(shape := first_shape(valid)) == 1:
            raise ValueError("whole_envs: a flat rollout has no axis of envs, so leave out flat()")
        places: tuple[np.ndarray, ...] = (np.arange(shape[1]),)
    elif isinstance(valid, dict):
        raise TypeError("minibatches: each agent has valid rows of its own, so call batch.agent(name).minibatches")
    else:
        places = np.nonzero(as_array(valid))
    order = (rng or np.random).permutation(count := len(places[0]))
    parts = np.array_split(order, math.ceil(count / size)) if count else []
    return [(slice(None),) * whole_envs + tuple(axis[part] for axis in places) for part in parts]
