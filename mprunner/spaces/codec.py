"""The one mapping between a space's values and arrays.

A `Codec` sees a space as a list of leaves, and a batch of values as a list of *columns*, one
array for each leaf. A leaf of fixed size has an ordinary array. A variable-size leaf has an array
of objects, each a private, checked copy of one item, until `pack` turns it into flat values and
lengths for shared memory.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from mprunner import tree
from mprunner.errors import SpaceMismatch
from mprunner.serialize import walk
from mprunner.shm import Columns, Key
from mprunner.spaces import forms
from mprunner.spaces.casting import fit, mismatch
from mprunner.spaces.ragged import Form, Part, Ragged, Run, parts_of

MAX_DEPTH = 32
SIZES = "#"
"""Ends the key of a part's lengths (in a worker) or offsets (in a result). The part's values have
the same key with a leaf's number in its place."""

_OBJECT, _FLOAT32, _FLOAT64 = np.dtype(object), np.dtype(np.float32), np.dtype(np.float64)
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_SHORT = 64  # numbers, up to which Python checks their range more quickly than numpy
_FIXED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True)
class Leaf:
    """A space of fixed size."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    discrete: bool = False

    def store(self, value: Any) -> Any:
        """Check one value, and return what to assign to a row of the column."""
        kind = type(value)
        if kind is np.ndarray:
            if value.shape == self.shape and (value.dtype is self.dtype or self._only_rounds(value)):
                return value
        elif not self.shape and (kind is self.dtype.type or (kind is int and self._holds(value))):
            return value
        return fit(value, self.shape, self.dtype, self.name)

    def _holds(self, number: int) -> bool:
        return self.dtype == np.int64 and number.bit_length() < 64

    def _only_rounds(self, array: np.ndarray) -> bool:
        """Tell quickly that a short vector of float64, which many envs give, fits a space of float32."""
        if array.dtype is not _FLOAT64 or self.dtype is not _FLOAT32 or array.ndim != 1 or len(array) > _SHORT:
            return False
        return math.hypot(*array.tolist()) <= _LARGEST_FLOAT32

    def fit(self, batch: Any, count: int) -> np.ndarray:
        """Check a batch of `count` values, and return it as a column, which may be the batch itself."""
        return fit(batch, (count, *self.shape), self.dtype, self.name)

    def unpack(self, batch: Any, lead: tuple[int, ...]) -> np.ndarray:
        """Do as `fit` does for a result's field, which has the axes `lead`."""
        return fit(batch, lead + self.shape, self.dtype, self.name)

    def batch(self, column: np.ndarray) -> Any:
        """Return a private copy of a column, as a policy takes it."""
        return column.copy()

    def rows(self, column: np.ndarray) -> Sequence[Any]:
        """Return a private copy of each row, as an env takes it."""
        if self.discrete:  # numpy scalars, as `sample` gives; `Discrete.contains` is slow on an int
            return list(column.flat)
        column = column.copy()
        # Iterating over an array ends with an IndexError, whose message costs more than the rows.
        return (
            list(map(column.__getitem__, range(len(column))))
            if self.shape
            else [column[at, ...] for at in range(len(column))]
        )

    def pack(self, key: Key, column: np.ndarray) -> Columns:
        return {key: column}

    def view(self, key: Key, columns: Columns, lead: tuple[int, ...]) -> Any:
        return columns[key]


@dataclass(slots=True)
class Item:
    """One variable-size value: each part's length and columns."""

    parts: list[tuple[int, list[np.ndarray]]]


@dataclass(frozen=True)
class VariableLeaf(Leaf):
    """Text, Sequence, Graph, OneOf or a custom space."""

    form: Form = forms.ObjectForm()  # noqa: RUF009
    codecs: tuple[Codec, ...] = ()

    def store(self, value: Any) -> Item:
        return Item(list(map(Codec.take, self.codecs, self.form.divide(value, self.name))))

    def fit(self, batch: Any, count: int) -> np.ndarray:
        if not isinstance(batch, tuple | list | Ragged | np.ndarray) or len(batch) != count:
            raise mismatch(self.name, f"a tuple of {count} items", batch)
        return np.fromiter(map(self.store, batch), object, count)

    def unpack(self, batch: Any, lead: tuple[int, ...]) -> np.ndarray:
        """Check a batch with the axes `lead`, and return it as a column whose items may share the batch's memory."""
        if not isinstance(batch, Ragged):
            if len(lead) == 1:
                return self.fit(batch, lead[0])
            raise mismatch(self.name, f"a Ragged of shape {lead}", batch)
        form, parts = parts_of(batch)
        if (form, batch.shape, [part.template for part in parts]) != (self.form, lead, self._templates()):
            raise SpaceMismatch(f"{self.name}: expected the items of its space in the shape {lead}, found {batch}")
        by_part = []
        for codec, part in zip(self.codecs, parts, strict=True):
            count = int(part.offsets[-1])
            columns = [leaf.unpack(values, (count,)) for leaf, values in zip(codec.leaves, part.leaves, strict=True)]
            spans = itertools.pairwise(part.offsets.tolist())
            by_part.append([(stop - start, [column[start:stop] for column in columns]) for start, stop in spans])
        return np.fromiter(map(Item, map(list, zip(*by_part, strict=True))), object, math.prod(lead)).reshape(lead)

    def _templates(self) -> list[Any]:
        return [codec.template for codec in self.codecs]

    def batch(self, column: np.ndarray) -> tuple[Any, ...]:
        build, codecs = self.form.build, self.codecs
        return tuple([build(list(map(Codec.give, codecs, item.parts))) for item in column.tolist()])

    def rows(self, column: np.ndarray) -> Sequence[Any]:
        return self.batch(column)

    def pack(self, key: Key, column: np.ndarray) -> Columns:
        packed: Columns = {}
        items = column.ravel().tolist()
        for at, codec in enumerate(self.codecs):
            parts = [item.parts[at] for item in items]
            packed[(*key, at, SIZES)] = np.array([part[0] for part in parts], np.int64).reshape(column.shape)
            pieces = zip(codec.empty(0), *[columns for length, columns in parts if length], strict=True)
            packed |= codec.pack((*key, at), [np.concatenate(same) for same in pieces])
        return packed

    def view(self, key: Key, columns: Columns, lead: tuple[int, ...]) -> Ragged:
        parts = []
        for at, codec in enumerate(self.codecs):
            offsets = columns[(*key, at, SIZES)]
            parts.append(Part(codec.template, codec.view_leaves((*key, at), columns, (int(offsets[-1]),)), offsets))
        return Ragged(self.form, parts, np.arange(math.prod(lead)).reshape(lead))


def copy_of(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """Copy a space. `deepcopy` asks for the original's `__dict__`, which slows each step of CartPole by 2% for good."""
    if type(space) is spaces.Discrete and space.dtype == np.int64:
        generator = copy.deepcopy(space.np_random)
        fresh: spaces.Space[Any] = spaces.Discrete(space.n, seed=generator, start=space.start)
        if walk.count_referents(fresh) == walk.count_referents(space) > 2:  # so it has no further attribute
            return fresh
    return copy.deepcopy(space)


class Codec:
    """Moves values of `space` into columns and back. `name` starts the messages of its errors."""

    def __init__(self, space: spaces.Space[Any], name: str, depth: int = 0) -> None:
        self.space, self.name = space, name
        self.leaves: list[Leaf] = []
        self.template = self._add(space, name, depth)  # the space's nesting, with 0 for each leaf
        self.fixed = not any(isinstance(leaf, VariableLeaf) for leaf in self.leaves)
        self.plain = self.leaves[0] if self.template == 0 and self.fixed else None  # a bare array
        self._nothing = 0, self.empty(0)
        self.flat_keys = _flat_keys(self.template)
        self._containers, self._places = _places(self.template, self.leaves)

    def _add(self, space: spaces.Space[Any], name: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"{self.name}: expected spaces nested at most {MAX_DEPTH} deep")
        if isinstance(space, spaces.Dict):
            return {key: self._add(part, f"{name}[{key!r}]", depth + 1) for key, part in space.spaces.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self._add(part, f"{name}[{at}]", depth + 1) for at, part in enumerate(space.spaces))
        if isinstance(space, _FIXED):
            shape, dtype = tuple(map(int, space.shape or ())), np.dtype(np.dtype(space.dtype).str)
            self.leaves.append(Leaf(name, shape, dtype, isinstance(space, spaces.Discrete)))
        elif isinstance(space, spaces.Space):
            form, parts = forms.form_of(space)
            codecs = tuple(Codec(part, name + suffix, depth + 1) for suffix, part in parts.items())
            self.leaves.append(VariableLeaf(name, (), _OBJECT, False, form, codecs))
        else:
            raise TypeError(f"{name}: expected a gymnasium.spaces.Space, found {space!r}")
        return 0

    def __eq__(self, other: object) -> bool:
        """Tell whether values are laid out alike. Bounds may differ."""
        return isinstance(other, Codec) and (self.template, self.leaves) == (other.template, other.leaves)

    def __hash__(self) -> int:
        return hash(tuple(self.leaves))

    def __reduce__(self) -> tuple[Any, ...]:
        return Codec, (self.space, self.name)

    def split(self, value: Any) -> list[Any]:
        """Return the leaves of a value or a batch. Dict keys may come in any order."""
        if self.template == 0:
            return [value]
        found: list[Any] = []
        _split(self.template, value, self.name, found)
        return found

    def join(self, leaves: Sequence[Any]) -> Any:
        """Return a value or a batch, nested as the space is, from its leaves."""
        if self.template == 0:
            return leaves[0]
        if self.flat_keys:
            return dict(zip(self.flat_keys, leaves)) if type(self.template) is dict else tuple(leaves)  # noqa: B905
        return tree.refill(self.template, leaves)

    def specs(self, prefix: Key, lead: tuple[int, ...]) -> dict[Key, tuple[tuple[int, ...], Any]]:
        """Return the shape and dtype of each column that can lie in shared memory as it is."""
        numbered = enumerate(self.leaves)
        return {(*prefix, at): (lead + leaf.shape, leaf.dtype) for at, leaf in numbered if leaf.dtype != _OBJECT}

    def empty(self, *lead: int) -> list[np.ndarray]:
        """Return private columns with arbitrary contents."""
        return [np.empty(lead + leaf.shape, leaf.dtype) for leaf in self.leaves]

    def zeros(self, *lead: int) -> list[np.ndarray]:
        return [np.zeros(lead + leaf.shape, leaf.dtype) for leaf in self.leaves]

    def write(self, columns: Sequence[np.ndarray], row: Any, value: Any) -> None:
        """Check one value and copy it into `row`."""
        if type(self.template) is int:
            columns[0][row] = self.leaves[0].store(value)
            return
        nodes = [(value,)]
        try:
            for node, key, kind, length in self._containers:
                nodes.append(container := nodes[node][key])
                if type(container) is not kind or len(container) != length:
                    break
            else:
                for node, key, number, dtype, shape, store in self._places:
                    part = nodes[node][key]
                    fits = type(part) is np.ndarray and part.dtype is dtype and part.shape == shape
                    columns[number][row] = part if fits else store(part)
                return
        except KeyError:  # `split` says what is wrong
            pass
        for leaf, column, part in zip(self.leaves, columns, self.split(value), strict=True):
            column[row] = leaf.store(part)

    def fit(self, batch: Any, count: int) -> list[np.ndarray]:
        """Return the checked columns of a batch of `count` values. They may be the batch's own arrays."""
        return [leaf.fit(part, count) for leaf, part in zip(self.leaves, self.split(batch), strict=True)]

    def take(self, values: Any) -> tuple[int, list[np.ndarray]]:
        """Return the count and private columns of `forms.Elements` or of a batch of any size."""
        if values is forms.NOTHING:
            return self._nothing
        plain = self.plain
        if type(values) is np.ndarray and plain is not None and values.dtype is plain.dtype:  # noqa: SIM102
            if values.ndim and values.shape[1:] == plain.shape:
                return len(values), [values.copy()]
        if isinstance(values, forms.Elements):
            columns = self.empty(len(values))
            for row, value in enumerate(values):
                self.write(columns, row, value)
            return len(values), columns
        try:
            count = len(self.split(values)[0])
        except TypeError:
            raise mismatch(self.name, "a batch of elements", values) from None
        return count, [column.copy() for column in self.fit(values, count)]

    def give(self, taken: tuple[int, list[np.ndarray]]) -> Run:
        """Return a private copy of what `take` returned."""
        count, columns = taken
        if self.plain is not None:
            return Run(0, [columns[0].copy()], count)
        return Run(self.template, [leaf.batch(c) for leaf, c in zip(self.leaves, columns, strict=True)], count)

    def batch(self, columns: Sequence[np.ndarray]) -> Any:
        """Return a private copy, as `gymnasium.vector.utils.batch_space` arranges a batch."""
        return self.join([leaf.batch(column) for leaf, column in zip(self.leaves, columns, strict=True)])

    def rows(self, columns: Sequence[np.ndarray]) -> Sequence[Any]:
        """Return a private copy of each row as one value, as an env takes it."""
        if self.template == 0:
            return self.leaves[0].rows(columns[0])
        rows = zip(*[leaf.rows(column) for leaf, column in zip(self.leaves, columns)])  # noqa: B905
        if self.flat_keys and type(self.template) is dict:
            return [dict(zip(self.flat_keys, row)) for row in rows]  # noqa: B905
        return list(map(self.join, rows))

    def row_reader(self, columns: Sequence[np.ndarray]) -> Callable[[int], Iterable[Any]]:
        """Return a function that gives the `rows` of one step of columns `[steps, envs, ...]`."""
        leaf, first = self.plain, columns[0] if columns else np.empty(0)
        if leaf is None:
            return lambda step: self.rows([column[step] for column in columns])
        if leaf.discrete:
            return lambda step: first[step].flat
        return lambda step: leaf.rows(first[step])

    def pack(self, prefix: Key, columns: Sequence[np.ndarray]) -> Columns:
        """Return the columns by key, with variable-size leaves as lengths followed by flat values."""
        packed: Columns = {}
        for at, leaf in enumerate(self.leaves):
            packed |= leaf.pack((*prefix, at), columns[at])
        return packed

    def view_leaves(self, prefix: Key, columns: Columns, lead: tuple[int, ...]) -> list[Any]:
        return [leaf.view((*prefix, at), columns, lead) for at, leaf in enumerate(self.leaves)]

    def view(self, prefix: Key, columns: Columns, lead: tuple[int, ...]) -> Any:
        """Return a result's field on columns that were packed and put together: arrays and `Ragged`s."""
        if self.plain is not None:
            return columns[*prefix, 0]
        return self.join(self.view_leaves(prefix, columns, lead))


def _places(template: Any, leaves: list[Leaf]) -> tuple[list[tuple[Any, ...]], list[tuple[Any, ...]]]:
    """Return where each container and each leaf lies in a value, so that `write` needs no recursion.

    Each lies under a key of a node. Node 0 is a tuple around the value, and the containers follow in this order.
    """
    containers: list[tuple[Any, ...]] = []
    places: list[tuple[Any, ...]] = []
    waiting = [(0, 0, template)]
    while waiting:
        node, key, part = waiting.pop()
        if type(part) is int:
            leaf = leaves[len(places)]
            places.append((node, key, len(places), leaf.dtype if type(leaf) is Leaf else None, leaf.shape, leaf.store))
        else:
            containers.append((node, key, type(part), len(part)))
            children = part.items() if type(part) is dict else enumerate(part)
            waiting += reversed([(len(containers), name, child) for name, child in children])
    return containers, places


def _flat_keys(template: Any) -> list[Any]:
    """Return the keys or indices of a Dict or Tuple that holds only leaves. Any other space has none."""
    if template == 0:
        return []
    keys = list(template) if type(template) is dict else list(range(len(template)))
    return keys if all(template[key] == 0 for key in keys) else []


def _split(template: Any, value: Any, name: str, found: list[Any]) -> None:
    if type(template) is dict:
        if not isinstance(value, dict | Mapping) or value.keys() != template.keys():
            raise mismatch(name, f"a dict with keys {list(template)}", value)
        children: Any = template.items()
    else:
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(template):
            raise mismatch(name, f"a tuple of {len(template)}", value)
        children = enumerate(template)
    for key, child in children:
        if child == 0:
            found.append(value[key])
        else:
            _split(child, value[key], f"{name}[{key!r}]", found)


def require_alike(first: Codec, other: Codec, first_env: int, env: int) -> None:
    """Raise unless two envs' values can share columns."""
    if first != other:
        raise SpaceMismatch(
            f"env {env}: expected env {first_env}'s {first.name} space {first.space}, found {other.space}"
        )
