"""What a policy changes in itself while it acts, in a worker. `kept` has the parent's side.

    parent ── Loan: what this runner has changed so far ──► Turn.take_loan
                                                            the steps
    parent ◄── Changes: all of that, as it is now ───────── Turn.changes
                                                            Turn.undo, for the next runner

So a worker keeps none of it, and its replacement can do the same job again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container
from typing import Any, NamedTuple, NoReturn

import numpy as np

from mprunner import interrupts
from mprunner.policy.structure import LoadedPolicy, SerializedPolicy
from mprunner.policy.weights import SharedWeights, same_bytes
from mprunner.serialize import bundles, walk
from mprunner.serialize.adapter import adapter_of_array, object_adapters
from mprunner.serialize.bundles import Bundle
from mprunner.serialize.detector import ChangeDetector
from mprunner.serialize.survey import POLICY
from mprunner.serialize.tables import CONTAINERS, KINDS, MISSING, Contents, Items, Table, has_fields
from mprunner.serialize.walk import Route, Way

LOOSE = (Way.MEMBER.value, "loose")
"""The first step of a route that leads into `Loan.loose`, and not into the policy."""


class Changes(NamedTuple):
    """The places in which a runner's copy differs from the snapshot, and a list of their values."""

    places: list[Route]
    values: Bundle  # whose `known` are routes


class Loan(NamedTuple):
    """What to write into a runner's copy before it acts. The `known` of each bundle are routes."""

    bundles: list[Bundle]  # each of a list
    writes: list[tuple[Route, int, int, Route]]  # a place, a bundle, an index in that, and a route below the place
    loose: Bundle | None = None  # of a list of the objects that those refer to and that the policy has no longer


class _Place(NamedTuple):
    kind: type[Table]
    store: Any
    key: Any


def name_of(route: Route) -> str:
    """Spell the route to a place as a user would write it."""
    name = walk.name_of([step for step in route if step[0] != Way.WHOLE][2 if route[0][1] == POLICY else 0 :])
    return repr(name) if name else "itself"


def refuse(route: Route, reason: str) -> NoReturn:
    raise TypeError(f"policy: it changes {name_of(route)} while it acts, which cannot be kept, since {reason}")


class Turn:
    """One runner's call on a loaded policy, whose settings are in place."""

    def __init__(self, loaded: LoadedPolicy, weights: SharedWeights, keeps: bool, to_host: bool) -> None:
        """`weights` are the snapshot's. Without `keeps` there are no `changes`. `to_host` is as in `bundles.pack`."""
        self._loaded, self._detector, self._weights = loaded, loaded.detector, weights
        self._keeps, self._to_host = keeps, to_host
        self._places: dict[Route, _Place] = {}
        self._opaque = [(obj, _fingerprint(obj)) for obj in self._detector.opaque] if keeps else []

    def take_loan(self, loan: Loan) -> None:
        try:
            loose = None if loan.loose is None else self._loose(loan.loose)
            values = [
                Bundle(data, [self._find(route, loose) for route in known]).unpack() for data, known in loan.bundles
            ]
            stores = [self._store_at(route, loose) for route, *_ in loan.writes]
        except LookupError as error:
            raise ValueError(
                f"policy: expected it to have {name_of(error.args[0])}, which it has changed in earlier calls. "
                "After load_state_dict, pass the policy that the state was saved with"
            ) from None
        self._loaded.weights.version += 1  # for what a graph has worked out from them
        for store, (route, number, index, below) in zip(stores, loan.writes, strict=True):
            (way, key), value = route[-1], values[number][index]
            if not below:
                KINDS[way].put(store, key, value)
            else:
                bundles.put_below(store if way == Way.WHOLE else KINDS[way].get(store, key), below, value)
            if route[0] != LOOSE:
                self._places[route] = _Place(KINDS[way], store, key)

    def _loose(self, bundle: Bundle) -> ChangeDetector:
        known = [self._find(route, None) for route in bundle.known]
        return ChangeDetector(Bundle(bundle.data, known).unpack(), (), True, known)

    def _find(self, route: Route, loose: ChangeDetector | None) -> Any:
        try:
            return loose.find(route[1:]) if loose and route[0] == LOOSE else self._detector.find(route)
        except LookupError:
            raise LookupError(route) from None

    def _store_at(self, route: Route, loose: ChangeDetector | None) -> Any:
        store = self._find(route[:-1], loose)
        if not can_have(store, route[-1][0]):
            raise LookupError(route)
        return store

    def changes(self) -> Changes | None:
        """Look for changes, after the last step. Return them if they are to be kept and there are any."""
        detector, weights = self._detector, self._loaded.weights
        for download in weights.downloads:
            download()
        self._tables, self._moved = detector.changed_tables(), detector.moved_arrays()
        self._has_written = not weights.holds(self._weights.values)
        if not self._keeps or not (self._tables or self._moved or self._has_written or self._places or self._opaque):
            return None
        for table in self._tables:
            for key in [None] if isinstance(table, Items) else _changed_keys(table):
                self._add(table, key)
        opaque = [obj for obj, before in self._opaque if _fingerprint(obj) != before]
        copied = self._add_opaque(opaque)
        self._add_arrays(may_lie_in_opaque=bool(opaque))
        if not self._places:
            return None
        bundle = self._pack(detector.origins.keys() - copied if copied else detector.origins)
        if not self._places:
            return None
        return Changes(list(self._places), Bundle(bundle.data, list(map(detector.route_of, bundle.known))))

    def _add(self, table: Table, key: Any) -> None:
        if not self._detector.is_private(table, key):
            self._add_place(Contents if isinstance(table, Items) else type(table), table.store, key)

    def _add_place(self, kind: type[Table], store: Any, key: Any) -> None:
        route = (*self._detector.route_of(store), (kind.way.value, None if kind is Contents else key))
        self._places.setdefault(route, _Place(kind, store, key))

    def _add_opaque(self, changed: list[Any]) -> set[int]:
        """Add the places of the changed objects that cannot be looked into. Return the ids of what must be copied."""
        for obj in changed:
            if isinstance(obj, CONTAINERS):
                self._add_place(Contents, obj, None)
            elif callable(obj) or len(self._detector.route_of(obj)) <= 2:  # yours would be replaced by a copy
                refuse(self._detector.route_of(obj), f"a {type(obj).__name__} hides where. Make that recurrent state")
        places, copied = self._detector.places_holding([obj for obj in changed if not isinstance(obj, CONTAINERS)])
        for table, key in places:
            self._add(table, key)
        return copied

    def _add_arrays(self, may_lie_in_opaque: bool) -> None:
        loaded, origins, changed = self._loaded, self._detector.origins, list(self._moved)
        if self._has_written:
            pairs = zip(loaded.arrays, map(loaded.weights.bytes_at, loaded.spans), loaded.spans, strict=True)
            written = [
                (one, memory) for one, memory, span in pairs if not same_bytes(memory, self._weights.values[span])
            ]
            wholes = [memory for one, memory in written if id(one) in origins and one.nbytes == len(memory)]
            changed += [one for one, memory in written if not any(_is_part_of(memory, whole) for whole in wholes)]
        for array in changed:
            if id(array) in origins:
                self._add_place(Contents, array, None)
            elif not may_lie_in_opaque:
                refuse(((Way.ATTRIBUTE, POLICY),), "it writes to an array that none of its attributes holds")
        for array in self._moved:
            if isinstance(array, np.ndarray):
                refuse(self._detector.route_of(array), "it gives that array another shape. Assign a new one")

    def _pack(self, known: Container[int]) -> Bundle:
        """Pickle the values of all places, but for those that are caches and cannot be."""
        values = {route: kind.get(store, key) for route, (kind, store, key) in self._places.items()}
        try:
            return bundles.pack(list(values.values()), known, self._loaded.array_at, self._to_host)
        except Exception as error:
            if interrupts.came_from_handler(error):
                raise
        for route, value in values.items():
            with interrupts.held(but_ctrl_c=True):
                try:
                    bundles.pack(value, known)
                except Exception as error:
                    if not self._is_cache(self._places.pop(route), value):
                        refuse(
                            route, f"that cannot be pickled: {error}. If it is a cache, leave it out with __getstate__"
                        )
        return bundles.pack([values[route] for route in self._places], known, self._loaded.array_at, self._to_host)

    def _is_cache(self, place: _Place, value: Any) -> bool:
        """Tell whether a value is one that each copy makes for itself: compiled code, or what pickles leave out."""
        if place.kind is Contents:
            return False
        if self._detector.table_of(place.store, place.kind.way).before.get(place.key) is None and callable(value):
            return True
        if place.kind.way is not Way.FIELD:
            return False
        state = place.store.__getstate__()
        return isinstance(state, dict) and state.get(place.key, MISSING) is not value

    def undo(self) -> bool:
        """After `changes`, make the policy what the snapshot has. Returns False if that takes a new load."""
        if self._moved or not self._detector.is_complete:
            return False
        for table in self._tables:
            table.undo()
        if self._has_written:
            self._loaded.weights.renew(self._weights)
        return True


def _changed_keys(table: Table) -> list[Any]:
    return [key for key in table.changed_keys() if not _is_as_good(table.before.get(key), table.get(table.store, key))]


def _is_as_good(old: Any, new: Any) -> bool:
    """Tell whether an array that can never change has been replaced by an equal one, as a jitted function does."""
    adapter = adapter_of_array(old)
    return adapter is not None and not adapter.layout_probes and not bundles.differences(old, new)


def _is_part_of(memory: np.ndarray, whole: np.ndarray) -> bool:
    """Tell whether an array is a view of a larger one, and so has no contents of its own to keep."""
    return len(memory) < len(whole) and 0 <= memory.ctypes.data - whole.ctypes.data <= len(whole) - len(memory)


def can_have(store: Any, way: str) -> bool:
    """Tell whether an object that a route has led to can have a place of this way."""
    if way == Way.WHOLE:
        return isinstance(store, CONTAINERS) or hasattr(type(store), "__array__")
    return store is not None and (way != Way.FIELD or has_fields(type(store)))


def _fingerprint(obj: Any) -> Any:
    """Return what differs once an object has changed, or None for one that its holder has made while being loaded."""
    for adapter in object_adapters():
        if adapter.is_opaque(type(obj)):
            return adapter.state_of_opaque(obj)
    with interrupts.held(but_ctrl_c=True), contextlib.suppress(Exception):
        serialized = SerializedPolicy(obj, as_original=True)
        return serialized.structure, serialized.weights.read().tobytes()
    return None
