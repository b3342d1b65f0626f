"""The parent's side of columns whose size shows only once they are made. `outbox` has the workers'."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mprunner.core.outbox import Column, Manifest, Move, Spans, put
from mprunner.core.schema import is_optional
from mprunner.core.worker import Worker
from mprunner.errors import SpaceMismatch
from mprunner.shm import Columns, Key, Layout, Lease, Ring
from mprunner.shm.layout import Specs
from mprunner.spaces import ragged
from mprunner.spaces.codec import SIZES


class Deliver(NamedTuple):
    """The job that moves held columns into the ring. It returns False if a restart has lost them."""

    moves: list[Move]
    last_time: bool  # False if the parent may ask for the same columns again

    def run(self, worker: Worker) -> bool:
        return worker.outbox.deliver(self.moves, self.last_time)


class Share(NamedTuple):
    """Rows of a table that one worker has made, and where among the table's rows they belong."""

    worker: int
    manifest: Manifest
    place: Any  # an index into the table


class _Level(NamedTuple):
    """The shape of all rows at one depth of a variable-size leaf, and each share's index into them."""

    rows: tuple[int, ...]
    places: list[Any]


class Delivery:
    """Puts workers' columns side by side in one lease.

    `add` the tables, `lease` their room, have each worker make its `moves`, and then read `tables`.
    """

    def __init__(self) -> None:
        self.tables: dict[str, Columns] = {}
        self.moves: dict[int, list[Move]] = {}
        self._specs: Specs = {}
        self._zeroed: list[Key] = []
        self._arrived: list[tuple[Key, Any, np.ndarray]] = []  # what the parent writes: a key, an index and values
        self._held: dict[tuple[int, int], dict[Key, tuple[Key, Any]]] = {}  # a move's targets, by worker and handle

    def add(self, table: str, rows: tuple[int, ...], shares: Sequence[Share], guess: Columns | None = None) -> None:
        """Plan a table with rows of this shape. Columns that every share has put into `guess` stay there."""
        self.tables[table] = {}
        top = _Level(rows, [share.place for share in shares])
        levels: dict[Key, _Level] = {}  # of each variable-size part
        for key in dict.fromkeys(key for share in shares for key in share.manifest.columns):
            columns = [share.manifest.columns.get(key) for share in shares]
            if guess is not None and all(column is not None and column.placed for column in columns):
                self.tables[table][key] = guess[key]
            elif key[-1] == SIZES and not is_optional(key):
                lengths = [share.manifest.columns[key].array() for share in shares]
                levels[key[:-1]] = self._add_offsets((table, key), lengths, levels.get(key[:-3], top))
            else:
                self._add_column(table, key, shares, columns, levels.get(key[:-1], top))

    def _add_offsets(self, target: Key, lengths_by_share: list[np.ndarray], level: _Level) -> _Level:
        """Plan the offsets of a variable-size part. Returns the level of its elements."""
        places = [ragged.spans(*place) if isinstance(place, Spans) else place for place in level.places]
        lengths = np.zeros(level.rows, np.int64)
        for place, some in zip(places, lengths_by_share, strict=True):
            lengths[place] = some
        offsets = ragged.offsets_of(lengths.ravel())
        self._specs[target] = (offsets.shape, np.int64)
        self._arrived.append((target, ..., offsets))
        starts = offsets[:-1].reshape(level.rows)
        return _Level((int(offsets[-1]),), [Spans(starts[place].ravel(), lengths[place].ravel()) for place in places])

    def _add_column(
        self, table: str, key: Key, shares: Sequence[Share], columns: list[Column | None], level: _Level
    ) -> None:
        given = [(share, c, at) for share, c, at in zip(shares, columns, level.places, strict=True) if c is not None]
        row_shape, dtype = _common_kind(key, [column for _, column, _ in given])
        if dtype.hasobject:
            objects = self.tables[table][key] = np.full(level.rows, None, object)
            for _, column, place in given:
                objects[place] = column.array()
            return
        target = (table, key)
        self._specs[target] = (level.rows + row_shape, dtype)
        if len(given) < len(shares):
            self._zeroed.append(target)
        for share, column, place in given:
            if column.data is None:
                self._held.setdefault((share.worker, share.manifest.handle), {})[key] = (target, place)
            else:
                self._arrived.append((target, place, column.array()))

    def lease(self, ring: Ring) -> Lease | None:
        """Take the room, and write what has arrived. The lease must outlive the moves. None if nothing needs any."""
        if not self._specs:
            return None
        lease = ring.lease(Layout(self._specs))
        for (table, key), column in lease.columns.items():
            self.tables[table][key] = column
        for target in self._zeroed:
            lease.columns[target].fill(0)
        for target, place, values in self._arrived:
            put(lease.columns[target], place, [values])
        for (worker, handle), targets in self._held.items():
            self.moves.setdefault(worker, []).append(Move(handle, lease.block, targets))
        return lease


def _common_kind(key: Key, columns: list[Column]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape of a row, and a dtype that holds the values of all of `columns`."""
    kinds = {(column.row_shape, column.dtype) for column in columns}
    if len(kinds) == 1:
        return columns[0].row_shape, np.dtype(columns[0].dtype)
    if len({shape for shape, _ in kinds}) > 1 or any(dtype == "|O" for _, dtype in kinds):
        found = ", ".join(sorted(f"{np.dtype(dtype)} of shape {shape}" for shape, dtype in kinds))
        raise SpaceMismatch(
            f"{key[0]} {'/'.join(map(str, key[1:]))!r}: expected one shape from all envs, found {found}"
        )
    return columns[0].row_shape, np.result_type(*(dtype for _, dtype in kinds))
