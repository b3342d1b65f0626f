"""Tells in microseconds that nothing in a policy has changed, apart from its arrays' contents.

Pickling a small network's structure takes far longer than a short call, and nearly always gives
the same bytes. A `ChangeDetector` lists the mutable objects that the policy reaches, and asks the garbage
collector what each refers to. If they are the very same objects as before, nothing was assigned.
That holds only for types that are known here, and for classes that leave their pickling to Python.
Anything else makes the policy unwatchable, and it is pickled each time.
"""

from __future__ import annotations

import collections
import copyreg
import enum
import functools
import gc
import operator
import pathlib
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mprunner.serialize import generators, pickling, walk
from mprunner.serialize.adapter import object_adapters

_MOST_OBJECTS = 20_000
_VALUES = frozenset(
    {bool, int, float, complex, str, bytes, type(None), range, type(...), types.CodeType, np.ufunc}
    | {pathlib.PosixPath, pathlib.PurePosixPath, types.GetSetDescriptorType, types.MemberDescriptorType}
    | {types.MethodDescriptorType, types.WrapperDescriptorType, type(NotImplemented)}
    | {kind for kind in np.sctypeDict.values() if kind not in (np.void, np.object_)}
)
_FROZEN = (tuple, frozenset, slice, types.MethodType, types.BuiltinFunctionType, property, staticmethod, classmethod)
_CONTAINERS = (dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque)
_TRANSPARENT = {object, tuple, types.CellType, types.SimpleNamespace, functools.partial, *_CONTAINERS}
_BASES_AND_NAME = operator.attrgetter("__bases__", "__name__")
_LAYOUT = operator.attrgetter("shape", "strides", "dtype")
_SEPARATOR = (object(),)  # or an item could move from one list to the next unseen
_DUMPING = frozenset({"__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__getnewargs_ex__"})
_LOADING = frozenset({"__reduce__", "__reduce_ex__", "__setstate__", "__getnewargs__", "__getnewargs_ex__"})
_FAITHFUL = ("gymnasium.spaces.",)
"""The modules whose pickling methods copy attributes, and neither read nor derive anything else."""


class Unwatchable(Exception):
    """The policy has state that a `ChangeDetector` would not see change."""


class ChangeDetector:
    """Tells whether anything in an object has been assigned since this was made. Raises `Unwatchable` if it cannot.

    Args:
        root: the object.
        arrays: its arrays and tensors, whose bytes the caller takes care of.
        loaded: says that `root` has come out of a pickle, or that only its attributes matter.
        left_out: objects that are not looked into.
    """

    def __init__(self, root: Any, arrays: Iterable[Any], loaded: bool = False, left_out: Iterable[Any] = ()) -> None:
        self.derives = False  # whether loading has run code that may have computed something from the arrays
        self._loaded = loaded
        self._arrays = {id(array): array for array in arrays}
        adapters = object_adapters()
        self._constants = _VALUES | {weakref.ref} | {kind for adapter in adapters for kind in adapter.constants}
        self._faithful = _FAITHFUL + tuple(prefix for adapter in adapters for prefix in adapter.faithful_modules)
        self._probes = _layout_probes([array for array in self._arrays.values() if not isinstance(array, np.ndarray)])
        self._ndarrays = [array for array in self._arrays.values() if isinstance(array, np.ndarray)]
        self._watched: list[Any] = []
        self._empty: list[Any] = []
        self._keyed: list[dict[Any, Any]] = []
        self._classes: list[type] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._walk(root, {id(obj): obj for obj in left_out})
        self._before, self._signatures = self._referents(), self._signature()

    def unchanged(self) -> bool:
        """Tell whether everything still refers to the same objects, and the arrays lie in memory as they did."""
        now = self._referents()
        return (
            len(now) == len(self._before)
            and all(map(operator.is_, now, self._before))
            and not any(self._empty)
            and self._signature() == self._signatures
        )

    def _referents(self) -> list[Any]:
        referents = gc.get_referents(*self._watched)
        for namespace, name in self._globals:
            referents.append(namespace.get(name))
        return referents

    def _signature(self) -> list[Any]:
        """Return what the collector does not show: keys that are strings, and how arrays lie in memory."""
        return [
            list(map(tuple, self._keyed)),
            list(map(_BASES_AND_NAME, self._classes)),
            [list(map(probe, tensors)) for probe, tensors in self._probes],
            list(map(_LAYOUT, self._ndarrays)),
        ]

    def _walk(self, root: Any, seen: dict[int, Any]) -> None:
        stack = [root]
        while stack:
            obj = stack.pop()
            if id(obj) in seen or type(obj) in self._constants or _is_constant(obj):
                continue
            seen[id(obj)] = obj
            if len(seen) > _MOST_OBJECTS:
                raise Unwatchable
            if id(obj) in self._arrays:
                stack.append(walk.fields_of(obj))  # a tensor may have some
                continue
            if type(obj) in _CONTAINERS and not obj:
                self._empty.append(obj)
                continue
            if not isinstance(obj, type | types.FunctionType) and hasattr(type(obj), "__dict__"):
                walk.fields_of(obj)
            if isinstance(obj, dict):
                self._keyed.append(obj)
            stack += self._visit(obj)
        if not self._arrays.keys() <= seen.keys():
            raise Unwatchable  # a `__reduce__` made an array, which would go stale

    def _visit(self, obj: Any) -> list[Any]:
        """Note `obj` if it can change, and return what it leads to."""
        if isinstance(obj, type | types.FunctionType):
            return [] if pickling.by_reference(obj) else self._visit_code(obj)
        if (kind := generators.kind_of(obj)) is not None and generators.subclass_of(obj, kind) is None:
            if walk.fields_of(obj).keys() - {"gauss_next"}:
                raise Unwatchable
            self._keyed.append(walk.fields_of(obj))
            return []
        if type(obj) is np.ndarray and not obj.size:
            self._ndarrays.append(obj)
            return []
        if type(obj) is functools.cached_property:
            self._watched.append(vars(obj))
            return [obj.func]
        if isinstance(obj, enum.Enum):
            self._watched.append(vars(obj))
            return [type(obj), obj.value]
        if type(obj) not in _FROZEN:
            natives = {base for base in type(obj).__mro__ if pickling.is_native(base)}
            if not natives <= _TRANSPARENT:
                raise Unwatchable
            self._check_pickling(type(obj))
            self._watched += (obj, _SEPARATOR) if isinstance(obj, _CONTAINERS) else (obj,)
        return gc.get_referents(obj)

    def _check_pickling(self, cls: type) -> None:
        """Refuse a class with its own way of being pickled, which may read what is not seen here, such as the clock."""
        own = {"__reduce__"} if cls in copyreg.dispatch_table and not pickling.is_native(cls) else set()
        for base in cls.__mro__:
            if not (pickling.is_native(base) or base.__module__.startswith(self._faithful) or "_fields" in vars(base)):
                own |= vars(base).keys()
        if own & _DUMPING and not self._loaded:
            raise Unwatchable
        self.derives |= bool(own & _LOADING)

    def _visit_code(self, code: Any) -> list[Any]:
        """Note a class or function that travels by value, and return the attributes or globals that it takes along."""
        if isinstance(code, type):
            namespace = walk.mapping_behind(vars(code))
            self._watched.append(namespace)
            self._keyed.append(namespace)
            self._classes.append(code)
            return [child for _, child in walk.children(code)]
        attributes = vars(code)
        self._watched.append(code)
        self._globals += [(code.__globals__, name) for name in walk.names_in(code.__code__).globals]
        return [attributes, code.__closure__, *(child for _, child in walk.children(code))]


def _is_constant(obj: Any) -> bool:
    """Tell whether `obj` is pickled alike whatever happens to it, as an importable module is."""
    if isinstance(obj, types.ModuleType):
        return pickling.importable(obj.__name__) and sys.modules.get(obj.__name__) is obj
    if isinstance(obj, enum.Enum):
        return pickling.by_reference(type(obj))
    if type(obj) is functools._lru_cache_wrapper:
        return pickling.by_reference(obj)
    if isinstance(obj, np.dtype):
        return obj.names is None  # which can be assigned
    return isinstance(obj, pickling.ParentOnly)


def _layout_probes(tensors: list[Any]) -> list[tuple[Callable[[Any], Any], list[Any]]]:
    """Pair each function that tells how a library's tensors lie in memory with those tensors."""
    probes, covered = [], 0
    for adapter in object_adapters():
        own = list(filter(adapter.is_array, tensors))
        if own and adapter.layout_probes:
            probes += [(probe, own) for probe in adapter.layout_probes]
            covered += len(own)
    if covered < len(tensors):
        raise Unwatchable  # such as JAX's arrays, which cannot be overwritten
    return probes


def detector_for(
    root: Any, arrays: Iterable[Any], loaded: bool = False, left_out: Iterable[Any] = ()
) -> ChangeDetector | None:
    """Return a `ChangeDetector` for `root`, or None if that cannot be watched."""
    try:
        return ChangeDetector(root, arrays, loaded, left_out)
    except Unwatchable:
        return None
