"""Infos as columns, and the nested dict that a result shows of those.

An entry may be a number, None and a dict in turn, and each runner sees only some of its values. So
a column's key ends with a tag that says what kind of value it holds, and each kind has a mask.
Columns of one key then always fit together. What an entry becomes is decided once, in `present_infos`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

InfoPath: TypeAlias = tuple[Any, ...]
ValueKind: TypeAlias = tuple[tuple[int, ...], str]
"""The shape and dtype of one value."""

OBJECTS: ValueKind = ((), "|O")
VALUES, MASK = "values", "mask"
DICTS = (MASK, "dict")  # the tag of the mask of dicts. Others are `(VALUES, kind)` and `(MASK, kind)`


@dataclass
class _Entry:
    """One key of the infos: its columns, and the entries below it."""

    columns: dict[Any, np.ndarray] = field(default_factory=dict)  # by tag
    inner: dict[Any, _Entry] = field(default_factory=dict)

    def at(self, path: InfoPath) -> _Entry:
        return self.inner.setdefault(path[0], _Entry()).at(path[1:]) if path else self


def present_infos(
    columns: Iterable[tuple[InfoPath, np.ndarray]], wanted: Sequence[InfoPath], rows: tuple[int, ...]
) -> dict[Any, Any]:
    """Return each entry `key` with its mask `_key`. One of `wanted` that never appeared has only the mask."""
    root = _Entry()
    for path, column in columns:
        root.at(path[:-1]).columns[path[-1]] = column
    for path in wanted:
        root.at(path)
    return _present_inner(root, rows)


def _present_inner(entry: _Entry, rows: tuple[int, ...]) -> dict[Any, Any]:
    shown: dict[Any, Any] = {}
    for key, inner in entry.inner.items():
        values, mask = _present(inner, rows)
        shown.setdefault(f"_{key}", mask)  # an entry that has this name keeps it
        if values is not None:
            shown[key] = values
    return shown


def _present(entry: _Entry, rows: tuple[int, ...]) -> tuple[Any, np.ndarray]:
    columns, dicts = entry.columns, entry.columns.get(DICTS)
    kinds = [(column, columns[MASK, tag[1]]) for tag, column in columns.items() if tag[0] == VALUES]
    if len(kinds) == 1 and dicts is None and not entry.inner and kinds[0][0].dtype != object:
        return kinds[0]
    seen = [(values, mask) for values, mask in kinds if mask.any()]
    has_dicts = dicts is not None and bool(dicts.any())
    # None beside dicts says that there is no dict.
    if not kinds or ((has_dicts or not seen) and entry.inner and all(_only_none(*kind) for kind in seen)):
        return _present_inner(entry, rows) or None, np.zeros(rows, bool) if dicts is None else dicts
    if not has_dicts and not seen:
        values, mask = min(kinds, key=lambda kind: (kind[0].dtype.str, kind[0].shape))
        return np.full(rows, None, object) if values.dtype == object else values, mask
    found = [(index, values[index]) for values, mask in seen for index in zip(*mask.nonzero(), strict=True)]
    if dicts is not None and has_dicts:
        found += [(index, _dict_at(entry, index)) for index in zip(*dicts.nonzero(), strict=True)]
    return _gathered(found, rows)


def _only_none(values: np.ndarray, mask: np.ndarray) -> bool:
    return values.dtype == object and all(value is None for value in values[mask])


def _dict_at(entry: _Entry, index: tuple[int, ...]) -> dict[Any, Any]:
    """Put the dict that an env gave together again."""
    found = {}
    for key, inner in entry.inner.items():
        for tag, mask in inner.columns.items():
            if tag[0] == MASK and mask[index]:
                found[key] = _dict_at(inner, index) if tag == DICTS else _own(inner.columns[VALUES, tag[1]][index])
    return found


def _own(value: Any) -> Any:
    """Return `value` without a view that would hold on to a whole result."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _gathered(found: list[tuple[tuple[int, ...], Any]], rows: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return a column and its mask: numbers in a dtype that holds all if their shapes agree, and otherwise objects."""
    shapes = {value.shape if is_numbers(value) else None for _, value in found}
    mask = np.zeros(rows, bool)
    column: np.ndarray
    if len(shapes) == 1 and (shape := shapes.pop()) is not None:
        column = np.zeros(rows + shape, np.result_type(*{value.dtype for _, value in found}))
    else:
        column = np.full(rows, None, object)
    for index, value in found:
        column[index], mask[index] = _own(value), True
    return column, mask


def is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"


def join_infos(shown: Sequence[Mapping[Any, Any]], lengths: Sequence[int]) -> dict[Any, Any]:
    """Join what `present_infos` gave for several stretches of rows, as if those had been one."""
    total, start = sum(lengths), 0
    joined: dict[InfoPath, np.ndarray] = {}
    wanted: list[InfoPath] = []
    for info, length in zip(shown, lengths, strict=True):
        for path, column in _taken_apart(info, (), length, wanted):
            if path not in joined:
                joined[path] = np.zeros((total, *column.shape[1:]), column.dtype)
            joined[path][start : start + length] = column
        start += length
    return present_infos(joined.items(), wanted, (total,))


def _taken_apart(
    info: Mapping[Any, Any], path: InfoPath, length: int, wanted: list[InfoPath]
) -> list[tuple[InfoPath, np.ndarray]]:
    """Undo `present_infos`, and add the paths of the entries that have only a mask to `wanted`."""
    columns: list[tuple[InfoPath, np.ndarray]] = []
    masks = {f"_{key}" for key in info}
    for key, value in info.items():
        here, mask = (*path, key), np.asarray(info.get(f"_{key}", np.ones(length, bool)))
        if isinstance(value, Mapping):
            columns += [((*here, DICTS), mask), *_taken_apart(value, here, length, wanted)]
        elif key in masks and f"_{key}" not in info:
            continue
        elif str(key).startswith("_") and f"_{key}" not in info:
            wanted.append((*path, key[1:]))
            columns.append(((*path, key[1:], DICTS), np.asarray(value)))
        else:
            value = np.asarray(value)
            kind = value.shape[1:], value.dtype.str
            columns += [((*here, (VALUES, kind)), value), ((*here, (MASK, kind)), mask)]
    return columns
