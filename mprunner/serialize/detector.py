"""Tells in microseconds that nothing in a policy has changed, apart from its arrays' contents, or else where it has.

Pickling a small network's structure takes far longer than a short call, and nearly always gives the same bytes.
A `ChangeDetector` has a `Table` for each thing in the policy that can be assigned to, and asks the garbage collector
what all of those refer to. If they are the very same objects as before, nothing was assigned. Only otherwise does it
read the tables one by one.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mprunner.serialize import tables
from mprunner.serialize.adapter import object_adapters
from mprunner.serialize.survey import Survey
from mprunner.serialize.tables import Probes, Table
from mprunner.serialize.walk import Route, Way


class ChangeDetector:
    """Knows the objects in a policy, the route to each, and what each held when this was made.

    Args:
        root: the policy.
        arrays: its arrays and tensors, whose bytes the caller takes care of.
        loaded: says that `root` has come out of a pickle, or that only its attributes matter.
        left_out: objects that are not looked into.
        settings: the tables of what the policy's code names in the user's modules, by their names.

    Attributes:
        is_complete: whether it sees all that a pickle would. That holds only for types that are known here, and for
            classes that leave their pickling to Python.
        derives: whether loading runs code that may compute something from the attributes.
        is_plain: whether no class in it has its own way of being pickled, which may read or derive from a number.
        opaque: the objects that it cannot look into, and that may change.
    """

    def __init__(
        self,
        root: Any,
        arrays: Iterable[Any],
        loaded: bool = False,
        left_out: Iterable[Any] = (),
        settings: Mapping[str, Table] | None = None,
    ) -> None:
        survey = Survey({id(array): array for array in arrays}, loaded, left_out)
        survey.start(root, settings or {})
        self.is_complete, self.derives, self.opaque = survey.is_complete, survey.derives, survey.opaque
        self.is_plain = survey.is_plain
        self.origins, self.tables, self._top = survey.origins, survey.tables, survey.top
        self._empty = survey.empty
        self._moving: list[Table] = survey.unprobed  # which are read each time, as is any that has changed once
        self._steady = [table for table in self.tables.values() if not (table.is_fixed or table in self._moving)]
        self._probes: Probes | None = None
        pairs = survey.layout_probes()
        self._layout_probes, self._arrays = [probe for probe, _ in pairs], [array for _, array in pairs]
        self._layouts = [probe(array) for probe, array in pairs]
        self._routes: dict[int, Route] = {id(self._top): ()}

    def unchanged(self) -> bool:
        """Tell whether all is known to hold the same objects as before, and the arrays to lie in memory as they did."""
        return self.is_complete and not self.changed_tables() and not self.moved_arrays()

    def changed_tables(self) -> list[Table]:
        """Return the tables that do not hold their `before`."""
        doubtful = self.doubtful_tables()
        return [table for table in doubtful if not table.is_unchanged()] if doubtful else []

    def doubtful_tables(self) -> list[Table]:
        """Return the tables that may have changed, for a caller that reads them itself. All others have not."""
        if self._probes is not None and not any(self._empty):
            held, outline = self._probes.read()
            if outline == self._outline and len(held) == len(self._held) and all(map(operator.is_, held, self._held)):
                return self._moving
        self._sort_tables()
        return self._moving

    def _sort_tables(self) -> None:
        """Move the tables that have changed among those that are read each time, and make probes for the rest."""
        self._probes, probes, steady = None, Probes(), list[Table]()
        moving = [self.table_of(container, Way.ITEM) for container in self._empty if container]
        for table in self._steady:
            (steady if table.is_unchanged() else moving).append(table)
        for table in steady:
            table.add_probes(probes)
        self._steady, self._moving = steady, list(dict.fromkeys(self._moving + moving))
        self._empty = [container for container in self._empty if not container]
        self._held, self._outline = probes.read()
        self._probes = probes

    def keep_reading(self, table: Table) -> None:
        """Compare a table with its `before` on every check, so that the caller may change what that expects."""
        if table not in self._moving:
            self._probes, self._steady = None, [other for other in self._steady if other is not table]
            self._moving.append(table)

    def moved_arrays(self) -> list[Any]:
        """Return the arrays that have got another shape, dtype or memory."""
        layouts = list(map(operator.call, self._layout_probes, self._arrays))
        if layouts == self._layouts:
            return []
        moved = itertools.compress(self._arrays, map(operator.ne, layouts, self._layouts))
        return list({id(array): array for array in moved}.values())

    def route_of(self, obj: Any) -> Route:
        """Return the way to one of the objects in `origins`. It leads to the same object in any copy of the policy."""
        if id(obj) not in self._routes:
            origin = self.origins[id(obj)]
            self._routes[id(obj)] = (*self.route_of(origin.holder), (origin.way.value, origin.key))
        return self._routes[id(obj)]

    def find(self, route: Route) -> Any:
        """Return what lay at the end of `route` when this was made. Raises `LookupError` if there is no such place."""
        obj = self._top
        for way, key in route:
            obj = self.tables[id(obj), way].before[key]
        return obj

    def table_of(self, owner: Any, way: str) -> Table:
        """Return one of an object's tables. Raises `LookupError` if it has no such table."""
        if (id(owner), way) not in self.tables and way == Way.ITEM and any(owner is one for one in self._empty):
            self.tables[id(owner), way] = table = tables.items_of(owner)
            table.before = {}
        return self.tables[id(owner), way]

    def is_private(self, table: Table, key: Any) -> bool:
        """Tell whether a place is a library's own business, such as a cache or something set before it is read."""
        if self.origins[id(table.store)].is_private or key == "gauss_next":  # a part of a generator's state
            return True
        return table.way is Way.FIELD and any(one.is_derived(table.store, key) for one in object_adapters())

    def places_holding(self, objects: Sequence[Any]) -> tuple[list[tuple[Table, Any]], set[int]]:
        """Return the places that hold any of `objects`, also inside a tuple or the like, and the ids of all those."""
        held, count, places = set(map(id, objects)), 0, list[tuple[Table, Any]]()
        while count < len(held):
            count = len(held)
            places = [
                (table, key) for table in self.tables.values() for key, one in table.before.items() if id(one) in held
            ]
            held |= {id(table.store) for table, _ in places if table.is_fixed}
        return [(table, key) for table, key in places if not table.is_fixed or table.store is self._top], held
