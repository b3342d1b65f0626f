"""How pytree nodes travel: their classes stay registered with JAX, and their functions stay the same objects."""

from __future__ import annotations

import collections
import dataclasses
import functools
import gc
import itertools
import sys
import types
from typing import Any

from mprunner.serialize import pickling, script_code, walk

_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)


def _tree_util() -> Any:
    return sys.modules["jax"].tree_util


def static_callables(obj: Any) -> list[Any]:
    """The functions that a pytree node brings along, such as `apply_fn`. JAX compares them by identity."""
    if isinstance(obj, collections.defaultdict):
        return []  # JAX would sort its keys, which need have no order
    if isinstance(obj, tuple) and _registration(type(obj)) is None:
        return []
    flat = _tree_util().default_registry.flatten_one_level(obj)
    if flat is None:
        return []
    children, static = flat
    found = walk.walk((static, list(children)), lambda part: isinstance(part, tuple | list))
    return [part.value for part in found if type(part.value) in _CALLABLES]


def reduce_class(cls: type, reduced: Any) -> Any:
    """`reduced` is cloudpickle's. It does not know that a class which travels by value has been registered."""
    if pickling.by_reference(cls) or (registration := _registration(cls)) is None:
        return reduced
    if registration and callable(registration[0]):
        flatten, unflatten = registration
        register = functools.partial(_register_functions, flatten=flatten, unflatten=unflatten)
    else:
        count = _count_children(cls, registration)
        register = functools.partial(_register_fields, data=registration[:count], static=registration[count:])
    make, (*definition, _), state, _, _, set_state = reduced
    return make, (*definition, script_code.fields_of(cls)), (set_state, state, register), None, None, _set_class_state


def _registration(cls: type) -> list[Any] | None:
    """The two functions with which a class was registered, or else its fields, children first. None if it was not.

    JAX has no call that gives these. Its registry lists them for the garbage collector, after the class twice over.
    """
    held = gc.get_referents(_tree_util().default_registry)
    for at, (first, second) in enumerate(itertools.pairwise(held)):
        if first is cls and second is cls:
            rest = held[at + 2 :]
            if len(rest) >= 2 and callable(rest[0]) and rest[0] is not rest[1]:
                return rest[:2]
            return list(itertools.takewhile(lambda one: isinstance(one, str), rest))
    return None


def _count_children(cls: type, fields: list[str]) -> int:
    blank: object = object.__new__(cls)
    for name in fields:
        object.__setattr__(blank, name, None)
    children, _ = _tree_util().default_registry.flatten_one_level(blank)
    return len(children)


def _set_class_state(cls: type, whole: tuple[Any, ...]) -> None:
    set_state, state, register = whole
    set_state(cls, state)
    if _registration(cls) is None:
        register(cls)


def _register_functions(cls: type, flatten: Any, unflatten: Any) -> None:
    _tree_util().register_pytree_node(cls, flatten, unflatten)


def _register_fields(cls: type, data: list[str], static: list[str]) -> None:
    declared = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    dropped = [field.name for field in declared if field.name not in data + static]
    _tree_util().register_dataclass(cls, data, static, dropped)
