"""Arrays of a policy that share memory, such as a flat vector and the weights that are views of it.

Each has bytes of its own in a snapshot's data. A worker moves those into one more room, where they
overlap as they did.
"""

from __future__ import annotations

from typing import NamedTuple

from mprunner.shm.layout import aligned

_ITEM_ALIGNMENT = 16  # of the widest dtype


class Extent(NamedTuple):
    """Where one array lies."""

    device: str
    address: int
    size: int
    start: int  # in the data


class Overlaps(NamedTuple):
    moves: dict[int, tuple[int, int]]  # by an array's start in the data: its start in the room, and its size
    nbytes: int  # of the room


def find(extents: list[Extent]) -> Overlaps:
    groups: list[list[Extent]] = []
    device, end = "", 0
    for extent in sorted(extents):
        if extent.device != device or extent.address >= end:
            groups.append([])
            device, end = extent.device, 0
        groups[-1].append(extent)
        end = max(end, extent.address + extent.size)
    moves, nbytes = dict[int, tuple[int, int]](), 0
    # In the order of the data, since that of the addresses may differ from one dump to the next.
    for group in sorted((group for group in groups if len(group) > 1), key=lambda group: group[0].start):
        shift = nbytes + group[0].address % _ITEM_ALIGNMENT - group[0].address
        moves |= {extent.start: (extent.address + shift, extent.size) for extent in group}
        nbytes = aligned(max(extent.address + shift + extent.size for extent in group))
    return Overlaps(moves, nbytes)
