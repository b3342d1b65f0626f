"""`Plans`: the actions that a policy with chunks has planned for each env, and that are still to be played."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mprunner.errors import SpaceMismatch
from mprunner.policy.outputs import Decision
from mprunner.results.extras import EXTRAS
from mprunner.shm import Columns

PLAN_STEP = (EXTRAS, "plan_step")
"""The extra that says which action of its plan each one is. The policy was asked where it is 0."""


class Plans:
    """The plans of `count` envs, of `length` actions each."""

    def __init__(self, count: int, length: int) -> None:
        self.length = length
        self._played = np.full(count, length)  # of each env's plan
        self._actions: list[np.ndarray] = []  # `[count, length, ...]`
        self._extras: Columns = {}  # which came with the plans
        self._envs = np.arange(count)

    def drop(self, envs: Any) -> None:
        """Give up the rest of these envs' plans."""
        self._played[envs] = self.length

    def needing_one(self, idle: Any, done: Sequence[bool]) -> np.ndarray:
        """Return the envs whose plans have run out, but for the envs `idle` and those that are True in `done`."""
        needs: np.ndarray = self._played == self.length
        if len(idle):
            needs[idle] = False
        if True in done:
            needs &= np.logical_not(done)
        return needs.nonzero()[0]

    def take(self, envs: np.ndarray, plans: Decision) -> None:
        """Begin new plans in `envs`."""
        count = len(self._envs)
        if not self._actions:
            self._actions = [np.zeros((count, *rows.shape[1:]), rows.dtype) for rows in plans.action]
        for column, rows in zip(self._actions, plans.action, strict=True):
            column[envs] = rows
        if _kinds_of(plans.extras) != _kinds_of(self._extras):  # another policy has taken over
            self._extras = {key: np.zeros((count, *rows.shape[1:]), rows.dtype) for key, rows in plans.extras.items()}
        if PLAN_STEP in plans.extras:
            raise SpaceMismatch(f"policy: with chunks the output {PLAN_STEP[1]!r} is taken, so give yours another name")
        for key, rows in plans.extras.items():
            self._extras[key][envs] = rows
        self._played[envs] = 0

    def play(self, idle: Any) -> Decision:
        """Return each env's next action, and go on to the one after it unless the env is `idle`."""
        steps = np.minimum(self._played, self.length - 1)
        before = self._played[idle] if len(idle) else None
        self._played = steps + 1
        if before is not None:
            self._played[idle] = before
        return Decision([column[self._envs, steps] for column in self._actions], self._extras | {PLAN_STEP: steps})

    def state(self, envs: slice = slice(None)) -> dict[str, Any]:
        """Return a private copy of the plans of `envs`, as checkpoints store it."""
        actions = [column[envs].copy() for column in self._actions]
        extras = {key: column[envs].copy() for key, column in self._extras.items()}
        return {"length": self.length, "played": self._played[envs].copy(), "actions": actions, "extras": extras}

    def row(self, at: int) -> dict[str, Any] | None:
        """Return a copy of one env's plan in the form of `state`, or None if that has run out."""
        return None if self._played[at] == self.length else self.state(slice(at, at + 1))

    @classmethod
    def with_row(cls, plans: Plans | None, count: int, at: int, row: dict[str, Any] | None) -> Plans | None:
        """Return `plans` with what `row` returned as one env's. A plan of another length ends all others."""
        if row is not None:
            plans = plans if plans is not None and plans.length == row["length"] else cls(count, row["length"])
            plans.take(np.array([at]), Decision(row["actions"], row["extras"]))
        if plans is not None:
            plans._played[at] = plans.length if row is None else row["played"][0]
        return plans

    @classmethod
    def restored(cls, state: dict[str, Any] | None) -> Plans | None:
        if state is None:
            return None
        plans = cls(len(state["played"]), state["length"])
        plans._played, plans._actions, plans._extras = state["played"], state["actions"], state["extras"]
        return plans


def _kinds_of(columns: Columns) -> dict[Any, Any]:
    return {key: (column.shape[1:], column.dtype) for key, column in columns.items()}
