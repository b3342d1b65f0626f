"""A vector env's infos on their way to the parent.

Most envs give no info, or the same few numbers on every step. The first costs nothing, and the
second is one row of bytes for each env. While all of a worker's rows have one format, they stay in
shared memory, and its reply only names that format. Anything else is pickled.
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

INFO_ROWS = ("info_rows",)
ROW_BYTES = 256
IN_PLACE: KeptInfo = (b"", b"")  # stands for a row that lies in `INFO_ROWS`

_PYTHON = (int, float, bool)
_CODES: dict[type, str] = {int: "q", float: "d", bool: "?"}
_CODES |= {np.float64: "d", np.float32: "f", np.int64: "q", np.int32: "i", np.uint8: "B"}


class RowFormat:
    """How an info with these keys, whose values are numbers of these types, lies in a row."""

    def __init__(self, keys: tuple[str, ...], types: tuple[type, ...]) -> None:
        self.keys, self.types = keys, types
        self.name = b"F" + pickle.dumps((keys, types))  # the letter lets it be a reply without a second pickle
        self.struct = struct.Struct("=" + "".join(_CODES[kind] for kind in types))
        self.dtype = np.dtype([(f"f{at}", kind) for at, kind in enumerate(types)])
        self.fields = [(field[0], field[1]) for field in (self.dtype.fields or {}).values()]  # dtypes and offsets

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
    return RowFormat(*pickle.loads(name[1:]))


def keep(info: Any) -> KeptInfo:
    if not info:
        return None
    if type(info) is dict and (form := _format_for(tuple(info), tuple(map(type, info.values())))) is not None:
        try:
            return form.name, form.struct.pack(*info.values())
        except struct.error:  # an int beyond 64 bits
            pass
    return encode_result(info)


class SharedRows:
    """A worker's part of `INFO_ROWS`, which takes the infos of one format."""

    def __init__(self, rows: np.ndarray) -> None:
        self._rows = rows.reshape(-1).data
        self._signature: tuple[Any, ...] | None = None
        self.form: RowFormat

    def expect(self, like: KeptInfo) -> None:
        """Take infos of this one's format from now on, if it has any."""
        if type(like) is tuple and len(like[1]) <= ROW_BYTES:
            self.form = format_named(like[0])
            self._signature, self._pack_into = (*self.form.keys, *self.form.types), self.form.struct.pack_into

    def keep(self, row: int, info: Any) -> KeptInfo:
        if type(info) is dict and (*info, *map(type, info.values())) == self._signature:
            try:
                self._pack_into(self._rows, row * ROW_BYTES, *info.values())
                return IN_PLACE
            except struct.error:
                pass
        return keep(info)

    def taken_out(self, row: int, kept: KeptInfo) -> KeptInfo:
        """The same info, in a form that can travel in a reply."""
        if kept is not IN_PLACE:
            return kept
        return self.form.name, self._rows[row * ROW_BYTES : row * ROW_BYTES + self.form.struct.size].tobytes()


def restore(kept: KeptInfo) -> Info:
    """A dict that nothing else refers to."""
    if kept is None:
        return {}
    return format_named(kept[0]).read(kept[1]) if isinstance(kept, tuple) else dict(decode_result(kept, "a worker"))
