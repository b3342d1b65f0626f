"""Hooks on imports, by which a worker sets up a library without importing it, and guards its random streams."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any, TypeAlias

Guard: TypeAlias = Callable[[], contextlib.AbstractContextManager[None] | None]
"""Gives what to hold while a module's code runs, or None for nothing."""


class _ThreadState(threading.local):
    is_searching = False
    is_importing = False


class _Watcher:
    """A finder that finds nothing of its own."""

    def __init__(self) -> None:
        self.on_any: Callable[[], None] | None = None
        self.after_any: Callable[[], None] | None = None
        self.callbacks: dict[str, list[Callable[[Any], None]]] = {}  # by the library that each awaits
        self.guard: Guard = lambda: None
        self._thread = _ThreadState()
        self._seen: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self.on_any is not None and name not in self._seen:  # retrying for ever is no progress
            self._seen.add(name)
            self.on_any()
        is_awaited = name in self.callbacks
        if self._thread.is_searching or not (is_awaited or self._guard_now() is not None):
            return None
        spec = self._ask_the_others(name, path, target)
        # Other kinds of loader may serve many modules.
        if spec is not None and spec.loader is not None and (is_awaited or type(spec.loader) is SourceFileLoader):
            self._follow(spec.loader, name)
        return spec

    def _guard_now(self) -> contextlib.AbstractContextManager[None] | None:
        return None if self._thread.is_importing else self.guard()

    def _ask_the_others(self, name: str, path: Any, target: Any) -> ModuleSpec | None:
        self._thread.is_searching = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            return next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._thread.is_searching = False

    def _follow(self, loader: Any, name: str) -> None:
        def exec_module(module: Any) -> None:
            del loader.exec_module
            with self._guard_now() or contextlib.nullcontext():
                was_importing = self._thread.is_importing
                try:
                    self._thread.is_importing = True
                    loader.exec_module(module)
                finally:
                    self._thread.is_importing = was_importing
            if self.after_any is not None and not was_importing:
                self.after_any()
            for callback in self.callbacks.get(name, ()):
                callback(module)

        loader.exec_module = exec_module


_watcher = _Watcher()


def _install() -> None:
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def on_every_import(callback: Callable[[], None]) -> None:
    """Call `callback` whenever the import of a new module begins."""
    _watcher.on_any = callback
    _install()


@contextlib.contextmanager
def after_guarded_imports(callback: Callable[[], None]) -> Iterator[None]:
    """Within the block, call `callback` after each import that is guarded."""
    before, _watcher.after_any = _watcher.after_any, callback
    try:
        yield
    finally:
        _watcher.after_any = before


def when_imported(library: str, callback: Callable[[Any], None]) -> None:
    """Call `callback(module)` right after `library` is imported, if it has not been yet."""
    if library not in sys.modules and callback not in _watcher.callbacks.get(library, ()):
        _watcher.callbacks.setdefault(library, []).append(callback)
        _install()


def guard_with(guard: Guard) -> None:
    """Hold what `guard` gives during each import of Python source that does not lie inside another."""
    _watcher.guard = guard
    _install()
