"""Kinds of object that are told apart, or pickled, without a look at the rest of the env."""

from __future__ import annotations

import dis
import enum
import gc
import operator
import pickle
import types
import weakref
from typing import Any, TypeAlias

from mprunner import handlers
from mprunner.envs.state import objects
from mprunner.envs.state.loading import FUNCTIONS
from mprunner.envs.state.objects import attributes_of
from mprunner.serialize import pickling

Reduced: TypeAlias = tuple[Any, ...]
"""What `__reduce__` returns."""

# These derive from `EzPickle`, and yet have all their state in their attributes. Chess has some in a global.
_BOARD_GAMES = ("connect_four", "go", "rlcard_envs", "rps", "tictactoe")
_ALL_IN_PYTHON = ("mpe2.", *(f"pettingzoo.classic.{game}." for game in _BOARD_GAMES))
_DEEPEST_CONSTANT = 8
_DICT_VIEWS: dict[type, Any] = {
    type(getattr({}, name)()): operator.methodcaller(name) for name in ("keys", "values", "items")
}


def is_plain_data(value: Any, depth: int = 0) -> bool:
    if type(value) in (tuple, list, set, frozenset, dict) and depth < _DEEPEST_CONSTANT:
        parts = [*value, *value.values()] if type(value) is dict else value
        return all(is_plain_data(part, depth + 1) for part in parts)
    return isinstance(value, bool | int | float | str | bytes | enum.Enum | None)


def dumps_if_possible(obj: Any) -> bytes | None:
    try:
        return pickling.dumps(obj)
    except Exception as error:
        handlers.pass_on(error)
        return None


def assigned_in(code: types.CodeType) -> set[str]:
    """The variables of enclosing functions that this code, or a function inside it, assigns to."""
    inner = [assigned_in(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    return {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_DEREF"}.union(*inner)


def reduce_reference(obj: Any) -> Reduced | None:
    """For the standard library's objects that stand for another. Their own pickles would copy that, or fail."""
    kind = type(obj)
    if kind is weakref.ref:
        return FUNCTIONS["reference"], (obj(),)
    if kind in weakref.ProxyTypes:
        return weakref.proxy, (obj.__repr__.__self__,)
    if kind in _DICT_VIEWS or kind is types.MappingProxyType:
        return _DICT_VIEWS.get(kind, kind), (gc.get_referents(obj)[0],)
    if kind is weakref.finalize or (kind is memoryview and not isinstance(obj.obj, bytes)):
        raise TypeError("it is tied to another object")
    return None


def is_singleton(obj: Any) -> bool:
    """Whether it pickles as the name of a global."""
    try:
        return isinstance(obj.__reduce__(), str)
    except Exception as error:
        handlers.pass_on(error)
        return False


def is_all_in_python(kind: type) -> bool:
    return kind.__module__.startswith(_ALL_IN_PYTHON)


def has_own_destructor(kind: type) -> bool:
    return any("__del__" in vars(base) for base in kind.__mro__ if not objects.is_trusted(base))


def with_attributes(obj: Any) -> Any:
    """A compiled type pickles itself, or fails to. A subclass of it may have attributes besides."""
    if objects.dict_of(obj) is obj:
        return dict.__new__, (type(obj),), obj, None, iter(dict.items(obj)), objects.share_dict
    attributes = {} if objects.is_trusted(type(obj)) else attributes_of(obj)
    reduced = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL) if attributes else ""
    if isinstance(reduced, str):
        return NotImplemented
    function, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    return function, arguments, (state, attributes), items, pairs, objects.set_state_and_attributes
