"""The service that holds a worker's objects, and the job that calls their methods."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from mprunner import arguments
from mprunner.serialize import pickling
from mprunner.workers import log_sender
from mprunner.workers.heartbeat import Heartbeat
from mprunner.workers.service import Job

R = TypeVar("R")


class Objects:
    """Holds objects by their index among those of all workers. If one cannot be built, the others are stopped."""

    def __init__(self, functions: Mapping[int, Callable[[], Any]], heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat
        self.objects: dict[int, Any] = {}
        try:
            for index, function in functions.items():
                self.objects[index] = self.call_for(index, function)
        except BaseException:
            with contextlib.suppress(Exception):
                self.stop()
            raise

    def run(self, job: Job[Objects, R]) -> R:
        return job.run(self)

    def stop(self) -> None:
        """Stop every object that has a `stop`, also when some of them raise."""
        with contextlib.ExitStack() as stack:
            for index in reversed(self.objects):
                stack.callback(self._stop, index)

    def _stop(self, index: int) -> None:
        stop = getattr(self.objects[index], "stop", None)
        if callable(stop):
            try:
                self.call_for(index, stop)
            finally:
                self.heartbeat.closed_one()

    def call_for(self, index: int, function: Callable[[], R]) -> R:
        """Call `function`. If it raises, the exception gets a note that names object `index`."""
        try:
            result = log_sender.call_as(f"object {index}", function)
        except Exception as error:
            with contextlib.suppress(AttributeError):  # a frozen dataclass takes no notes
                error.add_note(f"in object {index}")
            raise
        self.heartbeat.beat()
        return result


class MethodCall(NamedTuple):
    """Calls the method `name` of object number `target`."""

    target: int
    name: str
    arguments: bytes | None  # the pickle of `(args, kwargs)`

    def run(self, service: Objects) -> Any:
        return service.call_for(self.target, lambda: self.call_on(service.objects[self.target]))

    def call_on(self, obj: object) -> Any:
        args, kwargs = ((), {}) if self.arguments is None else pickling.loads(self.arguments)
        return getattr(obj, self.name)(*args, **kwargs)


def method_calls(fn_string: object, args: object, kwargs: object, proc: object, n_procs: int) -> list[MethodCall]:
    """Check the arguments of `exec_remote`, and return a call for each object that they choose."""
    if not isinstance(fn_string, str):
        raise TypeError(f"fn_string: expected a method's name, found {fn_string!r}")
    if not (args is None or isinstance(args, tuple | list)):
        raise TypeError(f"args: expected a tuple such as (value,), found a {type(args).__name__}")
    targets = range(n_procs) if proc is None else [arguments.index("proc", proc, n_procs)]
    if not (kwargs is None or isinstance(kwargs, Mapping)):
        raise TypeError(f"kwargs: expected a dict, found a {type(kwargs).__name__}")
    given = (tuple(args or ()), dict(kwargs or {}))
    data = pickling.ByValue(given, "args and kwargs").data if args or kwargs else None
    return [MethodCall(target, fn_string, data) for target in targets]
