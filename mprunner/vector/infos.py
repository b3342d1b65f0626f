"""Workers' infos as a vector env presents them: a dict for each env, or Gymnasium's dict of arrays with masks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from mprunner.envs.spaces import Codec
from mprunner.jobs import step_infos
from mprunner.jobs.step import StepReply
from mprunner.jobs.step_infos import Info, InfoColumns
from mprunner.workers.service import decode_result


def listed(spans: Sequence[range], replies: Sequence[StepReply | None]) -> list[Info]:
    """A new dict for each env of `spans`."""
    infos: list[Info] = []
    for span, reply in zip(spans, replies, strict=True):
        infos += step_infos.unpack(None if reply is None else reply.infos, len(span))
    return infos


def finals(spans: Sequence[range], replies: Sequence[StepReply | None], codec: Codec) -> list[tuple[int, Any, Info]]:
    """The row, last observation and last info of each episode that was reset in this step."""
    found, first_row, plain = [], 0, codec.plain
    for span, reply in zip(spans, replies, strict=True):
        if reply is not None:
            for env, kept, info in zip(reply.final_envs, reply.final_obs, reply.final_infos, strict=True):
                if isinstance(kept, list):
                    obs = decode_result(kept[0], "a worker")
                else:
                    assert plain is not None
                    obs = np.ndarray(plain.shape, plain.dtype, bytearray(kept))
                found.append((first_row + env - span.start, obs, step_infos.restore(info)))
        first_row += len(span)
    return found


def merged(spans: Sequence[range], replies: Sequence[StepReply | None], codec: Codec) -> Info:
    """What `SyncVectorEnv` makes of these infos."""
    if not any(replies):
        return {}
    count, result = sum(map(len, spans)), {}
    packs: list[Any] = [None if reply is None else reply.infos for reply in replies]
    first = packs[0]
    if all(isinstance(pack, InfoColumns) and (pack.keys, pack.types) == (first.keys, first.types) for pack in packs):
        mask = np.ones(count, bool)
        for key, index, *columns in zip(first.keys, first.types, *[pack.columns for pack in packs], strict=True):
            result[key] = np.frombuffer(bytearray().join(columns), step_infos.NUMBERS[index])
            result["_" + key] = mask.copy()
    elif any(packs):
        for row, info in enumerate(listed(spans, replies)):
            _adder(count)(result, info, row)
    for row, obs, info in finals(spans, replies, codec):
        _adder(count)(result, {"final_obs": obs, "final_info": info}, row)
    return result


@functools.lru_cache(maxsize=64)
def _adder(count: int) -> Any:
    """Gymnasium's own merging, for a batch of `count`."""
    env: VectorEnv[Any, Any, Any] = VectorEnv()
    env.num_envs = count
    return env._add_info
