"""The classes and functions that a policy brings by value, as a worker has them.

A policy's classes are its own, apart from those that the envs use. Under `fork` that is so by
itself, since the envs' were inherited. They last from one load to the next, because compiled and
traced code is tied to them, and each load sets all their attributes.
"""

from __future__ import annotations

import dataclasses
import functools
import types
import weakref
from collections.abc import Callable
from typing import IO, Any

from mprunner import signatures
from mprunner.serialize import pickling

_first_attributes: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()
_code: dict[tuple[types.CodeType, str], types.CodeType] = {}
_globals: dict[str | None, dict[str, Any]] = {}

Fields = list[tuple[str, bool, dict[Any, Any]]]
"""A dataclass's own fields: the name, `init` and `metadata` of each."""


class Unpickler(pickling.Unpickler):
    """Loads a policy, whose classes last from one load to the next. With `keeps_code`, so does its functions' code."""

    def __init__(self, file: IO[bytes], keeps_code: bool) -> None:
        super().__init__(file)
        self._keeps_code = keeps_code

    @staticmethod
    def make_class(make: Any, *args: Any) -> type:
        """Make a class as cloudpickle's `make` does, whose last two arguments are the class's id and a spare one."""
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

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name == "_class_setstate" and module.startswith("cloudpickle"):
            return functools.partial(_set_class_state, found)
        if name == "_make_function" and module.startswith("cloudpickle") and self._keeps_code:
            return functools.partial(_make_lasting_function, found)
        return found


def with_last_step(cls: type, reduced: tuple[Any, ...], finish: Callable[[type], None]) -> tuple[Any, ...]:
    """Extend cloudpickle's reduction of a class, so that `finish` is called on it each time that it is loaded.

    The class is also made with its dataclass fields declared.
    """
    make, (*definition, _), state, _, _, set_state = reduced
    return make, (*definition, _fields_of(cls)), (set_state, state, finish), None, None, _set_state_and_finish


def _set_state_and_finish(cls: type, whole: tuple[Any, ...]) -> None:
    set_state, state, finish = whole
    set_state(cls, state)
    finish(cls)


def _fields_of(cls: type) -> Fields:
    own = signatures.annotations_of(cls) if dataclasses.is_dataclass(cls) else ()
    return [(f.name, f.init, dict(f.metadata)) for f in dataclasses.fields(cls) if f.name in own] if own else []


def _declarations(fields: Fields) -> dict[str, Any]:
    """Return the fields as a class body declares them. Some base classes read them before any attribute is set."""
    declared = {name: dataclasses.field(init=init, metadata=more, kw_only=True) for name, init, more in fields}
    return declared | {"__annotations__": dict.fromkeys(declared, object)}


def _set_class_state(set_state: Any, cls: type, state: Any) -> None:
    """Set a class's attributes. cloudpickle leaves out an attribute that equals its base's, and never deletes one."""
    if cls in _first_attributes:
        for name in vars(cls).keys() - _first_attributes[cls] - state[0].keys():
            delattr(cls, name)
    set_state(cls, state)


def _make_lasting_function(make: Any, code: types.CodeType, namespace: dict[str, Any], *rest: Any) -> Any:
    """Make a function with the code object and the globals of earlier loads, where a compiler keeps its work."""
    code = _code.setdefault((code, code.co_filename), code)
    return make(code, _globals.setdefault(namespace.get("__name__"), namespace), *rest)
