"""Tables: what one object holds in one way, such as its attributes or its items, as a dict to compare and to write.

A *place* is one key of a table. Like `walk`, nothing here runs any of the user's own code.
"""

from __future__ import annotations

import collections
import contextlib
import datetime
import decimal
import enum
import fractions
import functools
import gc
import inspect
import itertools
import operator
import pathlib
import re
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from mprunner import libraries
from mprunner.serialize import walk
from mprunner.serialize.adapter import adapter_of_array
from mprunner.serialize.walk import Way

VALUES = frozenset(
    {bool, int, float, complex, str, bytes, type(None), range, type(...), types.CodeType, np.ufunc}
    | {pathlib.PosixPath, pathlib.PurePosixPath, types.GetSetDescriptorType, types.MemberDescriptorType}
    | {types.MethodDescriptorType, types.WrapperDescriptorType, type(NotImplemented), re.Pattern, types.GenericAlias}
    | {datetime.date, datetime.datetime, datetime.timedelta, decimal.Decimal, fractions.Fraction, types.UnionType}
    | {kind for kind in np.sctypeDict.values() if kind not in (np.void, np.object_)}
)
"""The types whose instances never change."""

CONTAINERS = (dict, list, set, collections.deque)
_TAKES_ANY = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_NAME_OF_CLASS = vars(type)["__name__"].__get__  # whatever its metaclass says
_PLAIN_KEYS = frozenset({str, int, bool, float, bytes, type(None)})


class _Absent(enum.Enum):
    MISSING = enum.auto()


MISSING = _Absent.MISSING
"""The value of a place that is empty. To put it there is to delete what is there."""


@dataclass(slots=True)
class Probes:
    """What shows a change in many tables at once, far more quickly than reading each."""

    referrers: list[Any] = field(default_factory=list)  # objects that refer to the values
    containers: list[Any] = field(default_factory=list)  # those whose lengths matter
    dicts: list[Any] = field(default_factory=list)  # those whose keys matter
    classes: list[type] = field(default_factory=list)  # those whose names matter
    namespaces: list[dict[str, Any]] = field(default_factory=list)  # each with one of `names`
    names: list[str] = field(default_factory=list)

    def add_dict(self, namespace: dict[Any, Any]) -> None:
        self.referrers.append(namespace)
        self.containers.append(namespace)
        self.dicts.append(namespace)

    def add_names(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        for name in names:
            self.namespaces.append(namespace)
            self.names.append(name)

    def read(self) -> tuple[list[Any], list[Any]]:
        """Return the objects that the tables hold, and what the garbage collector does not show of the tables.

        That is where one container's items end, the keys that are strings, and the names of classes.
        """
        held = gc.get_referents(*self.referrers)
        held += map(dict.get, self.namespaces, self.names)
        keys = itertools.chain.from_iterable(self.dicts)
        return held, [*map(len, self.containers), *keys, *map(_NAME_OF_CLASS, self.classes)]


class Table:
    """The places of `store`. `before` is what they are expected to hold: at first, what they do hold."""

    way: ClassVar[Way]
    is_fixed: ClassVar[bool] = False  # whether it can never change

    def __init__(self, store: Any) -> None:
        self.store = store
        self.before = self.read()

    def read(self) -> dict[Any, Any]:
        """Return what the places hold now, in a new dict."""
        raise NotImplementedError

    @staticmethod
    def get(store: Any, key: Any) -> Any:
        """Return what one place of such a table holds, or `MISSING`."""
        raise NotImplementedError

    @staticmethod
    def put(store: Any, key: Any, value: Any) -> None:
        """Write one place of such a table."""
        raise NotImplementedError

    def add_probes(self, probes: Probes) -> None:
        probes.referrers.append(self.store)

    def is_unchanged(self) -> bool:
        """Tell whether it holds the very objects of `before`, in that order."""
        now, before = self.read(), self.before
        return list(now) == list(before) and all(map(operator.is_, now.values(), before.values()))

    def changed_keys(self) -> list[Any]:
        now, before = self.read(), self.before
        return [key for key in before | now if now.get(key, MISSING) is not before.get(key, MISSING)]

    def undo(self) -> None:
        """Make it hold `before` again."""
        for key in self.changed_keys():
            self.put(self.store, key, self.before.get(key, MISSING))


def _assign(store: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        store.pop(key, None)
    else:
        store[key] = value


class Fields(Table):
    """An instance's attributes, in its dict or in slots. A copy of a script's class has a dict for its slots."""

    way = Way.FIELD

    def __init__(self, store: Any, has_slots: bool = False) -> None:
        self._has_slots = has_slots
        super().__init__(store)

    def read(self) -> dict[Any, Any]:
        return walk.attributes_of(self.store) if self._has_slots else dict(walk.fields_of(self.store))

    @staticmethod
    def get(store: Any, key: Any) -> Any:
        return Slots.get(store, key) if _is_slot(store, key) else walk.fields_of(store).get(key, MISSING)

    @staticmethod
    def put(store: Any, key: Any, value: Any) -> None:
        if _is_slot(store, key):
            Slots.put(store, key, value)
        else:
            _assign(walk.fields_of(store), key, value)

    def add_probes(self, probes: Probes) -> None:
        probes.add_dict(walk.fields_of(self.store))

    def undo(self) -> None:
        if self._has_slots:
            super().undo()
            return
        fields = walk.fields_of(self.store)
        fields.clear()
        fields.update(self.before)


def _is_slot(store: Any, key: Any) -> bool:
    return hasattr(type(store), "__slots__") and key in walk.slots_of(type(store))


def has_fields(cls: type) -> bool:
    return bool(cls.__dictoffset__ or walk.slots_of(cls))


class Cached(Table):
    """The result of a function without parameters under `functools.cache`, once it has one. Nobody can write it."""

    way = Way.FIELD  # as it is in a copy

    def read(self) -> dict[Any, Any]:
        return {"result": self.store()} if self.store.cache_info().currsize else {}

    @staticmethod
    def suits(obj: Any) -> bool:
        """Tell whether `obj` is such a function, as users write one to get at their settings."""
        code = getattr(obj.__wrapped__, "__code__", None) if type(obj) is functools._lru_cache_wrapper else None
        has_parameters = code is None or code.co_argcount or code.co_kwonlyargcount or code.co_flags & _TAKES_ANY
        return not has_parameters and not libraries.is_installed(code.co_filename)  # type: ignore[union-attr]


class Slots(Table):
    """Attributes that lie in an object itself: its class, a function's defaults or a cell's contents."""

    way = Way.SLOT

    def __init__(self, store: Any, names: tuple[str, ...]) -> None:
        self._names = names
        super().__init__(store)

    def read(self) -> dict[Any, Any]:
        return {name: value for name in self._names if (value := self.get(self.store, name)) is not MISSING}

    @staticmethod
    def get(store: Any, key: Any) -> Any:
        if key == "__class__":
            return type(store)
        try:
            return (type if issubclass(type(store), type) else object).__getattribute__(store, key)
        except (AttributeError, ValueError):  # the latter for an empty cell
            return MISSING

    @staticmethod
    def put(store: Any, key: Any, value: Any) -> None:
        base: Any = type if issubclass(type(store), type) else object
        if value is not MISSING:
            base.__setattr__(store, key, value)
            return
        with contextlib.suppress(AttributeError):
            base.__delattr__(store, key)

    def add_probes(self, probes: Probes) -> None:
        probes.referrers.append(self.store)
        if issubclass(type(self.store), type):
            probes.classes.append(self.store)


class Statics(Table):
    """The dict of a class that travels by value."""

    way = Way.STATIC
    put = staticmethod(Slots.put)

    def read(self) -> dict[Any, Any]:
        return {name: value for name, value in vars(self.store).items() if not walk.is_bookkeeping(name)}

    @staticmethod
    def get(store: Any, key: Any) -> Any:
        return vars(store).get(key, MISSING)

    def add_probes(self, probes: Probes) -> None:
        probes.add_dict(walk.mapping_behind(vars(self.store)))


class Globals(Table):
    """Those of a module's globals that are named by functions which travel by value. `store` is the dict."""

    way = Way.GLOBAL
    put = staticmethod(_assign)

    def __init__(self, store: Any) -> None:
        self.names: list[str] = []
        super().__init__(store)

    def add_names(self, names: Iterable[str]) -> dict[str, Any]:
        """Take in more globals, and return those that are new."""
        new = [name for name in names if name not in self.names]
        self.names += new
        found = {name: self.store[name] for name in new if name in self.store}
        self.before |= found
        return found

    def read(self) -> dict[Any, Any]:
        return {name: self.store[name] for name in self.names if name in self.store}

    @staticmethod
    def get(store: Any, key: Any) -> Any:
        return store.get(key, MISSING)

    def add_probes(self, probes: Probes) -> None:
        probes.add_names(self.store, self.names)


class Settings(Table):
    """The data in a module, class or function that travels by its name.

    A module has the places `names`. A class or function has those and all in its dict, but for `left` and Python's own.
    """

    way = Way.SETTING
    put = staticmethod(Slots.put)

    def __init__(self, store: Any, names: Iterable[str], left: Iterable[str]) -> None:
        self.left = frozenset(left)
        self.names = [name for name in names if name not in self.left]
        self._is_module = issubclass(type(store), types.ModuleType)
        super().__init__(store)

    def read(self) -> dict[Any, Any]:
        own = vars(self.store)
        if self._is_module:
            return {name: own[name] for name in self.names if name in own}
        found = {name: own[name] for name in own if name not in self.left and name[:2] != "__"} if own else {}
        for name in self.names:
            found[name] = getattr(self.store, name)
        return found

    @staticmethod
    def get(store: Any, key: Any) -> Any:
        return getattr(store, key) if key in walk.DEFAULTS else vars(store).get(key, MISSING)

    def is_unchanged(self) -> bool:
        return not self.changed_keys()  # in any order, since a copy's values lie in the worker's own dict

    def add_probes(self, probes: Probes) -> None:
        own = vars(self.store)
        if self._is_module:
            probes.add_names(own, self.names)
            return
        probes.add_dict(own if type(own) is dict else walk.mapping_behind(own))
        probes.referrers += [self.store] * bool(self.names)


class Items(Table):
    """The items of a dict whose keys are plain, or of a list or deque."""

    way = Way.ITEM

    def read(self) -> dict[Any, Any]:
        contents = Contents.get(self.store)
        return contents if type(contents) is dict else dict(enumerate(contents))

    @staticmethod
    def get(store: Any, key: Any) -> Any:
        return dict.get(store, key, MISSING) if isinstance(store, dict) else _base_of(store).__getitem__(store, key)

    @staticmethod
    def put(store: Any, key: Any, value: Any) -> None:
        if value is not MISSING:
            _base_of(store).__setitem__(store, key, value)
        elif dict.__contains__(store, key):
            _base_of(store).__delitem__(store, key)

    def add_probes(self, probes: Probes) -> None:
        if isinstance(self.store, dict):
            probes.add_dict(self.store)
        else:
            probes.referrers.append(self.store)
            probes.containers.append(self.store)

    def undo(self) -> None:
        Contents.put(self.store, None, self.before if isinstance(self.store, dict) else self.before.values())


class Entries(Items):
    """The keys and values of any other dict, or the members of a set, by their positions."""

    way = Way.ENTRY

    def read(self) -> dict[Any, Any]:
        contents = Contents.get(self.store)
        return dict(enumerate(itertools.chain(*contents.items()) if type(contents) is dict else contents))

    def undo(self) -> None:
        flat = list(self.before.values())
        is_dict = isinstance(self.store, dict)
        Contents.put(self.store, None, dict(zip(flat[::2], flat[1::2], strict=True)) if is_dict else flat)


class Parts(Table):
    """What an object that cannot change was made of, such as a tuple's items."""

    way = Way.ATTRIBUTE
    is_fixed = True

    def __init__(self, store: Any, parts: dict[Any, Any]) -> None:
        self.store, self.before = store, parts


class Contents(Table):
    """All that a container or an array holds, as one place with the key None. It is written in place."""

    way = Way.WHOLE

    @staticmethod
    def get(store: Any, key: Any = None) -> Any:
        if isinstance(store, dict):
            return dict(_base_of(store).items(store))
        if isinstance(store, CONTAINERS):
            return list(_base_of(store).__iter__(store))
        adapter = adapter_of_array(store)
        return store.copy() if adapter is None else adapter.copy_of(store)

    @staticmethod
    def put(store: Any, key: Any, value: Any) -> None:
        if isinstance(store, CONTAINERS):
            base = _base_of(store)
            fill: Any = getattr(base, "extend", None) or base.update
            base.clear(store)
            if isinstance(store, dict):
                for name, item in value.items():
                    base.__setitem__(store, name, item)
            else:
                fill(store, value)
        elif (adapter := adapter_of_array(store)) is not None:
            adapter.overwrite(store, value)
        elif store.flags.writeable:  # any other has changed through a view, which is a place of its own
            np.copyto(store, value)


def _base_of(container: Any) -> Any:
    """Return the class of Python's own whose methods work on `container`."""
    kind = type(container)
    if kind in CONTAINERS:
        return kind
    return next(base for base in (collections.OrderedDict, *CONTAINERS) if issubclass(kind, base))


def has_plain_keys(mapping: Iterable[Any]) -> bool:
    """Tell whether every key means the same in another process."""
    return _PLAIN_KEYS.issuperset(map(type, mapping)) or all(
        type(key) in _PLAIN_KEYS or isinstance(key, np.number) or (type(key) is tuple and has_plain_keys(key))
        for key in mapping
    )


def items_of(container: Any) -> Items:
    """Return the table of a container's items."""
    is_indexed = has_plain_keys(container) if isinstance(container, dict) else not isinstance(container, set)
    return Items(container) if is_indexed else Entries(container)


KINDS: dict[str, type[Table]] = {
    kind.way: kind for kind in (Fields, Slots, Statics, Globals, Settings, Items, Contents)
}
"""The tables whose places can be written, by their ways."""
