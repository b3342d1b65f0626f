"""`InfoBatch`: the infos of one step of a vector env, as a dict for each env or as Gymnasium's dict of arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from mprunner.infos.rows import EMPTY, PICKLED, Info, RowFormat, kind_of
from mprunner.workers.service import decode_result


@dataclass(slots=True)
class InfoBatch:
    """An info for each row, as `infos.rows` has written them. The next step overwrites `rows`."""

    ids: list[int]  # of each row's format, or `EMPTY` or `PICKLED`
    rows: np.ndarray
    formats: dict[int, RowFormat]
    pickles: dict[int, bytes]  # by row

    @classmethod
    def of_pickles(cls, count: int, pickles: dict[int, bytes]) -> InfoBatch:
        """Return a batch of `count` rows, of which only those of `pickles` are not empty."""
        return cls([PICKLED if row in pickles else EMPTY for row in range(count)], np.empty(0), {}, pickles)

    def info(self, row: int) -> Info:
        """Return one row's info, as a dict that nothing else refers to."""
        if self.ids[row] == EMPTY:
            return {}
        if self.ids[row] == PICKLED:
            return dict(decode_result(self.pickles[row], "a worker"))
        form = self.formats[self.ids[row]]
        return {
            key: np.frombuffer(value, kind[0]).reshape(kind[1]).copy() if type(kind) is tuple else kind(value)
            for key, kind, value in zip(form.keys, form.kinds, form.struct.unpack_from(self.rows[row]), strict=True)
        }

    def listed(self) -> list[Info]:
        """Return a new dict for each row, with values of the types that the env gave."""
        found = [self.info(row) if row in self.pickles else {} for row in range(len(self.ids))]
        for form, rows in self._by_format():
            infos = found if rows is None else [found[row] for row in rows]
            for key, kind, column in zip(form.keys, form.kinds, form.columns(self.rows)):  # noqa: B905
                column = column.copy() if rows is None else column[rows]
                for info, value in zip(infos, column.tolist() if kind in (int, float, bool) else column):  # noqa: B905
                    info[key] = value
        return found

    def merged(self) -> Info:
        """Return what `SyncVectorEnv` makes of these infos: a column and a mask for each key."""
        count = len(self.ids)
        merged: Info = {}
        kinds: dict[str, Any] = {}
        for form, rows in self._by_format():
            index = None if rows is None else np.array(rows)
            for key, kind, column in zip(form.keys, form.kinds, form.columns(self.rows)):  # noqa: B905
                if kinds.setdefault(key, kind) != kind:
                    return self._merged_row_by_row()
                if index is None:
                    merged[key], merged["_" + key] = column.copy(), _all_true(count).copy()
                    continue
                if key not in merged:
                    merged[key], merged["_" + key] = np.zeros(column.shape, column.dtype), np.zeros(count, bool)
                merged[key][index], merged["_" + key][index] = column[index], True
        unpickled = {row: self.info(row) for row in sorted(self.pickles)}
        for row, info in unpickled.items():
            if kinds and any(_clashes(key, value, kinds) for key, value in info.items()):
                return self._merged_row_by_row()
            add_info(count)(merged, info, row)
        return self._in_order(merged, unpickled) if kinds and unpickled else merged

    def _in_order(self, merged: Info, unpickled: dict[int, Info]) -> Info:
        """Return `merged` with its keys in the order in which the rows first give them."""
        keys: list[Any] = []
        for row, number in enumerate(self.ids):
            if number != EMPTY:
                keys += unpickled[row] if number == PICKLED else self.formats[number].keys
        return {name: merged[name] for key in dict.fromkeys(keys) for name in (key, f"_{key}")}

    def _merged_row_by_row(self) -> Info:
        """Merge infos whose values differ in kind. The first env that has a key then decides its column."""
        merged: Info = {}
        for row in range(len(self.ids)):
            add_info(len(self.ids))(merged, self.info(row), row)
        return merged

    def _by_format(self) -> list[tuple[RowFormat, list[int] | None]]:
        """Return each format with its rows, in the order in which they first appear. None stands for all rows."""
        ids = self.ids
        if ids[0] > EMPTY and ids.count(ids[0]) == len(ids):
            return [(self.formats[ids[0]], None)]
        rows: dict[int, list[int]] = {number: [] for number in ids}
        for row, number in enumerate(ids):
            rows[number].append(row)
        return [(self.formats[number], some) for number, some in rows.items() if number > EMPTY]


def _clashes(key: Any, value: Any, kinds: dict[str, Any]) -> bool:
    """Tell whether the order of the envs decides what becomes of this entry, beside columns of these `kinds`."""
    return kinds[key] != kind_of(value) if key in kinds else str(key).startswith("_")


@functools.lru_cache(maxsize=64)
def _all_true(count: int) -> np.ndarray:
    return np.ones(count, bool)


@functools.lru_cache(maxsize=64)
def add_info(count: int) -> Callable[[Info, Info, int], Info]:
    """Return Gymnasium's own function that adds one env's info to those of a batch of `count`."""
    env: VectorEnv[Any, Any, Any] = VectorEnv()
    env.num_envs = count
    return env._add_info
