"""What a worker does with a request, wherever it runs.

Each message starts with a call id in eight bytes. A request goes on with a pickle of
`(method, args)`, and calls that method of the worker's one *service* object. A reply goes on with
a pickle of `(succeeded, value or Failure)`.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from mprunner import pickling
from mprunner.errors import WorkerError
from mprunner.workers.failure import Failure
from mprunner.workers.pulse import Cancelled, Pulse

STOP = "stop"
_BUILD = ord("!")  # no pickle starts with it
Recipe = Callable[[Pulse], Any]
"""Builds a service in the worker. A service has `stop()`, which is called once."""


def encode_request(call_id: int, method: str, args: tuple[Any, ...]) -> bytes:
    return call_id.to_bytes(8) + pickle.dumps((method, args), pickle.HIGHEST_PROTOCOL)


def encode_build(call_id: int, recipe: pickling.ByValue | None) -> bytes:
    """A worker's first request. It brings the recipe, unless the worker inherited it."""
    return call_id.to_bytes(8) + bytes([_BUILD]) + pickle.dumps(recipe, pickle.HIGHEST_PROTOCOL)


def call_id_of(message: bytes) -> int:
    return int.from_bytes(message[:8])


def is_build(request: bytes) -> bool:
    return request[8] == _BUILD


def decode_reply(message: bytes, worker: str) -> tuple[Any, BaseException | None]:
    """The value, or the exception to raise."""
    try:
        succeeded, value = pickling.loads(message[8:])
    except Exception as error:
        failure = WorkerError(f"the reply of {worker} cannot be unpickled here: {error!r}")
        failure.__cause__ = error
        return None, failure
    return (value, None) if succeeded else (None, value.rebuild(worker))


class Dispatcher:
    """Holds a worker's service and runs requests on it."""

    def __init__(self, pulse: Pulse, recipe: Recipe | None) -> None:
        """Without `recipe`, the build request brings one."""
        self.stopped = False
        self._pulse, self._recipe = pulse, recipe
        self._service: Any = None
        self._broken: BaseException | None = WorkerError("this worker was never told what to build")

    def run(self, request: bytes) -> Any:
        """The request's result. Exceptions propagate."""
        self._pulse.call_id = int.from_bytes(request[:8])
        if request[8] == _BUILD:
            return self._build(request)
        method, args = pickle.loads(request[8:])
        if method == STOP:
            self.stopped = True
            return None if self._service is None else self._service.stop()
        if self._broken is not None:
            raise self._broken
        return getattr(self._service, method)(*args)

    def _build(self, request: bytes) -> None:
        try:
            recipe, self._recipe = self._recipe or pickle.loads(request[9:]), None
            self._service, self._broken = recipe(self._pulse), None
        except BaseException as error:
            self._broken = error
            raise

    def answer(self, request: bytes) -> bytes:
        """The reply to a request. Only `SystemExit` propagates: it ends the worker."""
        try:
            value = self.run(request)
            try:
                return request[:8] + pickling.dumps_reply((True, value))
            except Exception as error:
                problem = f"the result, a {type(value).__name__}, cannot be pickled for the parent: {error}"
                raise TypeError(problem) from error
        except SystemExit:
            raise
        except Cancelled:
            return request[:8] + pickling.dumps_reply((True, None))
        except BaseException as error:
            return failure_reply(request, error)
        finally:
            self._pulse.beat()


def failure_reply(request: bytes, error: BaseException) -> bytes:
    return request[:8] + pickling.dumps_reply((False, Failure.of(error)))
