"""Keeps arrays that share memory as views of one another. Pickle would give each a copy of its own."""

from __future__ import annotations

import array
import bisect
import ctypes
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mprunner.envs.adapter import EnvAdapter, Reduced, env_adapters
from mprunner.envs.state.objects import Unsaveable
from mprunner.serialize import overlaps
from mprunner.serialize.overlaps import bounds


class TensorAdapter(EnvAdapter):
    """Also knows a library's tensors, which may share memory with numpy's arrays and with one another."""

    tensors: tuple[type, ...] = ()

    def memory_of(self, tensor: Any) -> np.ndarray | int | None:
        """Return numpy's view of a tensor, or else the address of its storage, or None if it has neither."""
        return None

    def reduce_tensor(self, tensor: Any, shared: np.ndarray | None) -> Reduced | None:
        """Return how to rebuild a tensor, or None if its own pickle does that. It must be a view of any `shared`."""
        return None


class _Attribute(NamedTuple):
    """Turns into that attribute of the loaded `owner` when it is unpickled."""

    owner: Any
    name: str

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return getattr, (self.owner, self.name)


class _Region(NamedTuple):
    """Holds a range of addresses that several objects use, and what stands for that memory in the pickle."""

    start: int
    stop: int
    holder: Any


def _owner(values: Any) -> Any:
    while isinstance(values, np.ndarray) and values.base is not None:
        values = values.base
    return values.obj if isinstance(values, memoryview) else values


class SharedMemory:
    """Finds the regions of an env's memory that more than one of its objects can write."""

    def __init__(self, arrays: Iterable[np.ndarray], met: Mapping[int, Any], simulators: list[Any]) -> None:
        """Take an env's arrays, its other objects by `id`, and its simulators."""
        self._regions: list[_Region] = []
        self._simulators = simulators
        for group in overlaps.groups((*bounds(one), one) for one in arrays if one.size):
            region = self._region(group.start, group.stop, group.items, met)
            if region is not None and not (self._regions and self._regions[-1].holder is region.holder):
                self._regions.append(region)

    @functools.cached_property
    def _simulators_regions(self) -> list[_Region]:
        return [
            _Region(*bounds(values), functools.reduce(_Attribute, names, simulator))
            for simulator in self._simulators
            for adapter in env_adapters()
            for names, values in adapter.simulator_arrays(simulator)
            if values.size
        ]

    def _region(self, start: int, stop: int, group: list[np.ndarray], met: Mapping[int, Any]) -> _Region | None:
        """Return the region of arrays that overlap, or None for a single array with memory of its own."""
        owners = [owner for owner in map(_owner, group) if not isinstance(owner, np.ndarray | bytes)]
        if owners:
            for region in self._simulators_regions:
                if region.start <= start and stop <= region.stop:
                    return region
        for owner in owners:
            if id(owner) in met and isinstance(owner, bytearray | array.array):
                return _Region(*bounds(np.frombuffer(owner, np.uint8)), owner)
            if id(owner) in met:
                raise Unsaveable(f"an array is a view of the memory of a {type(owner).__name__}")
        if len(group) == 1:
            return None
        if not group[0].dtype.hasobject:
            start -= start % overlaps.ITEM_ALIGNMENT
            return _Region(start, stop, bytearray(ctypes.string_at(start, stop - start)))
        whole = _owner(group[0])
        if not isinstance(whole, np.ndarray) or whole.dtype != object:
            raise Unsaveable("arrays of records with Python objects share memory")
        return _Region(*bounds(whole), whole.flatten("K"))

    def reduce(self, values: np.ndarray) -> Reduced | None:
        """Return how to pickle `values` as a view, or None if it shares nothing."""
        if not self._regions or not values.size:
            return None
        at = bisect.bisect(self._regions, bounds(values)[0], key=lambda region: region.start) - 1
        if at < 0 or bounds(values)[1] > self._regions[at].stop:
            return None
        if type(values) is not np.ndarray:
            raise Unsaveable(f"a {type(values).__name__} shares memory with another array")
        region = self._regions[at]
        offset = values.ctypes.data - region.start
        return view, (region.holder, offset, values.shape, values.strides, values.dtype, values.flags.writeable)


def view(holder: Any, offset: int, shape: Any, strides: Any, dtype: np.dtype[Any], writeable: bool) -> np.ndarray:
    """Return an array in the memory of `holder`. Loading calls this."""
    values = np.ndarray(shape, dtype, holder, offset, strides)
    values.flags.writeable = writeable
    return values


def as_array(values: np.ndarray | np.void) -> np.ndarray | None:
    """Return an array as it is, and a record as a view of its array's memory. None for a record with Python objects."""
    if isinstance(values, np.ndarray):
        return values
    if values.dtype.hasobject:
        return None
    address = np.frombuffer(values.data, np.uint8).ctypes.data  # that view is read-only
    writable = memoryview((ctypes.c_char * values.nbytes).from_address(address))
    return np.frombuffer(writable, values.dtype)
