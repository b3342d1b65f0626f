"""Pickles a spawned worker's recipe as `multiprocessing` would, so that pipes, queues and shared values stay shared.

Their descriptors are fetched from `multiprocessing`'s own thread in the parent, once for each pickle.
"""

from __future__ import annotations

import ctypes
import importlib
import multiprocessing.context
import socket
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

from mprunner.serialize import pickling

_CTYPES = ctypes.Array.__mro__[1]


class _Spawning:
    """As much of a `multiprocessing` launcher as its objects ask for while they are pickled."""

    def duplicate_for_child(self, fd: int) -> int:
        return fd

    def DupFd(self, fd: int) -> Any:
        return importlib.import_module("multiprocessing.resource_sharer").DupFd(fd)


def _is_shared(obj: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(obj, torch.Tensor | torch.UntypedStorage):  # torch would share any other too
        is_plain = obj.device.type == "cpu" and getattr(obj, "layout", torch.strided) == torch.strided
        return bool(is_plain and obj.is_shared())
    if torch is not None and isinstance(obj, torch.TypedStorage):
        return _is_shared(obj._untyped_storage)
    if isinstance(obj, _CTYPES):
        return hasattr(obj, "_wrapper")
    return type(obj) is socket.socket or type(obj).__module__ in ("multiprocessing.connection", "multiprocessing.heap")


class SharingPickler(pickling.Pickler):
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
