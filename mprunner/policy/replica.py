"""The worker's side of shipping: a private copy of a policy, as fresh as its snapshot."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from mprunner.policy import changes, loading
from mprunner.policy.agents import make_caller
from mprunner.policy.binding import Setting
from mprunner.policy.caller import Caller
from mprunner.policy.calling import is_wholly_accelerated
from mprunner.policy.loading import LoadedPolicy
from mprunner.policy.notices import Notices
from mprunner.policy.snapshot import DATA, header_of
from mprunner.serialize.detector import ChangeDetector
from mprunner.shm import Columns
from mprunner.spaces.codec import Codec

_DEAD_BYTES = 1 << 23  # of weights that only the garbage collector can free, past which it is called


class Replica:
    """One skeleton, loaded. Runners take turns on it, and none sees what another left behind."""

    def __init__(self, notices: Notices, dropped_memory: _DroppedMemory, as_original: bool) -> None:
        self.loaded: LoadedPolicy | None = None
        self.name = ""
        self.is_inert = False  # whether it is accelerated, and so known not to change itself
        self.interaction: str | None = None  # as in `Header`
        self._derives = False
        self._notices, self._dropped_memory = notices, dropped_memory
        self._caller: Caller | None = None
        self._watch: ChangeDetector | None = None
        self._as_original, self._loads = as_original, 0

    def renew(
        self, columns: Columns, around_loading: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> LoadedPolicy:
        """The policy exactly as it was frozen. Loading it may run its code, such as a `__setstate__`."""
        loaded, watching = self.loaded, self._watch
        if loaded is not None and self.is_inert:
            if loaded.holds(columns[DATA]):
                return loaded
            if not self._derives:
                loaded.renew(columns[DATA])
                return loaded
        elif loaded is not None and watching is not None and watching.unchanged():
            if not watching.derives:
                loaded.renew(columns[DATA])
                return loaded
            if loaded.holds(columns[DATA]):
                return loaded
        earlier, loaded, watching = None if loaded is None else loaded.traced(), None, None
        self.drop()
        header = header_of(columns)
        sys.path += [folder for folder in header.path if folder not in sys.path]
        with around_loading():
            loaded = loading.load(header.skeleton, columns[DATA], earlier)
        self.name = changes.name_of(loaded.policy)
        self.interaction = header.interaction
        self.loaded = loaded
        for stand_in in loaded.stand_ins if self._as_original else ():
            stand_in.is_copy = False
        self._loads += 1
        self.is_inert = is_wholly_accelerated(loaded.policy)
        if self.is_inert:
            self._derives = loaded.may_derive()
        # Not for a skeleton that is used once, and ever more rarely for a policy that changes itself.
        elif self._loads > 1 and self._loads & (self._loads - 1) == 0:
            self._watch = loaded.watch
        return loaded

    def caller(self, observations: Codec, actions: Codec) -> Caller:
        if self._caller is None:
            assert self.loaded is not None
            setting = Setting(self._notices, self.interaction, loaded=self.loaded)
            self._caller = make_caller(self.loaded.policy, observations, actions, setting)
        return self._caller

    def drop(self) -> None:
        """Free the policy's memory."""
        if self.loaded is not None:
            self._dropped_memory.add(self.loaded.memory)
        if self._caller is not None:
            self._caller.shortcuts.clear()  # which refer to it
        self.loaded = self._caller = self._watch = None
        self._dropped_memory.sweep()


class _DroppedMemory:
    """A policy that refers to itself outlives its replica until a full collection, which may never come."""

    def __init__(self) -> None:
        self._dropped: list[weakref.ref[Any]] = []

    def add(self, memory: Any) -> None:
        self._dropped.append(weakref.ref(memory))

    def sweep(self) -> None:
        self._dropped = [one for one in self._dropped if one() is not None]
        if sum(getattr(one(), "nbytes", 0) for one in self._dropped) > _DEAD_BYTES:
            self._dropped = []
            gc.collect()


class Replicas:
    """A worker's replicas of the skeletons that it met last."""

    def __init__(self, most: int, notices: Notices, as_originals: bool = False) -> None:
        """`as_originals` is for copies that must act as the user's own objects do under central inference."""
        self.notices, self.auditor = notices, changes.Auditor()
        self._most = most
        self._dropped_memory = _DroppedMemory()
        self._as_originals = as_originals
        self._replicas: dict[int, Replica] = {}

    def find(self, skeleton_id: int, others: Collection[int] | None) -> Replica:
        """The replica of this skeleton. `others` are those that may yet be used again, or None if that is unknown."""
        replicas = self._replicas
        replica = replicas.pop(skeleton_id, None) or Replica(self.notices, self._dropped_memory, self._as_originals)
        for other in list(replicas) if replicas else ():
            if len(replicas) >= self._most or (others is not None and other not in others):
                replicas.pop(other).drop()
        replicas[skeleton_id] = replica
        return replica
