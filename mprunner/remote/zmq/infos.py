"""Converts an env's info to the few types that a message can hold, or says which entry has no such form."""

from __future__ import annotations

import collections
import dataclasses
import datetime
import enum
import types
from collections.abc import Mapping, Set, ValuesView
from pathlib import PurePath
from typing import Any

import numpy as np

from mprunner.remote import wire
from mprunner.spaces.casting import adapter_for, as_array, describe

_WAY_OUT = (
    "Nothing is pickled over a network, so convert or remove that in a wrapper around the env, "
    "which `mprunner connect` takes as --wrapper"
)


def plain(info: Any, arrays: list[bytes]) -> dict[Any, Any]:
    """Convert `info` as `wire.plain` does. Raise `TypeError`, naming the entry, if any of it cannot be sent."""
    try:
        converted = wire.plain(info, arrays, ("info",), _simpler) if info else {}
    except TypeError as error:
        raise TypeError(f"{error}. {_WAY_OUT}") from None
    if type(converted) is not dict:
        raise TypeError(f"info: expected a dict, found {describe(info)}. {_WAY_OUT}")
    return converted


def _simpler(value: Any) -> Any:
    """Return the data that `value` holds in a more basic type, or else `value` itself."""
    if adapter_for(type(value)) is not None:
        return as_array(value)
    if isinstance(value, np.ndarray | np.datetime64):
        if value.dtype.kind == "M":
            return np.datetime_as_string(value)
        return value.tolist() if value.dtype.kind in "OSUT" else value
    if isinstance(value, Set | ValuesView | collections.deque | range):
        return list(value)
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping) and any(isinstance(key, enum.Enum) for key in value):
        by_values = {key.value if isinstance(key, enum.Enum) else key: item for key, item in value.items()}
        return by_values if len(by_values) == len(value) else value
    return value
