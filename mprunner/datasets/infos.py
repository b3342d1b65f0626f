"""Converts an episode's infos to the arrays that Minari keeps, and back.

Minari's infos have L + 1 rows, of which the first is the reset's. Where that row changes what the steps alone would
have been stored as, the episode's attributes say how to undo it.
"""

from __future__ import annotations

import re
import urllib.parse
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mprunner.datasets import objects

UNSAFE_TEXT = re.compile("[\0\ud800-\udfff]")
_UNSAFE_IN_NAMES = re.compile("[%/\0\ud800-\udfff]|^\\.$")


@dataclass
class Notes:
    """What a reader must know beside the arrays. An entry is named by the list of its keys."""

    as_json: list[list[str]] = field(default_factory=list)
    only_at_reset: list[list[str]] = field(default_factory=list)
    widened: list[list[Any]] = field(default_factory=list)  # each with the dtype of its steps


def escaped(key: Any) -> str:
    """Return a key as a name for HDF5, in which "/" would nest."""
    escape = _UNSAFE_IN_NAMES.sub
    return escape(lambda m: "".join(f"%{b:02X}" for b in m[0].encode(errors="surrogatepass")), str(key)) or "%"


def stored(node: dict[Any, Any], at_reset: Any, steps: int, path: list[str], notes: Notes) -> dict[str, Any]:
    """Return infos as Minari's arrays, and add to `notes` how to undo that.

    `node` has `steps` rows and lies at `path`. `at_reset` has the one row of the reset.
    """
    arrays: dict[str, Any] = {}
    at_reset = _fitting(at_reset, node) if isinstance(at_reset, dict) and at_reset else {}
    for key in {**node, **at_reset}:
        here, first = [*path, str(key)], at_reset.get(key)
        if key not in node:
            notes.only_at_reset.append(here)
        value = node[key] if key in node else {} if isinstance(first, dict) else _blank(first, steps)
        if isinstance(value, dict):
            arrays[escaped(key)] = stored(value, first, steps, here, notes)
        elif value.dtype.kind != "O":
            arrays[escaped(key)] = _numbers(value, first, steps, here, notes)
        else:
            is_present = node.get(f"_{key}", np.full(len(value), key in node)).reshape(-1)
            has_first = first is not None and at_reset.get(f"_{key}", np.True_).all()
            arrays[escaped(key)] = _objects(value, is_present, [first[0]] if has_first else [], steps, here, notes)
    return arrays


def _blank(like: np.ndarray, rows: int) -> np.ndarray:
    return np.full((rows, *like.shape[1:]), None if like.dtype == object else 0, like.dtype)


def _fitting(at_reset: dict[Any, Any], steps: dict[Any, Any]) -> dict[Any, Any]:
    """Return a reset's entries and masks, without those that cannot share a column with the steps' entries."""
    fitting = dict(at_reset)
    for key, first in at_reset.items():
        if key in steps and not _can_share(first, steps[key]):
            fitting.pop(key, None)
            fitting.pop(f"_{key}", None)
    return fitting


def _can_share(first: Any, later: Any) -> bool:
    """Tell whether one column can hold both a reset's entry and the steps' without loss."""
    if isinstance(first, dict) or isinstance(later, dict):
        return isinstance(first, dict) and isinstance(later, dict)
    if later.dtype == object or first.dtype == later.dtype:
        return bool(later.dtype == object or first.shape[1:] == later.shape[1:])
    if first.dtype.kind not in "biuf" or later.dtype.kind not in "biuf" or first.shape[1:] != later.shape[1:]:
        return False
    return _holds(later.dtype, first) or _holds(np.result_type(first, later), later)


def _holds(dtype: np.dtype[Any], values: np.ndarray) -> bool:
    """Tell whether a cast to `dtype` changes none of `values`."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        return np.array_equal(cast, values, True) and np.array_equal(cast.astype(values.dtype), values, True)


def _numbers(value: np.ndarray, first: Any, steps: int, path: list[str], notes: Notes) -> np.ndarray:
    """Return a column of numbers with the reset's row before it, in a wider dtype if that row needs one."""
    if value.shape[:1] != (steps,):  # Minari lets an episode have any array among its infos
        return value
    if first is None:
        first = _blank(value, 1)
    elif first.dtype != value.dtype and _holds(value.dtype, first):
        first = first.astype(value.dtype)
    elif first.dtype != value.dtype:
        notes.widened.append([path, value.dtype.str])
    return np.concatenate([first, value])


def _objects(
    value: np.ndarray, is_present: np.ndarray, first: list[Any], steps: int, path: list[str], notes: Notes
) -> np.ndarray:
    """Return a column of objects as text, or else as JSON. `first` has the reset's value, if there is one."""
    if all(type(item) is str and not UNSAFE_TEXT.search(item) for item in (*first, *value[is_present])):
        texts = [*(first or [""]), *(item if there else "" for item, there in zip(value, is_present, strict=True))]
    else:
        texts = [objects.dumps(item, f"info_keys: {'/'.join(path)!r}") for item in (*(first or [None]), *value)]
        notes.as_json.append(path)
    return np.array([text.encode() for text in texts[len(value) != steps :]], object)


def unescaped(node: Any) -> Any:
    """Return nested dicts with their true keys, which undoes `escaped`."""
    if not isinstance(node, dict):
        return node
    keys = ("" if name == "%" else urllib.parse.unquote(name, errors="surrogatepass") for name in node)
    return {key: unescaped(value) for key, value in zip(keys, node.values(), strict=True)}


def of_steps(node: dict[str, Any], steps: int | None, path: list[str], notes: Notes) -> dict[str, Any]:
    """Return the steps' infos from stored arrays under their true keys. Without `steps` these have no row 0."""
    info: dict[str, Any] = {}
    for key, value in node.items():
        if (here := [*path, key]) in notes.only_at_reset:
            continue
        if isinstance(value, dict):
            info[key] = of_steps(value, steps, here, notes)
        elif here in notes.as_json:
            info[key] = np.fromiter(map(objects.loads, _without_reset(value, steps)), object)
        else:
            info[key] = _as_text(_without_reset(value, steps))
    for widened, dtype in notes.widened:
        if widened[:-1] == path and widened[-1] in info:
            info[widened[-1]] = info[widened[-1]].astype(dtype)
    return _with_absent_as_none(info)


def of_reset(node: dict[str, Any], steps: int) -> dict[str, Any]:
    """Return the reset's infos, which are row 0 of each stored array that has such a row."""
    info = {}
    for key, value in node.items():
        if isinstance(value, dict):
            info[key] = of_reset(value, steps)
        elif _has_reset(value, steps):
            info[key] = _as_text(value[:1].copy())
    return _with_absent_as_none(info)


def _has_reset(rows: Any, steps: int | None) -> bool:
    return steps is not None and isinstance(rows, np.ndarray) and rows.shape[:1] == (steps + 1,)


def _without_reset(rows: Any, steps: int | None) -> Any:
    return rows[1:] if _has_reset(rows, steps) else rows


def _as_text(rows: Any) -> Any:
    """Decode an array of bytes, as which HDF5 gives text. Any other value stays as it is."""
    if not (isinstance(rows, np.ndarray) and rows.dtype == object and all(type(item) is bytes for item in rows.flat)):
        return rows
    return np.array([item.decode(errors="surrogateescape") for item in rows.flat], object).reshape(rows.shape)


def _with_absent_as_none(info: dict[str, Any]) -> dict[str, Any]:
    """Put None into each column of objects wherever its mask is False."""
    for key, value in info.items():
        mask = info.get(f"_{key}")
        is_masked = isinstance(mask, np.ndarray) and mask.dtype == bool
        if is_masked and isinstance(value, np.ndarray) and value.dtype == object:
            value[~info[f"_{key}"].reshape(-1)] = None
    return info
