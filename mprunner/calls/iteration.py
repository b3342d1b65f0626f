"""The iterator that `stream` and `episodes` return, and `stream` itself."""

from __future__ import annotations

import collections
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

from mprunner.calls.batches import Batches
from mprunner.calls.team import Team
from mprunner.results import Rollout
from mprunner.workers.session import Session

T = TypeVar("T")


class Iteration(Iterator[T]):
    """Runs a generator under the runner's lock. The next call that moves the envs ends it.

    Dropping it does nothing but say so: what is in flight is bounded, and that call tidies up.
    """

    def __init__(self, name: str, owner: object, session: Session, team: Team, work: Generator[T, None, None]) -> None:
        self._name, self._owner, self._session, self._team = name, owner, session, team
        self._work = team.iteration = work
        self._over, team.iteration_dropped = False, False

    def __next__(self) -> T:
        if self._over:
            raise StopIteration
        with self._session:
            if self._team.iteration is not self._work:
                raise RuntimeError(
                    f"this {self._name}() was ended by another call that moved the runner's envs. "
                    "To collect or evaluate inside the loop, use a second runner."
                )
            try:
                return next(self._work)
            except BaseException:
                self._over = True
                self._team.close_iteration()
                raise

    def close(self) -> None:
        """End the iteration now. May be called twice."""
        self._over = True
        if self._team.iteration is self._work:
            with self._session:
                self._team.close_iteration()

    def __del__(self) -> None:
        if hasattr(self, "_work") and self._team.iteration is self._work:  # a Ctrl-C may have cut `__init__` short
            self._team.iteration_dropped = True


def stream(
    team: Team, batches: Batches, policy: Any, steps: int, lag: int, next_obs: bool
) -> Generator[Rollout, None, None]:
    """Batch k + lag starts just before batch k is handed out, so one is in flight at a time."""
    ready: collections.deque[Rollout] = collections.deque()
    frozen = team.freeze(policy)
    for _ in range(lag):
        ready.append(batches.finish_rollout(batches.start_rollout(frozen, steps, next_obs)))
    while True:
        pending = batches.start_rollout(frozen, steps, next_obs)
        if lag == 0 or team.central is not None:  # the parent's own policy must not change under a batch
            ready.append(batches.finish_rollout(pending))
            del pending
            yield ready.popleft()
            frozen = team.freeze(policy)
            continue
        try:
            yield ready.popleft()
        except GeneratorExit:
            if not team.released:  # or the envs would be left at a step that depends on timing
                batches.finish_rollout(pending)
            raise
        frozen = team.freeze(policy)
        ready.append(batches.finish_rollout(pending))
