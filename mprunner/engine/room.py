"""`Room`: the lease that a call takes before its workers start."""

from __future__ import annotations

from mprunner.engine.schema import Kind, Schema, is_guessed
from mprunner.shm import Columns, Layout
from mprunner.shm.layout import Specs


class Room:
    """The layout of one kind of result, with the extras, infos and hidden state that it had last time.

    Workers put those straight into the lease if they still fit, so a steady loop needs one exchange.
    """

    def __init__(self, schema: Schema, kind: Kind, n_envs: int) -> None:
        self.guesses: Specs = {}  # with the shape of one row
        self._schema, self._kind, self._n_envs = schema, kind, n_envs
        self._last: dict[tuple[int, int], Layout] = {}  # at most one

    def layout(self, rows: tuple[int, int]) -> Layout:
        layout = self._last.get(rows)
        if layout is None:
            specs = self._schema.specs(self._kind, rows)
            for key, (row, dtype) in self.guesses.items():
                specs[key] = (((self._n_envs,) if key[0] == "state" else rows) + row, dtype)
            layout = Layout(specs)
            self._last = {rows: layout}
        return layout

    def remember(self, columns: Columns, lead: int) -> None:
        """Note what a result has, whose columns have `lead` axes of rows."""
        found = {
            key: (column.shape[1 if key[0] == "state" else lead :], column.dtype)
            for key, column in columns.items()
            if is_guessed(key) and column.dtype != object
        }
        # An info that comes and goes keeps its room.
        guesses = {key: spec for key, spec in self.guesses.items() if key[0] == "info"} | found
        if guesses != self.guesses:
            self._last, self.guesses = {}, guesses
