"""`Room`: the lease that a call takes before its workers start."""

from __future__ import annotations

import itertools

from mprunner.core.schema import INFOS, STATES, Kind, Schema, is_guessed
from mprunner.shm import Columns, Key, Layout
from mprunner.shm.layout import Specs

_CALLS_REMEMBERED = 16  # for which an info that comes and goes keeps its room


class Room:
    """The layout of one kind of result, with the extras, infos and hidden state that it had last time.

    Workers put those straight into the lease if they still fit, so a steady loop needs one exchange.
    """

    def __init__(self, schema: Schema, kind: Kind, n_envs: int) -> None:
        self.guesses: Specs = {}  # with the shape of one row
        self._schema = schema
        self._kind = kind
        self._n_envs = n_envs
        self._last: dict[tuple[int, int], Layout] = {}  # at most one
        self._calls = 0
        self._infos_seen: dict[Key, int] = {}  # the call that last had each, oldest first

    def layout(self, rows: tuple[int, int]) -> Layout:
        layout = self._last.get(rows)
        if layout is None:
            specs = self._schema.specs(self._kind, rows)
            for key, (row, dtype) in self.guesses.items():
                specs[key] = (((self._n_envs,) if key[0] in STATES else rows) + row, dtype)
            layout = Layout(specs)
            self._last = {rows: layout}
        return layout

    def remember(self, columns: Columns, lead: int) -> None:
        """Note what a result has, whose columns have `lead` axes of rows."""
        found = {
            key: (column.shape[1 if key[0] in STATES else lead :], column.dtype)
            for key, column in columns.items()
            if is_guessed(key) and column.dtype != object
        }
        once = self._note_infos([key for key in found if key[0] in INFOS])
        guesses = {key: spec for key, spec in self.guesses.items() if key in self._infos_seen}
        guesses |= {key: spec for key, spec in found.items() if key not in once}
        if guesses != self.guesses:
            self._last, self.guesses = {}, guesses

    def _note_infos(self, keys: list[Key]) -> set[Key]:
        """Returns those that are new. They get no room yet, since some envs never use a key twice."""
        self._calls += 1
        new = {key for key in keys if self._infos_seen.pop(key, None) is None}
        self._infos_seen |= dict.fromkeys(keys, self._calls)
        for key in list(itertools.takewhile(self._is_old, self._infos_seen)):
            del self._infos_seen[key]
        return new

    def _is_old(self, key: Key) -> bool:
        return self._calls - self._infos_seen[key] >= _CALLS_REMEMBERED
