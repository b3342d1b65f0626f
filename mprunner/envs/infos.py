"""Copies the chosen entries out of an env's info, at once, since the env may reuse them."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from mprunner.envs.casting import as_array, is_tensor
from mprunner.shm import Key

Picked: TypeAlias = list[tuple[Key, Any]]
"""Values by their paths. Numbers are arrays. A dict is an empty one, and its entries have paths of their own."""

_NUMBERS = (bool, int, float, np.generic, np.ndarray)


def value_at(info: Any, path: Key) -> Any:
    """`...` if there is none."""
    for key in path:
        if not isinstance(info, dict) or key not in info:
            return ...
        info = info[key]
    return info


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
