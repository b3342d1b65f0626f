"""A policy's *weights*: the bytes of all its arrays and tensors, end to end.

`Weights` reads them from the user's policy, and `WeightsCopy` is the private memory of a loaded copy. Both run on every
call. `structure` has the rest of the policy.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mprunner.serialize import overlaps
from mprunner.shm import Segment, overlay
from mprunner.shm.layout import ALIGNMENT, aligned

_PADDING = memoryview(bytes(ALIGNMENT))
_SMALL_BYTES = 1 << 14  # up to here, a copy into a bytearray costs less than a call through ctypes
OVERLAID_BYTES = 1 << 22  # from here on, a worker reads the weights where the parent has put them

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class _Extent(NamedTuple):
    """Where one array lies."""

    device: str
    address: int
    size: int
    start: int  # in the weights


class Overlaps(NamedTuple):
    """Where a copy puts the arrays that share memory, so that they overlap as they did."""

    moves: dict[int, tuple[int, int]]  # by an array's start in the weights: its start in the shared part, and its size
    nbytes: int  # of the shared part


class Weights:
    """The arrays of a policy. They are the policy's own, so `write` copies their present values."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.nbytes = 0
        self.has_device_data = False
        self._pieces: list[tuple[slice, memoryview, int]] = []  # where each goes, and a large one's address
        self._padding: list[tuple[slice, memoryview]] = []
        self._on_devices: list[tuple[slice, Callable[[np.ndarray], Any]]] = []
        self._extents: list[_Extent] = []
        self._sources: dict[int, tuple[slice, Any]] = {}  # as `add` took them, by the `id` of each array

    def add(
        self, array: Any, size: int, source: np.ndarray | Callable[[np.ndarray], Any], where: tuple[str, int] | None
    ) -> int:
        """Append an array of `size` bytes, and return its start.

        `source` is a flat view of those bytes, or for an array on a device a function that copies them into its
        argument. `where` is the array's device and address, or None for one that cannot be written in place.
        """
        start = self.nbytes
        self.nbytes += aligned(size)
        self.arrays.append(array)
        self._sources[id(array)] = slice(start, start + size), source
        if isinstance(source, np.ndarray):
            self._pieces.append((slice(start, start + size), source.data, source.ctypes.data * (size > _SMALL_BYTES)))
        else:
            self._on_devices.append((slice(start, start + size), source))
            self.has_device_data = True
        if size % ALIGNMENT:
            self._padding.append((slice(start + size, self.nbytes), _PADDING[size % ALIGNMENT :]))
        if size and where is not None:
            self._extents.append(_Extent(*where, size, start))
        return start

    def write(self, target: np.ndarray) -> None:
        """Copy the present values into `target`, which has `nbytes` bytes."""
        memory = target.data
        for span, piece, _ in self._pieces:
            memory[span] = piece
        for span, piece in self._padding:
            memory[span] = piece
        for span, copy_into in self._on_devices:
            copy_into(target[span])

    def put(self, span: slice, values: np.ndarray) -> None:
        """Write into the array on the host that has this span."""
        next(piece for own, piece, _ in self._pieces if own == span)[:] = values.data

    def read(self) -> np.ndarray:
        """Return the present values in new memory."""
        target = np.empty(self.nbytes, np.uint8)
        self.write(target)
        return target

    def update(self, target: memoryview, address: int, may_write: bool) -> bool:
        """Tell whether any array differs from what `write` has left in `target`, and with `may_write` copy those.

        `address` is that of `target`. This is only for weights without `has_device_data`.
        """
        differs = False
        for span, piece, source in self._pieces:
            if source:
                if not _memcmp(source, address + span.start, len(piece)):
                    continue
            elif not differs and bytearray(piece) == target[span]:  # two memoryviews would compare byte by byte
                continue
            if not may_write:
                return True
            target[span], differs = piece, True
        return differs

    @property
    def may_be_overlaid(self) -> bool:
        """Whether a copy's arrays may lie in memory that changes under them. Not so if any claims never to change."""
        is_mutable = len(self._extents) == sum(span.stop > span.start for span, _ in self._sources.values())
        return is_mutable and self.nbytes >= OVERLAID_BYTES

    def has_changed(self, array: Any, target: np.ndarray) -> bool:
        """Tell whether one of `arrays` has other values now than `write` has left in `target`."""
        if id(array) not in self._sources:
            return False
        span, source = self._sources[id(array)]
        if not isinstance(source, np.ndarray):
            source(copied := np.empty(span.stop - span.start, np.uint8))
            return not same_bytes(copied, target[span])
        return not same_bytes(source, target[span])

    def mutable_spans(self) -> list[slice]:
        """Return where the arrays lie that can be written in place, in the order in which they were added."""
        return [slice(extent.start, extent.start + extent.size) for extent in self._extents]

    def overlaps(self) -> Overlaps:
        """Find the arrays that share memory, and lay them out for a copy."""
        groups = []
        for device in {extent.device for extent in self._extents}:
            extents = [extent for extent in self._extents if extent.device == device]
            groups += overlaps.groups((extent.address, extent.address + extent.size, extent) for extent in extents)
        shared = [group for group in groups if len(group.items) > 1]
        moves, nbytes = dict[int, tuple[int, int]](), 0
        # In the order of the weights, since that of the addresses may differ from one call to the next.
        for group in sorted(shared, key=lambda group: group.items[0].start):
            shift = nbytes + group.start % overlaps.ITEM_ALIGNMENT - group.start
            moves |= {extent.start: (extent.address + shift, extent.size) for extent in group.items}
            nbytes = aligned(group.stop + shift)
        return Overlaps(moves, nbytes)


class SharedWeights(NamedTuple):
    """A snapshot's weights, as a copy takes them."""

    values: np.ndarray
    version: int | None = None  # which differs whenever the values may, if that is known
    where: tuple[int, int] | None = None  # the id of their segment and their offset in it, if they lie in one


class WeightsCopy:
    """The private memory in which a loaded policy's arrays lie. One memcpy renews them all."""

    def __init__(self, weights: SharedWeights, shared: Overlaps) -> None:
        size = len(weights.values)
        self.memory = self._allocate(aligned(size) + shared.nbytes)
        usable = self.memory[-self.memory.ctypes.data % ALIGNMENT :]
        self.values = usable[:size]
        self.given: int | None = None  # the version of the weights that it was last given
        self.version = 0  # counts the renewals
        self.uploads: list[Callable[[], Any]] = []  # each copies an array from here to its device
        self.downloads: list[Callable[[], Any]] = []  # and back
        self._address = self.memory.ctypes.data
        self._shared = usable[aligned(size) :]
        self._moves = shared.moves
        self.renew(weights)

    def _allocate(self, size: int) -> np.ndarray:
        return np.empty(size + ALIGNMENT, np.uint8)

    def place_of(self, start: int) -> tuple[np.ndarray, int]:
        """Return the buffer and the offset for the array that begins at `start` in the weights."""
        moved = self._moves.get(start)
        return (self.values, start) if moved is None else (self._shared, moved[0])

    def bytes_at(self, span: slice) -> np.ndarray:
        """Return the memory of the array that has this span in the weights."""
        memory, offset = self.place_of(span.start)
        return memory[offset : offset + span.stop - span.start]

    def has_address(self, address: int) -> bool:
        return 0 <= address - self._address < len(self.memory)

    def covers(self, span: slice, address: int) -> bool:
        """Tell whether an address lies in the array that has this span."""
        memory = self.bytes_at(span)
        return 0 <= address - memory.ctypes.data < len(memory)

    def renew(self, weights: SharedWeights) -> None:
        """Give the arrays these values."""
        self._take(weights)
        self.given = weights.version
        self.version += 1
        for start, (target, size) in self._moves.items():
            self._shared[target : target + size] = weights.values[start : start + size]
        for upload in self.uploads:
            upload()

    def _take(self, weights: SharedWeights) -> None:
        self.values.data[:] = weights.values.data

    def is_up_to(self, weights: SharedWeights) -> bool:
        """Tell whether arrays that nobody has written to have these values, and have had them since `renew`."""
        return self.holds(weights.values) if weights.version is None else weights.version == self.given

    def holds(self, values: np.ndarray) -> bool:
        """Tell whether the arrays on the host still have the `values` that they were given."""
        if not same_bytes(self.values, values):
            return False
        for start, (target, size) in self._moves.items():
            if not same_bytes(self._shared[target : target + size], values[start : start + size]):
                return False
        return True

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Undo all writes to the arrays in a block."""
        before = self.memory.copy()
        try:
            yield
        finally:
            self.memory[...] = before


class OverlaidWeights(WeightsCopy):
    """Large weights, which the arrays read from the snapshot itself. Only a page that is written becomes private."""

    def _allocate(self, size: int) -> np.ndarray:
        self._overlay = overlay.Overlay(size)
        return self._overlay.values

    def _take(self, weights: SharedWeights) -> None:
        assert weights.where is not None
        self._overlay.show(Segment.find(weights.where[0]), weights.where[1])
        self._where = weights.where

    def is_up_to(self, weights: SharedWeights) -> bool:
        if weights.version == self.given and weights.where != self._where:
            self._take(weights)
        return weights.version == self.given

    def holds(self, values: np.ndarray) -> bool:
        return not self._overlay.is_written()

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._overlay.is_written():  # by the policy itself, which must last
                stack.enter_context(super().borrowed())
            else:
                stack.callback(self._overlay.forget_writes)
            yield


def copy_of(weights: SharedWeights, shared: Overlaps, may_be_overlaid: bool) -> WeightsCopy:
    """Return the memory for a loaded policy's arrays."""
    is_overlaid = may_be_overlaid and weights.where is not None and not shared.moves and overlay.is_available()
    return (OverlaidWeights if is_overlaid else WeightsCopy)(weights, shared)


def same_bytes(one: np.ndarray, other: np.ndarray) -> bool:
    """Tell whether two contiguous arrays of as many bytes are equal."""
    if len(one) <= _SMALL_BYTES:
        return bytearray(one) == other.data
    return not _memcmp(one.ctypes.data, other.ctypes.data, len(one))
