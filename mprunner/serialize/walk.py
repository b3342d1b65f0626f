"""A walk over what a policy holds: attributes, items, a closure's variables, and the globals of a script's code.

It runs none of the policy's own code, so no property and no `__getattr__`.
"""

from __future__ import annotations

import collections
import dis
import enum
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mprunner.serialize import pickling

MOST_ITEMS = 1024  # a longer container is data, such as a replay buffer, and is not entered
_MOST_PARTS = 20_000
_ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None), np.ndarray, types.ModuleType})
_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
_UNSPOKEN = frozenset({"_modules", "_buffers", "_parameters", "func", "args", "keywords"})


class Way(enum.Enum):
    FIELD = enum.auto()  # in an instance's dict
    STATIC = enum.auto()  # in a class's
    ATTRIBUTE = enum.auto()  # a slot, or an attribute of one of Python's own types
    ITEM = enum.auto()
    CELL = enum.auto()
    GLOBAL = enum.auto()


Route: TypeAlias = tuple[tuple[Way, Any], ...]


class Holding(NamedTuple):
    value: Any
    path: Route
    holder: Any


def walk(root: Any, enters: Callable[[Any], bool]) -> Iterator[Holding]:
    """Every place that holds something, the nearest first. An object is entered once, and only if `enters` it."""
    waiting, seen = collections.deque([Holding(root, (), None)]), {}
    for _ in range(_MOST_PARTS):
        if not waiting:
            return
        part = waiting.popleft()
        yield part
        obj = part.value
        if type(obj) not in _ATOMS and id(obj) not in seen and enters(obj):
            seen[id(obj)] = obj
            waiting += [Holding(child, (*part.path, (way, key)), obj) for way, key, child in _children(obj)]


def fields_of(obj: Any) -> dict[str, Any]:
    """The instance's dict. Asking for it makes Python keep one, so what it refers to stays put."""
    try:
        return object.__getattribute__(obj, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _children(obj: Any) -> list[tuple[Way, Any, Any]]:
    kind = type(obj)
    if issubclass(kind, type):
        return [] if pickling.by_reference(obj) else _children_of_class(obj)
    if kind is types.FunctionType:
        return [] if pickling.by_reference(obj) else _children_of_function(obj)
    if kind in _ATTRIBUTES:
        return [(Way.ATTRIBUTE, name, getattr(obj, name)) for name in _ATTRIBUTES[kind]]
    found: list[tuple[Way, Any, Any]] = []
    if issubclass(kind, dict) and dict.__len__(obj) <= MOST_ITEMS:
        found += [(Way.ITEM, key, value) for key, value in dict.items(obj)]
    elif issubclass(kind, list | tuple | collections.deque) and len(obj) <= MOST_ITEMS:
        found += [(Way.ITEM, at, value) for at, value in enumerate(obj)]
    if not pickling.is_native(kind) or kind is types.SimpleNamespace:
        found += [(Way.FIELD, name, value) for name, value in fields_of(obj).items()]
        found += [(Way.ATTRIBUTE, name, value) for name, value in _slots(obj)]
        found.append((Way.ATTRIBUTE, "__class__", kind))
    return found


def _slots(obj: Any) -> Iterator[tuple[str, Any]]:
    for base in type(obj).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                try:
                    yield name, slot.__get__(obj)
                except AttributeError:
                    continue


def _children_of_class(cls: type) -> list[tuple[Way, Any, Any]]:
    own = [(Way.STATIC, name, value) for name, value in vars(cls).items() if not is_bookkeeping(name)]
    return [*own, (Way.ATTRIBUTE, "__bases__", cls.__bases__)]


def is_bookkeeping(name: str) -> bool:
    """Whether Python keeps this in a class's dict for itself."""
    known = ("_abc_impl", "__annotations__", "__orig_bases__", "__parameters__", "__slotnames__")
    return name in known or name.startswith("__dataclass")


def _children_of_function(function: Any) -> list[tuple[Way, Any, Any]]:
    code, known = function.__code__, function.__globals__
    found = [(Way.GLOBAL, name, known[name]) for name in global_names(code) if name in known]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            found.append((Way.CELL, name, cell.cell_contents))
        except ValueError:  # not assigned yet
            continue
    found += [(Way.ATTRIBUTE, name, getattr(function, name)) for name in ("__defaults__", "__kwdefaults__")]
    return found + [(Way.FIELD, name, value) for name, value in vars(function).items()]


@functools.lru_cache(maxsize=1024)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    inner = [global_names(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    own = {op.argval for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL")}
    return tuple(sorted(own.union(*inner)))


def name_of(path: Route) -> str:
    """As a user would write it, such as `noise.state[0]`."""
    name, is_attribute = "", False
    for way, key in path:
        if way is Way.ITEM and not is_attribute:
            name += f"[{key!r}]" if name else ""
        elif key not in _UNSPOKEN and not str(key).startswith("__"):
            name += f".{key}"
        is_attribute = way is not Way.ITEM and key in _UNSPOKEN and key != "args"
    return name.lstrip(".")


def get(obj: Any, path: Route) -> Any:
    """Raises `LookupError` if the policy has no such place any more."""
    for way, key in path:
        try:
            obj = _child(obj, way, key)
        except (AttributeError, TypeError, ValueError):
            raise LookupError(key) from None
    return obj


def _child(obj: Any, way: Way, key: Any) -> Any:
    if way is Way.FIELD:
        return fields_of(obj)[key]
    if way is Way.STATIC:
        return vars(obj)[key]
    if way is Way.ATTRIBUTE:
        return getattr(obj, key)
    if way is Way.ITEM:
        return obj[key]
    if way is Way.GLOBAL:
        return obj.__globals__[key]
    return obj.__closure__[obj.__code__.co_freevars.index(key)].cell_contents


def put(obj: Any, path: Route, value: Any) -> Any:
    """`obj` with `value` at `path`. It is changed in place, and only what cannot be is made anew."""
    if not path:
        return value
    way, key = path[0]
    before = _child(obj, way, key)
    child = put(before, path[1:], value)
    if child is before:
        return obj
    if way is Way.FIELD:
        fields_of(obj)[key] = child
    elif way is Way.STATIC:
        setattr(obj, key, child)
    elif way is Way.GLOBAL:
        obj.__globals__[key] = child
    elif way is Way.CELL:
        obj.__closure__[obj.__code__.co_freevars.index(key)].cell_contents = child
    elif way is Way.ITEM and isinstance(obj, tuple):
        return tuple.__new__(type(obj), (*obj[:key], child, *obj[key + 1 :]))
    elif way is Way.ITEM:
        obj[key] = child
    elif type(obj) is types.MethodType:
        return types.MethodType(obj.__func__, child)
    elif type(obj) is functools.partial:
        return functools.partial(obj.func, *child, **obj.keywords)
    else:
        object.__setattr__(obj, key, child)
    return obj
