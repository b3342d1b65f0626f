"""Gives jobs to workers by the quickest way: a mailbox while calls follow one another, or else the pool."""

from __future__ import annotations

import contextlib
import functools
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from mprunner.errors import WorkerError
from mprunner.shm import Catalog
from mprunner.workers import system
from mprunner.workers.call import Call
from mprunner.workers.mailbox import Mailbox, MailboxAddress, WorkerMailbox
from mprunner.workers.pool import Pool
from mprunner.workers.service import LOST, Job, Lost, Service, decode_result, encode_result

S = TypeVar("S")
R = TypeVar("R")

_CALLS_BEFORE_OPENING = 4
_MOST_CACHED = 64  # jobs
_LONGEST_CACHED = 4096  # bytes

Jobs: TypeAlias = Job[S, R] | Mapping[int, Job[S, R]]
"""One job for every worker, or a job for each of some workers."""


def _remember(cache: dict[Any, Any], key: object, value: object, job: object, note: bytes) -> None:
    """A steady loop sends the same few jobs again and again, and pickling one costs as much as sending it.

    Only a job that can be hashed is cached, since any other holds something that could change.
    """
    if len(note) <= _LONGEST_CACHED:
        with contextlib.suppress(TypeError):
            hash(job)
            if len(cache) >= _MOST_CACHED:
                cache.clear()
            cache[key] = value


class Serve(NamedTuple):
    """Runs the jobs that come through a mailbox, until the parent closes it or one of them fails.

    A job that a steady loop sends again and again may have a method `prepare(service)`. That does
    once what is the same every time, and returns a function which runs the job. The function may
    hold views of shared memory, because this call ends whenever the parent drops a segment.
    """

    address: MailboxAddress
    worker: int

    def run(self, service: Service) -> None:
        known: dict[bytes, Callable[[], object]] = {}
        with contextlib.closing(WorkerMailbox(self.address, self.worker, service.pulse)) as mailbox:
            while True:
                try:
                    note = mailbox.receive()
                except Exception as error:  # from a signal handler. No call is there to report it
                    raise SystemExit(1) from error
                run = known.get(note)
                if run is None:
                    job = pickle.loads(note)
                    run = job.prepare(service) if hasattr(job, "prepare") else functools.partial(service.run, job)
                    _remember(known, note, run, job, note)
                result = run()
                mailbox.send(b"" if result is None else encode_result(result))


class Replies(Generic[R]):
    """The answers to jobs that were sent together through the pool."""

    def __init__(self, pool: Pool, calls: Sequence[Call[R]]) -> None:
        self.pool, self.calls = pool, calls

    def wait(self, timeout: float) -> bool:
        """Whether `take` would return or raise at once, after waiting for that up to `timeout` seconds."""
        return self.pool.wait(self.calls, len(self.calls), timeout)

    def take(self) -> dict[int, R | Lost]:
        """Each worker's reply. Raises the first error as soon as it is known."""
        return dict(zip([call.worker for call in self.calls], self.pool.results(self.calls), strict=True))


class _MailboxReplies(Replies[R]):
    """The same through a mailbox. `lent` is emptied once the workers need none of it any more."""

    def __init__(self, pool: Pool, mailbox: Mailbox, workers: list[int], lent: list[object]) -> None:
        self.pool, self.calls = pool, ()
        self._mailbox, self._workers, self._lent = mailbox, workers, lent
        self._awaited = workers.copy()
        self._notes: dict[int, bytes | None] = {}

    def wait(self, timeout: float) -> bool:
        self._mailbox.receive(self._awaited, self._notes, time.monotonic() + timeout)
        return not self._awaited

    def take(self) -> dict[int, R | Lost]:
        notes = self._notes
        self._mailbox.receive(self._awaited, notes)
        replies: dict[int, Any] = dict.fromkeys(self._workers)
        for worker, note in notes.items():
            if note:
                replies[worker] = decode_result(note, self.pool.names[worker])
            elif note is None:
                if self._mailbox.calls[worker].value is not LOST:
                    raise WorkerError("another call cancelled this one")
                replies[worker] = LOST
        self._lent.clear()
        return replies


class Messenger:
    """Opens a mailbox when that pays, and goes back to the pool whenever a mailbox cannot carry a job."""

    def __init__(self, pool: Pool, catalog: Catalog, in_processes: bool) -> None:
        """`in_processes` says that the workers are other processes on this machine."""
        self._pool, self._catalog = pool, catalog
        self._everyone = list(range(len(pool)))
        self._can_use_mailbox = in_processes and system.has_semaphores()
        self._mailbox: Mailbox | None = None
        self._notes: dict[object, bytes] = {}
        self._lent: list[object] = []  # what the jobs in the mailbox need. The pool holds it while workers serve
        self._opened_at = (0, 0)  # the catalog's version and the pool's restarts
        self._in_a_row = 0  # calls that could have used a mailbox, since there was last one

    def send(self, jobs: Jobs[Any, R], keep: object, alone: bool) -> Replies[R]:
        """Start `jobs`. `keep` stays alive until they have ended.

        `alone` says that the caller will take these replies before it sends anything else, which a
        mailbox needs to be of use.
        """
        mailbox, pool = self._mailbox, self._pool
        # New shared memory reaches a worker only between two calls of the pool.
        up_to_date = self._opened_at == (self._catalog.version, pool.restarts)
        if not (alone and mailbox is not None and pool.recall_workers is not None and up_to_date and not self._lent):
            mailbox = self._renew_mailbox(alone)
        if mailbox is None:
            each = jobs if isinstance(jobs, Mapping) else dict.fromkeys(self._everyone, jobs)
            return Replies(self._pool, [self._pool.submit(worker, job, keep) for worker, job in each.items()])
        self._lent.append(keep)
        if not isinstance(jobs, tuple) and isinstance(jobs, Mapping):  # the first test is much quicker
            mailbox.send({worker: pickle.dumps(job, pickle.HIGHEST_PROTOCOL) for worker, job in jobs.items()})
            return _MailboxReplies(pool, mailbox, list(jobs), self._lent)
        try:
            note = self._notes[type(jobs), jobs]
        except (KeyError, TypeError):
            note = pickle.dumps(jobs, pickle.HIGHEST_PROTOCOL)
            _remember(self._notes, (type(jobs), jobs), note, jobs, note)
        mailbox.broadcast(self._everyone, note)
        return _MailboxReplies(pool, mailbox, self._everyone, self._lent)

    def _renew_mailbox(self, alone: bool) -> Mailbox | None:
        """Opening one costs as much as several calls, so it waits until a few in a row could have used it."""
        self._in_a_row = self._in_a_row + 1 if alone else 0
        self._mailbox, self._lent = None, []
        if self._in_a_row < _CALLS_BEFORE_OPENING or not self._can_use_mailbox:
            return None
        self._in_a_row = 0
        pool = self._pool
        try:
            mailbox = Mailbox(pool, self._catalog, {})
        except OSError:  # the pool needs neither memory nor a descriptor
            return None
        try:
            for worker in self._everyone:
                mailbox.calls[worker] = pool.submit(
                    worker, Serve(mailbox.address, worker), (mailbox.segment, self._lent)
                )
            pool.recall_workers = mailbox.close
        except BaseException:
            mailbox.close()
            raise
        self._mailbox, self._opened_at = mailbox, (self._catalog.version, pool.restarts)
        return mailbox

    def cancel(self) -> None:
        """Give up on every job in flight. That also sends the workers away from the mailbox."""
        self._in_a_row = 0
        self._pool.cancel()

    def release(self) -> None:
        """Let go of the mailbox's memory. The pool tells the workers to leave when it closes."""
        self._mailbox, self._lent = None, []
