"""Tells the user's own modules from libraries, and notes what a worker has put into them by itself.

What `worker_init` or an env's constructor keeps in a global, such as a handle, must not give way to the parent's value.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from mprunner import libraries
from mprunner.serialize import walk
from mprunner.serialize.tables import CONTAINERS, Contents

_MOST_ITEMS = 256  # of a container or an array, that are compared
_workers_own: dict[int, set[str]] = collections.defaultdict(set)  # by the `id` of a module or class


@functools.cache
def _is_own(name: str) -> bool:
    known = walk.fields_of(sys.modules[name])
    file = known.get("__file__") or next((f"{folder}/__init__.py" for folder in known.get("__path__", ())), "")
    is_pythons_or_ours = name.partition(".")[0] in ("mprunner", *sys.stdlib_module_names)
    return (
        isinstance(file, str) and file.endswith(".py") and not is_pythons_or_ours and not libraries.is_installed(file)
    )


def is_one(name: Any) -> bool:
    """Tell whether a module is loaded and the user's own: neither installed, nor Python's, nor ours."""
    return isinstance(name, str) and name in sys.modules and _is_own(name)


def names_of_worker(owner: Any) -> set[str]:
    """Return the names in a module or class whose values a worker in this process has changed while it started."""
    return _workers_own.get(id(owner), set())


class Originals:
    """What the user's modules and their classes held before a worker touched them."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._held: list[tuple[Any, dict[str, Any]]] = []

    def note_new_modules(self) -> None:
        new = sys.modules.keys() - self._seen
        self._seen |= new
        packages = set(filter(is_one, {name.partition(".")[0] for name in new}))
        for name in [name for name in new if name.partition(".")[0] in packages and is_one(name)]:
            module = sys.modules[name]
            classes = [one for one in walk.fields_of(module).values() if issubclass(type(one), type)]
            for owner in (module, *(cls for cls in classes if cls.__module__ == name)):
                self._held.append((owner, {key: _outline(value) for key, value in vars(owner).items()}))

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Take whatever changes in the block for the worker's own."""
        self.note_new_modules()
        yield
        for owner, before in self._held:
            for key, value in list(vars(owner).items()):
                if key not in before or not _are_alike(before[key], _outline(value)):
                    _workers_own[id(owner)].add(key)
        self._held = []


def _outline(value: Any) -> tuple[Any, list[Any]]:
    """Return something to compare by value, and some objects to compare by identity: `value` and what it holds."""
    kind = type(value)
    if kind is np.ndarray:
        return zlib.crc32(value.flat[:_MOST_ITEMS].tobytes()), [value]
    if issubclass(kind, CONTAINERS):
        contents = Contents.get(value) if len(value) <= _MOST_ITEMS else []
        return len(value), [value, *(contents.values() if type(contents) is dict else contents)]
    is_code = issubclass(kind, type | type(sys))
    return None, [value, *(() if is_code else walk.fields_of(value).values())]


def _are_alike(one: tuple[Any, list[Any]], other: tuple[Any, list[Any]]) -> bool:
    return one[0] == other[0] and len(one[1]) == len(other[1]) and all(map(operator.is_, one[1], other[1]))
