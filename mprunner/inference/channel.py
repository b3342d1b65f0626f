"""`ColumnChannel`: carries columns whose layout only the sender knows, through a mailbox's bytes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mprunner.shm import Columns, Key, Layout


class ChannelMessage(NamedTuple):
    """What a reader must be told beside the shared bytes."""

    specs: dict[Key, tuple[tuple[int, ...], str]]  # of the columns that lie there
    others: Columns  # those that hold objects or are too large, and so travel in the message


class ColumnChannel:
    """One end. While the columns keep their keys, dtypes and shapes, the two ends exchange no message."""

    def __init__(self, memory: np.ndarray) -> None:
        """`memory` is the same contiguous bytes at both ends."""
        self.columns: Columns = {}  # what the reader has. It is the same dict for as long as the layout is the same
        self._memory = memory.reshape(-1)
        self._shared: Columns = {}
        self._specs: dict[Key, tuple[tuple[int, ...], str]] = {}
        self._is_known = False  # whether the reader expects exactly the columns of `_shared`

    def write(self, columns: Columns) -> ChannelMessage | None:
        """Copy `columns` for the reader. Return the message that it must `read` first, if there is any."""
        if self._is_known and len(columns) == len(self._shared):
            for key, room in self._shared.items():
                column = columns.get(key)
                if column is None or column.dtype != room.dtype or column.shape != room.shape:
                    break
                room[...] = column
            else:
                return None
        numbers = {key: column for key, column in columns.items() if not column.dtype.hasobject}
        self._lay_out({key: (column.shape, column.dtype.str) for key, column in numbers.items()})
        for key, room in self._shared.items():
            room[...] = columns[key]
        others = {key: column for key, column in columns.items() if key not in self._shared}
        self._is_known = not others
        return ChannelMessage(self._specs, others)

    def copies_for(self, columns: Columns) -> list[tuple[np.ndarray, np.ndarray]] | None:
        """Pair the columns of the last `write` with their room, if copying them there would do as a `write`."""
        return [(room, columns[key]) for key, room in self._shared.items()] if self._is_known else None

    def read(self, message: ChannelMessage) -> None:
        """Renew `columns`."""
        self._lay_out(message.specs)
        self.columns = self._shared | message.others

    def _lay_out(self, specs: dict[Key, tuple[tuple[int, ...], str]]) -> None:
        if specs != self._specs or list(specs) != list(self._specs):
            layout = Layout(specs)
            fits = layout.nbytes <= len(self._memory)
            self._specs, self._shared = (specs, layout.views(self._memory)) if fits else ({}, {})
