"""The part of a buffer that lies in shared memory, and the writing that workers and the parent share.

A row holds a step's action, reward and flags, and the newest frame of its `next_obs`. Without
`frame_stack` a frame is a whole observation. The row's `obs` is found in the rows before it. Where
there are none, as at an episode's start, the writer hands `obs` to the parent in `Breaks`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mprunner.errors import SpaceMismatch
from mprunner.shm import Columns
from mprunner.shm.layout import Specs
from mprunner.spaces.codec import Codec

TICKET = ("ticket",)
_REWARD = ("reward",)
_FLAGS = (("terminated",), ("truncated",), ("first",))


class Breaks(NamedTuple):
    """The rows of a write that cannot take their `obs` from the row before, counted from the write's first row."""

    starts: np.ndarray  # [S], the rows that bring their own `obs`
    follows: np.ndarray  # [S], True where such a row continues a sequence all the same
    obs: list[np.ndarray]  # [S, ...] for each leaf
    holes: np.ndarray  # the rows that a native env spent on resetting

    @classmethod
    def joined(cls, parts: Sequence[Breaks]) -> Breaks:
        if len(parts) == 1:
            return parts[0]
        starts, follows, obs, holes = zip(*parts, strict=True)
        leaves = [np.concatenate(same) for same in zip(*obs, strict=True)]
        return cls(np.concatenate(starts), np.concatenate(follows), leaves, np.concatenate(holes))


class Place(NamedTuple):
    """Where a write of `width` sequences goes: step t of sequence i is row `start + t * width + i`.

    Rows are numbered from the buffer's first on, and row r lies in slot `r % size`.
    """

    start: int
    width: int
    previous: int | None  # the row that sequence 0 may continue; the others' come right after it
    reach: int  # the farthest back that a row may lean

    def offsets(self, first_step: int, first_env: int, shape: tuple[int, ...]) -> np.ndarray:
        """Return how far these steps of these sequences lie from `start`, as `[T, N]`."""
        steps = np.arange(first_step, first_step + shape[0]) * self.width
        return steps[:, None] + np.arange(first_env, first_env + shape[1])

    def is_near_previous(self) -> bool:
        """Tell whether the first step may take its `obs` from the row `previous`."""
        return self.previous is not None and self.start - self.previous <= self.reach

    def breaks(
        self, offsets: np.ndarray, follows: np.ndarray, valid: np.ndarray, obs: list[np.ndarray]
    ) -> Breaks | None:
        """Return the breaks among the rows at `offsets`, if any. All arguments are `[T, N, ...]`."""
        leans = follows & (self.width <= self.reach)
        if offsets[0, 0] < self.width and not self.is_near_previous():
            leans[0] = False
        if (leans & valid).all():
            return None
        starts = valid & ~leans
        return Breaks(offsets[starts], follows[starts], [leaf[starts] for leaf in obs], offsets[~valid])


def specs(size: int, observations: Codec, actions: Codec, stacked: bool, reward_shape: tuple[int, ...]) -> Specs:
    """Return the shapes and dtypes of `size` rows, in the order in which a buffer's folder stores them.

    A variable-size leaf has a column of handles. The rewards come last, since only the first write shows their shape.
    """
    found: Specs = {TICKET: ((5,), np.int64)}
    for name, codec, skipped in (("frame", observations, stacked), ("action", actions, 0)):
        for at, leaf in enumerate(codec.leaves):
            found[name, at] = (size, *leaf.shape[skipped:]), np.int64 if leaf.dtype.hasobject else leaf.dtype
    return found | dict.fromkeys(_FLAGS, ((size,), bool)) | {_REWARD: ((size, *reward_shape), np.float32)}


class Rows:
    """One process's views of the columns that `specs` describes."""

    def __init__(self, columns: Columns, stacked: bool) -> None:
        self.frames = [column for key, column in columns.items() if key[0] == "frame"]
        self.actions = [column for key, column in columns.items() if key[0] == "action"]
        self.reward = columns[_REWARD]
        self.terminated, self.truncated, self.first = (columns[key] for key in _FLAGS)
        self.size, self.stacked = len(self.reward), stacked

    def slots(self, start: int, count: int) -> slice | np.ndarray:
        """Return the slots of `count` consecutive rows."""
        start %= self.size
        if start + count <= self.size:
            return slice(start, start + count)
        return np.arange(start, start + count) % self.size

    def put(
        self,
        slots: Any,
        action: list[np.ndarray],
        reward: np.ndarray,
        next_obs: list[np.ndarray],
        terminated: np.ndarray,
        truncated: np.ndarray,
        first: np.ndarray,
    ) -> None:
        """Store steps that are `[T, N, ...]`. `slots` is `[T, N]`, or `[N]` for one step."""
        for column, leaf in zip(self.frames, next_obs):  # noqa: B905
            column[slots] = leaf[:, :, -1] if self.stacked else leaf
        for column, leaf in zip(self.actions, action):  # noqa: B905
            column[slots] = leaf
        self.reward[slots] = reward
        self.terminated[slots] = terminated
        self.truncated[slots] = truncated
        self.first[slots] = first


def same(ones: Sequence[np.ndarray], others: Sequence[np.ndarray], lead: tuple[int, ...]) -> np.ndarray:
    """Tell, over the axes `lead`, where two values have the same bits in every leaf. A NaN equals itself."""
    equal = np.ones(lead, bool)
    for one, other in zip(ones, others, strict=True):
        bits = f"u{one.itemsize}" if one.itemsize <= 8 else one.dtype
        equal &= (one.view(bits) == other.view(bits)).all(axis=tuple(range(len(lead), one.ndim)))
    return equal


def require_shifted(obs: list[np.ndarray], next_obs: list[np.ndarray], valid: np.ndarray, first_env: int) -> None:
    """Raise unless each step `[T, N]` drops its stack's oldest frame and keeps the others."""
    wrong = valid & ~same([leaf[:, :, 1:] for leaf in obs], [leaf[:, :, :-1] for leaf in next_obs], valid.shape)
    if wrong.any():
        raise SpaceMismatch(
            f"env {first_env + wrong.nonzero()[1][0]}: with frame_stack, expected next_obs[:-1] to equal obs[1:], "
            "found other frames. Make FrameStackObservation the last wrapper that changes observations, "
            "or leave frame_stack out"
        )
