"""The *settings* of a policy: the data that its code names in the user's own modules and classes.

That code travels by its name, so a worker has it with the values that its own import or fork gave. The settings
travel with the policy, and take the place of those values while it acts.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib.util
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import gymnasium
import numpy as np

from mprunner.serialize import generators, own_modules, pickling, walk
from mprunner.serialize.adapter import adapter_of_array
from mprunner.serialize.tables import MISSING, VALUES, Globals, Settings, Table, has_plain_keys
from mprunner.serialize.walk import Route, Way

_CODE = (type, types.FunctionType, types.ModuleType)
_BY_ANY_NAME = frozenset({"getattr", "vars", "globals", "__dict__", "attrgetter"})  # which reach unnamed data
_DESCRIPTORS = (staticmethod, classmethod, property, functools.cached_property, functools.partialmethod)
_WRAPPED = ("__func__", "fget", "fset", "func")  # where a descriptor keeps its function


class Entry(NamedTuple):
    """The settings in one module, class or function, as they are pickled. A module may have several entries."""

    owner: Any
    names: list[str]  # as `tables.Settings` takes them, like the next
    left: list[str]
    values: dict[str, Any]


def name_of(owner: Any) -> str:
    """Return the name by which routes know a module, class or function."""
    return str(owner.__name__ if isinstance(owner, types.ModuleType) else f"{owner.__module__}.{owner.__qualname__}")


class Search:
    """Finds a policy's settings. Show it all the code that is pickled, and pickle `new_entries` until those end."""

    def __init__(self) -> None:
        self.tables: dict[str, Table] = {}
        self._seen: dict[int, Any] = {}
        self._words: set[str] = set()  # by which the user's code may name a module's attribute
        self._globals: dict[str, set[str]] = {}  # by module
        self._held_modules: set[str] = set()  # which the code reaches as objects
        self._lacking: set[str] = set()  # modules that the code imports, and that are not loaded yet
        self._owners: list[Any] = []  # classes and functions that have no entry yet

    def add(self, obj: Any) -> None:
        """Take in a class, function or module that the policy reaches. Anything else is only unwrapped."""
        if id(obj) in self._seen:
            return
        self._seen[id(obj)] = obj
        if issubclass(type(obj), type):
            self._add_class(obj)
        elif issubclass(type(obj), types.ModuleType):
            if _travels_by_name(obj.__name__):
                self._held_modules.add(obj.__name__)
        elif type(obj) is types.FunctionType:
            self._add_function(obj, pickling.by_reference(obj))
        elif (wrapped := walk.fields_of(obj).get("__wrapped__")) is not None:
            self._add_inner(wrapped)

    def _add_class(self, cls: type) -> None:
        if not own_modules.is_one(cls.__module__):
            return
        for base in cls.__bases__:
            self.add(base)
        if pickling.by_reference(cls):
            self._owners += [cls] * (not issubclass(cls, enum.Enum))
            for value in vars(cls).values():
                if hasattr(type(value), "__get__"):
                    self._add_inner(value)

    def _add_inner(self, obj: Any) -> None:
        """Take in code that a worker has because it lies inside something which travels by its name."""
        if ~id(obj) in self._seen or type(obj) in VALUES:
            return
        self._seen[~id(obj)] = obj
        if type(obj) is types.FunctionType:
            self._add_function(obj, True)
        elif isinstance(obj, _DESCRIPTORS):
            for name in _WRAPPED:
                self._add_inner(getattr(obj, name, None))
        else:
            self.add(obj)

    def _add_function(self, function: Any, by_name: bool) -> None:
        module = function.__globals__.get("__name__")
        if by_name and (wrapped := vars(function).get("__wrapped__")) is not None:
            self._add_inner(wrapped)
        if by_name and not _travels_by_name(module):
            return
        names = walk.names_in(function.__code__)
        self._words.update(names.attributes, names.strings, _BY_ANY_NAME.intersection(names.globals))
        self._add_imports(names.imports, function.__globals__.get("__package__"))
        if not by_name:
            return
        self._globals.setdefault(module, set()).update(names.globals)
        if "globals" in names.globals:
            self._held_modules.add(module)
        if pickling.by_reference(function) and function not in self._owners:
            self._owners.append(function)
        for (way, _), child in walk.children(function):
            if way is Way.CELL and callable(child):
                self._add_inner(child)

    def _add_imports(self, names: Iterable[str], package: str | None) -> None:
        for name in names:
            if name.startswith(".") and not package:
                continue
            parts = importlib.util.resolve_name(name, package).split(".")
            for whole in (".".join(parts[:count]) for count in range(1, len(parts) + 1)):
                if whole in sys.modules:
                    self.add(sys.modules[whole])
                else:
                    self._lacking.add(whole)

    def new_entries(self) -> list[Entry]:
        """Return the settings that have been found since the last call."""
        owners, self._owners = self._owners, []
        entries = [self._entry_of_code(owner) for owner in owners if name_of(owner) not in self.tables]
        for name in sorted(self._globals.keys() | self._held_modules):
            module, wanted = sys.modules[name], set(self._globals.get(name, ()))
            if name in self._held_modules:
                wanted |= self._words | (set() if self._words.isdisjoint(_BY_ANY_NAME) else vars(module).keys())
            known: Any = self.tables.get(name) or Settings(module, (), ())
            if new := sorted(one for one in wanted.difference(known.names) if not one.startswith("__")):
                self.tables[name] = table = Settings(module, [*known.names, *new], ())
                entries.append(Entry(module, new, [], {key: table.before[key] for key in new if key in table.before}))
        return entries

    def _entry_of_code(self, owner: Any) -> Entry:
        if isinstance(owner, type):
            names, left = [], sorted(name for name, value in vars(owner).items() if not _is_setting(name, value))
        else:
            names, left = [name for name in walk.DEFAULTS if _may_change(getattr(owner, name))], []
        self.tables[name_of(owner)] = table = Settings(owner, names, left)
        return Entry(owner, names, left, table.before.copy())

    def watched(self) -> dict[str, Table]:
        """Return the settings' tables, and one that changes when a module is imported which may have more."""
        imports = Globals(sys.modules)
        imports.add_names(sorted(self._lacking))
        return self.tables | {"sys.modules": imports} if self._lacking else self.tables


def _travels_by_name(module: Any) -> bool:
    return own_modules.is_one(module) and pickling.importable(module)


def _is_setting(name: str, value: Any) -> bool:
    """Tell whether an entry of a class's dict travels. A method does so by its name, unless it has been replaced."""
    is_descriptor = hasattr(type(value), "__get__") and type(value) is not types.FunctionType
    return not (is_descriptor or walk.is_bookkeeping(name))


def _may_change(defaults: Any) -> bool:
    values = defaults.values() if isinstance(defaults, dict) else defaults or ()
    return not VALUES.issuperset(map(type, values))


def staying_parts(entry: Entry, can_travel: Callable[[Any], bool]) -> Iterator[tuple[Any, Route]]:
    """Yield the parts of some settings of which each process keeps its own, with the route from their owner."""
    waiting: list[tuple[Any, Route]] = [(value, ((_way_to(key), key),)) for key, value in entry.values.items()]
    seen = set()
    while waiting:
        part, route = waiting.pop()
        if type(part) in VALUES or id(part) in seen or (issubclass(type(part), _CODE) and _has_a_name(part)):
            continue
        seen.add(id(part))
        if _belongs_to_its_process(part):
            yield part, route
        elif _holds_parts(part):
            children = walk.children(part)
            waiting += [(child, (*route, step)) for step, child in children if step[0] is not Way.ATTRIBUTE]
        elif type(part) is not np.ndarray and not can_travel(part):
            yield part, route


def _has_a_name(code: Any) -> bool:
    return pickling.importable(code.__name__) if isinstance(code, types.ModuleType) else pickling.by_reference(code)


def _way_to(key: str) -> Way:
    return Way.ATTRIBUTE if key in walk.DEFAULTS else Way.STATIC


def _holds_parts(obj: Any) -> bool:
    """Tell whether `obj` is a plain holder, whose parts may travel although one of them cannot."""
    if issubclass(type(obj), _CODE):
        return False
    if issubclass(type(obj), dict | list | tuple):
        return len(obj) <= walk.MOST_ITEMS and (not isinstance(obj, dict) or has_plain_keys(obj))
    module = type(obj).__module__
    return type(obj) is types.SimpleNamespace or module == "argparse" or own_modules.is_one(module)


def _belongs_to_its_process(obj: Any) -> bool:
    """Tell whether a copy of `obj` would miss its point: it is a marker, an env, or shared with other processes."""
    kind = type(obj)
    if kind is object or issubclass(kind, gymnasium.Env | gymnasium.vector.VectorEnv):
        return True
    if kind in (types.MethodType, types.BuiltinFunctionType):  # as after `from random import random`
        return generators.is_global(obj.__self__)
    if issubclass(kind, np.ndarray):
        while isinstance(obj, np.ndarray):
            obj = obj.base
        return not (obj is None or isinstance(obj, bytes | bytearray) or adapter_of_array(obj))
    adapter = adapter_of_array(obj)
    return adapter is not None and adapter.is_shared(obj)


def own_part(owner: Any, route: Route) -> Any:
    """Return what this process has in the place of a part that stays."""
    try:
        return walk.get(owner, route)
    except LookupError:
        return _LeftBehind(f"{name_of(owner)}.{walk.name_of(route)}")


class _LeftBehind:
    """Stands for a setting that cannot be pickled, such as a log writer. Code that never uses it works."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"the policy uses {self.__name}, which cannot be copied. Make it in each worker, by worker_init"
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __call__ = __bool__ = __getitem__ = __setitem__ = __iter__ = __len__ = __enter__ = __exit__ = _refuse


class Primed:
    """Stands for a cached function without parameters, with the result that it has in the user's process."""

    result: Any

    def __call__(self) -> Any:
        return self.result


class LoadedSettings:
    """A copy's settings. They are the `before` of `tables`, and lie in their modules from `enter` to `leave`."""

    def __init__(self, entries: Iterable[Entry], left_out: list[Any]) -> None:
        """The worker's own objects that become parts of these settings are added to `left_out`."""
        self._left_out = left_out
        self.tables: dict[str, Table] = {}
        self._own: list[tuple[Table, str, Any]] = []  # what the process has in the places that are taken over
        self._depth = 0
        for entry in entries:
            self._add(entry)

    def _add(self, entry: Entry) -> None:
        name, touched = name_of(entry.owner), own_modules.touched_by_worker(entry.owner)
        left = {key for key, inner in touched.items() if inner is None}
        for key in (touched.keys() & entry.values.keys()) - left:
            own = own_modules.entries_of(vars(entry.owner).get(key))
            parts = {inner: own[inner] for inner in touched[key] or () if inner in own}
            own_modules.entries_of(entry.values[key]).update(parts)
            self._left_out += parts.values()
        earlier: Any = self.tables.get(name)
        table = Settings(entry.owner, [*(earlier.names if earlier else ()), *entry.names], left.union(entry.left))
        table.before = (earlier.before if earlier else {}) | {k: v for k, v in entry.values.items() if k not in left}
        self.tables[name] = table

    def enter(self) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        for table in self.tables.values():
            own, before = table.read(), table.before
            for key in own | before:
                if (value := own.get(key, MISSING)) is not before.get(key, MISSING):
                    self._own.append((table, key, value))
                    table.put(table.store, key, before.get(key, MISSING))

    def undo(self) -> None:
        """Take back what the copy has assigned to its settings. They must be in place."""
        for table in self.tables.values():
            table.undo()

    def leave(self) -> None:
        """Put back what the process had. What another thread has assigned meanwhile stays."""
        self._depth -= 1
        while self._own and not self._depth:
            table, key, own = self._own.pop()
            if table.get(table.store, key) is table.before.get(key, MISSING):
                table.put(table.store, key, own)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        try:
            self.enter()
            yield
        finally:
            self.leave()
