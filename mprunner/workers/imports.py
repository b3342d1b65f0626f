"""Hooks on imports, by which a worker sets up torch without being the one to import it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class _Watcher:
    """A finder that finds nothing of its own."""

    def __init__(self) -> None:
        self.on_any: Callable[[], None] | None = None
        self.on_torch: list[Callable[[Any], None]] = []
        self._searching = False
        self._seen: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self.on_any is not None and name not in self._seen:  # retrying for ever is no progress
            self._seen.add(name)
            self.on_any()
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        def exec_module(module: Any) -> None:
            del loader.exec_module
            loader.exec_module(module)
            for callback in self.on_torch:
                callback(module)

        loader.exec_module = exec_module


_watcher = _Watcher()


def _install() -> None:
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def on_every_import(callback: Callable[[], None]) -> None:
    _watcher.on_any = callback
    _install()


def when_torch_loads(callback: Callable[[Any], None]) -> None:
    """Call `callback(torch)` right after torch is imported, if it has not been yet."""
    if "torch" not in sys.modules and callback not in _watcher.on_torch:
        _watcher.on_torch.append(callback)
        _install()
