"""The exchange that is quick enough for every step: shared memory and two semaphores for each worker.

    Mailbox:        write arrays and a message ─► post `go`        ···       take `done` ─► read
    WorkerMailbox:                                take `go` ─► work ─► write ─► post `done`

A worker uses its end from inside one ordinary call of the pool, so errors, deaths and timeouts take
the usual way. Once the parent has closed the mailbox, a post without a message asks the worker to
leave that call. From the worker, such a post says that it has.

Waking a process costs about 10 µs. So where there are many workers, the parent wakes every eighth,
and those wake their neighbours.

Nothing here survives an exception. After one, close the mailbox and make another.
"""

from __future__ import annotations

import abc
import itertools
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mprunner.errors import ClosedError
from mprunner.shm import Catalog, Columns, Layout, Segment, ShmHandle, attach
from mprunner.shm.layout import Specs
from mprunner.workers import system
from mprunner.workers.heartbeat import BEATS, Cancelled, Heartbeat
from mprunner.workers.pool import Pool
from mprunner.workers.service import Call, raise_first
from mprunner.workers.spinner import MAX_CORES, Placement, Spinner
from mprunner.workers.watchdog import TICK

MESSAGE_BYTES = 1 << 15  # a longer message goes through the file behind the mapped memory
_PLACEMENT_PERIOD = 8  # messages between two looks at which core a worker is on, while it never sleeps
_IDLE_TICK = 0.25  # seconds between an idle worker's signs of life, where no timeout needs them sooner

# Each worker has a cache line of words. So has the slot that all of them share.
_WORDS = 8
_SIZE = 0  # of the message
_REQUEST = 1  # the slot of the worker's next message plus one, or minus the number that it is given. 0 for neither
_REPLY = 2  # the size of the message that the worker has written, plus one. 0 for none
_RELAY = 3  # 1 until the worker has woken its neighbours
_CLOSED = 4  # in the shared slot's line
_GONE = 5  # 1 once the parent knows that the worker has died
_NEIGHBOURS = 8  # including the one that wakes them


class MailboxAddress(NamedTuple):
    """All that a worker needs to open its end."""

    block: ShmHandle
    posix: bool  # whether the semaphores are the system's
    spins: bool  # whether each worker has a core to spin on
    rings: bool  # whether workers ring the bell that `receive_any` waits for


class _Memory:
    """One process's view of a mailbox. Slot `w` holds worker `w`'s message in either direction. The last is shared."""

    def __init__(self, address: MailboxAddress) -> None:
        self._segment, self._posix = Segment.find(address.block[0]), address.posix
        self.arrays = attach(address.block)
        self.words = self.arrays["words",].data.cast("B").cast("q")
        self._messages = self.arrays["messages",].data.cast("B")
        self.n_slots = len(self.arrays["messages",])

    def semaphore(self, number: int) -> system.Semaphore:
        """Return a semaphore by its number: 0 is the bell, and worker `w` has `go` at 2w + 1 and `done` at 2w + 2."""
        memory = self.arrays["semaphores",][number]
        if self._posix:
            return system.PosixSemaphore(memory)
        return system.PolledSemaphore(memory, self._segment.file, number)

    def relay(self, worker: int, neighbours: list[system.Semaphore]) -> None:
        """Post the `go` of a worker's neighbours, if the parent has left that to the worker."""
        if self.words[worker * _WORDS + _RELAY]:
            for go in neighbours:
                go.post()
            self.words[worker * _WORDS + _RELAY] = 0

    def write(self, slot: int, data: bytes) -> None:
        size, start = len(data), slot * MESSAGE_BYTES
        self.words[slot * _WORDS + _SIZE] = size
        if size <= MESSAGE_BYTES:
            self._messages[start : start + size] = data
            return
        for at, offset in self._overflow(slot, size):
            piece = data[at : at + MESSAGE_BYTES]
            if os.pwrite(self._segment.file, piece, offset) < len(piece):
                raise MemoryError(f"no room for a message of {size} bytes")

    def read(self, slot: int) -> bytes:
        size, start = self.words[slot * _WORDS + _SIZE], slot * MESSAGE_BYTES
        if size <= MESSAGE_BYTES:
            return self._messages[start : start + size].tobytes()
        fd = self._segment.file
        return b"".join(
            [os.pread(fd, min(MESSAGE_BYTES, size - at), offset) for at, offset in self._overflow(slot, size)]
        )

    def _overflow(self, slot: int, size: int) -> Iterator[tuple[int, int]]:
        """Yield where each piece of a long message starts, in it and in the file. The slots' pieces alternate."""
        for piece, at in enumerate(range(0, size, MESSAGE_BYTES)):
            yield at, self._segment.size + (piece * self.n_slots + slot) * MESSAGE_BYTES


class AnsweringEnd(abc.ABC):
    """The end of a mailbox that all workers talk to."""

    def __init__(self, address: MailboxAddress, pool: Pool | None) -> None:
        """Open the mailbox at `address`. `pool` is that of the workers, if it is in this process."""
        self._pool, self._memory = pool, _Memory(address)
        self.arrays: Columns = self._memory.arrays
        count = self._memory.n_slots - 1
        self._words, self._shared_slot = self._memory.words, count
        self._spinner = Spinner() if address.spins else None
        self._supervised_at = 0.0
        self._current_core = system.core_getter()
        self._beside = -1  # the worker that was last seen on this process's core
        self._bell = self._memory.semaphore(0)
        self._go = [self._memory.semaphore(2 * worker + 1) for worker in range(count)]
        self._done = [self._memory.semaphore(2 * worker + 2) for worker in range(count)]

    def broadcast(self, workers: list[int], message: bytes | int) -> None:
        """Give all of `workers` the same message, or a positive number.

        The workers must be in ascending order, and none may still have to read the last broadcast.
        """
        words, go = self._words, self._go
        if isinstance(message, int):
            request = -message
        else:
            self._memory.write(self._shared_slot, message)
            request = self._shared_slot + 1
        if len(workers) == len(go) > 2 * _NEIGHBOURS:
            self._broadcast_by_relay(request)
            return
        beside = self._beside
        for worker in workers:
            words[worker * _WORDS + _REQUEST] = request
            if worker != beside:
                go[worker].post()
        if beside in workers:
            go[beside].post()  # last, because on waking it may take this process's core at once

    def _broadcast_by_relay(self, request: int) -> None:
        for worker in range(len(self._go)):
            self._words[worker * _WORDS + _REQUEST] = request
            self._words[worker * _WORDS + _RELAY] = worker % _NEIGHBOURS == 0
        for go in self._go[::_NEIGHBOURS]:
            go.post()

    def send(self, messages: Mapping[int, bytes]) -> None:
        """Give each worker a message of its own."""
        for worker, message in messages.items():
            self._memory.write(worker, message)
            self._words[worker * _WORDS + _REQUEST] = worker + 1
            self._go[worker].post()

    def receive(self, awaited: list[int], messages: dict[int, bytes | None], deadline: float | None = None) -> None:
        """Move workers from `awaited` into `messages` as they answer, until all have or `deadline` has passed.

        A worker that has left its call gives None. If that call failed, its error is raised.
        """
        if self._pool is not None and self._pool.closing:
            raise ClosedError("stopped while this call was waiting")
        spinner, words = self._spinner, self._words
        while awaited:
            # The last to be woken is likely the last to finish, so the parent sleeps about once.
            worker = awaited[-1]
            done = self._done[worker]
            if done.poll() or (spinner is not None and spinner.spin(done.poll)) or self._sleep(done, deadline):
                if words[worker * _WORDS + _REPLY] == 1:  # the usual case, which is worth a short cut
                    words[worker * _WORDS + _REPLY], messages[worker] = 0, b""
                else:
                    messages[worker] = self._take(worker)
                del awaited[-1]
                continue
            for worker, message in self._supervise(awaited).items():
                messages[worker] = message
                awaited.remove(worker)
            if deadline is not None and time.monotonic() >= deadline:
                return

    def _sleep(self, done: system.Semaphore, deadline: float | None) -> bool:
        answered = done.wait(TICK if deadline is None else max(0.0, min(TICK, deadline - time.monotonic())))
        if self._spinner is not None:
            core = self._current_core()
            self._beside = int(self.arrays["worker on core",][core]) - 1 if 0 <= core < MAX_CORES else -1
        return answered

    def receive_any(self, awaited: list[int]) -> dict[int, bytes | None]:
        """Wait until any of `awaited` has answered, and return the messages of all that have. It needs `rings`."""
        while True:
            if time.monotonic() - self._supervised_at >= TICK and (messages := self._supervise(awaited)):
                return messages
            while self._bell.poll():
                pass
            if messages := {worker: self._take(worker) for worker in awaited if self._done[worker].poll()}:
                return messages
            if self._spinner is None or not self._spinner.spin(self._bell.poll):
                self._bell.wait(TICK)

    def _take(self, worker: int) -> bytes | None:
        """Return the message of a worker that has posted `done`, or None if the worker leaves its call."""
        word = worker * _WORDS + _REPLY
        if answered := self._words[word]:
            self._words[word] = 0
            return self._memory.read(worker) if answered > 1 else b""
        self._on_leaving(worker)
        return None

    def _supervise(self, awaited: list[int]) -> dict[int, bytes | None]:
        """Return the last message of each awaited worker whose call has ended, or None for one that left none."""
        self._supervised_at = time.monotonic()
        ended = self._ended(awaited)
        for worker in ended:
            self._memory.relay(worker, self._go[worker + 1 : worker + _NEIGHBOURS])  # in case it died before that
        return {worker: self._take(worker) if self._done[worker].poll() else None for worker in ended}

    @abc.abstractmethod
    def _ended(self, awaited: list[int]) -> list[int]:
        """Return the awaited workers whose calls have ended. A wait calls this now and then, and ends if it raises."""

    @abc.abstractmethod
    def _on_leaving(self, worker: int) -> None:
        """React to a worker's post that says that it leaves its call."""


class Mailbox(AnsweringEnd):
    """The parent's end of a mailbox. `arrays` are zeroed memory that both sides see, laid out as `specs` says."""

    _pool: Pool

    def __init__(self, pool: Pool, catalog: Catalog, specs: Specs, rings: bool = False) -> None:
        count = len(pool)
        own: Specs = {
            ("semaphores",): ((2 * count + 1, system.SEMAPHORE_BYTES), np.uint8),
            ("words",): ((count + 1, _WORDS), np.int64),
            ("core of worker",): ((count,), np.int32),
            ("worker on core",): ((MAX_CORES,), np.int32),
            ("messages",): ((count + 1, MESSAGE_BYTES), np.uint8),
        }
        layout = Layout(own | specs)
        self.segment = Segment.create(layout.nbytes)  # a call that uses the mailbox must keep this
        catalog.add(self.segment)
        spins = count <= pool.cores
        self.address = MailboxAddress((self.segment.id, 0, layout.wire), system.has_semaphores(), spins, rings)
        self.calls: dict[int, Call[Any]] = {}  # the call in which each worker uses its end
        super().__init__(self.address, pool)
        self.reopen()

    def reopen(self) -> None:
        """Make the mailbox as it was when new. No worker may be using its end."""
        self._bell.clear()
        self.arrays["words",].fill(0)
        for worker in range(len(self._go)):
            self.clear(worker)

    def clear(self, worker: int) -> None:
        """Forget what was said to and by `worker`, which must not be using its end."""
        self._go[worker].clear()
        self._done[worker].clear()
        self.arrays["words",][worker] = 0

    def report_gone(self, worker: int) -> None:
        """Tell a `BorrowedMailbox` that `worker` has died. `clear` takes that back."""
        self._words[worker * _WORDS + _GONE] = 1

    def close(self) -> None:
        """Ask every worker to leave, after the message that it has been given. May be called twice."""
        self._words[self._shared_slot * _WORDS + _CLOSED] = 1
        for go in self._go:
            go.post()
            go.post()  # an interrupt may have come between a message and its post

    def _ended(self, awaited: list[int]) -> list[int]:
        self._pool.poll()
        calls = [self.calls[worker] for worker in awaited]
        raise_first(calls)
        return [call.worker for call in calls if call.done]

    def _on_leaving(self, worker: int) -> None:
        self._pool.results([self.calls[worker]])


class BorrowedMailbox(AnsweringEnd):
    """The parent's end, in a process that answers in its place. The parent must `report_gone` workers that die."""

    def __init__(self, address: MailboxAddress, heartbeat: Heartbeat) -> None:
        super().__init__(address, None)
        self._heartbeat = heartbeat

    def _ended(self, awaited: list[int]) -> list[int]:
        self._heartbeat.check()
        return [worker for worker in awaited if self._words[worker * _WORDS + _GONE]]

    def _on_leaving(self, worker: int) -> None:
        pass


class WorkerMailbox:
    """A worker's end of a mailbox. The worker must `close` it before it leaves the call."""

    def __init__(self, address: MailboxAddress, worker: int, heartbeat: Heartbeat) -> None:
        self._memory = _Memory(address)
        self.arrays = self._memory.arrays
        self._worker = worker
        self._heartbeat = heartbeat
        self._pid = os.getpid()
        self._go = self._memory.semaphore(2 * worker + 1)
        self._done = self._memory.semaphore(2 * worker + 2)
        self._bell = self._memory.semaphore(0) if address.rings else None
        self._spinner = Spinner() if address.spins else None
        n_workers = self._memory.n_slots - 1
        self._placement = None
        self._turns = itertools.cycle(range(_PLACEMENT_PERIOD))
        if address.spins and n_workers > 1:
            self._placement = Placement(worker, self.arrays["core of worker",], self.arrays["worker on core",])
        following = range(worker + 1, min(worker + _NEIGHBOURS, n_workers))
        self._neighbours = [self._memory.semaphore(2 * other + 1) for other in following]
        self._line, self._closed = worker * _WORDS, n_workers * _WORDS + _CLOSED

    def receive(self) -> bytes | int:
        """Wait for the parent's next message or number. Raise `Cancelled` if the parent wants this call to end."""
        go, words, line = self._go, self._memory.words, self._line
        while True:
            sleeps = self._spinner is None or not self._spinner.spin(go.poll)
            if sleeps:
                self._sleep()
            if request := words[line + _REQUEST]:
                words[line + _REQUEST] = 0
                if words[line + _RELAY]:
                    self._memory.relay(self._worker, self._neighbours)
                if self._placement is not None and (sleeps or next(self._turns) == 0):
                    self._placement.check()
                return -request if request < 0 else self._memory.read(request - 1)
            if words[self._closed]:
                raise Cancelled

    def _sleep(self) -> None:
        began, heartbeat = time.perf_counter(), self._heartbeat
        while not self._go.wait(TICK if heartbeat.timed else _IDLE_TICK):
            heartbeat.beat()  # waiting for the parent does not count as being stuck
            heartbeat.check()
        if self._spinner is not None:
            self._spinner.slept(time.perf_counter() - began)

    def send(self, message: bytes) -> None:
        """Answer the parent. An empty message is the quickest."""
        self.write(message)
        self.post()

    def write(self, message: bytes) -> None:
        """Do the first half of `send`, which may fail for lack of memory."""
        if os.getpid() != self._pid:
            raise Cancelled  # user code forked, and its child came back here
        if message:
            self._memory.write(self._worker, message)
        self._memory.words[self._line + _REPLY] = len(message) + 1
        self._heartbeat.words[BEATS] += 1

    def post(self) -> None:
        """Wake the parent for what has been written. It may go on before this returns."""
        self._done.post()
        if self._bell is not None:
            self._bell.post()

    def close(self) -> None:
        """Tell the parent that this worker leaves its call."""
        if os.getpid() == self._pid:
            self._done.post()
            if self._bell is not None:
                self._bell.post()
