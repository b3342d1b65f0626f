"""How a policy reaches the workers on each call.

In the parent, a `Publisher` freezes the policy into a `Snapshot` in shared memory. In a worker, a `Replica` keeps a
private copy as fresh as that. While a `ChangeDetector` on each side says that the structure is as it was, only the
weights are compared and copied.
"""

from __future__ import annotations

import inspect
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from mprunner import arguments
from mprunner.policy import changes, culprits, structure
from mprunner.policy.adapter import interaction_readers
from mprunner.policy.agents import make_caller
from mprunner.policy.binding import Setting
from mprunner.policy.caller import Caller
from mprunner.policy.calling import Contents, Policy, Snapshot, is_wholly_accelerated
from mprunner.policy.structure import LoadedPolicy, SerializedPolicy
from mprunner.policy.weights import Weights, same_bytes
from mprunner.serialize import generators
from mprunner.serialize.detector import ChangeDetector, detector_for
from mprunner.serialize.garbage import DroppedMemory
from mprunner.shm import Columns, Layout, Ring, Segment
from mprunner.spaces.codec import Codec

HEADER, WEIGHTS, VERSION = ("header",), ("weights",), ("version",)
"""The columns of a snapshot's lease."""

_LARGE_BYTES = 1 << 16  # of weights, from where on a memcmp shows in the time of a short call


class Header(NamedTuple):
    """What the column `HEADER` is the pickle of."""

    structure: bytes
    path: list[str]  # `sys.path`, to which a folder may have been added since the workers started
    mutable_spans: list[slice]  # as `Weights` gives them
    interaction: str | None  # as `adapter.chosen_interaction` gives it


def header_of(columns: Columns) -> Header:
    """Read the header of a snapshot."""
    return pickle.loads(np.ascontiguousarray(columns[HEADER]).data)  # type: ignore[no-any-return]


class Publisher:
    """Freezes one policy again and again, doing as little as its changes allow."""

    _contents: Contents  # of the last snapshot
    _columns: Columns  # likewise

    def __init__(self, ring: Ring, versions: Iterator[int], as_original: bool = False) -> None:
        """`as_original` is as in `SerializedPolicy`."""
        self.nbytes = 0  # of the last snapshot
        self._ring = ring
        self._versions = versions
        self._as_original = as_original
        self._given: Any = None
        self._serialized: SerializedPolicy | None = None
        self._detector: ChangeDetector | None = None
        self._last: Snapshot | None = None  # while the structure is the same
        self._interaction_readers: list[Callable[[], str | None]] = []
        self._interaction: str | None = None
        self._repeats = 0  # of the same structure, each of which has been pickled
        self._has_warned = False

    def publish(self, given: Any) -> Snapshot:
        """Return a snapshot of `given` as it is now. That is the last one again if nothing has changed."""
        if not self.is_unchanged(given) or (self._interaction_readers and self._has_new_interaction()):
            self._serialize(given)
        assert self._serialized is not None
        weights = self._serialized.weights
        if self._last is not None and not weights.has_device_data:
            if weights.matches(self._columns[WEIGHTS]):
                return self._last
            held, self._last = weakref.ref(self._last), None
            if held() is None:  # nothing else refers to the last snapshot, so its memory serves again
                weights.write(self._columns[WEIGHTS])
                return self._new_version()
        return self._publish_in_new_memory(weights)

    def is_unchanged(self, given: Any) -> bool:
        """Tell whether `given` is known to be the last policy again, with nothing new but its arrays' values."""
        is_same = given is self._given or _same_method(given, self._given)
        return is_same and self._detector is not None and self._detector.unchanged()

    def generator_states(self) -> list[Any]:
        """Return the present state of each generator of the last policy, or None where there is none."""
        assert self._serialized is not None
        return [generators.state_if_any(one) for one in self._serialized.generators]

    def _chosen_interaction(self) -> str | None:
        return next(filter(None, [read() for read in self._interaction_readers]), None)

    def _has_new_interaction(self) -> bool:
        return self._chosen_interaction() != self._interaction

    def _new_version(self) -> Snapshot:
        self._columns[VERSION][0] = version = next(self._versions)
        self._last = Snapshot(version, self._contents)
        return self._last

    def _publish_in_new_memory(self, weights: Weights) -> Snapshot:
        lease = self._ring.lease(self._layout)
        weights.write(lease.columns[WEIGHTS])
        # Weights on a device can be compared only once they have been copied.
        if self._last is not None and same_bytes(lease.columns[WEIGHTS], self._columns[WEIGHTS]):
            return self._last
        lease.columns[HEADER][:] = self._header
        self._last = None  # an interrupt must not leave it at odds with the next two
        self._columns = lease.columns
        self._contents = Contents(self._structure_id, lease, Segment.find(lease.block[0]))
        return self._new_version()

    def _serialize(self, given: Any) -> None:
        policy = given if isinstance(given, Policy) else Policy(given)
        if self._as_original:
            purpose, other_ways = "to be copied", "or pass only the network"
        else:
            purpose, other_ways = "for the workers", 'pass only the network, or use inference="central"'
        new = culprits.serialized_or_explained(policy, purpose, other_ways, self._as_original)
        self._detector, before, self._serialized = None, self._serialized, None
        self._interaction_readers = interaction_readers()
        if before is None or before.structure != new.structure or self._has_new_interaction():
            self._begin_structure(policy, new)
        else:
            self._repeats += 1
            if changes.is_power_of_two(self._repeats):  # ever more rarely, should a detector not pay
                self._detector = detector_for((given, policy), new.weights.arrays, left_out=new.left_out)
        self._given, self._serialized = given, new

    def _begin_structure(self, policy: Policy, serialized: SerializedPolicy) -> None:
        self._last, self._interaction = None, self._chosen_interaction()
        header = Header(serialized.structure, sys.path, serialized.weights.mutable_spans(), self._interaction)
        self._header = np.frombuffer(pickle.dumps(header), np.uint8)
        self._layout = Layout(
            {
                HEADER: (self._header.shape, np.uint8),
                WEIGHTS: ((serialized.weights.nbytes,), np.uint8),
                VERSION: ((1,), np.int64),
            }
        )
        self.nbytes = self._layout.nbytes
        self._structure_id, self._repeats = int.from_bytes(os.urandom(7)), 0
        if not self._has_warned and (warning := culprits.baggage_warning(policy, serialized)):
            self._has_warned = True
            arguments.warn(warning)


def _same_method(one: Any, other: Any) -> bool:
    """Tell whether both are the same bound method. `agent.act` is a new object each time that it is written."""
    return inspect.ismethod(one) and inspect.ismethod(other) and one == other


_untouched: set[int] = set()
"""The `id` of each replica of this process whose structure its last call has left as it was.

Replicas can share a script's classes. So a load, or a policy that changes itself, empties this set.
"""


class Replica:
    """One structure, loaded. Runners take turns on it, and none sees what another left behind.

    A runner's call lies between `renew` and `finish`.
    """

    def __init__(self, auditor: changes.Auditor, dropped: DroppedMemory, as_original: bool) -> None:
        self.loaded: LoadedPolicy | None = None
        self.name = ""
        self.interaction: str | None = None  # as in `Header`
        self._auditor = auditor
        self._dropped = dropped
        self._as_original = as_original
        self._loads = 0
        self._version = -1  # of the weights
        self._new_versions = 0  # counts the calls in a row that have brought new weights
        self._holds_version = False  # whether the last call is known not to have written to the weights
        self._is_inert = False  # whether it is accelerated, and so known not to change itself
        self._caller: Caller | None = None
        self._detector: ChangeDetector | None = None
        self._audit: changes.Audit | None = None  # of the policy as it was loaded, until that has been compared

    def renew(
        self, columns: Columns, around_loading: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> LoadedPolicy:
        """Return the policy exactly as it was frozen. Loading it may run its code, such as a `__setstate__`."""
        version = columns[VERSION].item()
        if self.loaded is None or not self._refresh(self.loaded, columns[WEIGHTS], version):
            self._load(columns, around_loading)
        self._new_versions = 0 if version == self._version else self._new_versions + 1
        self._version = version
        assert self.loaded is not None
        return self.loaded

    def _refresh(self, loaded: LoadedPolicy, weights: np.ndarray, version: int) -> bool:
        """Bring the loaded policy up to date. Returns False if only a new load can do that."""
        detector = self._detector
        if self._is_inert:
            if loaded.weights.holds(weights):
                return True
        elif id(self) in _untouched:
            _untouched.discard(id(self))
            if self._holds_version and version == self._version:
                return True
        elif detector is None or not detector.unchanged():
            return False
        if detector is None or detector.derives:
            return loaded.weights.holds(weights)
        loaded.weights.renew(weights)
        return True

    def _load(self, columns: Columns, around_loading: Callable[[], AbstractContextManager[None]]) -> None:
        earlier = None if self.loaded is None else self.loaded.leftovers()
        self.drop()
        _untouched.clear()
        header = header_of(columns)
        sys.path += [folder for folder in header.path if folder not in sys.path]
        with around_loading():
            loaded = structure.load(header.structure, columns[WEIGHTS], earlier)
        if self._as_original:
            for stand_in in loaded.stand_ins:
                stand_in.is_copy = False
        self.name, self.interaction = changes.name_of(loaded.policy), header.interaction
        self._loads += 1
        self._is_inert = is_wholly_accelerated(loaded.policy)
        # Not for a structure that is used once, and ever more rarely for a policy that changes itself.
        if self._is_inert or (self._loads > 1 and changes.is_power_of_two(self._loads)):
            self._detector = loaded.detector
        self.loaded = loaded

    def caller(self, observations: Codec, actions: Codec) -> Caller:
        """Return the caller of the policy that `renew` has prepared."""
        if self._caller is None:
            assert self.loaded is not None
            setting = Setting(self.interaction, loaded=self.loaded)
            self._caller = make_caller(self.loaded.policy, observations, actions, setting)
            if not self._is_inert and (self._auditor.is_due(self.name) or self._detector is not None):
                self._audit = changes.Audit(self.loaded.policy, restorable=self.loaded.arrays)
        return self._caller

    def finish(self, columns: Columns) -> None:
        """End the call that `renew(columns)` began, and warn if the policy has changed itself in it."""
        loaded, detector, weights = self.loaded, self._detector, columns[WEIGHTS]
        if loaded is None or self._is_inert:
            return
        # Large weights that are new on every call will be copied in any case, so they are compared ever more rarely.
        compares = len(weights) < _LARGE_BYTES or not self._new_versions or changes.is_power_of_two(self._new_versions)
        if detector is not None and detector.unchanged() and (not compares or loaded.weights.holds(weights)):
            self._holds_version = compares
            _untouched.add(id(self))
            return
        _untouched.clear()
        audit, self._audit = self._audit, None
        if audit is not None:
            audit.report(lambda: loaded.weights.renew(weights))

    def drop(self) -> None:
        """Free the policy's memory."""
        if self.loaded is not None:
            self._dropped.add(self.loaded.weights.memory)
        self.loaded = self._caller = self._detector = self._audit = None
        self._dropped.sweep()


class Replicas:
    """A worker's replicas of the structures that it met last."""

    def __init__(self, most: int, as_originals: bool = False) -> None:
        """`as_originals` is for copies that must act as the user's own objects do under central inference."""
        self.auditor = changes.Auditor()
        self._most = most
        self._as_originals = as_originals
        self._dropped = DroppedMemory()
        self._replicas: dict[int, Replica] = {}

    def find(self, structure_id: int, others: Collection[int] | None) -> Replica:
        """Return the replica of this structure. `others` are those that may be used again, or None for any."""
        replicas = self._replicas
        replica = replicas.pop(structure_id, None)
        if replica is None:
            replica = Replica(self.auditor, self._dropped, self._as_originals)
        for other in list(replicas):
            if len(replicas) >= self._most or (others is not None and other not in others):
                replicas.pop(other).drop()
        replicas[structure_id] = replica
        return replica
