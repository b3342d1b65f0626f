"""`AskedInfos`: keeps the entries of the envs' last infos that a policy asks for, which an env may overwrite."""

from __future__ import annotations

from typing import Any

import numpy as np

from mprunner.infos import entries
from mprunner.spaces.rows import MISFITS, vector_views

_WHOLE = slice(None)


class AskedInfos:
    """Copies the entries `keys` of each info as it comes, during one call.

    A copy usually lies in a new info. From `open_columns` to `close_columns` it lies in the env's row of `columns`
    instead, which is quicker. That works while every env gives a vector of the same kind, as a mask usually is.
    """

    def __init__(self, keys: list[Any], last_infos: list[Any]) -> None:
        """`last_infos` is the group's list, into which the caller puts what `keep` returns."""
        self.columns: dict[Any, np.ndarray] = {}
        self._keys, self._last_infos = keys, last_infos
        self._rows: list[tuple[Any, list[memoryview]]] = []

    def keep(self, at: int, info: Any) -> Any:
        """Take the info of env `at`, and return what to keep as its last one."""
        if self._rows:
            try:
                if type(info) is dict:
                    for key, rows in self._rows:
                        rows[at][_WHOLE] = info[key]
                    return info
            except MISFITS:
                pass
            self.close_columns()
        return entries.with_copies(info, self._keys) if info else {}

    def open_columns(self) -> None:
        """Move the entries into `columns`, if the envs' last ones allow that."""
        columns, rows = {}, []
        for key in self._keys:
            values = [entries.value_at(info, (key,)) for info in self._last_infos]
            kinds = {(value.shape, value.dtype) if type(value) is np.ndarray else None for value in values}
            if None in kinds or len(kinds) > 1:
                return
            columns[key] = np.array(values)
            if (views := vector_views(columns[key])) is None:
                return
            rows.append((key, views))
        self.columns, self._rows = columns, rows

    def close_columns(self) -> None:
        """Put the entries back into the last infos."""
        columns, self.columns, self._rows = self.columns, {}, []
        if columns:
            for at, info in enumerate(self._last_infos):
                self._last_infos[at] = info | {key: column[at] for key, column in columns.items()}
