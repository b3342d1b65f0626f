"""The one search for arrays that share memory, such as a flat vector and the weights that are views of it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")

ITEM_ALIGNMENT = 16  # of the widest dtype. A copy of shared memory keeps its address modulo this


@dataclass
class Group(Generic[T]):
    """A stretch of addresses, with the items that lie in it in the order of their first addresses."""

    start: int
    stop: int
    items: list[T]


def bounds(array: np.ndarray) -> tuple[int, int]:
    """Return the lowest address of an array that is not empty, and the address after its highest."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    address = array.ctypes.data
    start = address + sum(reach for reach in reaches if reach < 0)
    return start, address + sum(reach for reach in reaches if reach > 0) + array.itemsize


def groups(spans: Iterable[tuple[int, int, T]]) -> list[Group[T]]:
    """Gather `(start, stop, item)` triples into groups that overlap, directly or through others, sorted by address.

    An item that overlaps with no other is a group by itself.
    """
    found: list[Group[T]] = []
    for start, stop, item in sorted(spans, key=lambda span: span[:2]):
        if found and start < found[-1].stop:
            found[-1].stop = max(stop, found[-1].stop)
            found[-1].items.append(item)
        else:
            found.append(Group(start, stop, [item]))
    return found
