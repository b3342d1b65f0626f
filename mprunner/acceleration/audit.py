"""Finds by their values the places that a policy changes in itself, which a graph cannot do for it."""

from __future__ import annotations

import collections
import functools
import itertools
import zlib
from typing import Any

import numpy as np
import torch

from mprunner.libraries import loaded_types
from mprunner.policy.adapter import forward_of
from mprunner.policy.calling import Policy
from mprunner.serialize import generators, walk
from mprunner.serialize.adapter import adapter_of_array, bytes_of, object_adapters

_MOST_NAMED = 3
_CALLABLE = "callable"  # a new attribute of this kind is taken for a cache
_NUMBERS_AND_TEXT = (bool, int, float, complex, str, bytes, np.generic, itertools.count)
_CONTAINERS = (dict, list, tuple, set, collections.deque)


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


def fingerprints(policy: Policy) -> dict[walk.Route, Any]:
    """Return something to compare for each place in a policy, also for an attribute that is None."""
    adapters = object_adapters()
    scratch = [kind for adapter in adapters for kind in adapter.scratch_types()]
    scratch += [torch.distributions.Distribution, *loaded_types(("torch.nn.utils.parametrizations", "_SpectralNorm"))]
    private = (
        "logging",
        "torch.jit",
        "tensordict",
        *(prefix for adapter in adapters for prefix in adapter.private_modules),
    )

    def enters(obj: Any) -> bool:
        is_private = str(type(obj).__module__).startswith(private) and forward_of(obj) is None
        return not (is_private or issubclass(type(obj), tuple(scratch)) or generators.kind_of(obj) or _is_array(obj))

    found: dict[walk.Route, Any] = {}
    skipped: set[walk.Route] = set()
    for value, path, holder in walk.walk(_root(policy), enters):
        if path[:-1] in skipped or (path and _is_derived(holder, path[-1][1])):
            skipped.add(path)
        elif not (generators.kind_of(value) or issubclass(type(value), tuple(scratch))):
            found[path] = _fingerprint(value)
    return found


def _is_derived(holder: Any, name: Any) -> bool:
    """Tell whether an attribute is a cache, or something that a library sets before it is read."""
    if not isinstance(name, str):
        return False
    if any(type(vars(base).get(name)) is functools.cached_property for base in type(holder).__mro__):
        return True
    if isinstance(holder, torch.nn.Module):  # noqa: SIM102
        if name == "training" or (name == "_buffers" and holder._forward_pre_hooks):  # as with `spectral_norm`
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
