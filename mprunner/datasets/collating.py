"""Lets a torch `DataLoader` take a whole batch by one array of indices, with no change to the loader."""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # a `DataLoader` takes any object, but its annotation asks for this
    from torch.utils.data import Dataset

    _Base = Dataset[dict[str, Any]]
else:
    _Base = object


class Batched(_Base):
    """A map-style dataset whose `__getitem__` also takes an array."""

    def __getitem__(self, index: Any) -> dict[str, Any]:
        raise NotImplementedError

    def __getitems__(self, indices: Sequence[int]) -> Sequence[dict[str, Any]]:
        """What a `DataLoader` calls for each batch. A `collate_fn` of the user's sees a sequence of items."""
        if (data := sys.modules.get("torch.utils.data")) is not None:
            data._utils.collate.default_collate_fn_map.setdefault(_FirstItem, _collate)
        return _Items.of(self[np.fromiter(indices, np.int64, len(indices))], len(indices))


class _FirstItem(dict[str, Any]):
    """torch chooses how to collate by the type of a batch's first item."""

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class _Items(collections.UserList[dict[str, Any]]):
    """A batch's items. Those after the first are cut out only if someone looks at them."""

    batch: dict[str, Any]
    first: _FirstItem
    rows: int
    looks = 0

    @classmethod
    def of(cls, batch: dict[str, Any], rows: int) -> Sequence[dict[str, Any]]:
        if not rows:
            return []
        items = cls.__new__(cls)
        items.batch, items.first, items.rows = batch, _FirstItem(_row(batch, 0)), rows
        return items

    @functools.cached_property
    def data(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [self.first, *(_row(self.batch, at) for at in range(1, self.rows))]

    def __getitem__(self, index: Any) -> Any:
        self.looks += 1
        return self.first if index == 0 and "data" not in vars(self) else self.data[index]

    def __reduce__(self) -> Any:
        return list, (self.data,)


def _row(node: Any, at: int) -> Any:
    if isinstance(node, dict):
        return {key: _row(part, at) for key, part in node.items()}
    return tuple(_row(part, at) for part in node) if isinstance(node, tuple) else node[at]


def _collate(items: Sequence[dict[str, Any]], *, collate_fn_map: Any = None) -> Any:
    torch = sys.modules["torch"]
    if type(items) is _Items and items.looks == 1 and "data" not in vars(items):  # torch's own look, so no change
        return _as_collated(items.batch, torch.from_numpy)
    return torch.utils.data._utils.collate.collate(list(map(dict, items)), collate_fn_map=collate_fn_map)


def _as_collated(node: Any, from_numpy: Callable[[np.ndarray], Any]) -> Any:
    """What torch's own function makes of the items."""
    if type(node) is np.ndarray:
        return from_numpy(node) if node.dtype != object else node.tolist()
    if isinstance(node, dict):
        return {key: _as_collated(part, from_numpy) for key, part in node.items()}
    return [_as_collated(part, from_numpy) for part in node]
