"""Tells in microseconds that nothing in a policy has changed, apart from its arrays' contents, or else where it has.

Pickling a small network's structure takes far longer than a short call, and nearly always gives the same bytes.
A `ChangeDetector` has a `Table` for each thing in the policy that can be assigned to, and asks the garbage collector
what all of those refer to. If they are the very same objects as before, nothing was assigned. Only otherwise does it
read the tables one by one.
"""

from __future__ import annotations

import collections
import copyreg
import datetime
import decimal
import enum
import fractions
import functools
import gc
import itertools
import logging
import operator
import pathlib
import re
import sys
import types
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mprunner.serialize import generators, pickling, tables, walk
from mprunner.serialize.adapter import object_adapters
from mprunner.serialize.tables import CONTAINERS, MISSING, Parts, Probes, Slots, Table
from mprunner.serialize.walk import Route, Way

_MOST_ITEMS = 4096  # a longer container of anything but plain values is data, and is not looked into
VALUES = frozenset(
    {bool, int, float, complex, str, bytes, type(None), range, type(...), types.CodeType, np.ufunc}
    | {pathlib.PosixPath, pathlib.PurePosixPath, types.GetSetDescriptorType, types.MemberDescriptorType}
    | {types.MethodDescriptorType, types.WrapperDescriptorType, type(NotImplemented), re.Pattern, types.GenericAlias}
    | {datetime.date, datetime.datetime, datetime.timedelta, decimal.Decimal, fractions.Fraction, types.UnionType}
    | {kind for kind in np.sctypeDict.values() if kind not in (np.void, np.object_)}
)
"""The types whose instances never change."""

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


class _Origin(NamedTuple):
    """The first place in which an object was found."""

    obj: Any
    holder: Any
    way: Way
    key: Any
    is_private: bool  # whether it is a library's own business


class ChangeDetector:
    """Knows the objects in a policy, the route to each, and what each held when this was made.

    Args:
        root: the policy.
        arrays: its arrays and tensors, whose bytes the caller takes care of.
        loaded: says that `root` has come out of a pickle, or that only its attributes matter.
        left_out: objects that are not looked into.
        settings: the tables of what the policy's code names in the user's modules, by their names.

    Attributes:
        is_complete: whether it sees all that a pickle would. That holds only for types that are known here, and for
            classes that leave their pickling to Python.
        derives: whether loading runs code that may compute something from the attributes.
        is_plain: whether no class in it has its own way of being pickled, which may read or derive from a number.
        opaque: the objects that it cannot look into, and that may change.
    """

    def __init__(
        self,
        root: Any,
        arrays: Iterable[Any],
        loaded: bool = False,
        left_out: Iterable[Any] = (),
        settings: Mapping[str, Table] | None = None,
    ) -> None:
        walker = _Walker({id(array): array for array in arrays}, loaded, left_out)
        walker.start(root, settings or {})
        self.is_complete, self.derives, self.opaque = walker.is_complete, walker.derives, walker.opaque
        self.is_plain = walker.is_plain
        self.origins, self.tables, self._top = walker.origins, walker.tables, walker.top
        self._empty = walker.empty
        self._moving: list[Table] = walker.unprobed  # which are read each time, as is any that has changed once
        self._steady = [table for table in self.tables.values() if not (table.is_fixed or table in self._moving)]
        self._probes: Probes | None = None
        self._layout_probes = walker.layout_probes()
        self._layouts = self._read_layouts()
        self._routes: dict[int, Route] = {id(self._top): ()}

    def unchanged(self) -> bool:
        """Tell whether all is known to hold the same objects as before, and the arrays to lie in memory as they did."""
        return self.is_complete and not self.changed_tables() and self._read_layouts() == self._layouts

    def changed_tables(self) -> list[Table]:
        """Return the tables that do not hold their `before`."""
        if self._probes is None or any(self._empty) or not self._probes_agree(self._probes):
            self._sort_tables()
        return [table for table in self._moving if not table.is_unchanged()] if self._moving else []

    def _probes_agree(self, probes: Probes) -> bool:
        now = _referents(probes)
        is_same = len(now) == len(self._referents) and all(map(operator.is_, now, self._referents))
        return is_same and _keys(probes) == self._keys

    def _sort_tables(self) -> None:
        """Move the tables that have changed among those that are read each time, and make probes for the rest."""
        self._probes, probes, steady = None, Probes(), list[Table]()
        moving = [self.table_of(container, Way.ITEM) for container in self._empty if container]
        for table in self._steady:
            (steady if table.is_unchanged() else moving).append(table)
        for table in steady:
            table.add_probes(probes)
        self._steady, self._moving = steady, list(dict.fromkeys(self._moving + moving))
        self._empty = [container for container in self._empty if not container]
        self._referents, self._keys = _referents(probes), _keys(probes)
        self._probes = probes

    def expect(self, table: Table, key: Any, value: Any) -> None:
        """Have a place count as unchanged while it holds `value`."""
        table.before[key] = value
        if table not in self._moving:
            self._probes = None
            self._moving.append(table)

    def _read_layouts(self) -> list[list[Any]]:
        return [list(map(probe, arrays)) for probe, arrays in self._layout_probes]

    def moved_arrays(self) -> list[Any]:
        """Return the arrays that have got another shape, dtype or memory."""
        if (layouts := self._read_layouts()) == self._layouts:
            return []
        moved: dict[int, Any] = {}
        for (_, arrays), befores, nows in zip(self._layout_probes, self._layouts, layouts, strict=True):
            moved |= {id(array): array for array, one, other in zip(arrays, befores, nows, strict=True) if one != other}
        return list(moved.values())

    def route_of(self, obj: Any) -> Route:
        """Return the way to one of the objects in `origins`. It leads to the same object in any copy of the policy."""
        if id(obj) not in self._routes:
            origin = self.origins[id(obj)]
            self._routes[id(obj)] = (*self.route_of(origin.holder), (origin.way.value, origin.key))
        return self._routes[id(obj)]

    def find(self, route: Route) -> Any:
        """Return what lay at the end of `route` when this was made. Raises `LookupError` if there is no such place."""
        obj = self._top
        for way, key in route:
            obj = self.tables[id(obj), way].before[key]
        return obj

    def table_of(self, owner: Any, way: str) -> Table:
        """Return one of an object's tables. Raises `LookupError` if it has no such table."""
        if (id(owner), way) not in self.tables and way == Way.ITEM and any(owner is one for one in self._empty):
            self.tables[id(owner), way] = table = tables.items_of(owner)
            table.before = {}
        return self.tables[id(owner), way]

    def is_private(self, table: Table, key: Any) -> bool:
        """Tell whether a place is a library's own business, such as a cache or something set before it is read."""
        if self.origins[id(table.store)].is_private or key == "gauss_next":  # a part of a generator's state
            return True
        return table.way is Way.FIELD and any(one.is_derived(table.store, key) for one in object_adapters())

    def places_holding(self, objects: Sequence[Any]) -> tuple[list[tuple[Table, Any]], set[int]]:
        """Return the places that hold any of `objects`, also inside a tuple or the like, and the ids of all those."""
        held, count, places = set(map(id, objects)), 0, list[tuple[Table, Any]]()
        while count < len(held):
            count = len(held)
            places = [
                (table, key) for table in self.tables.values() for key, one in table.before.items() if id(one) in held
            ]
            held |= {id(table.store) for table, _ in places if table.is_fixed}
        return [(table, key) for table, key in places if not table.is_fixed or table.store is self._top], held


def _referents(probes: Probes) -> list[Any]:
    referents = gc.get_referents(*probes.referrers)
    referents += map(dict.get, probes.namespaces, probes.names)
    return referents


def _keys(probes: Probes) -> list[Any]:
    """Return what the collector does not show: keys that are strings, and where one container's items end."""
    return [*map(len, probes.containers), *itertools.chain.from_iterable(probes.dicts)]


class _Walker:
    """Makes the tables of all that a policy reaches, the nearest first."""

    def __init__(self, arrays: dict[int, Any], loaded: bool, left_out: Iterable[Any]) -> None:
        self.is_complete, self.is_plain, self.derives = True, True, False
        self.top = object()
        self.origins: dict[int, _Origin] = {}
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
        self._waiting: collections.deque[_Origin] = collections.deque()
        self._last: list[_Origin] = []  # what gets its route only if there is no better one

    def start(self, root: Any, settings: Mapping[str, Table]) -> None:
        self._add(Parts(self.top, {POLICY: root}), False)
        self._finish()
        for name, table in settings.items():
            self.tables[id(self.top), Way.ATTRIBUTE].before[name] = table.store
            self.origins[id(table.store)] = _Origin(table.store, self.top, Way.ATTRIBUTE, name, False)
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
            if id(obj) in self.origins or _is_constant(obj):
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
                origin = _Origin(value, store, Way.MEMBER if is_unordered else way, key, is_private or is_derived)
                (self._last if origin.is_private or is_unordered else self._waiting).append(origin)

    def _enter(self, obj: Any, is_private: bool) -> None:
        kind = type(obj)
        if id(obj) in self._arrays or generators.kind_of(obj) is not None:
            self._enter_leaf(obj, is_private)
        elif issubclass(kind, type):
            self._add(tables.Statics(obj), is_private or issubclass(obj, enum.Enum))
            self._add(table := Slots(obj, ("__bases__", "__name__")), is_private)
            self.unprobed.append(table)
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
            self.origins[id(namespace)] = _Origin(namespace, function, Way.ATTRIBUTE, "__globals__", is_private)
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
        if type(obj).__dictoffset__:
            self._add(tables.Fields(obj), is_private)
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
            own = () if cls in (tuple, frozenset, *CONTAINERS) else ("__class__", *walk.slots_of(cls))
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

    def layout_probes(self) -> list[tuple[Any, list[Any]]]:
        """Pair each function that tells how a library's arrays lie in memory with those arrays."""
        ndarrays = [array for array in self._arrays.values() if isinstance(array, np.ndarray)]
        probes: list[tuple[Any, list[Any]]] = [(_LAYOUT, ndarrays)] if ndarrays else []
        for adapter in self._adapters:
            if own := list(filter(adapter.is_array, self._arrays.values())):
                probes += [(probe, own) for probe in adapter.layout_probes]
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
