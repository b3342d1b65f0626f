"""The supervisor: sends jobs, waits for replies, and turns every failure into an exception.

    submit ──► link.send ──► worker ──► reply ──► poll ──► Call.value or Call.error
                                │
    every 50 ms of any wait:    ├─ has it exited?              WorkerDied    ─┐ replace it and answer its
                                └─ has its heartbeat stopped?  WorkerTimeout ─┘ calls with LOST, or fail them

A worker answers in order, and each reply bears its call's id, so an old reply is never taken for
a new one. A call keeps the memory that it lends to the worker until it is answered or the worker
is reaped. The pool never sends a job twice. It is not thread-safe: `Session` serialises its callers.

Ctrl-C or another signal may strike anywhere. Starting and reaping put it off. Sending and receiving, which must be
quick, are ordered so that it costs at most one call, which is then failed.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import select
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mprunner import arguments, interrupts
from mprunner.errors import ClosedError, WorkerDied, WorkerError, WorkerTimeout
from mprunner.notices import Topics
from mprunner.serialize.pickling import ByValue, Pickler
from mprunner.workers import closing, service, system
from mprunner.workers.failure import WorkerLoss
from mprunner.workers.link import Host, Link
from mprunner.workers.log_forwarder import LogForwarder
from mprunner.workers.multiprocessing_support import SharingPickler
from mprunner.workers.service import LOST, Call, Job, Lost, ParentState, raise_first
from mprunner.workers.spinner import Spinner
from mprunner.workers.watchdog import TICK, Watchdog

R = TypeVar("R")

_EXIT_PATIENCE = 0.5  # between hanging up and exiting


@dataclass
class _WorkerState:
    """What the pool knows of one worker."""

    name: str
    link: Link = field(default_factory=Link)
    pending: collections.deque[Call[Any]] = field(default_factory=collections.deque)
    unsent: collections.deque[Call[Any]] = field(default_factory=collections.deque)  # the tail of `pending`
    build: Call[None] | None = None
    generation: int = 0
    watchdog: Watchdog = field(default_factory=Watchdog)
    stop: Call[None] | None = None
    loss: WorkerLoss | None = None  # why it is gone for good


class Pool:
    """Supervises workers that each hold one service, built by `recipes(worker, times it was restarted)`."""

    def __init__(
        self,
        host: Host,
        names: Sequence[str],
        recipes: Callable[[int, int], service.Recipe],
        timeout: float | None,
        max_restarts: int,
        topics: Topics,
    ) -> None:
        self.host = host
        self.names = names
        self.restarts = 0
        self.closing = False  # another thread may set this, to end a wait
        # Set while workers sit in a call that ends only on request. The pool runs it before it sends or cancels.
        self.recall_workers: Callable[[], None] | None = None
        self._workers = [_WorkerState(name) for name in names]
        self._recipes = recipes
        self._timeout = timeout
        self._max_restarts = max_restarts
        self._poller = select.poll()
        self._spinner = Spinner()
        self._logs = LogForwarder(topics)
        self._unforwarded: list[bytes] = []  # log messages that have been read, also from workers that are gone
        self._by_fd: dict[int, int] = {}
        self._last_id = 0
        self._checked_at = 0.0
        self._failures = 0
        self._backed_up = False  # whether any worker has unsent calls
        self._stopping = False
        self._closed = False
        self.cores = system.cores_to_spin_on()

    def __len__(self) -> int:
        return len(self._workers)

    @property
    def pids(self) -> list[int]:
        return [worker.link.pid for worker in self._workers if worker.link.pid is not None]

    def generation(self, worker: int) -> int:
        """Return how many times this worker has been replaced."""
        return self._workers[worker].generation

    def start(self) -> None:
        """Start all workers side by side, and wait until their services are built."""
        builds = []
        with self.host.starting():
            for index in range(len(self)):
                with interrupts.held():
                    builds.append(self._launch(index))
        for call in builds:
            self._send(call)
        while LOST in self.results([worker.build for worker in self._workers if worker.build]):
            pass  # the replacement has a build of its own

    def submit(self, worker: int, job: Job[Any, R], keep: object = None) -> Call[R]:
        """Have `worker` run `job` on its service. `keep` stays alive until it has done so.

        A job is pickled plainly, so wrap what comes from users in `ByValue`.
        """
        self.make_way()
        return self._send(self._new_call(worker, job, keep))

    def _new_call(self, worker: int, message: service.Message, keep: object = None) -> Call[Any]:
        self._last_id += 1
        return Call(worker, self._last_id, message, keep)

    def results(self, calls: Sequence[Call[R]]) -> list[R | Lost]:
        """Wait for `calls` and return their values. Raise the first error among them as soon as it is known."""
        try:
            raise_first(calls)
            failures = self._failures
            for call in calls:
                while not call.done:
                    self._pump(TICK)
                    if failures != self._failures:
                        failures = self._failures
                        raise_first(calls)
            self.echo()
        except BaseException:
            self._logs.error = None
            for call in calls:
                call.wanted = False
            raise
        return [call.value for call in calls]

    def send_log_settings(self) -> None:
        """Tell the workers what this process now wants logged or raised. Call this before a call's jobs are sent."""
        if (settings := self._logs.settings_to_send()) is not None and self.host.is_apart:
            self.make_way()
            for worker in range(len(self)):
                self._send(self._new_call(worker, settings)).wanted = False

    def echo(self) -> None:
        """Repeat what the workers have logged. Raise a warning of theirs that the filters here make an error."""
        if self.host.has_logs[0]:
            self._forward_logs()
        if self._logs.error is not None:
            error, self._logs.error = self._logs.error, None
            try:
                raise error
            finally:
                del error

    def _forward_logs(self) -> None:
        if self.host.has_logs[0]:
            self.host.has_logs[0] = 0
            self._unforwarded += [worker.link.read_logs() for worker in self._workers]
        while self._unforwarded:
            self._logs.forward(self._unforwarded.pop(0))

    def wait(self, calls: Sequence[Call[Any]], count: int, timeout: float | None = None) -> bool:
        """Wait until `count` of `calls` are done or one has failed. Return False if `timeout` passes first."""
        deadline = None if timeout is None else time.monotonic() + timeout
        late = False
        while True:
            errors = [call.error for call in calls if call.done]
            if len(errors) >= count or errors.count(None) < len(errors):
                return True
            if late:
                return False
            patience = TICK if deadline is None else max(0.0, min(TICK, deadline - time.monotonic()))
            self._pump(patience)
            late = patience == 0

    def poll(self) -> None:
        """Take in the replies that have arrived, and look at the workers' health if that is due."""
        self._pump(0)

    def cancel(self) -> None:
        """Give up on every call in flight. Workers drop them at their next step."""
        self._logs.error = None
        for worker in self._workers:
            worker.link.cancel(self._last_id)
            for call in worker.pending:
                call.wanted = False
        self.make_way()

    def make_way(self) -> None:
        """Have the workers leave a call that ends only on request, so that they can take the next."""
        if self.recall_workers is not None:
            self.recall_workers()
            self.recall_workers = None

    def kill(self) -> None:
        """Start to end every worker. Unlike the other methods, any thread may call this."""
        for worker in self._workers:
            worker.link.kill()

    def close(self, patience: closing.Patience) -> list[BaseException]:
        """Stop the services, and return what went wrong. A worker that outlasts `patience` is killed.

        A second call only finishes what an interrupt left undone.
        """
        if self._closed:
            return []
        waiting = [call for worker in self._workers for call in worker.pending]
        try:
            is_first, self._stopping = not self._stopping, True
            self._max_restarts = 0
            self._timeout = None
            return self._stop_services(patience) if is_first else []
        finally:
            with interrupts.held():
                self.kill()
                for index, worker in enumerate(self._workers):
                    waiting += self._retire(index)
                    worker.loss = WorkerLoss(ClosedError, "this was stopped")
                for call in waiting:
                    self._settle(call, None, ClosedError("stopped while this call was waiting"))
                self.recall_workers = None
                self.closing = True
                self._stopping = False
                self._closed = True
                self._logs.close()
                self.host.close()

    def _stop_services(self, patience: closing.Patience) -> list[BaseException]:
        self._poller = select.poll()  # a signal handler may be calling from inside the old one's wait
        for fd in self._by_fd:
            self._poller.register(fd, select.POLLIN)
        self.cancel()
        self._check()
        closings = []
        for index, worker in enumerate(self._workers):
            if not worker.loss and type(worker.link) is not Link:
                worker.stop = self._new_call(index, service.Stop())
                closings.append(closing.Closing(worker.name, worker.link, worker.stop, patience))
                self._send(worker.stop)
        problems = closing.wait_for(closings, self._pump)
        self._forward_logs()
        return problems if self._logs.error is None else [*problems, self._logs.error]

    def _launch(self, index: int) -> Call[None]:
        """Start a worker, and return the call that builds its service. That must be the first that it gets."""
        worker = self._workers[index]
        recipe = self._recipes(index, worker.generation)
        worker.link = self.host.launch(index, recipe)
        worker.watchdog = Watchdog()
        if (fd := worker.link.fileno()) is not None:
            self._by_fd[fd] = index
            self._poller.register(fd, select.POLLIN)
        inherits = worker.link.inherits
        pickler = SharingPickler if self.host.shares_memory and self.host.is_apart else Pickler
        shipped = None if inherits else ByValue(recipe, "the functions that workers call to start", pickler).data
        parent_state = ParentState.of_this_process(worker.name, inherits) if self.host.is_apart else None
        worker.build = self._new_call(index, service.Build(parent_state, shipped))
        return worker.build

    def _send(self, call: Call[R]) -> Call[R]:
        """Send a call without waiting. What the link cannot take yet is sent during later waits."""
        worker = self._workers[call.worker]
        if worker.loss is not None:
            self._settle(call, None, worker.loss.error())
            return call
        if not worker.pending:
            worker.watchdog.silence = None
        try:
            worker.pending.append(call)  # before sending, so that no interrupt can free lent memory
            if worker.unsent:
                raise BlockingIOError
            outcome = worker.link.send(call.request)
        except BlockingIOError:
            self._backed_up = True
            worker.unsent.append(call)
            return call
        except BaseException:
            call.wanted = False
            raise
        if outcome is not None:
            worker.pending.clear()
            self._settle(call, *outcome)
        return call

    def _send_unsent(self) -> None:
        with interrupts.held():
            for worker in self._workers:
                while worker.unsent:
                    try:
                        worker.link.send(worker.unsent[0].request)
                    except BlockingIOError:
                        break
                    except Exception as error:
                        worker.pending.remove(worker.unsent[0])
                        self._settle(worker.unsent[0], None, error)
                    worker.unsent.popleft()
            self._backed_up = any(worker.unsent for worker in self._workers)

    def _settle(self, call: Call[Any], value: Any, error: BaseException | None) -> None:
        self._failures += error is not None
        call.value = value
        call.error = error
        call.keep = None
        call.done = True

    def _pump(self, patience: float) -> None:
        """Take in the replies that arrive within `patience` seconds."""
        if self.closing and not self._stopping:
            raise ClosedError("stopped while this call was waiting")
        events = None
        if self._backed_up:
            self._send_unsent()
            patience = min(patience, 0.002)
        elif patience and self.host.shares_memory and self._has_free_core():
            events = self._spinner.spin(functools.partial(self._poller.poll, 0))
        for fd, _ in events or self._poller.poll(patience * 1000):
            if fd in self._by_fd:
                self._receive(self._by_fd[fd])
        if time.monotonic() - self._checked_at >= TICK:
            self._check()
        if self.host.has_logs[0] or self._unforwarded:
            self._forward_logs()

    def _has_free_core(self) -> bool:
        """Tell whether a core is left on which the parent may spin."""
        if len(self._workers) != self.cores:
            return len(self._workers) < self.cores
        return not all(map(_pending_of, self._workers))

    def _receive(self, index: int) -> bool:
        """Take in one reply of a worker. Return False if there was none."""
        worker = self._workers[index]
        reply = worker.link.receive()
        if not reply:
            if reply is not None:
                self._lose(index, WorkerDied, worker.link.end(_EXIT_PATIENCE) or "closed its connection")
            return False
        call_id, pending = int.from_bytes(reply[:8]), worker.pending
        if (pending and pending[0].id == call_id) or self._skip_to(worker, call_id):
            value, error = service.decode_reply(reply, worker.name)
            if error is not None and pending[0] is worker.build and worker.generation:
                self._lose(index, WorkerDied, f"could not be built again: {error!r}", error)
                return False
            if error is not None:
                worker.link.resend_memory()  # in case it failed for want of a descriptor
            self._settle(pending[0], value, error)
            pending.popleft()
        return True

    def _skip_to(self, worker: _WorkerState, call_id: int) -> bool:
        """If this call is pending, fail the calls before it and return True. They were never sent, or lost a reply."""
        if not any(call.id == call_id for call in worker.pending):
            return False
        while worker.pending[0].id != call_id:
            self._drop_oldest(worker)
        return True

    def _drop_oldest(self, worker: _WorkerState) -> None:
        if not worker.pending[0].done:
            self._settle(worker.pending[0], None, WorkerError("an interrupt cut this call short"))
        worker.pending.popleft()

    def _check(self) -> None:
        """Look at each worker's health, and deal with a death, a lost reply or a timeout."""
        now = time.monotonic()
        elapsed, self._checked_at = now - self._checked_at, now
        for index, worker in enumerate(self._workers):
            link = worker.link
            cause, answered = link.end(), link.answered()
            if cause is not None or any(call.id == answered for call in worker.pending):
                while link is worker.link and self._receive(index):
                    pass
            if link is not worker.link:
                continue
            if cause is not None:  # processes of its envs may keep its socket open
                self._lose(index, WorkerDied, cause)
            elif self._skip_to(worker, answered):  # that reply was sent, and is no longer on its way
                self._drop_oldest(worker)
            elif not self._stopping:
                self._check_progress(index, elapsed)

    def _check_progress(self, index: int, elapsed: float) -> None:
        worker, timeout = self._workers[index], self._timeout
        if timeout is None and not self.host.shares_memory:  # asking would cost as much as a request
            return
        if not any(call.wanted for call in worker.pending):
            worker.watchdog.silence = None
        elif (verdict := worker.watchdog.update(worker.link, elapsed, timeout)) is not None:
            with interrupts.held():  # once it has been resumed, it must be killed
                self._lose(index, WorkerTimeout, f"{verdict}\n{worker.link.stack()}".rstrip())
        elif worker.build is not None and not worker.build.done:
            worker.watchdog.warn_of_stuck_start(worker.link, worker.name)

    def _stop_listening(self, index: int) -> None:
        for fd in [fd for fd, owner in self._by_fd.items() if owner == index]:
            del self._by_fd[fd]
            with contextlib.suppress(KeyError):  # an interrupt left the poller of `close` half filled
                self._poller.unregister(fd)

    def _retire(self, index: int) -> list[Call[Any]]:
        """Reap a worker, and return the calls that it has not answered."""
        worker = self._workers[index]
        self._stop_listening(index)
        self._unforwarded.append(worker.link.read_logs())
        worker.link.close()
        calls = [call for call in worker.pending if not call.done]
        worker.link, worker.pending, worker.unsent = Link(), collections.deque(), collections.deque()
        return calls

    def _lose(self, index: int, kind: type[WorkerError], how: str, cause: BaseException | None = None) -> None:
        """Reap a worker. Then replace it and answer its calls with `LOST`, or else fail them."""
        worker = self._workers[index]
        if worker.stop is not None and worker.stop.done:  # it was meant to end, and its envs' processes may still work
            self._stop_listening(index)
            return
        pid = "" if worker.link.pid is None else f", pid {worker.link.pid},"
        story = f"{worker.name}{pid} {how}"
        with interrupts.held():
            worker.loss = WorkerLoss(kind, story, cause)
            calls = self._retire(index)
            if self.restarts < self._max_restarts:
                try:
                    self._restart(index)
                except Exception as error:
                    worker.loss = WorkerLoss(kind, f"{story}\nIt could not be replaced: {error!r}")
                    self._retire(index)
            for call in calls:
                self._settle(call, LOST, None if worker.loss is None else worker.loss.error())
        self._forward_logs()
        if worker.loss is None:
            arguments.warn(f"restart {self.restarts} of {self._max_restarts}: {story}")

    def _restart(self, index: int) -> None:
        worker = self._workers[index]
        worker.generation += 1
        with self.host.starting():
            build = self._launch(index)
        worker.loss = None
        self._logs.resend_settings()  # the new worker has the present ones, which the others may lack
        self._send(build)
        self.restarts += 1


_pending_of = operator.attrgetter("pending")
