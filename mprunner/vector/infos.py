"""Workers' infos as a vector env presents them: a dict for each env, or Gymnasium's dict of arrays with masks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium.vector import VectorEnv

from mprunner.jobs import step_infos
from mprunner.jobs.step import StepReply
from mprunner.jobs.step_infos import Info, KeptInfo
from mprunner.workers.service import decode_result

Final: TypeAlias = tuple[int, Any, Info]
"""The row, last observation and last info of an episode that was reset in the same step."""


def _kept(spans: Sequence[range], replies: Sequence[StepReply | None]) -> list[KeptInfo]:
    kept: list[KeptInfo] = []
    for span, reply in zip(spans, replies, strict=True):
        kept += [None] * len(span) if reply is None else reply.infos
    return kept


class _Table(NamedTuple):
    """The infos that have one `RowFormat`."""

    form: step_infos.RowFormat
    rows: list[int]  # of the batch
    columns: list[np.ndarray]  # one for each key


def _tables(kept: list[KeptInfo]) -> list[_Table]:
    """All infos that travelled as rows, in the order in which their formats first appear."""
    by_name: dict[bytes, tuple[list[int], list[bytes]]] = {}
    name = None
    for row, info in enumerate(kept):
        if type(info) is tuple:
            if info[0] is not name:
                name = info[0]
                rows, data = by_name.setdefault(name, ([], []))
            rows.append(row)
            data.append(info[1])
    tables = []
    for name, (rows, data) in by_name.items():
        form = step_infos.format_named(name)
        records = np.frombuffer(b"".join(data), form.dtype)
        tables.append(_Table(form, rows, [records[field] for field in form.dtype.names or ()]))
    return tables


def listed(spans: Sequence[range], replies: Sequence[StepReply | None]) -> list[Info]:
    """A new dict for each env of `spans`."""
    kept = _kept(spans, replies)
    found: list[Any] = [info if type(info) is tuple else step_infos.restore(info) for info in kept]
    for form, rows, columns in _tables(kept):
        typed = zip(form.types, columns, strict=True)
        values = [column.flat if issubclass(kind, np.generic) else column.tolist() for kind, column in typed]
        for row, *own in zip(rows, *values, strict=True):
            found[row] = dict(zip(form.keys, own))  # noqa: B905  # a keyword would double the cost
    return found


def final(row: int, env: int, reply: StepReply | None, room: np.ndarray | None) -> Final:
    """`reply` is that of the env's worker, and `room` the array `FINAL_OBS`."""
    pickled, info = (None, None) if reply is None else reply.finals.get(env, (None, None))
    if pickled is not None:
        return row, decode_result(pickled, "a worker"), step_infos.restore(info)
    assert room is not None
    return row, room[env, ...].copy(), step_infos.restore(info)


def merged(spans: Sequence[range], replies: Sequence[StepReply | None], finals: Sequence[Final] = ()) -> Info:
    """What `SyncVectorEnv` makes of these infos."""
    kept = _kept(spans, replies)
    result = _as_columns(kept)
    if result is None:
        result = {}
        for row, info in enumerate(kept):
            if info is not None:
                _adder(len(kept))(result, step_infos.restore(info), row)
    for row, obs, last_info in finals:
        _adder(len(kept))(result, {"final_obs": obs, "final_info": last_info}, row)
    return result


def _as_columns(kept: list[KeptInfo]) -> Info | None:
    """The merged infos if all are empty or rows, and no key has values of two dtypes. Otherwise None."""
    if bytes in map(type, kept):
        return None
    result: Info = {}
    for form, rows, columns in _tables(kept):
        index = None if len(rows) == len(kept) else np.array(rows)
        for key, column in zip(form.keys, columns, strict=True):
            if index is None:
                result[key], result["_" + key] = column.copy(), _all_true(len(kept)).copy()
                continue
            if key not in result:
                result[key], result["_" + key] = np.zeros(len(kept), column.dtype), np.zeros(len(kept), bool)
            elif result[key].dtype != column.dtype:
                return None
            result[key][index], result["_" + key][index] = column, True
    return result


@functools.lru_cache(maxsize=64)
def _all_true(count: int) -> np.ndarray:
    return np.ones(count, bool)


@functools.lru_cache(maxsize=64)
def _adder(count: int) -> Any:
    """Gymnasium's own merging, for a batch of `count`."""
    env: VectorEnv[Any, Any, Any] = VectorEnv()
    env.num_envs = count
    return env._add_info
