"""A vector env's infos on their way to the parent.

Most envs give no info, or the same few numbers on every step. The first costs nothing, and the
second travels as one column of bytes for each key. Anything else is pickled.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mprunner.workers.service import decode_result, encode_result

Info: TypeAlias = dict[str, Any]
KeptInfo: TypeAlias = Info | bytes | None
"""An info that no env can change any more: a copy if it holds only numbers, or else its pickle. None if empty."""

_PYTHON = (int, float, bool)
NUMBERS: tuple[Any, ...] = (*_PYTHON, np.float64, np.float32, np.int64, np.int32, np.uint8)
_is_all_numbers = frozenset(NUMBERS).issuperset


class InfoColumns(NamedTuple):
    keys: tuple[str, ...]
    types: tuple[int, ...]  # indices into `NUMBERS`
    columns: list[bytes]


PackedInfos: TypeAlias = InfoColumns | list[KeptInfo] | None
"""The infos of consecutive envs. None if all are empty."""


def keep(info: Any) -> KeptInfo:
    if not info:
        return None
    return info.copy() if type(info) is dict and _is_all_numbers(map(type, info.values())) else encode_result(info)


def restore(kept: KeptInfo) -> Info:
    """A dict that nothing else refers to."""
    return dict(decode_result(kept, "a worker")) if isinstance(kept, bytes) else kept or {}


def pack(infos: list[Any]) -> PackedInfos:
    """`infos` are what `keep` returned."""
    if not any(infos):
        return None
    if any(type(info) is not dict for info in infos):
        return infos
    keys, kinds = tuple(infos[0]), tuple(map(type, infos[0].values()))
    types = _indices(keys, kinds)
    if types is None or any(tuple(info) != keys or tuple(map(type, info.values())) != kinds for info in infos):
        return infos
    columns = zip(*[info.values() for info in infos], strict=True)
    try:
        return InfoColumns(keys, types, [np.array(c, kind).tobytes() for c, kind in zip(columns, kinds, strict=True)])
    except OverflowError:  # an int beyond 64 bits
        return infos


@functools.lru_cache(maxsize=64)
def _indices(keys: tuple[Any, ...], kinds: tuple[type, ...]) -> tuple[int, ...] | None:
    """None if a key means something to Gymnasium, whose own merging must then see it."""
    ordinary = all(type(key) is str and key[:1] != "_" and key != "final_obs" for key in keys)
    return tuple(map(NUMBERS.index, kinds)) if ordinary else None


def unpack(packed: PackedInfos, count: int) -> list[Info]:
    """A new dict for each of `count` envs."""
    if packed is None:
        return [{} for _ in range(count)]
    if isinstance(packed, list):
        return list(map(restore, packed))
    columns = []
    for index, data in zip(packed.types, packed.columns, strict=True):
        column = np.frombuffer(data, NUMBERS[index])
        columns.append(column.tolist() if index < len(_PYTHON) else column)
    return [dict(zip(packed.keys, row, strict=True)) for row in zip(*columns, strict=True)]
