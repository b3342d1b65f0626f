"""Gives jobs to workers through a mailbox or through the pool, as suits the kind of call."""

from __future__ import annotations

import contextlib
import enum
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from mprunner import interrupts
from mprunner.errors import WorkerError
from mprunner.shm import Catalog
from mprunner.workers import system
from mprunner.workers.mailbox import Mailbox, MailboxAddress, WorkerMailbox
from mprunner.workers.pool import Pool
from mprunner.workers.service import LOST, Call, Job, Lost, Service, decode_result, encode_result

S = TypeVar("S")
R = TypeVar("R")

_PATIENCE = 0.1  # seconds for idle workers to leave a mailbox
_MOST_NUMBERED = 64  # jobs
_LONGEST_NUMBERED = 4096  # bytes
_UNNUMBERED = 0
_PICKLE = pickle.PROTO[0]  # the first byte of every pickle

Jobs: TypeAlias = Job[S, R] | Mapping[int, Job[S, R]]
"""One job for every worker, or a job for each of some workers."""


class Pace(enum.Enum):
    """How a kind of call is used, from which its way to the workers follows."""

    STEADY = enum.auto()  # made again and again, each after the last has ended. It opens the mailbox
    OCCASIONAL = enum.auto()  # uses the mailbox if that is open, since opening it costs as much as several calls
    OVERLAPPING = enum.auto()  # may be in flight beside others, which only the pool allows


_STEADY, _, _OVERLAPPING = Pace


def _note(number: int, job: object) -> bytes:
    return pickle.dumps((number, job), pickle.HIGHEST_PROTOCOL)


_name_of_record = lru_cache(maxsize=64)(pickle.dumps)
_record_named = lru_cache(maxsize=64)(pickle.loads)


def _encode_reply(reply: object) -> bytes:
    """Pickle a reply. Both sides cache a named tuple's class, as looking it up would take most of the time."""
    if isinstance(reply, tuple) and hasattr(reply, "_fields"):
        return encode_result((_name_of_record(type(reply)), reply[:]))
    return encode_result((None, reply))


class Serve(NamedTuple):
    """Runs the jobs that come through a mailbox, until the parent closes it or one of them fails.

    A steady loop sends the same few jobs again and again. So each comes with a number, and later
    that number stands for it. Such a job may have a method `prepare(service)`, which does once what
    is the same every time, and returns a function that runs the job. The function may hold views of
    shared memory, because this call ends whenever the parent drops a segment.

    None and plain bytes are the quickest replies, since they need no pickle.
    """

    address: MailboxAddress
    worker: int

    def run(self, service: Service) -> None:
        known: dict[int, Callable[[], Any]] = {}
        has_reply = False
        with contextlib.closing(WorkerMailbox(self.address, self.worker, service.heartbeat)) as mailbox:
            while True:
                try:
                    if has_reply:
                        mailbox.post()
                    note = mailbox.receive()
                except Exception as error:  # from a signal handler. No call is there to report it
                    raise SystemExit(1) from error
                if isinstance(note, bytes):
                    note, job = pickle.loads(note)
                    known[note] = job.prepare(service) if hasattr(job, "prepare") else partial(service.run, job)
                result = known[note]()
                if result is None:
                    mailbox.write(b"")
                elif type(result) is bytes and result and result[0] != _PICKLE:
                    mailbox.write(result)
                else:
                    mailbox.write(_encode_reply(result))
                has_reply = True


class Replies(Generic[R]):
    """The answers to jobs that were sent together through the pool."""

    def __init__(self, pool: Pool, calls: Sequence[Call[R]]) -> None:
        self.pool, self.calls = pool, calls

    def wait(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds, and tell whether `take` would return or raise at once."""
        return self.pool.wait(self.calls, len(self.calls), timeout)

    def take(self) -> dict[int, R | Lost]:
        """Return each worker's reply. Raises the first error as soon as it is known."""
        return dict(zip([call.worker for call in self.calls], self.pool.results(self.calls), strict=True))


class _MailboxReplies(Replies[R]):
    """The same through a mailbox, for one sending after another."""

    def __init__(self, pool: Pool, mailbox: Mailbox) -> None:
        self.pool = pool
        self.calls = ()
        self.mailbox = mailbox
        self.awaited: list[int] = []
        self.notes: dict[int, Any] = {}  # has its keys beforehand, in the order of the jobs
        self.lent: list[object] = []  # what the jobs need. The pool holds this list while workers serve

    def wait(self, timeout: float) -> bool:
        self.mailbox.receive(self.awaited, self.notes, time.monotonic() + timeout)
        return not self.awaited

    def take(self) -> dict[int, R | Lost]:
        notes = self.notes
        self.mailbox.receive(self.awaited, notes)
        for worker, note in notes.items():
            if note is None:
                if self.mailbox.calls[worker].value is not LOST:
                    raise WorkerError("another call cancelled this one")
                notes[worker] = LOST
            elif not note:
                notes[worker] = None
            elif note[0] == _PICKLE:
                kind, value = decode_result(note, self.pool.names[worker])
                notes[worker] = value if kind is None else tuple.__new__(_record_named(kind), value)
        self.lent.clear()
        self.pool.echo()
        return notes


class Transport:
    """Keeps a mailbox open for steady calls, and goes back to the pool whenever a mailbox cannot carry a job."""

    def __init__(self, pool: Pool, catalog: Catalog, in_processes: bool) -> None:
        """`in_processes` says that the workers are other processes on this machine."""
        self._pool, self._catalog = pool, catalog
        self._everyone = list(range(len(pool)))
        self._no_notes = dict.fromkeys(self._everyone)
        self._can_use_mailbox = in_processes and system.has_semaphores()
        self._open: _MailboxReplies[Any] | None = None
        self._numbers: dict[object, int] = {}  # of the jobs that the workers know, while this mailbox is open
        self._opened_at = (0, 0)  # the catalog's version and the pool's restarts

    def send(self, jobs: Jobs[Any, R], keep: object, pace: Pace) -> Replies[R]:
        """Start `jobs`. `keep` stays alive until they have ended."""
        replies, pool = self._open, self._pool
        pool.send_log_settings()
        # New shared memory reaches a worker only between two calls of the pool.
        up_to_date = self._opened_at == (self._catalog.version, pool.restarts)
        is_open = replies is not None and pool.recall_workers is not None and up_to_date and not replies.lent
        if replies is None or not is_open or pace is _OVERLAPPING:
            replies = self._open_mailbox() if pace is _STEADY and self._can_use_mailbox else None
            if replies is None:
                each = jobs if isinstance(jobs, Mapping) else dict.fromkeys(self._everyone, jobs)
                with pool.host.together():
                    return Replies(pool, [pool.submit(worker, job, keep) for worker, job in each.items()])
        replies.lent.append(keep)
        try:
            note: bytes | int | None = self._numbers.get((type(jobs), jobs))
        except TypeError:  # what cannot be hashed could change, so it gets no number
            note = _UNNUMBERED
        if not note:
            if isinstance(jobs, Mapping):
                replies.awaited, replies.notes = list(jobs), dict.fromkeys(jobs)
                replies.mailbox.send({worker: _note(_UNNUMBERED, job) for worker, job in jobs.items()})
                return replies
            note = self._first_note(jobs) if note is None else _note(_UNNUMBERED, jobs)
        replies.awaited, replies.notes = self._everyone.copy(), self._no_notes.copy()
        replies.mailbox.broadcast(self._everyone, note)
        return replies

    def _first_note(self, job: object) -> bytes:
        if len(self._numbers) == _MOST_NUMBERED:
            self._numbers.clear()
        note = _note(len(self._numbers) + 1, job)
        if len(note) <= _LONGEST_NUMBERED:
            self._numbers[type(job), job] = len(self._numbers) + 1
        return note

    def _open_mailbox(self) -> _MailboxReplies[Any] | None:
        """Have every worker serve a mailbox. Return None if there is no memory or descriptor for one."""
        pool, replies, self._numbers = self._pool, self._take_back(), {}
        if replies is None:
            with interrupts.held(but_ctrl_c=True):
                try:
                    replies = _MailboxReplies(pool, Mailbox(pool, self._catalog, {}))
                except OSError:  # the pool needs neither memory nor a descriptor
                    return None
        mailbox = replies.mailbox
        try:
            for worker in self._everyone:
                serve = Serve(mailbox.address, worker)
                mailbox.calls[worker] = pool.submit(worker, serve, (mailbox.segment, replies.lent))
            pool.recall_workers = mailbox.close
        except BaseException:
            mailbox.close()
            raise
        self._open, self._opened_at = replies, (self._catalog.version, pool.restarts)
        return replies

    def _take_back(self) -> _MailboxReplies[Any] | None:
        """Return the last mailbox as good as new, if it has no job in flight and the workers leave it at once.

        A new one would drop the old one's segment, and that change of the catalog would close the new one in turn.
        """
        replies, self._open = self._open, None
        if replies is None or replies.lent:
            return None
        self._pool.make_way()
        calls = list(replies.mailbox.calls.values())
        self._pool.wait(calls, len(calls), _PATIENCE)
        if not all(call.done for call in calls):
            return None
        replies.mailbox.reopen()
        return replies

    def cancel(self) -> None:
        """Give up on every job in flight. That also sends the workers away from the mailbox."""
        self._pool.cancel()

    def release(self) -> None:
        """Let go of the mailbox's memory. The pool tells the workers to leave when it closes."""
        self._open = None
