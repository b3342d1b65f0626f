"""`Bundle`: some values out of a policy, pickled so that they go on referring to the rest of that policy."""

from __future__ import annotations

import collections
import io
import types
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np

from mprunner.serialize import pickling, tables, walk
from mprunner.serialize.adapter import adapter_of_array, bytes_of
from mprunner.serialize.tables import MISSING, VALUES
from mprunner.serialize.walk import Route, Way


class Bundle(NamedTuple):
    """A pickle, and the objects that it refers to without holding them. On their way those are replaced by routes."""

    data: bytes
    known: list[Any]

    def unpack(self) -> Any:
        """Return a new copy of the value."""
        unpickler = _Unpickler(io.BytesIO(self.data))
        unpickler.known = self.known
        return unpickler.load()


class _Unpickler(pickling.Unpickler):
    known: list[Any]

    def persistent_load(self, number: int) -> Any:
        return self.known[number]


def pack(
    value: Any, known: Container[int], array_at: Callable[[int], Any] = lambda _: None, to_host: bool = True
) -> Bundle:
    """Pickle `value`.

    Args:
        value: what to pickle.
        known: the ids of the objects that are only referred to.
        array_at: gives the known array in which an address lies, if any, so that a view of that stays one.
        to_host: whether arrays on a device arrive on the CPU.
    """
    pickler = _Pickler(known, array_at, to_host)
    return Bundle(pickler.dumps(value), pickler.known)


class _Pickler(pickling.Pickler):
    def __init__(self, ids: Container[int], array_at: Callable[[int], Any], to_host: bool) -> None:
        super().__init__()
        self.known: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._ids, self._array_at, self._to_host = ids, array_at, to_host

    def persistent_id(self, obj: Any) -> int | None:
        if id(obj) not in self._ids:
            return None
        if id(obj) not in self._numbers:
            self._numbers[id(obj)] = len(self.known)
            self.known.append(obj)
        return self._numbers[id(obj)]

    def _known_array_at(self, address: int | None) -> Any:
        array = None if address is None else self._array_at(address)
        return array if id(array) in self._ids else None

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray:
            return self._reduce_ndarray(obj)
        if issubclass(type(obj), type | types.FunctionType) and str(obj.__module__).startswith(("numpy", __name__)):
            return NotImplemented if pickling.by_reference(obj) else super().reducer_override(obj)
        if (adapter := adapter_of_array(obj)) is not None:
            reduced = adapter.reduce_array(obj, self._known_array_at(adapter.address_of(obj)), self._to_host)
            if reduced is not None:
                return reduced
        return super().reducer_override(obj)

    def _reduce_ndarray(self, array: np.ndarray) -> Any:
        if array.dtype.kind not in "biufc" or not array.size:
            return NotImplemented
        base = None if array.base is None else self._known_array_at(_address(array))
        if base is None and type(array.base) is np.ndarray and array.base.flags.c_contiguous:
            base = array.base
        if base is not None:
            start = _address(array) - _address(_on_host(base))
            return _view, (base, start, array.shape, array.strides, array.dtype.str)
        return (_array, (array.tobytes(), array.shape, array.dtype.str)) if array.flags.c_contiguous else NotImplemented


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def _on_host(array: Any) -> np.ndarray:
    adapter = adapter_of_array(array)
    return array if adapter is None else adapter.host_view(array)


def _array(data: bytes, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.ndarray(shape, dtype, data).copy()


def _view(base: Any, start: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> np.ndarray:
    whole = _on_host(base)
    if whole.flags.forc:
        return np.ndarray(shape, dtype, whole, start, strides)
    interface = {"version": 3, "data": (_address(whole) + start, False), "shape": shape, "strides": strides}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface | {"typestr": dtype}, base=whole))


def differences(old: Any, new: Any) -> list[tuple[Route, Any]]:
    """Return where `new` has other values than `old`, each with its value there, which may be `MISSING`.

    The routes lead only through attributes and through dicts that still have some entry as it was. Anything else is
    taken whole, so a dict that has been cleared is.
    """
    found: list[tuple[Route, Any]] = []
    waiting, seen = collections.deque[tuple[Route, Any, Any]]([((), old, new)]), set()
    while waiting:
        route, one, other = waiting.popleft()
        if one is other or (id(one), id(other)) in seen:
            continue
        if type(one) is not type(other) or (way := _way_into(one, other)) is None:
            found += [] if _are_equal(one, other) else [(route, other)]
            continue
        seen.add((id(one), id(other)))
        before, now = (one, other) if way is Way.ITEM else map(walk.attributes_of, (one, other))
        for key in {**before, **now}:
            waiting.append(((*route, (way.value, key)), before.get(key, MISSING), now.get(key, MISSING)))
    return found


def _way_into(one: Any, other: Any) -> Way | None:
    kind = type(one)
    if adapter_of_array(one) is not None:
        return None
    if issubclass(kind, dict):
        is_begun_anew = one and not any(key in other and _may_be_kept(one[key], other[key]) for key in one)
        return Way.ITEM if tables.has_plain_keys(one) and tables.has_plain_keys(other) and not is_begun_anew else None
    is_plain = kind is types.SimpleNamespace or not any(map(pickling.is_native, kind.__mro__[:-1]))
    return Way.FIELD if is_plain and tables.has_fields(kind) else None


def _may_be_kept(one: Any, other: Any) -> bool:
    """Tell whether a dict's entry is as it was, or is something inside which the differences may lie."""
    return type(one) is type(other) and (type(one) not in VALUES or _are_equal(one, other))


def _are_equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if type(one) in VALUES:
        return bool(one == other) or repr(one) == repr(other)
    if type(one) in (list, tuple, collections.deque):
        return len(one) == len(other) and not any(map(differences, one, other))
    if type(one) in (set, frozenset) or (issubclass(type(one), dict) and one.keys() != other.keys()):
        return bool(one == other)
    if isinstance(one, np.ndarray) or adapter_of_array(one) is not None:
        return (one.shape, one.dtype, bytes_of(one)) == (other.shape, other.dtype, bytes_of(other))
    return pickling.dumps(one) == pickling.dumps(other)


def put_below(obj: Any, route: Route, value: Any) -> None:
    """Write one of the `differences` into another copy. Nothing is written if that lacks the way there."""
    for way, key in route[:-1]:
        obj = tables.KINDS[way].get(obj, key) if _has(obj, way) else MISSING
    if _has(obj, route[-1][0]):
        tables.KINDS[route[-1][0]].put(obj, route[-1][1], value)


def _has(obj: Any, way: str) -> bool:
    return isinstance(obj, dict) if way == Way.ITEM else obj is not MISSING and tables.has_fields(type(obj))
