"""Turns what a call is given as its policy into what its jobs tell the workers."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

from mprunner.core.runner import SnapshotAddress
from mprunner.core.worker import PolicyAddress
from mprunner.inference.central import Central
from mprunner.policy.calling import Snapshot, contents_of, is_named
from mprunner.policy.shipping import Publisher
from mprunner.shm import Catalog, Ring
from mprunner.workers.link import Host

_NO_OTHERS = frozenset[int]()


@dataclass(slots=True)
class Policies:
    """The policies of one call."""

    addresses: tuple[PolicyAddress, ...]  # one for all runners, or one for each
    version: int
    keep: object  # the memory behind the addresses, which must last until every worker has finished
    central: Central | None = None  # set if the workers ask the parent


class SnapshotStore:
    """Publishes a runner's policies, and remembers the last ones so that an unchanged one is not copied again."""

    def __init__(self, catalog: Catalog, host: Host, n_runners: int, central: Central | None) -> None:
        self._catalog = catalog
        self._host = host
        self._n_runners = n_runners
        self._central = central
        self._ring, self._versions = Ring(catalog), itertools.count()
        self._publishers: dict[int, Publisher] = {}  # by place in a list of policies
        self._broadcasts: dict[int, tuple[Snapshot, Any]] = {}  # likewise, for workers that share no memory
        self._held: weakref.WeakSet[Snapshot] = weakref.WeakSet()  # by the user, who may pass them again

    def publish(self, policy: Any, place: int = 0) -> Snapshot:
        """Return a snapshot of `policy`, which has this place in a list of policies."""
        if isinstance(policy, Snapshot):
            self._held.add(policy)
            return policy
        if place not in self._publishers:
            self._publishers[place] = Publisher(self._ring, self._versions)
        return self._publishers[place].publish(policy)

    def publish_for_user(self, policy: Any) -> Snapshot:
        """Return a snapshot that the user may pass again, so that workers keep its structure loaded."""
        snapshot = self.publish(policy)
        self._held.add(snapshot)
        return snapshot

    def freeze(self, policy: Any) -> Policies:
        """Address `policy` as it is now. Central inference calls the policy itself, which then must not change."""
        if self._central is not None:
            version = self._central.use(policy)
            if is_named(policy):
                return Policies((policy,), version, None)
            segments = [lane.segment for lane in self._central.lanes]
            return Policies(self._central.addresses(), version, segments, self._central)
        if not isinstance(policy, (list, tuple)):
            if is_named(policy):
                return Policies((policy,), 0, None)
            return self._address(self.publish(policy), 0, self._held_structures() if self._held else _NO_OTHERS)
        if len(policy) != self._n_runners:
            raise ValueError(
                f"policy: expected one policy or a list of {self._n_runners}, one per runner, found {len(policy)}"
            )
        places = {id(one): place for place, one in enumerate(policy) if not is_named(one)}
        snapshots = {key: self.publish(policy[place], place) for key, place in places.items()}
        others = self._held_structures() | {contents_of(snapshot).structure_id for snapshot in snapshots.values()}
        distinct = {key: self._address(snapshot, places[key], others) for key, snapshot in snapshots.items()}
        addresses = tuple(one if is_named(one) else distinct[id(one)].addresses[0] for one in policy)
        return Policies(addresses, max((frozen.version for frozen in distinct.values()), default=0), distinct)

    def _held_structures(self) -> frozenset[int]:
        return frozenset([contents_of(snapshot).structure_id for snapshot in self._held])

    def _address(self, snapshot: Snapshot, place: int, others: frozenset[int]) -> Policies:
        structure_id, lease, segment = contents_of(snapshot)
        if self._host.shares_memory:
            self._catalog.add(segment)  # it may come from another runner
            return Policies((SnapshotAddress(structure_id, lease.block, others),), snapshot.version, snapshot)
        if place not in self._broadcasts or self._broadcasts[place][0] is not snapshot:
            self._broadcasts[place] = (snapshot, self._host.broadcast(lease.columns))
        broadcast = self._broadcasts[place][1]
        return Policies((SnapshotAddress(structure_id, broadcast, others),), snapshot.version, broadcast)

    def latest_bytes(self) -> int:
        """Return the size of the snapshots that were published last."""
        return sum(publisher.nbytes for publisher in self._publishers.values())

    def close(self) -> None:
        """Give up the memory of all snapshots that nobody holds."""
        self._publishers.clear()
        self._broadcasts.clear()
        self._ring.close()
