"""`Publisher`: freezes the user's policy into a `Snapshot` in shared memory, from which each `Replica` is renewed."""

from __future__ import annotations

import mmap
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from mprunner import arguments
from mprunner.policy import culprits
from mprunner.policy.adapter import interaction_readers
from mprunner.policy.calling import Contents, Snapshot
from mprunner.policy.tracker import MOST_NUMBER_BYTES, Original, PlaceKey, Tracker
from mprunner.policy.weights import SharedWeights, Weights, same_bytes
from mprunner.serialize.walk import Route
from mprunner.shm import Columns, Layout, Ring, Segment

HEADER, _WEIGHTS, _NUMBERS, _WORDS = ("header",), ("weights",), ("numbers",), ("words",)
"""The columns of a snapshot's lease. `read` explains the last."""


class Header(NamedTuple):
    """What the column `HEADER` is the pickle of."""

    structure: bytes
    path: list[str]  # `sys.path`, to which a folder may have been added since the workers started
    own_spans: list[slice]  # as `SerializedPolicy` has them
    interaction: str | None  # as `adapter.chosen_interaction` gives it


def header_of(columns: Columns) -> Header:
    """Read the header of a snapshot."""
    return pickle.loads(np.ascontiguousarray(columns[HEADER]).data)  # type: ignore[no-any-return]


def read(columns: Columns, segment_id: int | None = None) -> tuple[SharedWeights, bytes]:
    """Return a snapshot's weights and the pickle of its numbers. `segment_id` is for one in shared memory."""
    version, start, size, offset, length = columns[_WORDS].tolist()
    values, where = columns[_WEIGHTS][start : start + size], None if segment_id is None else (segment_id, offset)
    return SharedWeights(values, version, where), columns[_NUMBERS][:length].tobytes() if length else b""


class Published(NamedTuple):
    """The user's policy as it was when a snapshot was made of it."""

    original: Original
    numbers: dict[Route, Any]  # as `Tracker` has them
    weights: np.ndarray  # which are valid for as long as the snapshot is held


class Publisher:
    """Freezes one policy again and again, doing as little as its changes allow."""

    _contents: Contents  # of the last snapshot
    _columns: Columns  # likewise, as are the next two
    _weights: np.ndarray
    _address: int  # of those
    _weights_version: int  # that of the first snapshot which had their values

    def __init__(self, ring: Ring, versions: Iterator[int], as_original: bool = False) -> None:
        """`as_original` is as in `SerializedPolicy`."""
        self.nbytes = 0  # of the last snapshot
        self._ring = ring
        self._versions = versions
        if as_original:
            self._tracker = Tracker("to be copied", "or pass only the network", as_original)
        else:
            self._tracker = Tracker("for the workers", 'pass only the network, or use inference="central"')
        self._structure: bytes | None = None
        self._last: Snapshot | None = None  # while the structure is the same
        self._numbers = b""  # of the last snapshot
        self._interaction_readers: list[Callable[[], str | None]] = []
        self._interaction: str | None = None
        self._has_warned = False

    def publish(self, given: Any, ignored: Container[PlaceKey] = ()) -> Snapshot:
        """Return a snapshot of `given` as it is now. That is the last one again if nothing has changed.

        The places `ignored` may be out of date in it.
        """
        tracker = self._tracker
        is_new = tracker.update(given, ignored)
        assert tracker.original is not None
        serialized = tracker.original.serialized
        if is_new:
            self._interaction_readers = interaction_readers()
        is_same = serialized.structure is self._structure or serialized.structure == self._structure
        if not is_same or (self._interaction_readers and self._chosen_interaction() != self._interaction):
            self._begin_structure(tracker.original)
        self._structure, weights = serialized.structure, serialized.weights
        differs = True
        if self._last is not None and not weights.has_device_data:
            version, held, self._last = self._last.version, weakref.ref(self._last), None
            self._last = last = held()  # if nothing else refers to the last snapshot, its memory serves again
            differs = weights.update(self._weights.data, self._address, last is None)
            if not differs and tracker.pickled_numbers == self._numbers:
                self._last = last or Snapshot(version, self._contents)
                return self._last
            if last is None:
                return self._new_version(differs)
        return self._publish_in_new_memory(weights, differs)

    def published(self) -> Published:
        """Return what the last snapshot was made from."""
        assert self._tracker.original is not None
        return Published(self._tracker.original, self._tracker.numbers, self._weights)

    def _chosen_interaction(self) -> str | None:
        return next(filter(None, [read() for read in self._interaction_readers]), None)

    def _new_version(self, has_new_weights: bool) -> Snapshot:
        self._numbers = numbers = self._tracker.pickled_numbers
        if numbers:
            self._columns[_NUMBERS].data[: len(numbers)] = numbers
        words, version = self._columns[_WORDS].data, next(self._versions)
        if has_new_weights:
            self._weights_version = version
        words[0], words[4] = self._weights_version, len(numbers)
        self._last = Snapshot(version, self._contents)
        return self._last

    def _publish_in_new_memory(self, weights: Weights, differs: bool) -> Snapshot:
        lease = self._ring.lease(self._layout)
        room, segment = lease.columns[_WEIGHTS], Segment.find(lease.block[0])
        offset = lease.block[1] + room.ctypes.data - lease.columns[HEADER].ctypes.data
        start = -offset % mmap.PAGESIZE if weights.may_be_overlaid else 0
        values = room[start : start + weights.nbytes]
        weights.write(values)
        if weights.has_device_data and self._last is not None:  # which can be compared only once it has been copied
            differs = not same_bytes(values, self._weights)
            if not differs and self._tracker.pickled_numbers == self._numbers:
                return self._last
        lease.columns[HEADER][:] = self._header
        lease.columns[_WORDS][1:4] = start, weights.nbytes, offset + start
        self._last = None  # an interrupt must not leave it at odds with the following
        self._columns, self._weights, self._address = lease.columns, values, values.ctypes.data
        self._contents = Contents(self._structure_id, lease, segment)
        return self._new_version(differs)

    def _begin_structure(self, original: Original) -> None:
        serialized = original.serialized
        self._structure, self._last, self._interaction = None, None, self._chosen_interaction()
        header = Header(serialized.structure, sys.path, serialized.own_spans, self._interaction)
        self._header = np.frombuffer(pickle.dumps(header), np.uint8)
        room = serialized.weights.nbytes + 2 * mmap.PAGESIZE * serialized.weights.may_be_overlaid
        self._layout = Layout(
            {
                HEADER: (self._header.shape, np.uint8),
                _WEIGHTS: ((room,), np.uint8),
                _NUMBERS: ((MOST_NUMBER_BYTES,), np.uint8),
                _WORDS: ((5,), np.int64),
            }
        )
        self.nbytes = self._layout.nbytes
        self._structure_id = int.from_bytes(os.urandom(7))
        if not self._has_warned and (warning := culprits.baggage_warning(original.policy, serialized)):
            self._has_warned = True
            arguments.warn(warning)
