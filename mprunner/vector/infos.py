"""Infos on their way to the parent, and into Gymnasium's dict of arrays with masks.

Most envs give no info, or the same few numbers on every step. The first costs nothing, and the
second travels as one column of bytes for each key. Anything else is pickled as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium.vector import VectorEnv

Info: TypeAlias = dict[str, Any]
Final: TypeAlias = tuple[int, Any, Info]
"""An ended episode's row, last observation and last info."""

Packed: TypeAlias = list[Info] | tuple[tuple[str, ...], tuple[int, ...], list[bytes]] | None
"""Consecutive envs' infos: none, each one's, or the keys, the indices in `_NUMBERS` and the columns."""

_PYTHON = (int, float, bool)
_NUMBERS: tuple[Any, ...] = (*_PYTHON, np.float64, np.float32, np.int64, np.int32, np.uint8)


def pack(infos: list[Info]) -> Packed:
    if not any(infos):
        return None
    try:
        keys, kinds = tuple(infos[0]), tuple(map(type, infos[0].values()))
        codes = _codes(keys, kinds)
        if codes is None or any(tuple(info) != keys or tuple(map(type, info.values())) != kinds for info in infos):
            return infos
        columns = zip(*(info.values() for info in infos), strict=True)
        return keys, codes, [np.array(column, kind).tobytes() for column, kind in zip(columns, kinds, strict=True)]
    except (OverflowError, TypeError):  # an int beyond 64 bits, or None for an info
        return infos


@functools.lru_cache(maxsize=64)
def _codes(keys: tuple[Any, ...], kinds: tuple[type, ...]) -> tuple[int, ...] | None:
    """None unless all values are numbers, under keys that mean nothing to Gymnasium."""
    ordinary = all(type(key) is str and key[:1] != "_" and key != "final_obs" for key in keys)
    return tuple(map(_NUMBERS.index, kinds)) if ordinary and set(kinds) <= set(_NUMBERS) else None


def listed(parts: Sequence[tuple[int, Packed]]) -> list[Info]:
    """A new dict for each env, from `(number of envs, their infos)`."""
    infos: list[Info] = []
    for count, packed in parts:
        if packed is None:
            infos += [{} for _ in range(count)]
        elif isinstance(packed, list):
            infos += [dict(info or ()) for info in packed]
        else:
            keys, codes, data = packed
            arrays = [np.frombuffer(column, _NUMBERS[code]) for code, column in zip(codes, data, strict=True)]
            columns = [a.tolist() if code < len(_PYTHON) else a for code, a in zip(codes, arrays, strict=True)]
            infos += [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]
    return infos


def merged(parts: Sequence[tuple[int, Packed]], finals: Sequence[Final], count: int) -> Info:
    """What `SyncVectorEnv` makes of these infos."""
    packs = [packed for _, packed in parts]
    first, result = packs[0], {}
    if isinstance(first, tuple) and all(isinstance(other, tuple) and other[:2] == first[:2] for other in packs):
        mask = np.ones(count, bool)
        for key, code, *columns in zip(*first[:2], *(packed[2] for packed in packs), strict=True):  # type: ignore[index]
            result[key], result["_" + key] = np.frombuffer(bytearray().join(columns), _NUMBERS[code]), mask.copy()
    elif any(packs):
        for row, info in enumerate(listed(parts)):
            _adder(count)(result, info, row)
    for row, obs, info in finals:
        _adder(count)(result, {"final_obs": obs, "final_info": info}, row)
    return result


@functools.lru_cache(maxsize=64)
def _adder(count: int) -> Any:
    """Gymnasium's own merging, for a batch of `count`."""
    env: VectorEnv[Any, Any, Any] = VectorEnv()
    env.num_envs = count
    return env._add_info
