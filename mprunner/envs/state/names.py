"""Finds the classes, functions and constants that an env's code can name.

The code may compare with them by identity. So a loaded env must get those of its own process, and
not the copies that pickle makes of whatever a script defines.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

from mprunner.serialize import pickling, walk
from mprunner.serialize.walk import Way

_CODE = (type, types.FunctionType)


def name_of(code: Any) -> str:
    """Return the name under which a checkpoint stores a class or function."""
    return f"{code.__module__}:{code.__qualname__}"


def known_to(layers: list[Any]) -> dict[str, Any]:
    """Return all that the layers' classes lead to, by name. Only scripts and the layers' own modules are entered."""
    unvisited: list[Any] = [kind for layer in layers for kind in type(layer).__mro__[:-1]]
    modules = {type(layer).__module__ for layer in layers}
    found: dict[str, Any] = {}
    seen: set[int] = set()
    while unvisited:
        code = unvisited.pop()
        found.setdefault(name_of(code), code)
        for name, value in _named_by(code, seen):
            if not issubclass(type(value), _CODE):
                found.setdefault(name, value)
            elif id(value) not in seen and (value.__module__ in modules or not pickling.by_reference(value)):
                seen.add(id(value))
                unvisited.append(value)
    return found


def _named_by(code: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield the members of a class, or a function's closure and all globals of its module, with their names."""
    for (way, key), value in walk.children(code):
        if way is Way.STATIC:
            is_wrapped = isinstance(value, staticmethod | classmethod)
            yield f"{name_of(code)}.{key}", value.__func__ if is_wrapped else value
        elif way is Way.CELL:
            yield f"{name_of(code)}.<closure>.{key}", value
        elif key == "__bases__":
            yield from ((name_of(base), base) for base in value)
    # Also those that this function does not name, since one that the env holds in an attribute may name them.
    if not isinstance(code, type) and id(code.__globals__) not in seen:
        seen.add(id(code.__globals__))
        yield from ((f"{code.__module__}:{name}", value) for name, value in list(code.__globals__.items()))


def in_modules(name: str) -> Any:
    """Return what an imported module has under a name from `name_of`, or None."""
    module, _, path = name.partition(":")
    return functools.reduce(lambda obj, part: getattr(obj, part, None), path.split("."), sys.modules.get(module))
