"""Nested dicts and tuples of leaves, as Dict and Tuple spaces give them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np


def apply(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Return `tree` with `function(leaf, *matching leaves of others)` in place of each leaf. None stays."""
    if tree is None:
        return None
    if type(tree) is np.ndarray:  # the common case, and much quicker to test than `Mapping`
        return function(tree, *others)
    if isinstance(tree, Mapping):
        return {key: apply(function, tree[key], *(other[key] for other in others)) for key in tree}
    if isinstance(tree, tuple):
        children = [apply(function, *nodes) for nodes in zip(tree, *others, strict=True)]
        return type(tree)(*children) if hasattr(tree, "_fields") else tuple(children)
    return function(tree, *others)


def apply_with_lists(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Do as `apply` does for a recurrent state, in which a list is a container too."""
    return apply(functools.partial(_on_node, function), tree, *others)


def _on_node(function: Callable[..., Any], node: Any, *same: Any) -> Any:
    """Enter a list. As an inner function this would be a cycle, and keep what `function` holds until a collection."""
    if type(node) is list:
        return [apply_with_lists(function, *items) for items in zip(node, *same, strict=True)]
    return function(node, *same)


def leaves(tree: Any) -> list[Any]:
    """Return the leaves of `tree`, depth first."""
    found: list[Any] = []
    apply(found.append, tree)
    return found


def refill(tree: Any, values: Iterable[Any]) -> Any:
    """Return `tree` with its leaves replaced by `values`, in the order of `leaves`."""
    remaining = iter(values)
    return apply(lambda _: next(remaining), tree)


def from_paths(items: Iterable[tuple[tuple[Any, ...], Any]]) -> dict[Any, Any]:
    """Build nested dicts from `(keys, leaf)` pairs."""
    root: dict[Any, Any] = {}
    for path, leaf in items:
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = leaf
    return root
