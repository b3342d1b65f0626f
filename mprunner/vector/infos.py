"""Workers' infos as a vector env presents them: a dict for each env, or Gymnasium's dict of arrays with masks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium.vector import VectorEnv

from mprunner.jobs import step_infos
from mprunner.jobs.step import StepAnswer, StepReply
from mprunner.jobs.step_infos import Info, KeptInfo, RowFormat
from mprunner.workers.service import decode_result

_ROW_STRIDES = (step_infos.ROW_BYTES,)

Final: TypeAlias = tuple[int, Any, Info]
"""The row, last observation and last info of an episode that was reset in the same step."""


def _kept(spans: Sequence[range], replies: Sequence[StepAnswer], shared: np.ndarray | None) -> list[KeptInfo]:
    kept: list[KeptInfo] = []
    for span, reply in zip(spans, replies, strict=True):
        if isinstance(reply, bytes):
            assert shared is not None
            size = step_infos.format_named(reply).struct.size
            data = shared[span.start : span.stop, :size].tobytes()
            kept += [(reply, data[at : at + size]) for at in range(0, len(data), size)]
        else:
            kept += [None] * len(span) if reply is None else reply.infos
    return kept


def _shared_columns(
    replies: Sequence[StepAnswer], shared: np.ndarray | None
) -> tuple[RowFormat, list[np.ndarray]] | None:
    """The format and views of the columns, if every env's info lies in `shared` in the same format."""
    name = replies[0]
    if type(name) is not bytes or replies.count(name) < len(replies):
        return None
    assert shared is not None
    form, count = step_infos.format_named(name), (len(shared),)
    return form, [np.ndarray(count, dtype, shared, offset, _ROW_STRIDES) for dtype, offset in form.fields]


class _Table(NamedTuple):
    """The infos that have one `RowFormat`."""

    form: RowFormat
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


def listed(spans: Sequence[range], replies: Sequence[StepAnswer], shared: np.ndarray | None = None) -> list[Info]:
    """A new dict for each env of `spans`."""
    if alike := _shared_columns(replies, shared):
        return _dicts(*alike)
    kept = _kept(spans, replies, shared)
    found: list[Any] = [info if type(info) is tuple else step_infos.restore(info) for info in kept]
    for form, rows, columns in _tables(kept):
        for row, info in zip(rows, _dicts(form, columns), strict=True):
            found[row] = info
    return found


def _dicts(form: RowFormat, columns: list[np.ndarray]) -> list[Info]:
    """One for each row, with values of the types that the env gave."""
    found: list[Info] = [{} for _ in range(len(columns[0]))]
    for key, kind, column in zip(form.keys, form.types, columns, strict=True):
        for info, value in zip(found, column.flat if issubclass(kind, np.generic) else column.tolist()):  # noqa: B905
            info[key] = value
    return found


def final(row: int, env: int, reply: StepAnswer, room: np.ndarray | None) -> Final:
    """`reply` is that of the env's worker, and `room` the array `FINAL_OBS`."""
    pickled, info = reply.finals.get(env, (None, None)) if isinstance(reply, StepReply) else (None, None)
    if pickled is not None:
        return row, decode_result(pickled, "a worker"), step_infos.restore(info)
    assert room is not None
    return row, room[env, ...].copy(), step_infos.restore(info)


def merged(
    spans: Sequence[range],
    replies: Sequence[StepAnswer],
    finals: Sequence[Final] = (),
    shared: np.ndarray | None = None,
) -> Info:
    """What `SyncVectorEnv` makes of these infos. `shared` is the array `INFO_ROWS`."""
    if not finals and (alike := _shared_columns(replies, shared)):
        (form, columns), mask = alike, _all_true(spans[-1].stop)
        whole: Info = {}
        for key, column in zip(form.keys, columns):  # noqa: B905  # a keyword would double the cost
            whole[key], whole["_" + key] = column.copy(), mask.copy()
        return whole
    kept = _kept(spans, replies, shared)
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
