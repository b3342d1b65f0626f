"""A vector env's infos on their way from a worker to the parent, which reads them as an `InfoBatch`.

Most envs give no info, or the same few numbers and arrays on every step. Such an info becomes one row of bytes in
shared memory, beside the id of its `RowFormat`, and the worker's reply only names the formats. Any other is pickled.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import pickle
import struct
from typing import Any, TypeAlias

import numpy as np

from mprunner.shm import Columns
from mprunner.shm.layout import Specs
from mprunner.workers.service import encode_result

Info: TypeAlias = dict[str, Any]

STEP, FINAL = 0, 1
"""The two slots of each env: for the info that comes with the observation, and for an ended episode's last."""

IDS, ROWS = ("info_ids",), ("info_rows",)
ROW_BYTES = 512
EMPTY, PICKLED = 0, -1  # in the place of a format's id

# The types of which Gymnasium makes columns of numbers, with their codes in `struct`.
_CODES: dict[type, str] = {int: "q", float: "d", bool: "?"}
_CODES |= {np.float64: "d", np.float32: "f", np.int64: "q", np.int32: "i", np.uint8: "B"}
_MOST_FORMATS = 256


def specs_for(count: int) -> Specs:
    """Return the shared arrays for the infos of `count` envs."""
    return {IDS: ((2, count), np.int64), ROWS: ((2, count, ROW_BYTES), np.uint8)}


class RowFormat:
    """How an info with these keys lies in a row. A value's kind is a number's type, or an array's dtype and shape."""

    def __init__(self, keys: tuple[str, ...], kinds: tuple[Any, ...]) -> None:
        self.keys, self.kinds = keys, kinds
        self.id = int.from_bytes(hashlib.blake2b(repr((keys, kinds)).encode(), digest_size=7).digest()) + 1
        self.arrays = [(at, *kind) for at, kind in enumerate(kinds) if type(kind) is tuple]
        layouts = [kind if type(kind) is tuple else (np.dtype(kind), ()) for kind in kinds]
        sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in layouts]
        codes = [_CODES.get(kind, f"{size}s") for kind, size in zip(kinds, sizes, strict=True)]
        self.struct = struct.Struct("=" + "".join(codes))
        self._fields = [
            (dtype, shape, offset, (ROW_BYTES, *np.empty(shape, dtype).strides))
            for (dtype, shape), offset in zip(layouts, itertools.accumulate(sizes, initial=0), strict=False)
        ]

    def columns(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return a view of contiguous `rows` for each key."""
        count = len(rows)
        return [np.ndarray((count, *shape), dtype, rows, offset, steps) for dtype, shape, offset, steps in self._fields]


def kind_of(value: Any) -> Any:
    """Return a value's kind, or None if no row can hold it."""
    if type(value) is np.ndarray:
        fits = value.ndim and 0 < value.nbytes <= ROW_BYTES and value.dtype.kind in "biufc"
        return (value.dtype, value.shape) if fits else None
    return type(value) if type(value) in _CODES else None


@functools.lru_cache(maxsize=_MOST_FORMATS)
def _format_for(keys: tuple[Any, ...], kinds: tuple[Any, ...]) -> RowFormat | None:
    """Return the format, unless the values do not fit a row or a key means something to Gymnasium."""
    if None in kinds or not all(type(key) is str and key[:1] != "_" and key != "final_obs" for key in keys):
        return None
    form = RowFormat(keys, kinds)
    return form if form.struct.size <= ROW_BYTES else None


@functools.lru_cache(maxsize=_MOST_FORMATS)
def _names_of(formats: tuple[RowFormat, ...]) -> bytes:
    """Return bytes that name `formats`. Their first letter lets them be a reply without a second pickle."""
    return b"F" + pickle.dumps([(form.keys, form.kinds) for form in formats])


@functools.lru_cache(maxsize=_MOST_FORMATS)
def formats_named(names: bytes) -> dict[int, RowFormat]:
    """Return the formats of a worker's reply by their ids. Do not change the dict."""
    formats = [RowFormat(keys, kinds) for keys, kinds in pickle.loads(names[1:])]
    return {form.id: form for form in formats}


class RowWriter:
    """Writes the infos of some envs of one worker, each before the next env can change it."""

    def __init__(self, arrays: Columns, envs: slice) -> None:
        self._ids, self._final_ids = (ids[envs].data for ids in arrays[IDS])
        self._rows, self._final_rows = (rows[envs].reshape(-1).data for rows in arrays[ROWS])
        self._first = envs.start
        self._no_ids = np.zeros(len(self._ids), np.int64).data
        self._formats: dict[tuple[Any, ...], RowFormat] = {}  # by an info's keys and the types of its values
        self._used: dict[RowFormat, None] = {}
        self.pickles: dict[tuple[int, int], bytes] = {}  # by slot and env

    def begin(self) -> None:
        """Begin a step, in which no env has given an info yet."""
        self._ids[:] = self._no_ids
        if self._used or self.pickles:
            self._used, self.pickles = {}, {}

    def write(self, row: int, info: Any) -> None:
        """Write an env's info into its slot `STEP`."""
        if type(info) is dict and info:
            values = list(info.values())
            signature = (*info, *map(type, values))
            if self._pack(self._formats.get(signature), row, values):
                return
            form = _format_for(tuple(info), tuple(map(kind_of, info.values())))
            if form is not None and self._pack(form, row, list(info.values())):
                if len(self._formats) == _MOST_FORMATS:
                    self._formats.clear()
                self._formats[signature] = form
                return
        if info:
            self._ids[row], self.pickles[STEP, self._first + row] = PICKLED, encode_result(info)

    def _pack(self, form: RowFormat | None, row: int, values: list[Any]) -> bool:
        """Write `values`, whose types are those of `form`. Return False if they do not fit it after all."""
        if form is None:
            return False
        for at, dtype, shape in form.arrays:
            array = values[at]
            if array.shape != shape or array.dtype != dtype or array.flags.fnc:
                return False  # a pickle keeps Fortran order, and a row would not
            values[at] = array.tobytes()
        try:
            form.struct.pack_into(self._rows, row * ROW_BYTES, *values)
        except struct.error:  # an int beyond 64 bits
            return False
        self._ids[row], self._used[form] = form.id, None
        return True

    def make_final(self, row: int) -> None:
        """Move an env's info to its slot `FINAL`, as the env is about to be reset."""
        self._final_ids[row] = kept = self._ids[row]
        if kept == PICKLED:
            self.pickles[FINAL, self._first + row] = self.pickles.pop((STEP, self._first + row))
        elif kept != EMPTY:
            span = slice(row * ROW_BYTES, (row + 1) * ROW_BYTES)
            self._final_rows[span] = self._rows[span]
        self._ids[row] = EMPTY

    def names(self) -> bytes | None:
        """Return the names of the formats that this step has used, or None if it has used none."""
        return _names_of(tuple(self._used)) if self._used else None
