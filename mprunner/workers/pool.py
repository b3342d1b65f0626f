"""The supervisor: sends requests, waits for replies, and turns every failure into an exception.

    submit ──► link.send ──► worker ──► reply ──► poll ──► Call.value or Call.error
                                │
    every 50 ms of any wait:    ├─ has it exited?          WorkerDied    ─┐ restart it and send
                                └─ has its pulse stopped?  WorkerTimeout ─┘ again, or fail its calls

A worker answers in order, and each reply bears its call's id, so an old reply is never taken for
a new one. A call keeps the memory that it lends to the worker until it is answered or the worker
is reaped. The pool is not thread-safe: `Session` serialises its callers.
"""

from __future__ import annotations

import collections
import select
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mprunner.errors import ClosedError, WorkerDied, WorkerError, WorkerTimeout
from mprunner.pickling import ByValue
from mprunner.workers import service, system
from mprunner.workers.channel import Spinner
from mprunner.workers.link import Host, Link

_TICK = 0.05
_BOOT_PATIENCE = 60.0  # starting an interpreter does not count towards `timeout`
_EXIT_PATIENCE = 0.5  # between hanging up and exiting


class Call:
    """A request on its way. Once `done`, it has a `value` or an `error`."""

    __slots__ = ("done", "error", "id", "keep", "request", "value", "wanted", "worker")

    def __init__(self, worker: int, call_id: int, request: bytes, keep: Any) -> None:
        self.worker, self.id, self.request, self.keep = worker, call_id, request, keep
        self.done, self.wanted = False, True
        self.value: Any = None
        self.error: BaseException | None = None


@dataclass
class _Worker:
    name: str
    link: Link = field(default_factory=Link)
    pending: collections.deque[Call] = field(default_factory=collections.deque)
    generation: int = 0
    beats: int = 0
    heard_at: float = 0.0
    error: WorkerError | None = None  # why it is gone for good


class Pool:
    """Workers that each hold one service, built by `recipes(worker, times it was restarted)`."""

    def __init__(
        self,
        host: Host,
        names: Sequence[str],
        recipes: Callable[[int, int], service.Recipe],
        timeout: float | None,
        max_restarts: int,
    ) -> None:
        self.host, self.restarts = host, 0
        self.closing = False  # another thread may set this, to end a wait
        self._workers = [_Worker(name) for name in names]
        self._recipes, self._timeout, self._max_restarts = recipes, timeout, max_restarts
        self._poller, self._spinner = select.poll(), Spinner()
        self._by_fd: dict[int, int] = {}
        self._last_id, self._next_check, self._failures = 0, 0.0, 0
        self._cores = system.available_cores()

    def __len__(self) -> int:
        return len(self._workers)

    @property
    def pids(self) -> list[int]:
        return [worker.link.pid for worker in self._workers if worker.link.pid is not None]

    def start(self) -> None:
        """Start all workers side by side, and wait until their services are built."""
        with self.host.starting():
            builds = [self._launch(index) for index in range(len(self))]
        self.results([self._send(call) for call in builds])

    def submit(self, worker: int, method: str, *args: Any, keep: Any = None) -> Call:
        """Have `worker` call a method of its service. `keep` stays alive until it has done so.

        `args` are pickled plainly: wrap what comes from users in `ByValue`.
        """
        self._last_id += 1
        return self._send(Call(worker, self._last_id, service.encode_request(self._last_id, method, args), keep))

    def ask_all(self, method: str, *args: Any) -> list[Any]:
        """The result of one method on every worker."""
        return self.results([self.submit(worker, method, *args) for worker in range(len(self))])

    def results(self, calls: Sequence[Call]) -> list[Any]:
        """The values of `calls`. Raises the first error among them as soon as it is known."""
        failures = -1
        try:
            for call in calls:
                while not call.done or failures != self._failures:
                    if failures != self._failures:
                        failures = self._failures
                        _raise_first(calls)
                    else:
                        self._pump(_TICK)
        except BaseException:
            for call in calls:
                call.wanted = False
            raise
        return [call.value for call in calls]

    def ready(self, calls: Sequence[Call], count: int = 1, timeout: float | None = None) -> list[Call]:
        """Those of `calls` that are done, once there are `count` of them or `timeout` has passed."""
        deadline = None if timeout is None else time.monotonic() + timeout
        late = False
        while True:
            _raise_first(calls)
            done = [call for call in calls if call.done]
            if len(done) >= count or late:
                return done
            patience = _TICK if deadline is None else max(0.0, min(_TICK, deadline - time.monotonic()))
            self._pump(patience)
            late = patience == 0

    def cancel(self) -> None:
        """Give up on every call in flight. Workers drop them at their next step."""
        for worker in self._workers:
            worker.link.cancel(self._last_id)
            for call in worker.pending:
                call.wanted = False

    def close(self, patience: float) -> list[BaseException]:
        """Stop the services, kill what is left after `patience` seconds, and return what went wrong."""
        self.closing, self._max_restarts, self._timeout = False, 0, None
        problems: list[BaseException] = []
        try:
            if patience:
                problems = self._stop_services(time.monotonic() + patience, patience)
        finally:
            for worker in self._workers:
                worker.link.kill()
            for worker in self._workers:
                worker.link.close()
                worker.link = Link()
                worker.pending.clear()
            self.closing = True
            self.host.close()
        return problems

    def _stop_services(self, deadline: float, patience: float) -> list[BaseException]:
        self.cancel()
        self._check()
        calls = []
        for index, worker in enumerate(self._workers):
            if worker.error is None and type(worker.link) is not Link:
                self._last_id += 1
                call = Call(index, self._last_id, service.encode_request(self._last_id, service.STOP, ()), None)
                calls.append(self._send(call, deadline))
        while not all(call.done for call in calls) and time.monotonic() < deadline:
            self._pump(_TICK)
        for call in calls:
            worker = self._workers[call.worker]
            if call.done and worker.error is None:
                worker.link.end(_EXIT_PATIENCE)  # it is still flushing its output
            elif not call.done:
                call.error = WorkerTimeout(f"{worker.name} did not stop within {patience:g} s and was killed")
        return [call.error for call in calls if call.error is not None]

    def _launch(self, index: int) -> Call:
        """Start a worker. Returns the build request, which must be the first that it gets."""
        worker = self._workers[index]
        recipe = self._recipes(index, worker.generation)
        worker.link = self.host.launch(index, recipe)
        worker.beats, worker.heard_at = 0, time.monotonic()
        if (fd := worker.link.fileno()) is not None:
            self._by_fd[fd] = index
            self._poller.register(fd, select.POLLIN)
        shipped = None if worker.link.inherits else ByValue(recipe, "the functions that workers call to start")
        self._last_id += 1
        return Call(index, self._last_id, service.encode_build(self._last_id, shipped), None)

    def _send(self, call: Call, deadline: float = float("inf")) -> Call:
        worker = self._workers[call.worker]
        if worker.error is not None:
            self._settle(call, None, type(worker.error)(*worker.error.args))
            return call
        if not worker.pending:
            worker.heard_at = time.monotonic()
        link = worker.link
        worker.pending.append(call)  # before sending, so that no interrupt can free lent memory
        while link is worker.link:  # a restart sends the pending calls itself
            try:
                outcome = link.send(call.request)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    break
                self._pump(0.001)
                continue
            except BaseException:
                call.wanted = False
                raise
            if outcome is not None:
                worker.pending.clear()
                self._settle(call, *outcome)
            break
        return call

    def _settle(self, call: Call, value: Any, error: BaseException | None) -> None:
        self._failures += error is not None
        call.value, call.error, call.keep, call.done = value, error, None, True

    def _pump(self, patience: float) -> None:
        """Take in the replies that arrive within `patience` seconds."""
        if self.closing:
            raise ClosedError("stopped while this call was waiting")
        events = None
        if patience and len(self._workers) <= self._cores:
            events = self._spinner.spin(self._poller) if self._has_free_core() else None
        for fd, _ in events or self._poller.poll(patience * 1000):
            if fd in self._by_fd:
                self._receive(self._by_fd[fd])
        if time.monotonic() >= self._next_check:
            self._check()

    def _has_free_core(self) -> bool:
        return sum(1 for worker in self._workers if worker.pending) < self._cores

    def _receive(self, index: int) -> bool:
        """Take in one reply. False if there was none."""
        worker = self._workers[index]
        reply = worker.link.receive()
        if not reply:
            if reply is not None:
                self._lose(index, WorkerDied, worker.link.end(_EXIT_PATIENCE) or "closed its connection")
            return False
        call_id, pending = service.call_id_of(reply), worker.pending
        if any(call.id == call_id for call in pending):
            while pending[0].id != call_id:  # never sent, or its reply was lost to an interrupt
                self._settle(pending.popleft(), None, WorkerError("an interrupt cut this call short"))
            self._settle(pending[0], *service.decode_reply(reply, worker.name))
            if pending.popleft().error is not None:
                worker.link.resend_memory()  # in case it failed for want of a descriptor
        return True

    def _check(self) -> None:
        now = time.monotonic()
        self._next_check = now + _TICK
        for index, worker in enumerate(self._workers):
            link = worker.link
            if (cause := link.end()) is not None:  # processes of its envs may keep its socket open
                while link is worker.link and self._receive(index):
                    pass
                if link is worker.link:
                    self._lose(index, WorkerDied, cause)
            elif self._timeout is not None and worker.pending:
                beats = link.beats()
                if beats != worker.beats:
                    worker.beats, worker.heard_at = beats, now
                elif now - worker.heard_at > (self._timeout if beats else max(self._timeout, _BOOT_PATIENCE)):
                    cause = f"made no progress for {self._timeout:g} s and was killed\n{link.stack()}"
                    self._lose(index, WorkerTimeout, cause.rstrip())

    def _lose(self, index: int, kind: type[WorkerError], cause: str) -> None:
        """Reap a worker, then replace it or fail its calls."""
        worker = self._workers[index]
        pid = "" if worker.link.pid is None else f", pid {worker.link.pid},"
        error = worker.error = kind(f"{worker.name}{pid} {cause}")
        for fd in [fd for fd, owner in self._by_fd.items() if owner == index]:
            del self._by_fd[fd]
            self._poller.unregister(fd)
        worker.link.close()
        worker.link = Link()
        calls, worker.pending = list(worker.pending), collections.deque()
        try:
            if self.restarts < self._max_restarts:
                self._restart(index, calls)
        finally:
            for call in calls:
                if not call.done and call not in worker.pending:
                    self._settle(call, None, kind(*error.args))
        if worker.error is None:
            message = f"restart {self.restarts} of {self._max_restarts}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _restart(self, index: int, calls: list[Call]) -> None:
        worker = self._workers[index]
        self.restarts += 1
        worker.generation += 1
        with self.host.starting():
            build = self._launch(index)
        worker.error = None
        for call in calls:
            if call.wanted and service.is_build(call.request):
                call.id, call.request, build = build.id, build.request, call
        for call in [build, *(call for call in calls if call.wanted and call is not build)]:
            self._send(call)


def _raise_first(calls: Sequence[Call]) -> None:
    for call in calls:
        if call.error is not None:
            # The call lets go of the error: a cycle through its traceback would hold leases.
            error, call.error = call.error, WorkerError("this call has already failed")
            try:
                raise error
            finally:
                del error
