"""Lays named arrays out in a stretch of shared memory."""

from __future__ import annotations

import functools
import itertools
import math
import pickle
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from mprunner.shm.segment import Segment

ALIGNMENT = 64  # a cache line, and what torch's allocator gives
_CACHED_BLOCKS = 64
_CACHED_LAYOUTS = 1024  # episodes have one for each length

Key: TypeAlias = tuple[Any, ...]
Columns: TypeAlias = dict[Key, np.ndarray]
Specs: TypeAlias = dict[Key, tuple[tuple[int, ...], Any]]
"""The shape and dtype of each array."""
ShmHandle: TypeAlias = tuple[int, int, bytes]
"""Arrays in shared memory, as a message names them: segment id, offset and `Layout.wire`."""


def aligned(size: int) -> int:
    """Return `size` rounded up to a whole number of cache lines."""
    return -(-size // ALIGNMENT) * ALIGNMENT


class Layout:
    """C-contiguous arrays, one after another, each on a cache line of its own."""

    def __init__(self, arrays: Mapping[Key, tuple[tuple[int, ...], Any]]) -> None:
        """Lay out `arrays`, which gives each key's shape and dtype."""
        self._keys = list(arrays)
        self._shapes = [shape for shape, _ in arrays.values()]
        self._dtypes = [np.dtype(dtype) for _, dtype in arrays.values()]
        kinds = list(zip(self._shapes, self._dtypes, strict=True))
        sizes = [aligned(math.prod(shape) * dtype.itemsize) for shape, dtype in kinds]
        *self._offsets, self.nbytes = itertools.accumulate(sizes, initial=0)
        plain = {key: (shape, dtype.str) for key, (shape, dtype) in zip(self._keys, kinds, strict=True)}
        self.wire = pickle.dumps(plain, pickle.HIGHEST_PROTOCOL)

    def views(self, buffer: Any, offset: int = 0) -> Columns:
        """Return the arrays as views of `buffer`, each of which keeps it alive."""
        offsets = [offset + at for at in self._offsets] if offset else self._offsets
        view: Any = np.ndarray
        views = map(view, self._shapes, self._dtypes, itertools.repeat(buffer), offsets)
        return dict(zip(self._keys, views))  # noqa: B905  # a keyword would cost as much as two views

    def specs(self) -> Specs:
        """Return each key's shape and dtype."""
        return dict(zip(self._keys, zip(self._shapes, self._dtypes, strict=True), strict=True))


@functools.lru_cache(maxsize=_CACHED_LAYOUTS)
def layout_of(wire: bytes) -> Layout:
    """Return the layout with this `wire`."""
    return Layout(pickle.loads(wire))


@functools.lru_cache(maxsize=_CACHED_LAYOUTS)
def layout_for(arrays: tuple[tuple[Key, tuple[int, ...], Any], ...]) -> Layout:
    """Return the layout of arrays with these keys, shapes and dtypes."""
    return Layout({key: (shape, dtype) for key, shape, dtype in arrays})


def attach(block: ShmHandle) -> Columns:
    """Return a worker's views of the arrays that `block` names. They are valid while the parent holds the lease.

    The dict is cached, since a steady loop returns to the same few blocks. Do not change it.
    """
    segment = Segment.find(block[0])
    columns: Columns | None = segment.views.get(block)
    if columns is None:
        if len(segment.views) >= _CACHED_BLOCKS:
            segment.views.clear()
        columns = segment.views[block] = layout_of(block[2]).views(segment.memory, block[1])
    return columns
