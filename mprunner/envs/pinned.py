"""A Gymnasium env that does everything on one thread of its own."""

from __future__ import annotations

import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import gymnasium

from mprunner.envs import compatibility, make, wrapper_attrs
from mprunner.errors import ClosedError

T = TypeVar("T")
_DROP_PATIENCE = 5.0


class _Home:
    """The thread, and the env that lives on it. A daemon thread, so that a stuck env cannot block exit."""

    def __init__(self) -> None:
        self.env: Any = None
        self.reset: Any = None
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._closed = False
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._last: Future[None] = Future()
        self._thread = threading.Thread(target=self._serve, name="ThreadEnvironment", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while not self._last.done():
            _fulfil(*self._tasks.get())

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        if os.getpid() != self._pid:
            raise ClosedError(f"this env's thread belongs to process {self._pid}; make a new env in this process")
        if threading.current_thread() is self._thread:
            return function(*args, **kwargs)
        future: Future[T] = Future()
        with self._lock:  # or a task could land behind the last one, and wait for ever
            if self._closed:
                raise ClosedError("this env has been closed")
            self._tasks.put((future, functools.partial(function, *args, **kwargs)))
        try:
            return future.result()
        finally:
            del future  # an exception's traceback would refer to it, and so to itself

    def close(self, patience: float | None = None) -> Future[None] | None:
        """Close the env and end the thread. Returns the outcome, the first time."""
        if os.getpid() != self._pid:
            return None
        with self._lock:
            if self._closed:
                return None
            self._closed = True
            self._tasks.put((self._last, self._close_env))
        if threading.current_thread() is self._thread:
            return None
        self._thread.join(patience)
        return self._last

    def _close_env(self) -> None:
        env, self.env, self.reset = self.env, None, None  # so that its destructor runs on this thread too
        getattr(env, "close", lambda: None)()


def _fulfil(future: Future[Any], task: Callable[[], Any]) -> None:
    try:
        future.set_result(task())
    except BaseException as error:
        future.set_exception(error)


class PinnedEnv(gymnasium.Env[Any, Any]):
    """Builds an env on a new thread, and passes every call and attribute on to it there."""

    def __init__(self, source: make.EnvSource) -> None:
        home = self._home = _Home()
        weakref.finalize(self, home.close, _DROP_PATIENCE)
        try:
            vars(self).update(home.run(_build, home, source))
        except BaseException:
            home.close(_DROP_PATIENCE)
            raise

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        given = {name: value for name, value in (("seed", seed), ("options", options)) if value is not None}
        home = self._home
        return home.run(lambda: home.reset(**given))

    def step(self, action: Any) -> Any:
        return self._call("step", action)

    def render(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("render", *args, **kwargs)

    def close(self) -> None:
        """Close the env, once, and end its thread."""
        if (outcome := self._home.close()) is not None:
            outcome.result()

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self._get("np_random")

    @property
    def np_random_seed(self) -> Any:
        return self._get("np_random_seed")

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        home = self._home
        return home.run(lambda: getattr(home.env, name)(*args, **kwargs))

    def _get(self, name: str) -> Any:
        home = self._home
        found = home.run(lambda: wrapper_attrs.get_attribute(home.env, name))
        if not callable(found) or isinstance(found, type):
            return found

        @functools.wraps(found, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            return self._home.run(found, *args, **kwargs)

        return call

    def __getattr__(self, name: str) -> Any:
        if name == "_home" or name.startswith("__"):
            raise AttributeError(name)
        return self._get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_home" or name in vars(self):
            super().__setattr__(name, value)
        else:
            home = self._home
            home.run(lambda: wrapper_attrs.set_attribute(home.env, name, value))

    def __reduce__(self) -> Any:
        raise TypeError("an env on a thread cannot be pickled; pass a function that makes it instead")


def _build(home: _Home, source: make.EnvSource) -> dict[str, Any]:
    """Make the env, and return the attributes that describe it."""
    env = home.env = make.make(source)
    home.reset = compatibility.reset_of(env)
    names = ("observation_space", "action_space", "metadata", "render_mode", "spec")
    return {name: getattr(env, name, getattr(gymnasium.Env, name, None)) for name in names}
