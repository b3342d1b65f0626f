"""Makes a worker what `multiprocessing` takes for its own child, so that managers, queues and pools work there."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import logging
import multiprocessing.context
import multiprocessing.process
import multiprocessing.util
import os
import socket
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from mprunner.serialize import pickling
from mprunner.workers import process_adapter

_parents: list[object] = []  # inherited objects that must not be finalised here


class _Worker(multiprocessing.process.BaseProcess):
    _start_method = None
    _config: dict[str, Any]

    def __init__(self, index: int, parent: int, work: Callable[[], None]) -> None:
        super().__init__(target=work, name=f"mprunner-worker-{index}")
        self._parent_pid, self._identity = parent, (index + 1,)
        self._config.pop("daemon", None)  # or envs could start no process


def live_as_child(index: int, parent: int, lifeline: int, work: Callable[[], None]) -> None:
    """Run the hooks for after a fork, then `work`, then the finalizers and exit handlers. Threads are joined."""
    _forget_fork_server()
    _parents.append(sys.stdin)
    sys.stdin = open(os.devnull)  # noqa: SIM115  # closing the parent's would wait for a thread that was reading it
    process: Any = _Worker(index, parent, work)
    process._bootstrap(lifeline)
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]  # some Pythons leave this to `atexit`
    atexit._run_exitfuncs()


def flush_files() -> None:
    """Flush the files and log handlers that this process has opened. What it inherited is frozen, and not listed."""
    kinds = logging.Handler, io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom  # each may write to the next
    found = [one for one in gc.get_objects() if issubclass(type(one), kinds)]
    for kind in kinds:
        for one in found:
            with contextlib.suppress(Exception):
                if isinstance(one, kind):
                    one.flush()


def _forget_fork_server() -> None:
    """Forget the parent's `multiprocessing` fork server, which only the process that started it can use."""
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    if server is not None and server._forkserver_pid is not None:
        os.close(server._forkserver_alive_fd)
        preload = server._preload_modules
        server.__init__()
        server.set_forkserver_preload(preload)


_CTYPES = ctypes.Array.__mro__[1]


class _Spawning:
    """Stands in for a `multiprocessing` launcher, as far as its objects ask for one while they are pickled."""

    def duplicate_for_child(self, fd: int) -> int:
        return fd

    def DupFd(self, fd: int) -> Any:
        return importlib.import_module("multiprocessing.resource_sharer").DupFd(fd)


def _is_shared(obj: Any) -> bool:
    if any(adapter.is_shared(obj) for adapter in process_adapter.adapters()):
        return True
    if isinstance(obj, _CTYPES):
        return hasattr(obj, "_wrapper")
    return type(obj) is socket.socket or type(obj).__module__ in ("multiprocessing.connection", "multiprocessing.heap")


class SharingPickler(pickling.Pickler):
    """Pickles a recipe as `multiprocessing` would, so that pipes, queues and shared values stay shared.

    The worker fetches their descriptors from `multiprocessing`'s own thread in the parent, once for each pickle.
    """

    def dumps(self, obj: Any) -> bytes:
        before = multiprocessing.context.get_spawning_popen()
        multiprocessing.context.set_spawning_popen(_Spawning())  # type: ignore[arg-type]
        try:
            return super().dumps(obj)
        finally:
            multiprocessing.context.set_spawning_popen(before)

    def reducer_override(self, obj: Any) -> Any:
        reduce = ForkingPickler._extra_reducers.get(type(obj))  # type: ignore[attr-defined]
        return reduce(obj) if reduce is not None and _is_shared(obj) else super().reducer_override(obj)
