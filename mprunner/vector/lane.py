"""A short cut for one step after another, which spares each the socket and the pool's bookkeeping.

The parent submits one ordinary call, `linger`, and the worker stays in it and answers requests
through a mailbox in shared memory:

    parent: write request ─► post `go`     ···     take `done` ─► read reply
    worker:                  take `go` ─► step ─► write reply ─► post `done`

The pool supervises that call as it does any other, so errors, deaths and timeouts take the usual
way. A post of `go` without a request asks the worker to leave, and it leaves by itself when idle.
However it leaves, it posts `done` without a reply.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mprunner.shm import Block, Catalog, Columns, Layout, Ring, attach
from mprunner.vector.system import SEMAPHORE_BYTES, Semaphore
from mprunner.workers.channel import Spinner
from mprunner.workers.pool import Pool
from mprunner.workers.system import available_cores

CAPACITY = 1 << 16
_PATIENCE = 0.05  # of an idle worker, and of the parent between its looks at the pool
_REQUEST, _REPLY = 0, 1
_LAYOUT = Layout(
    {
        ("semaphores",): ((2, SEMAPHORE_BYTES), np.uint8),
        ("sizes",): ((2,), np.int64),
        ("message",): ((CAPACITY,), np.uint8),
    }
)


class _Mailbox:
    def __init__(self, columns: Columns, create: bool) -> None:
        self.go, self.done = (Semaphore(row.ctypes.data, create) for row in columns["semaphores",])
        self.sizes, self.message = columns["sizes",].data.cast("B").cast("q"), columns["message",].data
        if create:
            self.sizes[_REQUEST] = self.sizes[_REPLY] = 0


def linger(block: Block, answer: Callable[..., Any], spinner: Spinner | None) -> Any:
    """A worker's side. Returns None, or a reply that does not fit into the mailbox."""
    box = _Mailbox(attach(block), create=False)
    go, sizes, message = box.go, box.sizes, box.message
    try:
        while ((spinner and spinner.spin(go)) or go.wait(_PATIENCE)) and (size := sizes[_REQUEST]):  # type: ignore[arg-type]
            sizes[_REQUEST] = 0
            reply = answer(*pickle.loads(message[:size]))
            try:
                data = pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)
            except Exception:
                return reply  # the usual way can pickle more, and explains what it cannot
            if len(data) > CAPACITY:
                return reply
            message[: len(data)], sizes[_REPLY] = data, len(data)
            box.done.post()
        return None
    finally:
        box.done.post()


class Lane:
    """The parent's side, for one request at a time. After an exception, `close` it and make another."""

    def __init__(self, pool: Pool, worker: int, ring: Ring, spins: tuple[bool, bool]) -> None:
        """`spins`: whether the parent, and the worker, have a core to spin on."""
        self._pool, self._worker, self._spins = pool, worker, spins[1]
        self._spinner = Spinner() if spins[0] else None
        self._lease = ring.lease(_LAYOUT)
        self._box = _Mailbox(self._lease.columns, create=True)
        self._lent: list[Any] = [self._lease, None]  # the pool holds this for as long as the worker may write
        self._enter()

    def _enter(self) -> None:
        self.call = self._pool.submit(self._worker, "linger", self._lease.block, self._spins, keep=self._lent)

    def ask(self, request: bytes, keep: Any) -> None:
        """`request` is a pickle of at most `CAPACITY` bytes. `keep` stays alive until it is answered."""
        box = self._box
        if box.done.poll():
            self._pool.results([self.call])
            self._enter()
        self._lent[1] = keep
        box.message[: len(request)], box.sizes[_REQUEST] = request, len(request)
        box.go.post()

    def reply(self, all_lanes: Sequence[Lane]) -> Any:
        """Wait for the reply. Raises what went wrong in any of `all_lanes`."""
        box, spinner = self._box, self._spinner
        while True:
            if not ((spinner and spinner.spin(box.done)) or box.done.wait(_PATIENCE)):  # type: ignore[arg-type]
                self._pool.ready([lane.call for lane in all_lanes], len(all_lanes) + 1, 0)
            elif size := box.sizes[_REPLY]:
                box.sizes[_REPLY], self._lent[1] = 0, None
                return pickle.loads(box.message[:size])
            else:
                (large,) = self._pool.results([self.call])
                if large is not None:
                    self._lent[1] = None
                    box.done.post()  # for `ask`, which then enters again
                    return large
                self._enter()  # it left just before the request came

    def close(self) -> None:
        """Have the worker leave, after the request that it has been given."""
        self._box.go.post()


class Lanes:
    """A lane to each worker, opened once steps follow one another. Any other call must `close` them first."""

    def __init__(self, catalog: Catalog, n_workers: int) -> None:
        cores = available_cores()
        self._catalog, self._ring, self._version = catalog, Ring(catalog), -1
        self._spins = n_workers < cores, n_workers <= cores
        self._open: list[Lane] = []
        self._in_a_row = False

    def ask(self, pool: Pool, requests: list[tuple[Any, ...]], keep: Any) -> list[Lane] | None:
        """Give each worker its arguments for `step`. None if they should take the usual way."""
        pickles = [pickle.dumps(request, pickle.HIGHEST_PROTOCOL) for request in requests]
        if not self._in_a_row or max(map(len, pickles)) > CAPACITY:
            self.close()
            self._in_a_row = True
            return None
        if self._version != self._catalog.version or not self._open:  # new memory reaches a worker only between calls
            self.close()
            for worker in range(len(pool)):
                self._open.append(Lane(pool, worker, self._ring, self._spins))
            self._version, self._in_a_row = self._catalog.version, True
        for lane, request in zip(self._open, pickles, strict=True):
            lane.ask(request, keep)
        return self._open

    def close(self) -> None:
        lanes, self._open, self._in_a_row = self._open, [], False
        for lane in lanes:
            lane.close()

    def release(self) -> None:
        self.close()
        self._ring.close()
