"""`Publisher`: freezes the user's policy into a `Snapshot` in shared memory, from which each `Replica` is renewed."""

from __future__ import annotations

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
from mprunner.policy.weights import Weights, same_bytes
from mprunner.serialize.walk import Route
from mprunner.shm import Columns, Layout, Ring, Segment

HEADER, WEIGHTS, NUMBERS, VERSION = ("header",), ("weights",), ("numbers",), ("version",)
"""The columns of a snapshot's lease. `VERSION` also has the length of the pickle in `NUMBERS`."""


class Header(NamedTuple):
    """What the column `HEADER` is the pickle of."""

    structure: bytes
    path: list[str]  # `sys.path`, to which a folder may have been added since the workers started
    own_spans: list[slice]  # as `SerializedPolicy` has them
    interaction: str | None  # as `adapter.chosen_interaction` gives it


def header_of(columns: Columns) -> Header:
    """Read the header of a snapshot."""
    return pickle.loads(np.ascontiguousarray(columns[HEADER]).data)  # type: ignore[no-any-return]


class Published(NamedTuple):
    """The user's policy as it was when a snapshot was made of it."""

    original: Original
    numbers: dict[Route, Any]  # as `Tracker` has them
    weights: np.ndarray  # which are valid for as long as the snapshot is held


class Publisher:
    """Freezes one policy again and again, doing as little as its changes allow."""

    _contents: Contents  # of the last snapshot
    _columns: Columns  # likewise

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
        if self._last is not None and not weights.has_device_data:
            has_weights = weights.matches(self._columns[WEIGHTS])
            if has_weights and tracker.pickled_numbers == self._numbers:
                return self._last
            held, self._last = weakref.ref(self._last), None
            if held() is None:  # nothing else refers to the last snapshot, so its memory serves again
                if not has_weights:
                    weights.write(self._columns[WEIGHTS])
                return self._new_version()
        return self._publish_in_new_memory(weights)

    def published(self) -> Published:
        """Return what the last snapshot was made from."""
        assert self._tracker.original is not None
        return Published(self._tracker.original, self._tracker.numbers, self._columns[WEIGHTS])

    def _chosen_interaction(self) -> str | None:
        return next(filter(None, [read() for read in self._interaction_readers]), None)

    def _new_version(self) -> Snapshot:
        self._numbers = numbers = self._tracker.pickled_numbers
        if numbers:
            self._columns[NUMBERS].data[: len(numbers)] = numbers
        words = self._columns[VERSION].data
        words[0] = version = next(self._versions)
        words[1] = len(numbers)
        self._last = Snapshot(version, self._contents)
        return self._last

    def _publish_in_new_memory(self, weights: Weights) -> Snapshot:
        lease = self._ring.lease(self._layout)
        weights.write(lease.columns[WEIGHTS])
        # Weights on a device can be compared only once they have been copied.
        may_be_same = self._last is not None and self._tracker.pickled_numbers == self._numbers
        if may_be_same and self._last is not None and same_bytes(lease.columns[WEIGHTS], self._columns[WEIGHTS]):
            return self._last
        lease.columns[HEADER][:] = self._header
        self._last = None  # an interrupt must not leave it at odds with the next two
        self._columns = lease.columns
        self._contents = Contents(self._structure_id, lease, Segment.find(lease.block[0]))
        return self._new_version()

    def _begin_structure(self, original: Original) -> None:
        serialized = original.serialized
        self._structure, self._last, self._interaction = None, None, self._chosen_interaction()
        header = Header(serialized.structure, sys.path, serialized.own_spans, self._interaction)
        self._header = np.frombuffer(pickle.dumps(header), np.uint8)
        self._layout = Layout(
            {
                HEADER: (self._header.shape, np.uint8),
                WEIGHTS: ((serialized.weights.nbytes,), np.uint8),
                NUMBERS: ((MOST_NUMBER_BYTES,), np.uint8),
                VERSION: ((2,), np.int64),
            }
        )
        self.nbytes = self._layout.nbytes
        self._structure_id = int.from_bytes(os.urandom(7))
        if not self._has_warned and (warning := culprits.baggage_warning(original.policy, serialized)):
            self._has_warned = True
            arguments.warn(warning)
