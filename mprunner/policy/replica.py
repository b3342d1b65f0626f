"""`Replica`: a worker's private copy of a policy, which is kept as fresh as the snapshots that a `Publisher` makes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from mprunner.policy import structure
from mprunner.policy.agents import make_caller
from mprunner.policy.binding import Setting
from mprunner.policy.caller import Caller
from mprunner.policy.calling import DETERMINISTIC, Policy, is_wholly_accelerated, with_keyword
from mprunner.policy.own_changes import Changes, Loan, Turn
from mprunner.policy.pools import FrozenMembers, Pool
from mprunner.policy.publisher import header_of, read
from mprunner.policy.structure import LoadedPolicy
from mprunner.policy.weights import SharedWeights
from mprunner.serialize.garbage import DroppedMemory
from mprunner.shm import Columns, ShmHandle, attach
from mprunner.spaces.codec import Codec

_NO_WEIGHTS = SharedWeights(np.empty(0, np.uint8))

_untouched: set[int] = set()
"""The `id` of each replica of this process that no other can have changed since its last call.

Replicas can share a script's classes. So a load, or a new number, empties this set.
"""


class Replica:
    """One structure, loaded. Runners take turns on it, and none sees what another left behind.

    A runner's call is `renew`, `begin`, its steps, and `finish`.
    """

    _weights: SharedWeights  # of the snapshot, from `renew` to `finish`

    def __init__(self, dropped: DroppedMemory, as_original: bool, in_eval_mode: bool) -> None:
        self.loaded: LoadedPolicy | None = None
        self.interaction: str | None = None  # as in `Header`
        self._dropped = dropped
        self._as_original, self._in_eval_mode = as_original, in_eval_mode
        self._has_acted = False
        self._is_spent = False  # whether only a new load can undo what it may have changed
        self._is_incomplete = False  # whether it is known to be spent after every call
        self._caller: Caller | None = None
        self._policy: Any = None  # which that calls: the loaded one, with any `deterministic`
        self._keyword: tuple[bool, int] | None = None  # its `deterministic`, and the version of the other keywords
        self._callers: dict[Any, Any] = {}  # of the parts of a policy with pools
        self._turn: Turn | None = None
        self._has_begun = self._keeps = False

    def renew(
        self, where: ShmHandle | Columns, around_loading: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> LoadedPolicy:
        """Return the policy exactly as it was frozen. Loading it may run its code, such as a `__setstate__`.

        `where` is the snapshot's block, or for a worker that shares no memory the block's contents.
        """
        columns, segment_id = (attach(where), where[0]) if isinstance(where, tuple) else (where, None)
        self._weights, numbers = read(columns, segment_id)
        is_usable = self.loaded is not None and not self._is_spent and self._refresh(self.loaded)
        loaded = self.loaded if is_usable and self.loaded else self._load(columns, around_loading)
        if (numbers or loaded.numbers) and loaded.amend(numbers):
            _untouched.clear()
        if loaded.reads_originals and loaded.has_other_originals():
            loaded = self._load(columns, around_loading)
            loaded.amend(numbers)
        _untouched.add(id(self))
        return loaded

    def _refresh(self, loaded: LoadedPolicy) -> bool:
        """Bring the loaded policy's weights up to date. Returns False if only a new load can do that."""
        if id(self) not in _untouched and not loaded.reads_originals:
            with loaded.settings.in_place():
                for table in loaded.detector.changed_tables():
                    table.undo()
                    _untouched.clear()
        if not loaded.weights.is_up_to(self._weights):
            if not loaded.takes_new_weights():
                return False
            loaded.weights.renew(self._weights)
        return True

    def _load(self, columns: Columns, around_loading: Callable[[], AbstractContextManager[None]]) -> LoadedPolicy:
        earlier = None if self.loaded is None else self.loaded.leftovers()
        self.drop()
        _untouched.clear()
        header = header_of(columns)
        sys.path += [folder for folder in header.path if folder not in sys.path]
        with around_loading():
            loaded = structure.load(header.structure, self._weights, earlier, self._in_eval_mode)
        if self._as_original:
            for stand_in in loaded.stand_ins:
                stand_in.is_copy = False
        self.interaction, loaded.is_accelerated = header.interaction, is_wholly_accelerated(loaded.policy)
        if loaded.is_accelerated:
            loaded.detector  # noqa: B018
        self.loaded, self._is_spent = loaded, False
        return loaded

    def begin(self, keeps: bool) -> None:
        """Let the policy see its settings. `keeps` says that `finish` is to report what it changes in itself."""
        self._keeps = keeps
        if self.loaded is None or (self.loaded.is_accelerated and not self.loaded.switches):
            return  # a graph says when it has changed anything
        self._begin_turn()
        for switch in self.loaded.switches:  # `finish` undoes this, like all that the policy does to itself
            switch.to_eval_mode()

    def _begin_turn(self) -> None:
        loaded = self.loaded
        if loaded is None or self._has_begun:
            return
        self._is_spent = self._has_begun = True
        loaded.settings.enter()
        # Watching spares the next load. That does not pay for a structure that is used once, or is spent anyway.
        if self._keeps or loaded.is_accelerated or (self._has_acted and not self._is_incomplete):
            self._turn = Turn(loaded, self._weights, self._keeps, not self._as_original)
        self._has_acted = True

    def pause(self) -> None:
        """Take its settings out of their modules until `resume`, so that another policy can act in between."""
        if self._has_begun and self.loaded is not None:
            self.loaded.settings.undo()
            self.loaded.settings.leave()

    def resume(self) -> None:
        if self._has_begun and self.loaded is not None:
            self.loaded.settings.enter()

    def caller(
        self, observations: Codec, actions: Codec, pools: tuple[Pool, ...] = (), deterministic: bool | None = None
    ) -> Caller:
        """Return the caller of the policy that `begin` has prepared, with the loaded `pools` of its mixtures."""
        assert self.loaded is not None
        keyword = None if deterministic is None else (deterministic, self.loaded.numbers_version)
        if self._caller is None or keyword != self._keyword:
            self._caller, self._callers, self._keyword = None, {}, keyword
            self.loaded.bound_keywords.clear()  # of the callers that have just been dropped
            self._policy = self.loaded.policy
            if deterministic is not None:
                self._policy = Policy(with_keyword(self._policy, DETERMINISTIC, deterministic)[0])
        if self._caller is None or pools:
            setting = Setting(self.interaction, loaded=self.loaded, pools=pools, callers=self._callers)
            self._caller = make_caller(self._policy, observations, actions, setting)
        return self._caller

    def take_loan(self, loan: Loan) -> None:
        """Give the policy what it has changed in itself in a runner's earlier calls."""
        self._begin_turn()
        assert self._turn is not None
        self._turn.take_loan(loan)

    def finish(self, has_succeeded: bool) -> Changes | None:
        """End a call, and undo what the policy has changed in itself. Return that, if there is any and it is wanted."""
        if self.loaded is not None and self.loaded.is_written:
            self.loaded.is_written = False
            self._begin_turn()
        loaded, turn, self._turn = self.loaded, self._turn, None
        self._weights = _NO_WEIGHTS  # or it would keep the parent's memory mapped
        if not self._has_begun or loaded is None:
            return None
        self._has_begun = False
        try:
            if turn is None:
                return None
            changes = turn.changes() if has_succeeded else None
            self._is_incomplete = not loaded.detector.is_complete
            self._is_spent = not (has_succeeded and turn.undo())
            return changes
        finally:
            if self._is_spent:
                loaded.settings.undo()
                _untouched.clear()
            loaded.settings.leave()

    def drop(self) -> None:
        """Free the policy's memory."""
        if self.loaded is not None:
            self._dropped.add(self.loaded.weights.memory)
        self.loaded = self._caller = self._policy = None
        self._callers = {}
        self._dropped.sweep()


class Replicas:
    """A worker's replicas of the structures that it met last."""

    def __init__(self, most: int, as_originals: bool = False) -> None:
        """`as_originals` is for copies that must act as the user's own objects do under central inference."""
        self._most = most
        self._as_originals = as_originals
        self._dropped = DroppedMemory()
        self._replicas: dict[tuple[int, bool], Replica] = {}
        self.members = FrozenMembers(functools.partial(Replica, self._dropped, as_originals))

    def find(self, structure_id: int, others: Collection[int] | None, in_eval_mode: bool = False) -> Replica:
        """Return the replica of this structure. `others` are those that may be used again, or None for any.

        Eval mode has a replica of its own, so that evaluating between rollouts costs no load and no recording.
        """
        replicas, key = self._replicas, (structure_id, in_eval_mode)
        replica = replicas.pop(key, None)
        if replica is None:
            replica = Replica(self._dropped, self._as_originals, in_eval_mode)
        for other in list(replicas):
            is_needed = others is None or other[0] == structure_id or other[0] in others
            if len(replicas) >= self._most or not is_needed:
                replicas.pop(other).drop()
        replicas[key] = replica
        return replica
