"""A worker's side of columns whose size shows only once they are made.

The worker describes them in a `Manifest`. Small ones travel in it. For the others the parent leases
exactly the room that all manifests need, and a second job moves them there (see `delivery`).
"""

from __future__ import annotations

import itertools
import os
import pickle
from typing import Any, NamedTuple

import numpy as np

from mprunner.core.pieces import Pieces
from mprunner.errors import SpaceMismatch
from mprunner.shm import Columns, Key, ShmHandle, attach
from mprunner.spaces import ragged
from mprunner.spaces.codec import SIZES

SMALL_BYTES = 1 << 16  # up to here for each job, a longer reply costs less than a second exchange
_COPIED_BYTES = 1 << 13  # from here on, a column that crosses the network is read where it arrives


class Column(NamedTuple):
    """One array of a manifest, of shape `rows + row_shape`."""

    rows: tuple[int, ...]
    row_shape: tuple[int, ...]
    dtype: str
    # None if the worker holds it. An array only for Python objects.
    data: bytes | pickle.PickleBuffer | np.ndarray | None
    placed: bool  # whether it lies in the room that the parent leased in advance

    def array(self) -> np.ndarray:
        """The values of a column that travelled in its manifest."""
        assert self.data is not None
        if isinstance(self.data, np.ndarray):
            return self.data
        return np.ndarray(self.rows + self.row_shape, self.dtype, self.data)  # type: ignore[arg-type]


class Manifest(NamedTuple):
    """Some rows of a table."""

    columns: dict[Key, Column]
    handle: int  # under which the worker holds what did not travel


class Spans(NamedTuple):
    """An index that is much shorter to send than what `ragged.spans` makes of it."""

    starts: np.ndarray
    lengths: np.ndarray


class Move(NamedTuple):
    """Where the held columns of one manifest go."""

    handle: int
    block: ShmHandle
    targets: dict[Key, tuple[Key, Any]]  # for each column, its key in the block and the index of its rows there


class Outbox:
    """Holds a worker's columns from their description until their delivery."""

    def __init__(self, shares_memory: bool) -> None:
        self.allowance = SMALL_BYTES  # how many more bytes may travel in the present job's reply
        self._shares_memory = shares_memory
        self._held: dict[int, Pieces] = {}
        # A worker's replacement must not mistake an old handle for one of its own.
        self._handles = itertools.count(int.from_bytes(os.urandom(7)) + 1)

    def describe(self, pieces: Pieces, lead: int, guess: Columns | None = None, index: Any = None) -> Manifest:
        """Describe columns that have `lead` axes of rows, and hold those that must be moved later.

        A column for which the parent's `guess` has the right room is put at `index` there now.
        """
        for key, arrays in pieces.items():
            if len(arrays) > 1 and len({(array.dtype, array.shape[1:]) for array in arrays}) > 1:
                arrays[:] = [_join_unlike(key, arrays)]
        placed = {key for key in guess or () if key in pieces and _place(pieces[key], guess[key][index])}  # type: ignore[index]
        size = sum(array.nbytes for key, arrays in pieces.items() if key not in placed for array in arrays)
        small = size <= self.allowance or not self._shares_memory
        self.allowance -= size if small else 0
        columns = {}
        for key, arrays in pieces.items():
            # The parent needs all lengths to plan the room, and objects cannot lie in shared memory.
            travels = key not in placed and (small or key[-1] == SIZES or arrays[0].dtype == object)
            columns[key] = _column(arrays, 1 if _is_nested(key) else lead, travels, key in placed)
            if not self._shares_memory and type(data := columns[key].data) is bytes and len(data) >= _COPIED_BYTES:
                columns[key] = columns[key]._replace(data=pickle.PickleBuffer(data))
        if small and not placed:
            return Manifest(columns, 0)
        handle = next(self._handles)
        self._held[handle] = pieces
        return Manifest(columns, handle)

    def deliver(self, moves: list[Move], last_time: bool) -> bool:
        """False if the columns were held by a worker that this one has replaced."""
        if not all(move.handle in self._held for move in moves):
            return False
        for move in moves:
            pieces, block = self._held[move.handle], attach(move.block)
            for key, (target, index) in move.targets.items():
                put(block[target], index, pieces[key])
            if last_time:
                del self._held[move.handle]
        return True

    def clear(self) -> None:
        """Drop the columns that nobody has asked for, and start a new reply."""
        self._held.clear()
        self.allowance = SMALL_BYTES


def _is_nested(key: Key) -> bool:
    """Whether `key` names values or inner lengths of a variable-size leaf, which have flat rows."""
    return key[0] in ("obs", "action", "next_obs") and len(key) > 2 and not (len(key) == 4 and key[3] == SIZES)


def _place(arrays: list[np.ndarray], room: np.ndarray) -> bool:
    """Put a column into `room` if it fits exactly. It may have been written there in the first place."""
    if len(arrays) > 1 or (room.shape, room.dtype) != (arrays[0].shape, arrays[0].dtype):
        return False
    if arrays[0].base is not room.base:
        room[...] = arrays[0]
    return True


def _column(arrays: list[np.ndarray], lead: int, travels: bool, placed: bool) -> Column:
    first = arrays[0]
    data: bytes | np.ndarray | None = None
    if travels and first.dtype == object:
        data = np.concatenate(arrays)
    elif travels:
        data = b"".join([array.tobytes() for array in arrays])
    return Column((sum(map(len, arrays)), *first.shape[1:lead]), first.shape[lead:], first.dtype.str, data, placed)


def _join_unlike(key: Key, arrays: list[np.ndarray]) -> np.ndarray:
    """An extra whose dtype changed between chunks."""
    shapes = {array.shape[1:] for array in arrays}
    if len(shapes) > 1:
        raise SpaceMismatch(f"the policy's output {key[-1]!r}: expected one shape, found {sorted(shapes)}")
    return np.concatenate(arrays)


def put(target: np.ndarray, index: Any, arrays: list[np.ndarray]) -> None:
    if isinstance(index, Spans):
        index = ragged.spans(*index)
    if len(arrays) == 1:
        target[index] = arrays[0]
    else:
        np.concatenate(arrays, out=target[index])
