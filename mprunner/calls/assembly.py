"""Puts the columns that workers hold side by side in one lease, without the parent copying them."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mprunner import ragged
from mprunner.envs.spaces import SIZES
from mprunner.errors import SpaceMismatch
from mprunner.shm import Columns, Key, Layout, Lease, Ring
from mprunner.stepping import outbox
from mprunner.stepping.outbox import Manifest, Move, Spans
from mprunner.stepping.schema import Specs, is_optional


class Part(NamedTuple):
    """Rows of a table that one worker holds, and where among the table's rows they belong."""

    worker: int
    name: Any
    manifest: Manifest
    index: Any


class Assembly:
    """`add` tables, `lease` their room, have workers make the `moves`, and then read `tables`."""

    def __init__(self) -> None:
        self.tables: dict[Any, Columns] = {}
        self.moves: dict[int, list[Move]] = collections.defaultdict(list)
        self._specs: Specs = {}
        self._zeroed: list[Key] = []
        self._own: list[tuple[Key, Any, np.ndarray]] = []  # what the parent writes: key, index, values
        self._columns: dict[tuple[int, Any], list[tuple[Key, Key, Any]]] = collections.defaultdict(list)

    def add(self, table: Any, lead: tuple[int, ...], parts: Sequence[Part], guess: Columns | None = None) -> None:
        """Plan a table with rows of shape `lead`. Columns that every part put into `guess` stay there."""
        self.tables[table] = {}
        levels: dict[Key, tuple[tuple[int, ...], list[Any]]] = {}  # the rows of each variable-size part
        top = (lead, [part.index for part in parts])
        for key in dict.fromkeys(key for part in parts for key in part.manifest):
            entries = [part.manifest.get(key) for part in parts]
            if guess is not None and all(type(entry) is tuple and entry[2] for entry in entries):
                self.tables[table][key] = guess[key]
            elif key[-1] == SIZES and not is_optional(key):
                levels[key[:-1]] = self._add_offsets((table, key), entries, *levels.get(key[:-3], top))
            else:
                self._add_column(table, key, parts, entries, *levels.get(key[:-1], top))

    def _add_offsets(self, target: Key, entries: list[Any], lead: Any, indices: list[Any]) -> tuple[Any, list[Any]]:
        indices = [ragged.spans(*index) if isinstance(index, Spans) else index for index in indices]
        lengths = np.zeros(lead, np.int64)
        for index, entry in zip(indices, entries, strict=True):
            lengths[index] = entry
        offsets = ragged.offsets_of(lengths.ravel())
        self._specs[target] = (offsets.shape, np.int64)
        self._own.append((target, ..., offsets))
        starts = offsets[:-1].reshape(lead)
        return (int(offsets[-1]),), [Spans(starts[index].ravel(), lengths[index].ravel()) for index in indices]

    def _add_column(
        self, table: Any, key: Key, parts: Sequence[Part], entries: list[Any], lead: Any, indices: list[Any]
    ) -> None:
        given = [
            (part, entry, at) for part, entry, at in zip(parts, entries, indices, strict=True) if entry is not None
        ]
        kinds = {e[:2] if type(e) is tuple else (e.shape[len(lead) :], e.dtype.str) for _, e, _ in given}
        if len({shape for shape, _ in kinds}) > 1 or len({dtype == "|O" for _, dtype in kinds}) > 1:
            found = ", ".join(sorted(f"{np.dtype(dtype)} of shape {shape}" for shape, dtype in kinds))
            raise SpaceMismatch(
                f"{key[0]} {'/'.join(map(str, key[1:]))!r}: expected one shape from all envs, found {found}"
            )
        shape, dtype = next(iter(kinds))
        if dtype == "|O":
            column = self.tables[table][key] = np.full(lead, None, object)
            for _, entry, index in given:
                column[index] = entry
            return
        target = (table, key)
        self._specs[target] = (lead + shape, dtype if len(kinds) == 1 else np.result_type(*(d for _, d in kinds)))
        if len(given) < len(parts):
            self._zeroed.append(target)
        for part, entry, index in given:
            if type(entry) is tuple:
                self._columns[part.worker, part.name].append((key, target, index))
            else:
                self._own.append((target, index, entry))

    def lease(self, ring: Ring) -> Lease | None:
        """Take the room. The lease must outlive the moves; None if nothing needs any."""
        if not self._specs:
            return None
        lease = ring.lease(Layout(self._specs))
        for (table, key), column in lease.columns.items():
            self.tables[table][key] = column
        for target in self._zeroed:
            lease.columns[target].fill(0)
        for target, index, values in self._own:
            outbox.put(lease.columns[target], index, [values])
        for (worker, name), columns in self._columns.items():
            self.moves[worker].append((name, lease.block, columns))
        return lease
