"""What a trajectory does with its envs' infos: it stores the chosen entries, or only their last values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mprunner.infos.columns import DICTS, MASK, OBJECTS, VALUES, is_numbers
from mprunner.infos.entries import Picked, value_at
from mprunner.shm import Columns, Key
from mprunner.spaces.casting import as_reward, mismatch


class _Entry(NamedTuple):
    step: int
    envs: Any  # one env's place in its group, or an array of places with a row of `value` for each
    value: Any


class InfoLog:
    """Collects values, whose shapes and dtypes are known only once all have been seen."""

    def __init__(self, name: str) -> None:
        """`name` starts the keys of the columns."""
        self._name = name
        self._entries: dict[Key, list[_Entry]] = {}

    def add(self, step: int, envs: Any, picked: Picked) -> None:
        for path, value in picked:
            self._entries.setdefault(path, []).append(_Entry(step, envs, value))

    def columns(self, rows: tuple[int, ...]) -> Columns:
        """As `info_columns.present` takes them."""
        columns: Columns = {}
        for path, entries in self._entries.items():
            key = (self._name, *path)
            for kind, alike in _by_kind(entries).items():
                mask = columns[*key, DICTS if kind is None else (MASK, kind)] = np.zeros(rows, bool)
                for step, envs, _ in alike:
                    mask[step, envs] = True
                if kind is not None:
                    columns[*key, (VALUES, kind)] = _column_of(alike, rows + kind[0], kind[1])
        return columns


def _by_kind(entries: list[_Entry]) -> dict[Any, list[_Entry]]:
    """Dicts have the kind None."""
    found: dict[Any, list[_Entry]] = {}
    for entry in entries:
        value, is_batch = entry.value, type(entry.envs) is np.ndarray
        kind: Any = None if type(value) is dict else OBJECTS
        if is_numbers(value):
            kind = value.shape[is_batch:], value.dtype.str
        found.setdefault(kind, []).append(entry)
    if len({kind[0] for kind in found if kind is not None}) > 1:  # a column for each shape could take much memory
        values = [entry for kind, alike in found.items() if kind is not None for entry in alike]
        return {None: found[None], OBJECTS: values} if None in found else {OBJECTS: values}
    return found


def _column_of(entries: list[_Entry], shape: tuple[int, ...], dtype: str) -> np.ndarray:
    column = np.zeros(shape, dtype)
    for step, envs, value in entries:
        if dtype != OBJECTS[1]:
            column[step, envs] = value
        elif type(envs) is np.ndarray:
            for at, row in zip(envs, value, strict=True):
                column[step, at] = row
        else:
            column[step, envs] = value[()] if is_numbers(value) else value
    return column


class LastValues:
    """Each env's latest number at each of `paths`. None while there has been none."""

    def __init__(self, paths: Sequence[Key], width: int) -> None:
        self._paths = paths
        self.values: list[list[float | None]] = [[None] * len(paths) for _ in range(width)]

    def add(self, at: int, info: Any) -> None:
        for position, path in enumerate(self._paths):
            value = value_at(info, path)
            if value is not ... and value is not None:
                try:
                    self.values[at][position] = as_reward(value)
                except ValueError:
                    raise mismatch(f"info {'/'.join(map(str, path))!r}", "one number to evaluate", value) from None
