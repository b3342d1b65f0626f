"""`ThreadedGroup`: ordinary envs that each live on a thread of their own, so that they wait side by side."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from time import perf_counter
from types import SimpleNamespace
from typing import Any, TypeVar

from gymnasium.vector import AutoresetMode

from mprunner.envs.group import EpisodeConfig, Recorder, Step
from mprunner.envs.losses import LOST
from mprunner.envs.serial import SerialGroup

T = TypeVar("T")


class EnvThread:
    """Runs functions in turn on one thread. Unlike an executor, it still works while the interpreter exits."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self._calls,), name=name, daemon=True)
        self._thread.start()

    def start(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, functools.partial(function, *args, **kwargs)))
        return future

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        if threading.current_thread() is self._thread:
            return function(*args, **kwargs)
        return self.start(function, *args, **kwargs).result()

    def stop(self) -> None:
        """End the thread once it has run all that it has been given."""
        self._calls.put(None)


def _serve(calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]) -> None:
    for future, function in iter(calls.get, None):
        fulfil(future, function)
        del future, function


def fulfil(future: Future[Any], function: Callable[[], Any]) -> None:
    """Give `future` the result of `function`, or its exception."""
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


class ThreadedGroup(SerialGroup):
    """Starts the steps or resets of all envs at once. `SerialGroup` then takes their results in the order of the envs.

    So what is stored does not depend on which env finishes first.
    """

    def __init__(
        self,
        envs: list[Any],
        offset: int,
        rules: EpisodeConfig,
        beating: Callable[[Any], Any],
        threads: list[EnvThread],
    ) -> None:
        """Each env has been made on its one of `threads`."""
        super().__init__(envs, offset, rules, beating)
        self._threads = threads
        self._resetting: dict[int, Future[Any]] = {}

    def caller_for(self, at: int) -> Callable[..., Any]:
        return self._threads[at].call

    def close(self, after_each: Callable[[], None] = lambda: None) -> None:
        try:
            super().close(after_each)
        finally:
            for thread in self._threads:
                thread.stop()

    def _find_mask_methods(self) -> list[Callable[[], Any]]:
        methods = zip(self._threads, super()._find_mask_methods(), strict=True)
        return [functools.partial(thread.call, method) for thread, method in methods]

    def _start_reset(self, at: int, keywords: Mapping[str, Any] | None) -> None:
        self._resetting[at] = self._threads[at].start(super().call_reset, at, keywords)

    def call_reset(self, at: int, keywords: Mapping[str, Any] | None) -> Any:
        if at in self._resetting:
            return self._resetting.pop(at).result()
        return self._threads[at].call(super().call_reset, at, keywords)

    def reset_envs(self, wanted: Iterable[tuple[int, Mapping[str, Any]]]) -> Iterator[tuple[int, Any]]:
        wanted = list(wanted)
        try:
            with self._timing_resets():
                for at, keywords in wanted:
                    self._start_reset(at, keywords)
                yield from super().reset_envs(wanted)
        finally:
            self._resetting.clear()

    @contextlib.contextmanager
    def _timing_resets(self) -> Iterator[None]:
        """Count the time of this block in the place of each reset's own, since those overlap."""
        before, began = self.reset_seconds, perf_counter()
        yield
        self.reset_seconds = before + perf_counter() - began

    def find_shortcuts(self) -> None:
        return None

    def bind_from(
        self,
        first: int,
        actions: Callable[[int], Iterable[Any]],
        recorder: Recorder,
        mode: AutoresetMode,
        steppers: list[Any] | None = None,
    ) -> Step:
        stepping: dict[int, Future[Any]] = {}

        def start_all(t: int) -> list[Any]:
            given = list(actions(t))
            for at, action in enumerate(given, first):
                if not self.done[at]:
                    stepping[at] = self._threads[at].start(self.step_of(at), action)
                elif mode is AutoresetMode.NEXT_STEP:
                    self._start_reset(at, None)
            return given

        waiting = [(SimpleNamespace(step=lambda _, at=at: stepping[at].result()), None) for at in range(self.width)]
        # Envs whose episodes end are reset only once all have stepped, so that their resets overlap too.
        resets_later = mode is AutoresetMode.SAME_STEP
        take_all = super().bind_from(
            first, start_all, recorder, AutoresetMode.DISABLED if resets_later else mode, waiting
        )

        def step(t: int) -> None:
            try:
                take_all(t)
                if resets_later and (ended := {at: one for at, one in stepping.items() if self.done[at]}):
                    with self._timing_resets():
                        self._begin_next_episodes(t, ended, recorder)
            finally:
                stepping.clear()
                self._resetting.clear()

        return step

    def _begin_next_episodes(self, t: int, ended: dict[int, Future[Any]], recorder: Any) -> None:
        out, trackers = recorder.latest, self.trackers.copy()  # a reset that fails replaces its env's
        for at, stepped in ended.items():
            if stepped.result()[2] is LOST:
                self.lost.discard(at)
                recorder.add_gap(t, at)
            else:
                recorder.add_final(t, at, stepped.result()[0], out)
            self._start_reset(at, None)
        for at in ended:
            recorder.add_reset(t, at, self.on_env(at, self.restart, at, out), trackers[at].score)
            self.starting.append(at)
