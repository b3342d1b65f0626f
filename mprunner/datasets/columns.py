"""Picks, writes and compares the rows of nested columns."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mprunner import tree
from mprunner.results import Episode
from mprunner.shm.system import available_memory
from mprunner.spaces.casting import as_array, describe
from mprunner.spaces.items import items_of
from mprunner.spaces.ragged import Ragged

if TYPE_CHECKING:  # a `DataLoader` takes any object, but its annotation asks for this
    from torch.utils.data import Dataset

    _Base = Dataset[dict[str, Any]]
else:
    _Base = object

_USUAL_BATCH_BYTES = 1 << 26


class Batched(_Base):
    """A map-style dataset whose `__getitem__` also takes an array of indices."""

    def __getitem__(self, index: Any) -> dict[str, Any]:
        raise NotImplementedError

    def __getitems__(self, indices: Sequence[int]) -> Sequence[dict[str, Any]]:
        """Read these items as one batch. A `DataLoader` calls this."""
        return items_of(self[np.fromiter(indices, np.int64, len(indices))], len(indices))


def take(columns: Any, index: Any) -> Any:
    """Return the rows at `index` of every column."""
    return tree.apply(operator.itemgetter(index), columns)


def put(columns: Any, values: Any, rows: Any) -> Any:
    """Write `values` into `rows`. Returns the columns, with a wider one in the place of any that was too narrow."""

    def put_one(column: np.ndarray, value: np.ndarray) -> np.ndarray:
        if value.dtype != column.dtype:
            column = column.astype(np.result_type(column, value), copy=False)
        column[rows] = value
        return column

    return tree.apply(put_one, columns, values)


def end_to_end(episodes: Iterable[Episode], steps: int) -> Iterator[tuple[Episode, slice]]:
    """Yield each episode with its rows among all `steps`. Raises at the end if the episodes had another number."""
    stop = 0
    for episode in episodes:
        start, stop = stop, stop + len(episode)
        yield episode, slice(start, stop)
    if stop != steps:
        raise ValueError(f"the dataset is damaged: expected {steps} steps, as its metadata says, found {stop}")


def blank_rows(like: Any, rows: int) -> Any:
    """Return zeros, or empty text, like `like` but with this number of `rows`."""
    require_memory(rows * sum(leaf[:1].nbytes for leaf in tree.leaves(like)))

    def blank(leaf: np.ndarray) -> np.ndarray:
        shape = (rows, *leaf.shape[1:])
        return np.full(shape, "", object) if leaf.dtype == object else np.zeros(shape, leaf.dtype)

    return tree.apply(blank, like)


def require_memory(nbytes: int) -> None:
    """Raise `MemoryError` unless this many bytes are available."""
    if nbytes > (available := available_memory()):
        raise MemoryError(
            f"these episodes need {nbytes / 1e9:.1f} GB and {available / 1e9:.1f} GB are available; "
            "pass lazy=True or the indices of fewer, or read them one at a time with episodes()"
        )


def require_memory_for_batch(nbytes: int) -> None:
    """Raise `MemoryError` if a batch is too large. Asking the system takes longer than reading a usual one."""
    if nbytes > _USUAL_BATCH_BYTES and nbytes > (available := available_memory()):
        raise MemoryError(f"this batch needs {nbytes / 1e9:.1f} GB and {available / 1e9:.1f} GB are available")


def positions(index: Any, count: int, name: str = "index") -> np.ndarray:
    """Return the positions that an integer, a slice, a mask or integers pick among `count`, as numpy would."""
    if isinstance(index, slice):
        return np.arange(*index.indices(count))
    array = as_array(list(index) if isinstance(index, range) else index)
    if array.dtype == bool and array.ndim:
        if array.shape != (count,):
            raise IndexError(f"{name}: expected a mask of length {count}, found shape {array.shape}")
        return np.flatnonzero(array)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name}: expected an integer, a slice, a mask or integers, found {describe(index)}")
    if array.size and (array.min() < -count or array.max() >= count):
        wrong = array.max() if array.max() >= count else array.min()
        raise IndexError(f"{name}: expected an index from 0 to {count - 1}, found {wrong}")
    return np.asarray(array.astype(np.int64) % max(1, count))


def shaped_like(wanted: np.ndarray, batch: dict[str, Any]) -> dict[str, Any]:
    """Give a batch the axes of `wanted` in the place of its first. It has a row for each index, and at least one."""
    shaped: dict[str, Any] = tree.apply(lambda rows: rows[: wanted.size].reshape(wanted.shape + rows.shape[1:]), batch)
    return shaped if wanted.ndim else take(shaped, ())


def differing_rows(one: Any, other: Any) -> Any:
    """Tell for each row of two arrays or texts whether they differ. NaN equals NaN."""
    one, other = rows_as_array(one), rows_as_array(other)
    differs = one != other
    if one.dtype.kind == "f":
        differs &= ~(np.isnan(one) & np.isnan(other))
    return differs.any(axis=tuple(range(1, differs.ndim)))


def rows_as_array(rows: Any) -> np.ndarray:
    """Return a `Ragged` as an array of objects, and anything else as the array that it is."""
    if not isinstance(rows, Ragged):
        return as_array(rows)
    return np.fromiter((item if isinstance(item, str) else as_array(item) for item in rows), object, len(rows))
