"""Workers' infos as a vector env presents them: a dict for each env, or Gymnasium's dict of arrays with masks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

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


def listed(spans: Sequence[range], replies: Sequence[StepReply | None]) -> list[Info]:
    """A new dict for each env of `spans`."""
    return [{} if kept is None else step_infos.restore(kept) for kept in _kept(spans, replies)]


def final(row: int, env: int, reply: StepReply | None, room: np.ndarray | None) -> Final:
    """`reply` is that of the env's worker, and `room` the array `FINAL_OBS`."""
    pickled, info = (None, None) if reply is None else reply.finals.get(env, (None, None))
    if pickled is not None:
        return row, decode_result(pickled, "a worker"), step_infos.restore(info)
    assert room is not None
    return row, room[env, ...].copy(), step_infos.restore(info)


def merged(spans: Sequence[range], replies: Sequence[StepReply | None], finals: Sequence[Final] = ()) -> Info:
    """What `SyncVectorEnv` makes of these infos."""
    if not finals and not any(replies):
        return {}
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
    """The merged infos if all are rows of one format, and otherwise None."""
    rows = [info for info in kept if type(info) is tuple]
    if len(rows) < len(kept):
        return None
    names, data = zip(*rows, strict=True)
    if names.count(names[0]) < len(names):
        return None
    form, result = step_infos.format_named(names[0]), {}
    table = np.frombuffer(b"".join(data), form.dtype)
    for key, field in zip(form.keys, form.dtype.names or (), strict=True):
        result[key] = table[field].copy()
        result["_" + key] = _all_true(len(kept)).copy()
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
