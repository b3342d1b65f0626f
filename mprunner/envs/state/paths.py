"""Where an object lies in an env, and what lies in the same place of another env."""

from __future__ import annotations

import collections
import types
import weakref
from collections.abc import Iterator
from typing import Any, TypeAlias

from mprunner.envs.state.objects import attributes_of

Step: TypeAlias = str | tuple[str | int]
"""An attribute's name, or a key or index in a tuple of its own."""

Path: TypeAlias = tuple[Step, ...]
"""From the list of an env's layers."""

ABSENT = object()
_LEAVES = (type, types.ModuleType, types.FunctionType, str, bytes, int, float, type(None), *weakref.ProxyTypes)


def _children(obj: Any) -> Iterator[tuple[Step, Any]]:
    if isinstance(obj, dict):
        yield from (((key,), value) for key, value in dict.items(obj) if type(key) in (str, int))
    elif isinstance(obj, list | tuple | collections.deque):
        yield from (((at,), value) for at, value in enumerate(obj))
    yield from attributes_of(obj).items()


class Paths:
    """Searches breadth first, and only as far as it has to."""

    def __init__(self, layers: list[Any]) -> None:
        self._found: dict[int, Path] = {id(layers): ()}
        self._unvisited = collections.deque[Any]([layers])

    def of(self, obj: Any) -> Path | None:
        """None for an object that only a set, a closure or compiled code refers to."""
        while id(obj) not in self._found and self._unvisited:
            holder = self._unvisited.popleft()
            for step, child in _children(holder):
                if id(child) not in self._found and not issubclass(type(child), _LEAVES):
                    self._found[id(child)] = (*self._found[id(holder)], step)
                    self._unvisited.append(child)
        return self._found.get(id(obj))


def follow(layers: list[Any], path: Path) -> Any:
    """`ABSENT` if the path leads nowhere."""
    obj: Any = layers
    for step in path:
        if isinstance(step, str):
            obj = attributes_of(obj).get(step, ABSENT)
        elif isinstance(obj, dict):
            obj = dict.get(obj, step[0], ABSENT)
        elif isinstance(obj, list | tuple | collections.deque) and isinstance(step[0], int) and step[0] < len(obj):
            obj = obj[step[0]]
        else:
            return ABSENT
    return obj


def describe(layers: list[Any], path: Path) -> str:
    """Such as `CartPoleEnv.tasks[0].sim`."""
    steps = [f".{step}" if isinstance(step, str) else f"[{step[0]!r}]" for step in path[1:]]
    return type(follow(layers, path[:1])).__name__ + "".join(steps)
