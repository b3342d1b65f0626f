"""The entries of `info` that a trajectory stores, and the columns that they become."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mprunner.envs.casting import as_array
from mprunner.shm import Columns, Key


class _Entry(NamedTuple):
    step: int
    envs: Any  # one env's place in its group, or an array of places
    value: Any


class InfoLog:
    """Collects the values at `paths`. Their shapes and dtypes are known only once all have been seen."""

    def __init__(self, paths: Sequence[Key]) -> None:
        self._paths = paths
        # A path that ends with None stands for a dict, which has a mask and no values of its own.
        self._entries: dict[Key, list[_Entry]] = {}

    def pick(self, step: int, at: int, info: Any) -> None:
        """Add what one env's `info` has at the wanted paths."""
        for path in self._paths:
            value = info
            for key in path:
                if not isinstance(value, dict) or key not in value:
                    break
                value = value[key]
            else:
                for depth in range(1, len(path)):
                    self.add(path[:depth], step, at, {})
                self.add(path, step, at, value)

    def add(self, path: Key, step: int, envs: Any, value: Any) -> None:
        """Keep a copy of `value`, with one entry for each key below it if it is a dict."""
        if isinstance(value, dict):
            for key, inner in value.items():
                self.add((*path, key), step, envs, inner)
            self._entries.setdefault((*path, None), []).append(_Entry(step, envs, None))
        else:
            self._entries.setdefault(path, []).append(_Entry(step, envs, _copy_of(value)))

    def columns(self, shape: tuple[int, ...]) -> Columns:
        """Each entry's values and its mask, with rows of `shape`. An entry that never appeared still has a mask."""
        for path in self._paths:
            for depth in range(len(path)):
                self._entries.setdefault((*path[: depth + 1], None), [])
        columns: Columns = {}
        for path, entries in self._entries.items():
            *parents, name = path[:-1] if path[-1] is None else path
            mask = columns.setdefault(("info", *parents, f"_{name}"), np.zeros(shape, bool))
            for entry in entries:
                mask[entry.step, entry.envs] = True
            if path[-1] is not None:
                columns["info", *path] = _column_of(entries, shape)
        return columns


def _column_of(entries: list[_Entry], shape: tuple[int, ...]) -> np.ndarray:
    """Numbers in a dtype that holds all of them if their shapes agree, and otherwise objects."""
    values = [entry.value for entry in entries]
    batched = not isinstance(entries[0].envs, int)
    shapes = {value.shape[batched:] if isinstance(value, np.ndarray) else None for value in values}
    column: np.ndarray
    if len(shapes) == 1 and (row := shapes.pop()) is not None:
        column = np.zeros(shape + row, np.result_type(*{value.dtype for value in values}))
    else:
        column = np.full(shape, None, object)
    for step, envs, value in entries:
        column[step, envs] = value[()] if column.dtype == object and isinstance(value, np.ndarray) else value
    return column


def _copy_of(value: Any) -> Any:
    """Numbers as an array, and anything else as itself."""
    if isinstance(value, bool | int | float | np.generic | np.ndarray) or hasattr(value, "detach"):
        array = as_array(value)
        if array.dtype.kind in "biufc":
            return array.copy()
    return copy.deepcopy(value)
