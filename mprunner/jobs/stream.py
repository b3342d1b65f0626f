"""`stream`: one rollout after another, each collected while the caller works on an earlier one."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

from mprunner.engine.collector import Collector
from mprunner.engine.policies import Policies
from mprunner.jobs.iteration import Iteration
from mprunner.jobs.reset import renew
from mprunner.jobs.rollout import RolloutOrder, require_storable
from mprunner.results import Rollout


class Stream(Iteration[Rollout]):
    """Batch k + `lag` starts just before batch k is handed out, so one is in flight at a time."""

    def __init__(self, collector: Collector, policy: Any, steps: int, lag: int, next_obs: bool) -> None:
        require_storable(collector, next_obs)
        renew(collector)
        super().__init__(collector)
        self._policy, self._steps, self._lag, self._next_obs = policy, steps, lag, next_obs
        self._in_flight: RolloutOrder | None = None
        self._ready: collections.deque[Rollout] = collections.deque()

    def results(self) -> Iterator[Rollout]:
        freezer = self.collector.freezer
        # The parent's own policy must not change under a batch, so central inference cannot overlap.
        overlaps = self._lag > 0 and self.collector.central is None
        policies = freezer.freeze(self._policy)
        for _ in range(self._lag):
            self._start(policies)
            self.finish_work_ahead()
        while True:
            self._start(policies)
            if not overlaps:
                self.finish_work_ahead()
            yield self._ready.popleft()
            policies = freezer.freeze(self._policy)
            self.finish_work_ahead()

    def _start(self, policies: Policies) -> None:
        self._in_flight = RolloutOrder(self.collector, policies, self._steps, self._next_obs)
        self.collector.start(self._in_flight)

    def finish_work_ahead(self) -> None:
        if self._in_flight is not None:
            self._ready.append(self.collector.finish(self._in_flight))
            self._in_flight = None
