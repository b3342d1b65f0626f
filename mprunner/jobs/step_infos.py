"""A vector env's infos on their way to the parent.

Most envs give no info, or the same few numbers on every step. The first costs nothing, and the
second travels as one row of bytes for each env. Anything else is pickled.
"""

from __future__ import annotations

import functools
import pickle
import struct
from typing import Any, TypeAlias

import numpy as np

from mprunner.workers.service import decode_result, encode_result

Info: TypeAlias = dict[str, Any]

KeptInfo: TypeAlias = tuple[bytes, bytes] | bytes | None
"""An info that no env can change any more: its `RowFormat`'s name and its row, or else its pickle. None if empty."""

_PYTHON = (int, float, bool)
_CODES: dict[type, str] = {int: "q", float: "d", bool: "?"}
_CODES |= {np.float64: "d", np.float32: "f", np.int64: "q", np.int32: "i", np.uint8: "B"}


class RowFormat:
    """How an info with these keys, whose values are numbers of these types, lies in a row."""

    def __init__(self, keys: tuple[str, ...], types: tuple[type, ...]) -> None:
        self.keys, self.types = keys, types
        self.name = pickle.dumps((keys, types))
        self.struct = struct.Struct("=" + "".join(_CODES[kind] for kind in types))
        self.dtype = np.dtype([(f"f{at}", kind) for at, kind in enumerate(types)])

    def read(self, row: bytes) -> Info:
        values = zip(self.keys, self.types, self.struct.unpack(row), strict=True)
        return {key: value if kind in _PYTHON else kind(value) for key, kind, value in values}


@functools.lru_cache(maxsize=256)
def _format_for(keys: tuple[Any, ...], types: tuple[type, ...]) -> RowFormat | None:
    """None unless all values are numbers, under keys that mean nothing to Gymnasium."""
    ordinary = all(type(key) is str and key[:1] != "_" and key != "final_obs" for key in keys)
    return RowFormat(keys, types) if ordinary and _CODES.keys() >= set(types) else None


@functools.lru_cache(maxsize=256)
def format_named(name: bytes) -> RowFormat:
    return RowFormat(*pickle.loads(name))


def keep(info: Any) -> KeptInfo:
    if not info:
        return None
    if type(info) is dict and (form := _format_for(tuple(info), tuple(map(type, info.values())))) is not None:
        try:
            return form.name, form.struct.pack(*info.values())
        except struct.error:  # an int beyond 64 bits
            pass
    return encode_result(info)


def restore(kept: KeptInfo) -> Info:
    """A dict that nothing else refers to."""
    if kept is None:
        return {}
    return format_named(kept[0]).read(kept[1]) if isinstance(kept, tuple) else dict(decode_result(kept, "a worker"))
