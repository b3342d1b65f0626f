"""Copies the chosen entries out of an env's info, at once, since the env may reuse them."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from mprunner.shm import Key
from mprunner.spaces.casting import as_array, is_tensor

Picked: TypeAlias = list[tuple[Key, Any]]
"""Values by their paths. Numbers are arrays. A dict is an empty one, and its entries have paths of their own."""

_NUMBERS = (bool, int, float, np.generic, np.ndarray)
_SCALARS = frozenset({bool, int, float, type(None)})
_MOST_DEPTH = 8  # an info may contain itself


def value_at(info: Any, path: Key) -> Any:
    """`...` if there is none."""
    for key in path:
        if not isinstance(info, dict) or key not in info:
            return ...
        info = info[key]
    return info


def entry(info: Any, key: str) -> Any:
    """`info[key]`, or else what the dots in `key` lead to through nested dicts. `...` if there is none."""
    if not isinstance(info, dict):
        return ...
    if key in info:
        return info[key]
    found = (entry(info.get(key[:at]), key[at + 1 :]) for at, letter in enumerate(key) if letter == ".")
    return next((value for value in found if value is not ...), ...)


def numbers_and_text(info: Any, depth: int = 0) -> Any:
    """A copy of all in an info that a policy could ask for, which is safe to pickle. `...` for anything else."""
    if type(info) in _SCALARS or isinstance(info, np.number | np.bool_):
        return info
    if isinstance(info, np.ndarray) or is_tensor(info):
        return ... if (array := as_array(info)).dtype.hasobject else array.copy()
    if isinstance(info, str):
        return str(info)
    if isinstance(info, dict) and depth < _MOST_DEPTH:
        copies = {key: numbers_and_text(value, depth + 1) for key, value in info.items() if isinstance(key, str | int)}
        return {key: value for key, value in copies.items() if value is not ...}
    if isinstance(info, list | tuple) and depth < _MOST_DEPTH:
        items = [numbers_and_text(item, depth + 1) for item in info]
        return ... if any(item is ... for item in items) else items
    if isinstance(info, int | float):  # such as a member of an IntEnum
        return info + 0
    return ...


def pick(info: Any, paths: Sequence[Key]) -> Picked:
    picked: Picked = []
    for path in paths:
        if (value := value_at(info, path)) is not ...:
            picked += [(path[:depth], {}) for depth in range(1, len(path))]
            add(picked, path, value)
    return picked


def add(picked: Picked, path: Key, value: Any) -> None:
    if isinstance(value, dict):
        picked.append((path, {}))
        for key, inner in value.items():
            add(picked, (*path, key), inner)
    elif (isinstance(value, _NUMBERS) or is_tensor(value)) and (array := as_array(value)).dtype.kind in "biufc":
        picked.append((path, array.copy()))
    else:
        picked.append((path, copy.deepcopy(value)))


def row_of(info: dict[Any, Any], at: int) -> dict[Any, Any]:
    """One env's part of a vector env's info."""
    own = {}
    for key in entries_of(info):
        if f"_{key}" not in info or info[f"_{key}"][at]:
            value = info[key]
            own[key] = row_of(value, at) if isinstance(value, dict) else value[at] if has_rows(value) else value
    return own


def entries_of(info: dict[Any, Any]) -> list[Any]:
    """The keys of a vector env's info that are no masks."""
    return [key for key in info if not (isinstance(key, str) and key.startswith("_") and key[1:] in info)]


def has_rows(value: Any) -> bool:
    """A vector env may also give one value for all its envs."""
    return isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0
