"""`Ragged`: items of varying size, kept as flat values with offsets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mprunner import tree


@dataclass(slots=True)  # not frozen, which would double the cost of each item
class Run:
    """Consecutive elements of one space: an array (or nested items) for each leaf of `template`."""

    template: Any
    leaves: list[Any]
    length: int

    def batch(self) -> Any:
        """Return the elements as `gymnasium.vector.utils.batch_space` arranges them."""
        if self.template == 0 and type(self.leaves[0]) is np.ndarray:
            return self.leaves[0]
        return tree.refill(self.template, (leaf if hasattr(leaf, "dtype") else tuple(leaf) for leaf in self.leaves))

    def element(self, at: int) -> Any:
        """Return one element, nested as its space is."""
        if self.template == 0:
            return self.leaves[0][at]
        return tree.refill(self.template, (leaf[at] for leaf in self.leaves))


class Form:
    """The way in which one kind of item is made of parts, each of which is a run of elements.

    Stored pickles of a `Ragged` name the subclasses in `forms`, and their fields.
    """

    def divide(self, item: Any, name: str) -> list[Any]:
        """Return each part of `item`, as `forms.Elements` or as a batch. `name` is for error messages."""
        raise NotImplementedError

    def build(self, runs: Sequence[Run]) -> Any:
        """Build an item from its parts."""
        raise NotImplementedError

    def arrange(self, parts: list[Any]) -> Any:
        """Arrange one value for each part as `Ragged.values` and `Ragged.offsets` present them."""
        return parts[0]


@dataclass(frozen=True)
class Part:
    """One part of every item: item k has the elements `offsets[k]:offsets[k + 1]` of `leaves`."""

    template: Any
    leaves: list[Any]
    offsets: np.ndarray

    def run(self, row: int) -> Run:
        """Return the elements of one item."""
        start, stop = int(self.offsets[row]), int(self.offsets[row + 1])
        return Run(self.template, [leaf[start:stop] for leaf in self.leaves], stop - start)

    def select(self, rows: np.ndarray) -> Part:
        """Return the part of these items alone, as views if they are consecutive and otherwise as copies."""
        if len(rows) == len(self.offsets) - 1 and (rows == np.arange(len(rows))).all():
            return self
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        where = spans(starts, lengths)
        return Part(self.template, [leaf[where] for leaf in self.leaves], offsets_of(lengths))


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Return where each item begins, followed by where the last one ends."""
    return np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))


def spans(starts: np.ndarray, lengths: np.ndarray) -> slice | np.ndarray:
    """Return an index that takes `lengths[k]` elements from each `starts[k]`, one after another."""
    offsets = offsets_of(lengths)
    shifts = starts - offsets[:-1]
    if not len(starts) or (shifts == shifts[0]).all():
        first = int(shifts[0]) if len(starts) else 0
        return slice(first, first + int(offsets[-1]))
    index: np.ndarray = np.repeat(shifts, lengths) + np.arange(offsets[-1])
    return index


class Ragged:
    """Holds items of varying size, such as texts or graphs, and is indexed like an array of these items.

    Results have a `Ragged` for Text, Sequence, Graph, OneOf and custom spaces. An index that picks one item returns the
    item as the env gave it. Any other index returns a `Ragged` on the same memory.

    The items lie end to end in row-major order, so item k has the elements `values[offsets[k]:offsets[k + 1]]`. For a
    Graph, `values` and `offsets` are dicts with "nodes", "edges" and "edge_links". For OneOf they are tuples with an
    entry for each alternative.
    """

    def __init__(self, form: Form, parts: list[Part], rows: np.ndarray) -> None:
        self._form = form
        self._parts = parts
        self._rows = rows

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array of items, such as `(T, N)` in a rollout."""
        return self._rows.shape

    @property
    def values(self) -> Any:
        """The elements of all items end to end, `[elements, ...]`. The elements of a text are its UTF-8 bytes."""
        return self._form.arrange([tree.refill(part.template, part.leaves) for part in self._own_parts()])

    @property
    def offsets(self) -> Any:
        """The index in `values` at which each item begins, followed by the last item's end, as `[items + 1]` int64."""
        return self._form.arrange([part.offsets for part in self._own_parts()])

    def padded(self, fill: Any = 0) -> tuple[Any, Any]:
        """Copy the items into a rectangular array, in which each item is padded to the length of the longest.

        Args:
            fill: The value of the padding.

        Returns:
            A pair `(values, mask)` of `[*shape, longest, ...]` and `[*shape, longest]`. The mask is True on real
            elements.

        Raises:
            TypeError: The elements vary in size too. Pad `values` instead.
        """
        values, masks = [], []
        for part in self._own_parts():
            lengths = np.diff(part.offsets).reshape(self.shape)
            mask = np.arange(lengths.max(initial=0)) < lengths[..., None]
            values.append(tree.refill(part.template, [_pad(leaf, mask, fill) for leaf in part.leaves]))
            masks.append(mask)
        return self._form.arrange(values), self._form.arrange(masks)

    def reshape(self, *shape: Any) -> Ragged:
        """Return the same items in another shape, on the same memory.

        Args:
            *shape: The new shape, as for `numpy.ndarray.reshape`.
        """
        return Ragged(self._form, self._parts, self._rows.reshape(*shape))

    def copy(self) -> Ragged:
        """Return the same items in private memory."""
        return map_leaves(copied, self)

    def _own_parts(self) -> list[Part]:
        return [part.select(self._rows.ravel()) for part in self._parts]

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        if np.ndim(rows):
            return Ragged(self._form, self._parts, rows)
        return self._form.build([part.run(int(rows)) for part in self._parts])

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self._form, self._own_parts(), np.arange(self._rows.size).reshape(self.shape))

    def __repr__(self) -> str:
        return f"Ragged({type(self._form).__name__.removesuffix('Form')}, shape={self.shape})"


def map_leaves(function: Callable[[Any], Any], items: Ragged) -> Ragged:
    """Return the same items with `function(values)` in place of each array of values."""
    parts = [
        Part(part.template, [function(leaf) for leaf in part.leaves], part.offsets.copy())
        for part in items._own_parts()
    ]
    return Ragged(items._form, parts, np.arange(items._rows.size).reshape(items.shape))


def copied(values: Any) -> Any:
    """Return a private copy of an array, a tensor or a `Ragged`."""
    return values.clone() if hasattr(values, "clone") else values.copy()


def parts_of(items: Ragged) -> tuple[Form, list[Part]]:
    """Return the form of some items, and their parts in row-major order."""
    return items._form, items._own_parts()


def join(*pieces: Any) -> Any:
    """Concatenate arrays, or `Ragged`s, along the first axis."""
    if not isinstance(pieces[0], Ragged):
        return np.concatenate(pieces)
    parts = []
    for same in zip(*(piece._own_parts() for piece in pieces), strict=True):
        leaves = [join(*columns) for columns in zip(*(part.leaves for part in same), strict=True)]
        lengths = np.concatenate([np.diff(part.offsets) for part in same])
        parts.append(Part(same[0].template, leaves, offsets_of(lengths)))
    shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
    return Ragged(pieces[0]._form, parts, np.arange(math.prod(shape)).reshape(shape))


def _pad(leaf: Any, mask: np.ndarray, fill: Any) -> Any:
    if isinstance(leaf, Ragged):
        raise TypeError("padded() needs elements of a fixed size; these are ragged too, so pad .values instead")
    shape = mask.shape + tuple(leaf.shape[1:])
    padded = np.full(shape, fill, leaf.dtype) if isinstance(leaf, np.ndarray) else leaf.new_full(shape, fill)
    padded[mask] = leaf
    return padded
