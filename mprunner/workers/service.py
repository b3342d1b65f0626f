"""The messages between the pool and a worker, and what a worker does with each, wherever it runs.

Each message starts with a call id in eight bytes. A request goes on with the pickle of a `Job`, which runs on the
worker's one `Service`, or of a `Build`, `LogSettings` or `Stop`, which are for the worker itself.

A reply goes on with the pickle of what the job returned, or with a mark and the pickle of a `Failure`. Bytes that a job
wraps in a `PickleBuffer` follow the pickle as they are, so that the parent reads them where they arrive.
"""

from __future__ import annotations

import enum
import itertools
import multiprocessing
import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any, Final, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from mprunner import interrupts
from mprunner.errors import WorkerError
from mprunner.serialize import pickling
from mprunner.workers import log_sender, process_adapter, warning_filters
from mprunner.workers.failure import Failure
from mprunner.workers.heartbeat import Cancelled, Heartbeat
from mprunner.workers.log_channel import LogSettings

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
S_contra = TypeVar("S_contra", contravariant=True)

_FAILED, _IN_PARTS = b"?", b"+"  # no pickle starts with either


class Job(Protocol[S_contra, R_co]):
    """A record that the parent sends to a worker, and the code that the worker runs for it."""

    def run(self, service: S_contra, /) -> R_co: ...


class Service(Protocol):
    """The object that a worker holds for all its life."""

    heartbeat: Heartbeat

    def run(self, job: Job[Any, R]) -> R: ...

    def stop(self) -> None:
        """Release what the service holds. The worker calls this once, before it ends."""


Recipe = Callable[[Heartbeat], Service]
"""Builds a service in the worker."""


class Lost(enum.Enum):
    """The reply to a job whose worker was replaced. The replacement knows nothing of that job."""

    LOST = enum.auto()


LOST: Final = Lost.LOST


class Build(NamedTuple):
    """A worker's first request, which has it build its service."""

    parent_state: ParentState | None  # None in the parent's own process
    recipe: bytes | None  # pickled, unless the worker has inherited it


class Stop:
    """A worker's last request, which has it stop its service."""


Message: TypeAlias = Job[Any, Any] | Build | LogSettings | Stop


def encode_result(value: object, buffer_callback: Any = None) -> bytes:
    """Pickle what a job has returned. Raise `TypeError` if that cannot be done."""
    try:
        return pickling.dumps_reply(value, buffer_callback)
    except Exception as error:
        if interrupts.came_from_handler(error):
            raise
        raise TypeError(f"the result, a {type(value).__name__}, cannot be pickled for the parent: {error}") from error


def decode_result(data: bytes, worker: str, buffers: Any = None) -> Any:
    """Unpickle what a job of `worker` has returned. Raise `WorkerError` if that cannot be done."""
    try:
        return pickling.loads(data, buffers)
    except Exception as error:
        if interrupts.came_from_handler(error):
            raise
        raise WorkerError(f"the reply of {worker} cannot be unpickled here: {error!r}") from error


def encode_reply(request: bytes, value: object) -> bytes:
    """Return the reply that answers `request` with `value`."""
    apart: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        """Tell whether a buffer goes into the pickle. An array's does, for the parent must own its memory."""
        if type((view := buffer.raw()).obj) is bytes:
            apart.append(view)
        return type(view.obj) is not bytes

    pickled = encode_result(value, stays_inside)
    if not apart:
        return request[:8] + pickled
    sizes = struct.pack(f"<{len(apart) + 2}q", len(apart) + 1, len(pickled), *map(len, apart))
    return b"".join([request[:8], _IN_PARTS, sizes, pickled, *apart])


def _parts_of(data: memoryview) -> list[memoryview]:
    (count,) = struct.unpack_from("<q", data)
    ends = itertools.accumulate(struct.unpack_from(f"<{count}q", data, 8), initial=8 * (count + 1))
    return [data[start:stop] for start, stop in itertools.pairwise(ends)]


def decode_reply(message: bytes | memoryview, worker: str) -> tuple[Any, BaseException | None]:
    """Return a reply's value and None, or None and the exception to raise."""
    try:
        if message[8:9] == _FAILED:
            return None, decode_result(bytes(message[9:]), worker).rebuild(worker)
        if message[8:9] == _IN_PARTS:
            pickled, *buffers = _parts_of(memoryview(message)[9:])
            return decode_result(bytes(pickled), worker, buffers), None
        return decode_result(bytes(message[8:]), worker), None
    except WorkerError as error:
        return None, error.with_traceback(None)


def failure_reply(request: bytes, error: BaseException) -> bytes:
    """Return the reply that answers `request` with an exception."""
    return request[:8] + _FAILED + pickling.dumps_reply(Failure.of(error))


class Dispatcher:
    """Holds a worker's service and runs requests on it."""

    def __init__(
        self, heartbeat: Heartbeat, recipe: Recipe | None, before_stop: Callable[[], None] | None = None
    ) -> None:
        """Make a dispatcher without a service. If `recipe` is None, the build request brings one."""
        self.stopped = False
        self._heartbeat, self._recipe = heartbeat, recipe
        self._before_stop = before_stop
        self._service: Service | None = None
        self._why_unbuilt: BaseException = WorkerError("this worker was never told what to build")

    def run(self, request: bytes) -> Any:
        """Run a request and return its result. Exceptions propagate."""
        self._heartbeat.call_id = int.from_bytes(request[:8])
        message = pickle.loads(request[8:])
        if type(message) is Build:
            return self._build(*message)
        if type(message) is LogSettings:
            return log_sender.follow(message)
        if type(message) is Stop:
            return self._stop()
        if self._service is None:
            raise self._why_unbuilt
        return self._service.run(message)

    def _stop(self) -> None:
        self.stopped = True
        self._heartbeat.closed_one()
        if self._before_stop is not None:
            self._before_stop()
        if self._service is not None:
            self._service.stop()

    def _build(self, parent_state: ParentState | None, pickled: Any) -> None:
        try:
            if parent_state is not None:
                parent_state.apply()
            recipe, self._recipe = self._recipe, None
            if recipe is None:
                with warning_filters.ignoring():  # the parent has made these imports, and has had their warnings
                    recipe = pickling.loads(pickled)
            self._service = recipe(self._heartbeat)
            if parent_state is not None:
                log_sender.follow(parent_state.logs)  # again, for the loggers that libraries have made meanwhile
        except BaseException as error:
            self._why_unbuilt = error
            raise

    def answer(self, request: bytes) -> bytes:
        """Run a request and return the reply. Only `SystemExit` propagates, which ends the worker."""
        try:
            return encode_reply(request, self.run(request))
        except SystemExit:
            raise
        except Cancelled:
            return request[:8] + encode_result(None)
        except BaseException as error:
            return failure_reply(request, error)
        finally:
            self._heartbeat.beat()


class Call(Generic[R]):
    """A job that the pool has sent. Once it is `done`, it has an `error` or else a `value`."""

    __slots__ = ("done", "error", "id", "keep", "request", "value", "wanted", "worker")
    value: R | Lost

    def __init__(self, worker: int, call_id: int, message: Message, keep: object) -> None:
        self.worker = worker
        self.id = call_id
        self.request = call_id.to_bytes(8) + pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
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


class ParentState(NamedTuple):
    """What a worker needs of its parent's state before any of the user's code runs."""

    name: str  # the worker's
    logs: LogSettings
    authkey: bytes  # by which a `multiprocessing.Manager` knows its own
    carried: list[Callable[[], None]]  # from the process adapters

    @classmethod
    def of_this_process(cls, name: str, is_forked: bool) -> ParentState:
        authkey = bytes(multiprocessing.current_process().authkey)
        states = [] if is_forked else [adapter.carried_state() for adapter in process_adapter.adapters()]
        return cls(name, LogSettings.of_this_process(), authkey, [state for state in states if state is not None])

    def apply(self) -> None:
        log_sender.follow(self.logs, self.name)
        multiprocessing.current_process().authkey = self.authkey
        for restore in self.carried:
            restore()
        if self.carried:  # loading those has imported their libraries
            process_adapter.use_one_thread()
