"""The classes, functions and constants that an env's code can name.

The code may compare with them by identity. So a loaded env must get those of its own process, and
not the copies that pickle makes of whatever a script defines.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

from mprunner.serialize import pickling

_CODE = (type, types.FunctionType)


def name_of(code: Any) -> str:
    return f"{code.__module__}:{code.__qualname__}"


def known_to(layers: list[Any]) -> dict[str, Any]:
    """By name, all that the layers' classes lead to. It follows only scripts and the layers' own modules."""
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
    if isinstance(code, type):
        yield from (("", base) for base in code.__bases__)
        for name, value in vars(code).items():
            is_wrapped = isinstance(value, staticmethod | classmethod)
            yield f"{name_of(code)}.{name}", value.__func__ if is_wrapped else value
        return
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            yield f"{name_of(code)}.<closure>.{name}", cell.cell_contents
    if id(code.__globals__) not in seen:
        seen.add(id(code.__globals__))
        yield from ((f"{code.__module__}:{name}", value) for name, value in list(code.__globals__.items()))


def in_modules(name: str) -> Any:
    """What a loaded module has under a name of `name_of`, or None."""
    module, _, path = name.partition(":")
    return functools.reduce(lambda obj, part: getattr(obj, part, None), path.split("."), sys.modules.get(module))
