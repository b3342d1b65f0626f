"""Finds where a policy has changed itself while it acted. The change is lost when the call ends, which few expect.

An `Audit` walks the whole policy, which costs as much as a hundred forward passes of a small network. So a replica
compares one only after a call for which its `ChangeDetector` and a memcmp of the weights cannot vouch.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
import zlib
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from mprunner import interrupts, notices
from mprunner.policy.adapter import forward_of
from mprunner.policy.calling import Policy
from mprunner.serialize import generators, walk
from mprunner.serialize.adapter import adapter_of_array, bytes_of, object_adapters

_MOST_NAMED = 3
_CALLABLE = "callable"  # a new attribute of this kind is taken for a cache
_NUMBERS_AND_TEXT = (bool, int, float, complex, str, bytes, np.generic, itertools.count)
_CONTAINERS = (dict, list, tuple, set, collections.deque)


class _Unread(NamedTuple):
    """Stands for the fingerprint of an array whose values will be read later."""

    view: Any


class Audit:
    """What a policy is like at one moment, to be compared with what it is like later.

    Args:
        policy: the policy.
        with_streams: whether a draw from one of its generators, or a new key, counts as a change.
        restorable: arrays whose values `report` can put back. They are read only then, so the audit stays valid
            when they are given new weights.
    """

    def __init__(self, policy: Policy, with_streams: bool = False, restorable: Iterable[Any] = ()) -> None:
        self._policy = policy
        self._with_streams = with_streams
        self._before: dict[walk.Route, Any] | None = None
        with interrupts.held(but_ctrl_c=True), contextlib.suppress(Exception):  # a warning is not worth a call
            self._before = fingerprints(policy, with_streams, set(map(id, restorable)))

    def report(self, restore: Callable[[], Any]) -> None:
        """Warn if the policy is different now. `restore` gives the restorable arrays the values to compare with."""
        if names := self.changed(restore):
            name = name_of(self._policy)
            notices.warn_once(
                f"the policy {name} changes {', '.join(map(repr, names))} while it acts. Each call starts again "
                "from the policy that you pass, so that change is lost. Keep what must last as recurrent state:\n"
                "    def initial_state(self, batch_size): return np.zeros((batch_size, ...))\n"
                '    def __call__(self, obs, state): return {"action": ..., "state": new_state}\n'
                "Update counters and statistics in your own loop, and call eval() on a module with BatchNorm.",
                topic=f"{name} changes itself",
            )

    def changed(self, restore: Callable[[], Any] = bool) -> list[str]:
        """Return the names of the first few places that are different now."""
        paths = []
        with interrupts.held(but_ctrl_c=True), contextlib.suppress(Exception):
            if self._before is not None:
                after = fingerprints(self._policy, self._with_streams)
                restore()
                read = {path: _fingerprint(one.view) for path, one in self._before.items() if type(one) is _Unread}
                paths = differing(self._before | read, after)
        return list(dict.fromkeys(walk.name_of(path) or "itself" for path in paths))


def changed_in(audits: list[Audit]) -> list[str]:
    """Return the names of the places that have changed in any of these policies."""
    return [name for audit in audits for name in audit.changed()]


class Auditor:
    """Spaces out the audits of policies that no detector vouches for, such as those that are loaded on every call."""

    def __init__(self) -> None:
        self._occasions = collections.Counter[str]()

    def is_due(self, name: str) -> bool:
        """Count an occasion to audit the policy `name`. The first, second, fourth and so on are due."""
        self._occasions[name] += 1
        return is_power_of_two(self._occasions[name])


def is_power_of_two(count: int) -> bool:
    """Tell whether a positive count is 1, 2, 4 and so on, for work that should be done ever more rarely."""
    return count.bit_count() == 1


def name_of(policy: Policy) -> str:
    """Return the name of a policy's class or function, for messages."""
    obj = policy.obj
    while type(obj) is functools.partial:
        obj = obj.func
    if type(obj) is dict:
        return "/".join(sorted({name_of(one) for one in obj.values() if isinstance(one, Policy)}))
    return obj.__qualname__ if inspect.isfunction(obj) or inspect.ismethod(obj) else type(obj).__qualname__


def differing(before: dict[walk.Route, Any], after: dict[walk.Route, Any]) -> list[walk.Route]:
    """Return the first few outermost places whose fingerprints differ."""
    paths: list[walk.Route] = []
    for path, now in after.items():
        is_changed = now != before[path] if path in before else path[:-1] in before and now != _CALLABLE
        if is_changed and not any(path[: len(outer)] == outer for outer in paths):
            paths.append(path)
        if len(paths) == _MOST_NAMED:
            break
    return paths


def fingerprint_at(policy: Policy, path: walk.Route) -> Any:
    """Return the fingerprint of one place. It also differs once that holds another object with the same values."""
    try:
        value = walk.get(_root(policy), path)
    except LookupError:
        return None
    return id(value), _fingerprint(value)


def _root(policy: Policy) -> Any:
    return policy.obj, functools.partial(print, **policy.kwargs)


def fingerprints(policy: Policy, with_streams: bool = False, unread: Collection[int] = ()) -> dict[walk.Route, Any]:
    """Return something to compare for each place in a policy, also for an empty one such as an attribute that is None.

    `unread` has the `id` of each array whose values are to be read later.
    """
    adapters = object_adapters()
    scratch = tuple(kind for adapter in adapters for kind in adapter.scratch_types())
    private = ("logging", *(prefix for adapter in adapters for prefix in adapter.private_modules))

    def enters(obj: Any) -> bool:
        is_private = str(type(obj).__module__).startswith(private) and forward_of(obj) is None
        return not (is_private or issubclass(type(obj), scratch) or generators.kind_of(obj) or _is_array(obj))

    found: dict[walk.Route, Any] = {}
    skipped: set[walk.Route] = set()
    for value, path, holder in walk.walk(_root(policy), enters):
        if path[:-1] in skipped or (path and _is_derived(holder, path[-1][1])):
            skipped.add(path)
        elif generators.kind_of(value) or any(adapter.is_key(value) for adapter in adapters):
            if with_streams:
                found[path] = bytes_of(value) if _is_array(value) else generators.state_bytes(value)
        elif id(value) in unread:
            adapter = adapter_of_array(value)
            found[path] = _Unread(value.view() if adapter is None else adapter.view_of(value))
        elif not issubclass(type(value), scratch):
            found[path] = _fingerprint(value)
    return found


def _is_derived(holder: Any, name: Any) -> bool:
    """Tell whether an attribute is a cache, or something that a library sets before it is read."""
    if not isinstance(name, str):
        return False
    if any(type(vars(base).get(name)) is functools.cached_property for base in type(holder).__mro__):
        return True
    return name == "__wrapped__" or any(adapter.is_derived(holder, name) for adapter in object_adapters())


def _is_array(obj: Any) -> bool:
    return issubclass(type(obj), np.ndarray) or adapter_of_array(obj) is not None


def _fingerprint(value: Any) -> Any:
    if issubclass(type(value), _NUMBERS_AND_TEXT):
        return value if type(value) in (str, bytes, int) else repr(value)
    if issubclass(type(value), _CONTAINERS):
        is_long = len(value) > walk.MOST_ITEMS and isinstance(value, list | collections.deque)
        return len(value), id(value[-1]) if is_long else None
    if _is_array(value):
        values = bytes_of(value)
        return None if values is None else (tuple(value.shape), zlib.crc32(values))
    return _CALLABLE if callable(value) else value is None
