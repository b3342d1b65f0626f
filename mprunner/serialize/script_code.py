"""The classes and functions that a policy brings by value, as a worker has them.

A policy's classes are its own, apart from those that the envs use. Under `fork` that is so by
itself, since the envs' were inherited. They last from one load to the next, because compiled and
traced code is tied to them, and each load sets all their attributes.
"""

from __future__ import annotations

import dataclasses
import types
import weakref
from typing import Any

from mprunner.serialize import pickling

_first_attributes: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()
_code: dict[tuple[types.CodeType, str], types.CodeType] = {}
_globals: dict[str | None, dict[str, Any]] = {}

Fields = list[tuple[str, bool, dict[Any, Any]]]
"""A dataclass's own fields: the name, `init` and `metadata` of each."""


def make_class(make: Any, *args: Any) -> type:
    """In the place of one of cloudpickle's functions, whose last two arguments are the class's id and a spare one."""
    *definition, tracker_id, fields = args
    if (known := pickling.class_for_policy(tracker_id)) is not None:
        return known
    if fields:
        definition[3] = definition[3] | _declarations(fields)
    cls: type = make(*definition, pickling.POLICYS + tracker_id, None)
    for name in [name for name, value in vars(cls).items() if isinstance(value, dataclasses.Field)]:
        delattr(cls, name)
    _first_attributes[cls] = set(vars(cls))
    return cls


def fields_of(cls: type) -> Fields:
    own = vars(cls).get("__annotations__", ()) if dataclasses.is_dataclass(cls) else ()
    return [(f.name, f.init, dict(f.metadata)) for f in dataclasses.fields(cls) if f.name in own] if own else []


def _declarations(fields: Fields) -> dict[str, Any]:
    """Flax's and Equinox's base classes read a class's fields as it is made, before its attributes are set."""
    declared = {name: dataclasses.field(init=init, metadata=more, kw_only=True) for name, init, more in fields}
    return declared | {"__annotations__": dict.fromkeys(declared, object)}


def set_class_state(set_state: Any, cls: type, state: Any) -> None:
    """cloudpickle leaves out an attribute that equals its base's, and never deletes one."""
    if cls in _first_attributes:
        for name in vars(cls).keys() - _first_attributes[cls] - state[0].keys():
            delattr(cls, name)
    set_state(cls, state)


def make_lasting_function(make: Any, code: types.CodeType, namespace: dict[str, Any], *rest: Any) -> Any:
    """torch keeps what it compiles on a function's code object, and in its globals."""
    code = _code.setdefault((code, code.co_filename), code)
    return make(code, _globals.setdefault(namespace.get("__name__"), namespace), *rest)
