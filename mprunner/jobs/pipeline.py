"""`Pipeline`: plays episodes under local inference. Each worker has a short queue of jobs, and waits for no other."""

from __future__ import annotations

import abc
import collections
import time
from collections.abc import Iterator, Sequence

from mprunner.core.request import Stage
from mprunner.core.schema import Kind
from mprunner.jobs.blocks import EpisodeSeries, EpisodesRequest, Score
from mprunner.jobs.iteration import Iteration
from mprunner.results import Episode

JOBS_QUEUED = 2  # for each worker
_LOOK_SECONDS = 1e-3  # between two looks at the queues, while finished episodes are being handed out
_BYTES_AHEAD = 1 << 28  # of the ring, for episodes that have not been handed out


class Pipeline(Iteration[Episode | Score]):
    """Takes in the workers' replies, and bounds their memory. A subclass says what to send, and what to hand out."""

    def __init__(self, series: EpisodeSeries) -> None:
        super().__init__(series.collector)
        self.series = series
        self.requests: dict[EpisodesRequest, int] = {}  # each with its one worker, oldest first
        self.finished: dict[int, Sequence[Episode | Score]] = {}  # by their numbers in the series
        self.nbytes: dict[int, int] = {}  # likewise, of those that have their room in the ring
        self.is_first_job = [True] * len(self.collector.pool)
        self._began = time.perf_counter()
        self._look_at = 0.0  # when the queues are next refilled, if nothing has to be waited for

    @abc.abstractmethod
    def send(self, awaited: int | None) -> None:
        """Fill the workers' queues. `awaited` is the number that the caller is at, or None while catching up."""

    @abc.abstractmethod
    def take(self, request: EpisodesRequest, worker: int) -> None:
        """Move the episodes of a request that is done into `finished`."""

    def start(self, worker: int, job: object, keep: object = None) -> None:
        request = EpisodesRequest(self.series, {worker: job}, keep)
        self.requests[request] = worker
        self.collector.start(request)
        self.is_first_job[worker] = False

    def advance(self, request: EpisodesRequest) -> None:
        """Take a request to its next stage."""
        self.collector.advance(request)
        if request.stage is Stage.DONE:
            self.take(request, self.requests.pop(request))

    def look(self, awaited: int) -> None:
        """Keep the workers busy while the caller takes episodes that are finished."""
        if awaited not in self.finished or time.perf_counter() > self._look_at:
            self.work(awaited, wait=False)

    def hand_out(self, number: int) -> Iterator[Episode | Score]:
        self.nbytes.pop(number, None)
        episodes = collections.deque(self.finished.pop(number))
        self.collector.duration = time.perf_counter() - self._began
        while episodes:
            yield episodes.popleft()

    def running(self) -> collections.Counter[int]:
        """Return how many jobs each worker has in its queue."""
        return collections.Counter(worker for one, worker in self.requests.items() if one.stage is Stage.RUNNING)

    def work(self, awaited: int | None, wait: bool) -> None:
        """Take in the replies, after waiting for one if nothing else can be done. Then refill the queues."""
        pool = self.collector.pool
        self._look_at = time.perf_counter() + _LOOK_SECONDS
        calls = [
            call for request in self.requests if request.stage is not Stage.REPORTED for call in request.sent.calls
        ]
        if wait and calls and not any(self._may_deliver(request, awaited) for request in self.requests):
            pool.wait(calls, 1)
        elif calls:
            pool.poll()
        answered = [request for request in self.requests if all(call.done for call in request.sent.calls)]
        for request in answered:
            if request.stage is not Stage.REPORTED:
                self.advance(request)
        # This comes first, so that the workers are busy during the deliveries.
        self.send(awaited)
        for request in answered:
            if self._may_deliver(request, awaited):
                self.nbytes |= self.sizes(request)
                self.advance(request)

    def _may_deliver(self, request: EpisodesRequest, awaited: int | None) -> bool:
        """Tell whether a request's episodes may take their room in the ring now. Until then their worker holds them."""
        if request.stage is not Stage.REPORTED or awaited is None:
            return False
        sizes = self.sizes(request)
        room = min(_BYTES_AHEAD, self.collector.ring.max_bytes // 4)
        return self.is_awaited(sizes, awaited) or sum(self.nbytes.values()) + sum(sizes.values()) <= room

    def is_awaited(self, sizes: dict[int, int], awaited: int) -> bool:
        """Tell whether the caller cannot go on without the episodes of these sizes."""
        return awaited in sizes

    def sizes(self, request: EpisodesRequest) -> dict[int, int]:
        row_bytes = self.collector.schema.row_bytes(Kind.EPISODE) if self.series.store else 0
        return {number: row_bytes * sum(played.steps) for number, played in request.blocks().items()}
