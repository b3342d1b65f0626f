"""The parent's side of `ordered=False`. It only keeps jobs queued, since workers draw the episodes themselves."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from mprunner.jobs.blocks import EpisodeSeries, EpisodesRequest, Score
from mprunner.jobs.pipeline import JOBS_QUEUED, Pipeline
from mprunner.jobs.plan import Order
from mprunner.jobs.refill import RefillJob
from mprunner.results import Episode
from mprunner.serialize.pickling import ByValue
from mprunner.workers.tickets import Dispenser


class Unordered(Pipeline):
    """Hands out episodes that free envs have taken: as they arrive, or sorted by their numbers.

    Each episode counts as a block, whose number is its ticket.
    """

    def __init__(self, series: EpisodeSeries) -> None:
        super().__init__(series)
        (policies,) = series.policies  # a comparison is always ordered
        if any(one != policies.addresses[0] for one in policies.addresses):
            raise ValueError("ordered=False: expected one policy, since any runner may play any episode, found a list")
        plan = series.plan
        self._numbers = range(plan.start, plan.stop)
        self._dispenser = Dispenser(self.collector.session.catalog, self._numbers)
        self._plan = ByValue(plan, "options")
        self._sorts = plan.order is Order.SORTED

    def results(self) -> Iterator[Episode | Score]:
        for number in self._numbers:
            self.look(self._choice(number))
            while self._choice(number) not in self.finished:
                self.work(number, wait=True)
            yield from self.hand_out(self._choice(number))

    def _choice(self, number: int) -> int:
        """Return which episode to hand out in the place `number`."""
        return number if self._sorts else next(iter(self.finished), number)

    def is_awaited(self, sizes: dict[int, int], awaited: int) -> bool:
        return not sizes or (awaited in sizes if self._sorts else not self.nbytes)

    def finish_work_ahead(self) -> None:
        while self.running() and not self.abandoned:  # where the envs stop depends on timing anyway
            self.work(None, wait=True)

    def send(self, awaited: int | None) -> None:
        """Fill the queues. A worker gets no more jobs while the episodes of several wait for room in the ring."""
        if awaited is None or self._dispenser.is_empty():
            return
        series, policies = self.series, self.series.policies[0].addresses
        running, unfinished = self.running(), collections.Counter(self.requests.values())
        for turn in range(JOBS_QUEUED):
            for worker, is_first in enumerate(self.is_first_job):
                if running[worker] + turn < JOBS_QUEUED and unfinished[worker] + turn < 2 * JOBS_QUEUED:
                    tickets, keep = self._dispenser.for_job()
                    job = RefillJob(tickets, policies, self._plan, series.max_bytes, series.wanted[0], is_first)
                    self.start(worker, job, keep)

    def take(self, request: EpisodesRequest, worker: int) -> None:
        for number, episodes in request.result().items():
            if self._dispenser.redeem(number):
                self.finished[number] = episodes
            elif number not in self.finished:
                self.nbytes.pop(number, None)
