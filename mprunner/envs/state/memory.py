"""Arrays that share memory. Pickle would give each a copy of its own."""

from __future__ import annotations

import array
import bisect
import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mprunner import handlers
from mprunner.envs.state.objects import Unsaveable

_ALIGNMENT = 16


class Attribute(NamedTuple):
    """Arrives as that attribute of the loaded `owner`."""

    owner: Any
    name: str

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return getattr, (self.owner, self.name)


class Region(NamedTuple):
    """Addresses that several objects use, and what stands for them in the pickle."""

    start: int
    stop: int
    holder: Any


def bounds(values: np.ndarray) -> tuple[int, int]:
    reaches = [(size - 1) * stride for size, stride in zip(values.shape, values.strides, strict=True)]
    address = values.ctypes.data
    start = address + sum(reach for reach in reaches if reach < 0)
    return start, address + sum(reach for reach in reaches if reach > 0) + values.itemsize


def _owner(values: Any) -> Any:
    while isinstance(values, np.ndarray) and values.base is not None:
        values = values.base
    return values.obj if isinstance(values, memoryview) else values


class SharedMemory:
    """The regions of an env's memory that more than one of its objects can write."""

    def __init__(
        self, arrays: Iterable[np.ndarray], met: Mapping[int, Any], simulators: Callable[[], list[Region]]
    ) -> None:
        """`met` has the env's other objects by `id`. `simulators` gives the arrays that those own."""
        self._regions: list[Region] = []
        self._simulators = functools.cache(simulators)
        groups: list[list[np.ndarray]] = []
        spans: list[tuple[int, int]] = []
        for (start, stop), values in sorted(((bounds(one), one) for one in arrays if one.size), key=lambda p: p[0]):
            if spans and start < spans[-1][1]:
                spans[-1] = spans[-1][0], max(stop, spans[-1][1])
                groups[-1].append(values)
            else:
                spans.append((start, stop))
                groups.append([values])
        for span, group in zip(spans, groups, strict=True):
            region = self._region(*span, group, met)
            if region is not None and not (self._regions and self._regions[-1].holder is region.holder):
                self._regions.append(region)

    def _region(self, start: int, stop: int, group: list[np.ndarray], met: Mapping[int, Any]) -> Region | None:
        owners = [owner for owner in map(_owner, group) if not isinstance(owner, np.ndarray | bytes)]
        for region in self._simulators() if owners else ():
            if region.start <= start and stop <= region.stop:
                return region
        for owner in owners:
            if id(owner) in met and isinstance(owner, bytearray | array.array):
                return Region(*bounds(np.frombuffer(owner, np.uint8)), owner)
            if id(owner) in met:
                raise Unsaveable(f"an array is a view of the memory of a {type(owner).__name__}")
        if len(group) == 1:
            return None
        if not group[0].dtype.hasobject:
            start -= start % _ALIGNMENT
            return Region(start, stop, bytearray(ctypes.string_at(start, stop - start)))
        whole = _owner(group[0])
        if not isinstance(whole, np.ndarray) or whole.dtype != object:
            raise Unsaveable("arrays of records with Python objects share memory")
        return Region(*bounds(whole), whole.flatten("K"))

    def reduce(self, values: np.ndarray) -> tuple[Any, ...] | None:
        """How to pickle `values` as a view, or None if it shares nothing."""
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
    values = np.ndarray(shape, dtype, holder, offset, strides)
    values.flags.writeable = writeable
    return values


def as_array(values: Any) -> np.ndarray | None:
    """numpy's view of an array, of a record in one, or of a plain tensor or parameter on the CPU."""
    if isinstance(values, np.ndarray):
        return values
    if isinstance(values, np.void):
        if values.dtype.hasobject:
            return None
        address = np.frombuffer(values.data, np.uint8).ctypes.data  # that view is read-only
        writable = memoryview((ctypes.c_char * values.nbytes).from_address(address))
        return np.frombuffer(writable, values.dtype)
    torch = sys.modules["torch"]
    try:
        return values.detach().numpy() if type(values) in (torch.Tensor, torch.nn.Parameter) else None
    except (RuntimeError, TypeError) as error:
        handlers.pass_on(error)
        return None


def tensor(data: Any, is_parameter: bool, requires_grad: bool, grad: Any) -> Any:
    """`data` is an array to share memory with, or a tensor."""
    import torch

    made = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
    made = torch.nn.Parameter(made, requires_grad) if is_parameter else made.requires_grad_(requires_grad)
    made.grad = grad
    return made
