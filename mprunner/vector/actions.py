"""A batch of actions on its way to the workers.

Actions are small, so they travel in the request. They keep the caller's dtype, as they do in
Gymnasium and Stable-Baselines3: an env that is given float64 computes other bits than with float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mprunner.envs.casting import as_array
from mprunner.envs.spaces import Codec, Leaf, VariableLeaf


def pack(codec: Codec, batch: Any, spans: Sequence[range]) -> list[list[Any]]:
    """The rows of each span, in a form that pickles many times faster than arrays do.

    Raises `SpaceMismatch` unless `batch` fits the space and has as many rows as the spans.
    """
    count = spans[-1].stop
    packed: list[list[Any]] = [[] for _ in spans]
    for leaf, part in zip(codec.leaves, codec.split(batch), strict=True):
        column = _column(leaf, part, count)
        dtype = column.dtype.str
        for at, span in enumerate(spans):
            rows = column[span.start : span.stop]
            packed[at].append(rows if dtype == "|O" else (dtype, rows.tobytes()))
    return packed


def _column(leaf: Leaf, batch: Any, count: int) -> np.ndarray:
    if type(batch) is np.ndarray and batch.dtype.kind == leaf.dtype.kind != "O" and batch.shape == (count, *leaf.shape):
        return batch
    fitted = leaf.fit(batch, count)
    return fitted if isinstance(leaf, VariableLeaf) else as_array(batch)


def unpack(codec: Codec, packed: list[Any], count: int) -> Any:
    """Each env's action, which it may keep or change."""
    if codec.plain is not None:
        return _rows(codec.plain, packed[0], count)
    leaves = [_rows(leaf, part, count) for leaf, part in zip(codec.leaves, packed, strict=True)]
    return [codec.join([rows[at] for rows in leaves]) for at in range(count)]


def _rows(leaf: Leaf, part: Any, count: int) -> Any:
    if type(part) is tuple:
        return np.ndarray((count, *leaf.shape), part[0], bytearray(part[1]))
    return leaf.rows(part)
