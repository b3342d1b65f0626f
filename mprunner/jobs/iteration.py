"""What `stream` and `episodes` have in common: workers run ahead of a caller who may do anything meanwhile."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from mprunner.core.collector import Collector
from mprunner.tracebacks import shortened

T = TypeVar("T")


class Iteration(abc.ABC, Generic[T]):
    """The work behind an iterator. It is the collector's `OpenIteration` until a call that moves the envs ends it."""

    def __init__(self, collector: Collector) -> None:
        self.collector = collector
        self.abandoned = False
        self.failure: Exception | None = None  # what `catch_up` met. The caller gets it from the iterator
        self.remaining: Iterator[T] | None = self.results()

    @abc.abstractmethod
    def results(self) -> Iterator[T]: ...

    @abc.abstractmethod
    def finish_work_ahead(self) -> None:
        """Wait for all that workers may do before the caller asks for the next result."""

    def run_to_end(self, after_each: Sequence[Callable[[], None]]) -> list[T]:
        """Return all results at once, for a call that gives its caller no control in between."""
        assert self.remaining is not None
        try:
            self.collector.iteration = self
            results = []
            for result in self.remaining:
                results.append(result)
                for function in after_each:
                    function()
            return results
        finally:
            self.collector.drop_iteration()

    def catch_up(self) -> None:
        if self.failure is not None:
            return
        try:
            self.finish_work_ahead()
        except BaseException as error:
            is_interrupt = not isinstance(error, Exception)
            self.failure = error if isinstance(error, Exception) else RuntimeError("an interrupt ended this iteration")
            self.collector.abandon()
            if is_interrupt:
                raise

    def end(self) -> None:
        self.remaining = self.failure = None  # both refer back to this object


class ResultIterator(Iterator[T]):
    """What the user holds. It runs an iteration under the runner's lock.

    Closing or dropping it only says so. What is in flight is bounded, and the next call tidies up.
    """

    def __init__(self, name: str, owner: object, iteration: Iteration[T]) -> None:
        """`owner` is the runner, which must not stop while this is in use."""
        self._name = name
        self._owner = owner
        self._collector = iteration.collector
        self._iteration = weakref.ref(iteration)  # once it has been ended, its results must not hold the ring
        self._over = False
        self._collector.iteration = iteration

    @shortened
    def __next__(self) -> T:
        if self._over:
            raise StopIteration
        with self._collector.session.lock():
            iteration = self._iteration()
            if iteration is None or iteration.remaining is None:
                raise RuntimeError(
                    f"this {self._name}() was ended by another call that moved the runner's envs. "
                    "To collect or evaluate inside the loop, use a second runner."
                )
            try:
                if iteration.failure is not None:
                    raise iteration.failure
                return next(iteration.remaining)
            except BaseException:
                self._over = True
                self._collector.drop_iteration()
                raise

    def close(self) -> None:
        """End the iteration. May be called twice."""
        self._over = True
        if (iteration := self._iteration()) is not None:
            iteration.abandoned = True

    def __del__(self) -> None:
        iteration = self._iteration() if hasattr(self, "_iteration") else None  # a Ctrl-C may cut `__init__` short
        if iteration is not None:
            iteration.abandoned = True
