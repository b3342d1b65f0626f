"""`Tracker`: follows the user's policy from call to call, and takes it apart again only when that is needed.

New weights need no new structure. Neither does a number that has been assigned, such as a decaying epsilon. It is
listed in `numbers`, and written into each copy by `LoadedPolicy.amend`.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import pickle
from collections.abc import Container
from typing import Any, TypeAlias

from mprunner.infos.entries import NUMBER_TYPES
from mprunner.policy import culprits
from mprunner.policy.calling import DETERMINISTIC, Policy, for_each_part, is_by_agent, is_named
from mprunner.policy.structure import SerializedPolicy
from mprunner.serialize.detector import ChangeDetector
from mprunner.serialize.tables import KINDS, Table
from mprunner.serialize.walk import Route, Way

PlaceKey: TypeAlias = tuple[int, str, Any]
"""Names a place in this process: the `id` of its table's store, that table's way, and its key."""

MOST_NUMBER_BYTES = 1 << 12  # of the pickle of `numbers`
_READ_EARLY = (DETERMINISTIC, "is_cuda")  # when a policy is bound or pickled


def is_power_of_two(count: int) -> bool:
    """Tell whether a positive count is 1, 2, 4 and so on, for work that should be done ever more rarely."""
    return count.bit_count() == 1


class Original:
    """The user's policy, and what it was taken apart into."""

    def __init__(self, policy: Policy, serialized: SerializedPolicy, by_attributes: bool) -> None:
        self.policy, self.serialized = policy, serialized
        self.is_watched = False  # whether `detector` has been made
        self._by_attributes = by_attributes

    @functools.cached_property
    def detector(self) -> ChangeDetector:
        """Read this first before anyone can have changed the policy, or not at all."""
        serialized = self.serialized
        settings = None if serialized.search is None else serialized.search.watched()
        arrays = serialized.weights.arrays
        detector = ChangeDetector(self.policy, arrays, self._by_attributes, serialized.left_out, settings)
        self.is_watched = True
        return detector

    def watch(self) -> None:
        """Make the detector now."""
        self.detector  # noqa: B018


class Tracker:
    """Keeps `original` and `numbers` true to the policy that `update` is given.

    Attributes:
        numbers: the places that hold another number than in `original`'s structure, each with that number.
        pickled_numbers: their pickle, or no bytes if there are none.
    """

    def __init__(self, purpose: str, other_ways: str, as_original: bool = False, by_attributes: bool = False) -> None:
        """The texts are for the error of a policy that cannot be pickled. `as_original` is as in `SerializedPolicy`.

        `by_attributes` trusts a class's own way of being pickled to read nothing but its attributes.
        """
        self.original: Original | None = None
        self.numbers: dict[Route, Any] = {}
        self.pickled_numbers = b""
        self._serialize = functools.partial(
            culprits.serialized_or_explained, purpose=purpose, other_ways=other_ways, as_original=as_original
        )
        self._by_attributes = by_attributes
        self._policy: Policy | None = None  # a private one, which stays the same while users make new ones
        self._misses = 0  # calls in a row on which that has had to be taken apart again

    def update(self, given: Any, ignored: Container[PlaceKey] = ()) -> bool:
        """Follow `given`, and tell whether it has been taken apart anew. The places `ignored` may go stale."""
        is_same = self._adopt(given)
        if is_same and self.is_current(ignored):
            self._misses = 0
            return False
        assert self._policy is not None
        self.original, self.numbers, self.pickled_numbers = None, {}, b""
        original = Original(self._policy, self._serialize(self._policy), self._by_attributes)
        self._misses = self._misses + 1 if is_same else 0
        if is_power_of_two(self._misses):  # ever more rarely, should a detector not pay
            original.watch()
        self.original = original
        return True

    def _adopt(self, given: Any) -> bool:
        """Make `_policy` stand for `given`, and tell whether it is the same object as before."""
        own = self._policy
        if own is not None and given is own.obj and vars(own) == {**_BARE, "obj": given}:
            return True
        policy = given if isinstance(given, Policy) else Policy(given)
        if own is not None and _take_keywords(own, policy):
            return True
        self._policy = _private(policy)
        return False

    def is_current(self, ignored: Container[PlaceKey]) -> bool:
        """Bring `numbers` up to date, and tell whether nothing else is new but the values of arrays."""
        if self.original is None or not self.original.is_watched:
            return False
        detector = self.original.detector
        if not detector.is_complete or detector.moved_arrays():
            return False
        numbers: dict[Route, Any] = {}
        for table in detector.doubtful_tables():
            if not _add_numbers(numbers, detector, table, ignored):
                return False
        self.numbers, self.pickled_numbers = numbers, pickle.dumps(numbers) if numbers else b""
        return len(self.pickled_numbers) <= MOST_NUMBER_BYTES


_BARE: dict[str, Any] = {"method": None, "outputs": None, "kwargs": {}}


def _add_numbers(
    numbers: dict[Route, Any], detector: ChangeDetector, table: Table, ignored: Container[PlaceKey]
) -> bool:
    """Add a table's new numbers, and tell whether it has no other change."""
    store, way = id(table.store), str(table.way)
    if (store, Way.WHOLE, None) in ignored:
        return True
    now, before = table.read(), table.before
    if list(now) != list(before):
        now, before = ({k: v for k, v in one.items() if (store, way, k) not in ignored} for one in (now, before))
        if list(now) != list(before):
            return False
    for key in itertools.compress(now, map(operator.is_not, now.values(), before.values())):
        if (store, way, key) in ignored:
            continue
        route = detector.route_of(table.store)
        is_number = type(now[key]) in NUMBER_TYPES and type(before[key]) in NUMBER_TYPES
        can_be_written = KINDS.get(way) is type(table) and Way.MEMBER not in dict(route)
        if not (is_number and can_be_written and detector.is_plain) or key in _READ_EARLY:
            return False
        numbers[*route, (way, key)] = now[key]
    return True


def _private(policy: Policy) -> Policy:
    own = object.__new__(type(policy))
    vars(own).update(vars(policy), kwargs=dict(policy.kwargs))
    if is_by_agent(own.obj):
        own.obj = for_each_part(own.obj, _private)
    return own


def _take_keywords(own: Policy, given: Policy) -> bool:
    """Give `own` the values of `given`'s keywords, and tell whether the two are otherwise the same."""
    mine, theirs = vars(own), vars(given)
    if type(own) is not type(given) or mine.keys() != theirs.keys() or list(own.kwargs) != list(given.kwargs):
        return False
    for name, value in theirs.items():
        if value is not mine[name] and name != "kwargs" and not _is_alike(name, mine[name], value):
            return False
    own.kwargs.update(given.kwargs)
    return True


def _is_alike(name: str, own: Any, given: Any) -> bool:
    if name != "obj":
        return type(own) is type(given) and isinstance(own, str | int | tuple | dict) and own == given
    if inspect.ismethod(own):  # `agent.act` is a new object each time that it is written
        return inspect.ismethod(given) and own == given
    if not (type(own) is type(given) is dict and list(own) == list(given)):
        return False
    pairs = list(zip(own.values(), given.values(), strict=True))
    mine, theirs = list(map(id, own.values())), list(map(id, given.values()))
    shares_alike = len(set(mine)) == len(set(theirs)) == len(set(zip(mine, theirs, strict=True)))
    return shares_alike and all(
        one == other if is_named(one) or is_named(other) else _take_keywords(one, other) for one, other in pairs
    )
