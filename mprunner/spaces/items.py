"""Hands a batch to another library's data loader as its single items, without the cost of stacking them again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mprunner import libraries

Batch = dict[str, Any]
"""Arrays with a row for each item, nested in dicts and tuples."""


class LoaderAdapter(libraries.Adapter):
    """Lets one library's data loader take a batch that has been read as a whole."""

    def items_of(self, batch: Batch, count: int) -> Sequence[Batch]:
        """Return the `count` items of `batch`, in a sequence from which the loader can get `batch` back."""
        return [item_of(batch, at) for at in range(count)]


def items_of(batch: Batch, count: int) -> Sequence[Batch]:
    """Return the `count` items of `batch`, in the form that suits the data loader of this process."""
    adapter = next(iter(libraries.adapters(LoaderAdapter)), LoaderAdapter())
    return adapter.items_of(batch, count)


def item_of(node: Any, at: int) -> Any:
    """Return row `at` of every array in `node`."""
    if isinstance(node, dict):
        return {key: item_of(part, at) for key, part in node.items()}
    if isinstance(node, tuple):
        return tuple(item_of(part, at) for part in node)
    return node[at]
