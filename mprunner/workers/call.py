"""`Call`: a job that the pool has sent, and what has become of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from mprunner.errors import WorkerError
from mprunner.workers.service import Lost

R = TypeVar("R")


class Call(Generic[R]):
    """A job on its way. Once it is `done`, it has an `error` or else a `value`."""

    __slots__ = ("done", "error", "id", "keep", "request", "value", "wanted", "worker")
    value: R | Lost

    def __init__(self, worker: int, call_id: int, request: bytes, keep: object) -> None:
        self.worker = worker
        self.id = call_id
        self.request = request
        self.keep = keep
        self.done = False
        self.wanted = True
        self.error: BaseException | None = None


def raise_first(calls: Sequence[Call[Any]]) -> None:
    """Raise the error of the first of `calls` that has failed."""
    for call in calls:
        if call.error is not None:
            # The call lets go of the error: a cycle through its traceback would hold leases.
            error, call.error = call.error, WorkerError("this call has already failed")
            try:
                raise error
            finally:
                del error
