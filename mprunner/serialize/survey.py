"""`Survey`: makes a `Table` for each thing in a policy that can be assigned to, and notes what it cannot see."""

from __future__ import annotations

import collections
import copyreg
import enum
import functools
import itertools
import logging
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mprunner.serialize import generators, pickling, tables, walk
from mprunner.serialize.adapter import object_adapters
from mprunner.serialize.tables import CONTAINERS, MISSING, VALUES, Parts, Slots, Table
from mprunner.serialize.walk import Way

_MOST_ITEMS = 4096  # a longer container of anything but plain values is data, and is not looked into
_PARTS: dict[type, tuple[str, ...]] = {
    slice: ("start", "stop", "step"),
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
}
_TRANSPARENT = {object, tuple, frozenset, types.SimpleNamespace, functools.partial, *CONTAINERS}
_TRANSPARENT |= {collections.OrderedDict, collections.defaultdict}
_LAYOUT = operator.attrgetter("shape", "strides", "dtype")
_DUMPING = frozenset({"__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__getnewargs_ex__"})
_LOADING = frozenset({"__reduce__", "__reduce_ex__", "__setstate__", "__getnewargs__", "__getnewargs_ex__"})
_FAITHFUL = ("gymnasium.spaces.", "collections")
"""The modules whose pickling methods copy attributes, and neither read nor derive anything else."""

POLICY = "policy"  # the first key of each route that does not begin in one of the user's modules


class Origin(NamedTuple):
    """The first place in which an object was found."""

    obj: Any
    holder: Any
    way: Way
    key: Any
    is_private: bool  # whether it is a library's own business


class Survey:
    """Makes the tables of all that a policy reaches, the nearest first."""

    def __init__(self, arrays: dict[int, Any], loaded: bool, left_out: Iterable[Any]) -> None:
        self.is_complete, self.is_plain, self.derives = True, True, False
        self.top = object()
        self.origins: dict[int, Origin] = {}
        self.tables: dict[tuple[int, str], Table] = {}  # by the `id` of their owners, and their ways
        self.unprobed: list[Table] = []
        self.empty: list[Any] = []  # containers, which have no table until they hold something
        self.opaque: list[Any] = []
        self._arrays, self._loaded = arrays, loaded
        self._left_out = {id(obj): obj for obj in left_out}
        self._adapters = adapters = object_adapters()
        self._values = VALUES | {weakref.ref} | {kind for adapter in adapters for kind in adapter.constants}
        self._faithful = _FAITHFUL + tuple(prefix for adapter in adapters for prefix in adapter.faithful_modules)
        self._private = tuple(prefix for adapter in adapters for prefix in adapter.private_modules)
        self._scratch = tuple(kind for adapter in adapters for kind in adapter.scratch_types())
        self._slots: dict[type, tuple[str, ...] | None] = {}  # None for a class that cannot be looked into
        self._waiting: collections.deque[Origin] = collections.deque()
        self._last: list[Origin] = []  # what gets its route only if there is no better one

    def start(self, root: Any, settings: Mapping[str, Table]) -> None:
        self._add(Parts(self.top, {POLICY: root}), False)
        self._finish()
        for name, table in settings.items():
            self.tables[id(self.top), Way.ATTRIBUTE].before[name] = table.store
            self.origins[id(table.store)] = Origin(table.store, self.top, Way.ATTRIBUTE, name, False)
            self._add(table, False)
        self._finish()
        while self._last:
            self._waiting += self._last
            self._last = []
            self._finish()
        if not self._arrays.keys() <= self.origins.keys():
            self.is_complete = False  # a `__reduce__` made an array, which would go stale
        for adapter in self._adapters:
            if not adapter.layout_probes and any(map(adapter.is_array, self._arrays.values())):
                self.is_complete = False  # as with JAX, whose arrays cannot be overwritten

    def _finish(self) -> None:
        while self._waiting:
            origin = self._waiting.popleft()
            obj = origin.obj
            if id(obj) in self.origins:
                continue
            if _is_constant(obj):
                if not self._loaded and tables.Cached.suits(obj):
                    self.origins[id(obj)] = origin
                    self._add(table := tables.Cached(obj), origin.is_private)
                    self.unprobed.append(table)
                continue
            if not origin.is_private and issubclass(type(obj), self._scratch):
                origin = origin._replace(is_private=True)
            self.origins[id(obj)] = origin
            if type(obj) in (dict, list, set, collections.OrderedDict) and not obj:
                self.empty.append(obj)
            elif id(obj) not in self._left_out and not isinstance(obj, pickling.ParentOnly):
                self._enter(obj, origin.is_private)

    def _add(self, table: Table, is_private: bool, held: dict[Any, Any] | None = None) -> None:
        """Take in a table, and queue what it holds, or only the part `held` of that."""
        store, way = table.store, table.way
        self.tables[id(store), way] = table
        is_unordered = isinstance(store, set | frozenset) and way is not Way.FIELD
        for key, value in (table.before if held is None else held).items():
            if type(value) not in self._values and value is not MISSING:
                is_derived = way is Way.FIELD and any(one.is_derived(store, key) for one in self._adapters)
                origin = Origin(value, store, Way.MEMBER if is_unordered else way, key, is_private or is_derived)
                (self._last if origin.is_private or is_unordered else self._waiting).append(origin)

    def _enter(self, obj: Any, is_private: bool) -> None:
        kind = type(obj)
        if id(obj) in self._arrays or generators.kind_of(obj) is not None:
            self._enter_leaf(obj, is_private)
        elif issubclass(kind, type):
            self._add(tables.Statics(obj), is_private or issubclass(obj, enum.Enum))
            self._add(Slots(obj, ("__bases__", "__name__")), is_private)
        elif kind is types.FunctionType:
            self._enter_function(obj, is_private)
        elif kind is types.CellType:
            self._add(Slots(obj, (walk.IN_CELL,)), is_private)
        elif kind in _PARTS:
            self._add(Parts(obj, {name: getattr(obj, name) for name in _PARTS[kind]}), is_private)
        elif kind is np.ndarray and not obj.size:
            self._arrays[id(obj)] = obj
        elif (slots := self._slots_of(kind)) is not None and not self._is_long(obj):
            self._enter_instance(obj, slots, is_private)
        else:
            self.is_complete = False
            if not (is_private or str(kind.__module__).startswith(self._private)):
                self.opaque.append(obj)

    def _enter_leaf(self, obj: Any, is_private: bool) -> None:
        """Take in the attributes of an array or a generator."""
        kind = generators.kind_of(obj)
        if kind is not None and generators.subclass_of(obj, kind) is not None:
            self.is_complete = False
        if type(obj).__dictoffset__:
            self._add(tables.Fields(obj), is_private)

    def _enter_function(self, function: Any, is_private: bool) -> None:
        code, namespace = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._add(Parts(function, cells), is_private)
        self._add(Slots(function, ("__code__", "__name__", *walk.DEFAULTS)), is_private)
        self._add(tables.Fields(function), is_private)
        # All functions of a module share one table, whose routes lead through the first of them.
        if id(namespace) not in self.origins:
            self.origins[id(namespace)] = Origin(namespace, function, Way.ATTRIBUTE, "__globals__", is_private)
        self.tables[id(function), Way.ATTRIBUTE].before["__globals__"] = namespace
        table: Any = self.tables.get((id(namespace), Way.GLOBAL)) or tables.Globals(namespace)
        self._add(table, is_private, table.add_names(walk.names_in(code).globals))

    def _enter_instance(self, obj: Any, slots: tuple[str, ...], is_private: bool) -> None:
        if isinstance(obj, CONTAINERS):
            self._add(tables.items_of(obj), is_private)
        elif isinstance(obj, tuple | frozenset):
            self._add(Parts(obj, dict(enumerate(obj))), is_private)
        elif isinstance(obj, functools.partial):
            self._add(Parts(obj, {"func": obj.func, "args": obj.args, "keywords": obj.keywords}), is_private)
        has_slots = hasattr(type(obj), "__slots__") and bool(walk.slots_of(type(obj)))
        if has_slots or type(obj).__dictoffset__:
            self._add(table := tables.Fields(obj, has_slots), is_private)
            self.unprobed += [table] * has_slots  # the collector would not show a value that moves to the next slot
        if slots:
            self._add(Slots(obj, slots), is_private)

    def _is_long(self, obj: Any) -> bool:
        if not isinstance(obj, (*CONTAINERS, tuple)) or len(obj) <= _MOST_ITEMS:
            return False
        return not VALUES.issuperset(map(type, obj.values() if isinstance(obj, dict) else obj))

    def _slots_of(self, cls: type) -> tuple[str, ...] | None:
        """Return the attributes that lie in a class's instances themselves, or None if those cannot be looked into."""
        if cls not in self._slots:
            is_enum = issubclass(cls, enum.Enum)
            is_private = str(cls.__module__).startswith(self._private)
            is_private = is_private and not any(adapter.is_network(cls) for adapter in self._adapters)
            natives = {base for base in cls.__mro__ if pickling.is_native(base)}
            is_opaque = any(adapter.is_opaque(cls) for adapter in self._adapters)
            if is_private or is_opaque or not (is_enum or natives <= _TRANSPARENT):
                self._slots[cls] = None
                return None
            if not is_enum:
                self._check_pickling(cls)
            own = () if cls in (tuple, frozenset, *CONTAINERS) else ("__class__",)
            self._slots[cls] = own + ("default_factory",) * issubclass(cls, collections.defaultdict)
        return self._slots[cls]

    def _check_pickling(self, cls: type) -> None:
        """Note a class with its own way of being pickled, which may read what is not seen here, such as the clock."""
        own = {"__reduce__"} if cls in copyreg.dispatch_table and not pickling.is_native(cls) else set()
        for base in cls.__mro__:
            if not (pickling.is_native(base) or base.__module__.startswith(self._faithful) or "_fields" in vars(base)):
                own |= vars(base).keys()
        self.is_complete &= self._loaded or not own & _DUMPING
        self.is_plain &= not own & (_DUMPING | _LOADING)
        self.derives |= bool(own & _LOADING)

    def layout_probes(self) -> list[tuple[Callable[[Any], Any], Any]]:
        """Pair each array with each function that tells how it lies in memory."""
        arrays = self._arrays.values()
        probes: list[tuple[Any, Any]] = [(_LAYOUT, array) for array in arrays if isinstance(array, np.ndarray)]
        for adapter in self._adapters:
            probes += itertools.product(adapter.layout_probes, filter(adapter.is_array, arrays))
        return probes


def _is_constant(obj: Any) -> bool:
    """Tell whether `obj` is pickled alike whatever happens to it, as an importable module is."""
    kind = type(obj)
    if issubclass(kind, type | types.FunctionType | functools._lru_cache_wrapper):
        return pickling.by_reference(obj)
    if issubclass(kind, types.ModuleType):
        return pickling.importable(obj.__name__) and sys.modules.get(obj.__name__) is obj
    if issubclass(kind, enum.Enum):
        return pickling.by_reference(kind)
    if issubclass(kind, np.dtype):
        return obj.names is None  # which can be assigned
    return issubclass(kind, logging.Logger) or kind.__module__ == "typing"
