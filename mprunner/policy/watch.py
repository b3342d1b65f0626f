"""Tells in microseconds that nothing in a policy has changed, apart from its arrays' contents.

Pickling a small network's structure takes far longer than a short call, and nearly always gives
the same bytes. A `Watch` lists the mutable objects that the policy reaches, and asks the garbage
collector what each refers to. If they are the very same objects as before, nothing was assigned.
Any object whose state that cannot show makes the policy unwatchable, and it is pickled each time.
"""

from __future__ import annotations

import collections
import dis
import enum
import functools
import gc
import operator
import pathlib
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from mprunner import pickling
from mprunner.policy import generators
from mprunner.policy.skeleton import ParentOnly

_MOST_OBJECTS = 20_000
_VALUES = frozenset({bool, int, float, complex, str, bytes, type(None), range, type(...), weakref.ref, types.CodeType})
_ATOMS = (
    *(enum.Enum, pathlib.PurePath, np.number, np.bool_, np.str_, np.dtype, np.ufunc, ParentOnly),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
)
_FROZEN = (tuple, frozenset, slice, types.MethodType, types.BuiltinFunctionType, property, staticmethod, classmethod)
_CONTAINERS = (dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque)
_TRANSPARENT = {object, tuple, types.CellType, types.SimpleNamespace, functools.partial, *_CONTAINERS}
_SEPARATOR = (object(),)  # or an item could move from one list to the next unseen


class Unwatchable(Exception):
    """The policy has state that a `Watch` would not see change."""


class Watch:
    def __init__(self, root: Any, arrays: Iterable[Any]) -> None:
        """`arrays` are the arrays and tensors whose bytes the caller takes care of."""
        self._arrays = {id(array): array for array in arrays}
        self._tensors = [array for array in self._arrays.values() if not isinstance(array, np.ndarray)]
        self._ndarrays = [array for array in self._arrays.values() if isinstance(array, np.ndarray)]
        self._watched: list[Any] = []
        self._empty: list[Any] = []
        self._keyed: list[dict[Any, Any]] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._walk(root)
        self._before, self._signatures = self._referents(), self._signature()

    def unchanged(self) -> bool:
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
        """What the collector does not show: keys that are strings, and how arrays lie in memory."""
        return [
            list(map(tuple, self._keyed)),
            [(t.data_ptr(), t.shape, t.stride(), t.dtype, t.requires_grad) for t in self._tensors],
            [(array.shape, array.strides, array.dtype) for array in self._ndarrays],
        ]

    def _walk(self, root: Any) -> None:
        seen: dict[int, Any] = {}
        stack = [root]
        while stack:
            obj = stack.pop()
            if id(obj) in seen or _is_constant(obj):
                continue
            seen[id(obj)] = obj
            if len(seen) > _MOST_OBJECTS:
                raise Unwatchable
            if id(obj) in self._arrays:
                stack.append(_attributes(obj))  # a tensor may have some
                continue
            if type(obj) in _CONTAINERS and not obj:
                self._empty.append(obj)
                continue
            if not isinstance(obj, type | types.FunctionType) and hasattr(type(obj), "__dict__"):
                _attributes(obj)
            if isinstance(obj, dict):
                self._keyed.append(obj)
            stack += self._visit(obj)
        if not self._arrays.keys() <= seen.keys():
            raise Unwatchable  # a `__reduce__` made an array, which would go stale

    def _visit(self, obj: Any) -> list[Any]:
        """Note `obj` if it can change, and return what it leads to."""
        if isinstance(obj, type | types.FunctionType):
            return [] if pickling.by_reference(obj) else self._visit_code(obj)
        if generators.kind_of(obj) is not None or _is_torch_constant(obj):
            return []
        if isinstance(obj, np.ndarray) and not obj.size:
            return []
        if type(obj) not in _FROZEN:
            natives = {base for base in type(obj).__mro__ if pickling.is_native(base)}
            if not natives <= _TRANSPARENT:
                raise Unwatchable
            self._watched += (obj, _SEPARATOR) if isinstance(obj, _CONTAINERS) else (obj,)
        return gc.get_referents(obj)

    def _visit_code(self, code: Any) -> list[Any]:
        """A class or function that travels by value takes its attributes or globals along."""
        if isinstance(code, type):
            namespace = gc.get_referents(vars(code))[0]
            self._watched.append(namespace)
            return [*code.__bases__, *(value for name, value in namespace.items() if not _is_bookkeeping(name))]
        attributes = vars(code)
        self._watched.append(code)
        names = _global_names(code.__code__)
        self._globals += [(code.__globals__, name) for name in names]
        used = [code.__globals__.get(name) for name in names]
        return [attributes, code.__closure__, code.__defaults__, code.__kwdefaults__, *used]


def _is_constant(obj: Any) -> bool:
    """A module that cannot be imported travels by value, so it is none."""
    if isinstance(obj, types.ModuleType):
        return pickling.importable(obj.__name__) and sys.modules.get(obj.__name__) is obj
    return type(obj) in _VALUES or isinstance(obj, _ATOMS)


def _attributes(obj: Any) -> Any:
    """The instance's dict. Asking for it makes Python keep one, so what it refers to stays put."""
    try:
        return object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return None


def _is_bookkeeping(name: str) -> bool:
    return name in ("_abc_impl", "__annotations__", "__orig_bases__", "__parameters__") or name.startswith(
        "__dataclass"
    )


def _is_torch_constant(obj: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(obj, torch.dtype | torch.device | torch.Size)


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> frozenset[str]:
    inner = [_global_names(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    return frozenset(op.argval for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL")).union(*inner)


def watch(root: Any, arrays: Iterable[Any]) -> Watch | None:
    """A watch on `root`, or None if it cannot be watched."""
    try:
        return Watch(root, arrays)
    except Unwatchable:
        return None
