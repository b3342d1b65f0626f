"""Central inference: the other inputs of a cohort's policy, put together from what its runners send."""

from __future__ import annotations

import numpy as np

from mprunner.envs.agents import MASK
from mprunner.shm import Columns, Key
from mprunner.spaces.casting import describe, mismatch


class CohortInputs:
    """Columns for `count` envs. The rows of a runner that has not asked yet are zeros, with every action legal."""

    def __init__(self, count: int) -> None:
        self.columns: Columns = {}
        self._count = count

    def clear(self) -> None:
        self.columns = {}

    def put(self, key: Key, start: int, rows: np.ndarray) -> None:
        if len(rows) == self._count:
            self.columns[key] = rows.copy()
            return
        column = self.columns.get(key)
        if column is None:
            blank = "" if rows.dtype == object else MASK in key[1:3]
            column = np.full((self._count, *rows.shape[1:]), blank, rows.dtype)
        elif rows.shape[1:] != column.shape[1:] or (rows.dtype == object) != (column.dtype == object):
            raise mismatch(f"the policy's input {key[-1]!r}", f"{describe(column[: len(rows)])} from all envs", rows)
        self.columns[key] = column = column.astype(np.result_type(column, rows), copy=False)
        column[start : start + len(rows)] = rows
