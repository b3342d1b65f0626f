"""How pytree nodes travel: their classes stay registered with JAX, and their functions stay the same objects."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import types
from typing import Any

from jax import tree_util
from jax._src.tree_util import _registry  # JAX has no public call that gives a class's way back from its leaves

from mprunner.serialize import pickling, script_code, walk

_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)


def static_callables(obj: Any) -> list[Any]:
    """Return the functions that a pytree node brings along, such as `apply_fn`. JAX compares them by identity."""
    if isinstance(obj, collections.defaultdict):
        return []  # JAX would sort its keys, which need have no order
    if isinstance(obj, tuple) and type(obj) not in _registry:
        return []
    flat = tree_util.default_registry.flatten_one_level(obj)
    if flat is None:
        return []
    children, static = flat
    found = walk.walk((static, list(children)), lambda part: isinstance(part, tuple | list))
    return [part.value for part in found if type(part.value) in _CALLABLES]


def reduce_class(cls: type, reduced: Any) -> Any:
    """Extend cloudpickle's reduction of a class that travels by value, so that it is registered again as it loads."""
    if cls not in _registry or pickling.by_reference(cls):
        return reduced
    flatten, unflatten = _registry[cls]
    if getattr(flatten, "__qualname__", "").startswith("register_dataclass."):
        # As a dataclass, its children keep their names in paths.
        fields = inspect.getclosurevars(flatten).nonlocals
        register = functools.partial(_register_fields, data=fields["data_fields"], static=fields["meta_fields"])
    else:
        register = functools.partial(_register_functions, flatten=flatten, unflatten=unflatten)
    return script_code.with_last_step(cls, reduced, register)


def _register_functions(cls: type, flatten: Any, unflatten: Any) -> None:
    if cls not in _registry:
        tree_util.register_pytree_node(cls, flatten, unflatten)


def _register_fields(cls: type, data: tuple[str, ...], static: tuple[str, ...]) -> None:
    if cls not in _registry:
        declared = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        dropped = [field.name for field in declared if field.name not in data + static]
        tree_util.register_dataclass(cls, data, static, dropped)
