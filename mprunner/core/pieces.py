"""Takes one env's rows out of the chunks in which its group was recorded."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from mprunner.core.schema import FIRST, Schema
from mprunner.core.trajectory import Trajectory
from mprunner.shm import Columns, Key
from mprunner.spaces.codec import SIZES
from mprunner.spaces.ragged import offsets_of

Pieces: TypeAlias = dict[Key, list[np.ndarray]]
"""Each column as arrays that follow one another along the first axis. Variable-size leaves are packed."""

_Rows: TypeAlias = tuple[Trajectory, tuple[slice, int]]


def whole(columns: Columns) -> Pieces:
    return {key: [column] for key, column in columns.items()}


def joined(pieces: Pieces) -> Columns:
    """Private columns, as a result has them. For a process that needs no ring."""
    columns = {key: np.concatenate(arrays) for key, arrays in pieces.items()}
    return {key: offsets_of(column) if key[-1] == SIZES else column for key, column in columns.items()}


def of_env(
    schema: Schema,
    chunks: list[Trajectory],
    at: int,
    steps: int,
    as_episode: bool = False,
    ends: list[np.ndarray] | None = None,
) -> Pieces:
    """Env `at`'s first `steps` rows. An episode has one more observation, one row of `reset_info`, and no `first`.

    That observation is in `ends`, or else the latest.
    """
    rows: list[_Rows] = []
    for chunk in chunks:
        if steps > 0:
            rows.append((chunk, (slice(min(steps, chunk.filled)), at)))
        steps -= chunk.filled
    known = {key: column for chunk, _ in rows for key, column in (chunk.columns | chunk.optional).items()}
    pieces = {key: [_piece(some, key, like) for some in rows] for key, like in known.items()}
    if as_episode:
        del pieces[FIRST]
        if schema.info_paths:
            pieces |= {key: [arrays[0][:1]] for key, arrays in pieces.items() if key[0] == "reset_info"}
        for leaf, column in enumerate(ends or chunks[-1].latest):
            pieces.setdefault(("obs", leaf), []).append(column[at : at + 1].copy())
    if not schema.fixed:
        _pack_variable(schema, pieces, rows, ("obs", "action") if as_episode else ("obs", "action", "next_obs"))
    return pieces


def _piece(rows: _Rows, key: Key, like: np.ndarray) -> np.ndarray:
    chunk, index = rows
    column = chunk.optional.get(key, chunk.columns.get(key))
    if column is None:  # an info that this chunk never saw
        return np.full((index[0].stop, *like.shape[2:]), None if like.dtype == object else 0, like.dtype)
    return column[index]


def _pack_variable(schema: Schema, pieces: Pieces, rows: list[_Rows], names: tuple[str, ...]) -> None:
    for name in names:
        for at, leaf in enumerate((schema.actions if name == "action" else schema.observations).leaves):
            if leaf.dtype == object:
                items = [getattr(chunk, name)[at][index] for chunk, index in rows] + pieces.pop((name, at), [])
                pieces |= whole(leaf.pack((name, at), np.concatenate(items)))
