"""Lets a torch `DataLoader` take a whole batch at once, with no change to the loader.

The loader asks a dataset for a list of items and stacks them. Here that list remembers the batch that it stands for,
and torch's own collate function, which dispatches on the type of the first item, is given that batch instead.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate

from mprunner.spaces.items import Batch, LoaderAdapter, item_of


class DataLoaderAdapter(LoaderAdapter):
    """Gives items that the default collate function need not stack. A user's `collate_fn` sees ordinary ones."""

    def items_of(self, batch: Batch, count: int) -> Sequence[Batch]:
        if not count:
            return []
        collate.default_collate_fn_map.setdefault(_FirstItem, _collate)
        items = _Items.__new__(_Items)  # without the list that `__init__` would make
        items.batch, items.first, items.rows = batch, _FirstItem(item_of(batch, 0)), count
        return items


class _FirstItem(dict[str, Any]):
    """A batch's first item, by whose type torch chooses `_collate`."""

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class _Items(collections.UserList[Batch]):
    """A batch's items. Those after the first are cut out only if someone looks at them."""

    batch: Batch
    first: _FirstItem
    rows: int
    looks = 0

    @functools.cached_property
    def data(self) -> list[Batch]:  # type: ignore[override]
        return [self.first, *(item_of(self.batch, at) for at in range(1, self.rows))]

    def __getitem__(self, index: Any) -> Any:
        self.looks += 1
        return self.first if index == 0 and "data" not in vars(self) else self.data[index]

    def __reduce__(self) -> Any:
        return list, (self.data,)


def _collate(items: Sequence[Batch], *, collate_fn_map: Any = None) -> Any:
    """Return the batch behind `items`, unless someone other than torch has looked at them and may have changed them."""
    if type(items) is _Items and items.looks == 1 and "data" not in vars(items):
        return _as_collated(items.batch)
    return collate.collate(list(map(dict, items)), collate_fn_map=collate_fn_map)


def _as_collated(node: Any) -> Any:
    """Convert a batch to what torch's own function would make of its items."""
    if type(node) is np.ndarray:
        return torch.from_numpy(node) if node.dtype != object else node.tolist()
    if isinstance(node, dict):
        return {key: _as_collated(part) for key, part in node.items()}
    return [_as_collated(part) for part in node]
