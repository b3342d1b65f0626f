"""How named arrays lie in a stretch of shared memory."""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from mprunner.shm.segment import Segment

ALIGNMENT = 64  # a cache line, and what torch's allocator gives
_CACHED_BLOCKS = 64

Key: TypeAlias = tuple[Any, ...]
Columns: TypeAlias = dict[Key, np.ndarray]
Specs: TypeAlias = dict[Key, tuple[tuple[int, ...], Any]]
"""The shape and dtype of each array."""
Block: TypeAlias = tuple[int, int, bytes]
"""Arrays in shared memory, as a message names them: segment id, offset and `Layout.wire`."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Layout:
    """C-contiguous arrays, one after another, each on a cache line of its own."""

    def __init__(self, arrays: Mapping[Key, tuple[tuple[int, ...], Any]]) -> None:
        """`arrays` gives each key's shape and dtype."""
        self.nbytes = 0
        self._entries = []
        for key, (shape, dtype) in arrays.items():
            dtype = np.dtype(dtype)
            self._entries.append((key, shape, dtype, self.nbytes))
            self.nbytes += aligned(math.prod(shape) * dtype.itemsize)
        plain = {key: (shape, dtype.str) for key, shape, dtype, _ in self._entries}
        self.wire = pickle.dumps(plain, pickle.HIGHEST_PROTOCOL)

    def views(self, buffer: Any, offset: int = 0) -> Columns:
        """The arrays on `buffer`, each of which keeps it alive."""
        view = np.ndarray
        return {key: view(shape, dtype, buffer, offset + at) for key, shape, dtype, at in self._entries}


@functools.lru_cache(maxsize=_CACHED_BLOCKS)
def _layout(wire: bytes) -> Layout:
    return Layout(pickle.loads(wire))


def attach(block: Block) -> Columns:
    """A worker's views of `block`, valid for as long as the parent holds its lease.

    The dict is cached, since a steady loop returns to the same few blocks. Do not change it.
    """
    segment = Segment.find(block[0])
    columns: Columns | None = segment.views.get(block)
    if columns is None:
        if len(segment.views) >= _CACHED_BLOCKS:
            segment.views.clear()
        columns = segment.views[block] = _layout(block[2]).views(segment.memory, block[1])
    return columns
