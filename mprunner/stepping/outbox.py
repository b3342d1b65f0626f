"""Columns whose size shows only once they are made, on their way into shared memory.

A worker holds them as *pieces* and reports a *manifest*. The parent leases exactly the room that
all manifests need, and sends *moves* that say where each column goes (see `calls.assembly`).
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mprunner import ragged
from mprunner.envs.spaces import SIZES
from mprunner.shm import Block, Columns, Key, attach

Pieces: TypeAlias = dict[Key, list[np.ndarray]]
"""Each column as arrays that follow one another along the first axis."""

Manifest: TypeAlias = dict[Key, Any]
"""For each column `(shape of a row, dtype, whether it is in place already)`, or else the column
itself: lengths, Python objects, and everything from a worker that shares no memory."""


class Spans(NamedTuple):
    """An index that is much shorter to send than what `ragged.spans` makes of it."""

    starts: np.ndarray
    lengths: np.ndarray


Move: TypeAlias = tuple[Any, Block, list[tuple[Key, Key, Any]]]
"""A part's name, the target block, and for each column its key, its key there, and its index."""


def is_nested(key: Key) -> bool:
    """Whether `key` names values or inner lengths of a variable-size leaf, which have flat rows."""
    return key[0] in ("obs", "action", "next_obs") and len(key) > 2 and not (len(key) == 4 and key[3] == SIZES)


def manifest(pieces: Pieces, lead: int, by_value: bool, guess: Columns | None = None, index: Any = None) -> Manifest:
    """Describe a part whose columns have `lead` axes of rows.

    A column for which the parent's `guess` has the right room is put at `index` there now.
    """
    described: Manifest = {}
    for key, arrays in pieces.items():
        first = arrays[0]
        if len(arrays) > 1 and len({(array.dtype, array.shape[1:]) for array in arrays}) > 1:
            arrays[:] = [first := _join_unlike(arrays)]
        if by_value or key[-1] == SIZES or first.dtype == object:
            described[key] = first if len(arrays) == 1 else np.concatenate(arrays)
            continue
        row = first.shape[1 if is_nested(key) else lead :]
        target = None if guess is None or key not in guess else guess[key][index]
        placed = target is not None and len(arrays) == 1 and (target.shape, target.dtype) == (first.shape, first.dtype)
        if placed and first.base is not target.base:  # type: ignore[union-attr]
            target[...] = first  # type: ignore[index]
        described[key] = (row, first.dtype.str, placed)
    return described


def _join_unlike(arrays: list[np.ndarray]) -> np.ndarray:
    """An info whose dtype or shape changed between chunks."""
    if len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    return np.fromiter((row for array in arrays for row in array), object)


def deliver(parts: dict[Any, Pieces], moves: list[Move]) -> None:
    for name, block, columns in moves:
        targets = attach(block)
        for key, target_key, index in columns:
            put(targets[target_key], index, parts[name][key])


def put(target: np.ndarray, index: Any, arrays: list[np.ndarray]) -> None:
    if isinstance(index, Spans):
        index = ragged.spans(*index)
    if len(arrays) == 1:
        target[index] = arrays[0]
    else:
        np.concatenate(arrays, out=target[index])
