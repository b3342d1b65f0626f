"""The Linux-only calls behind a lane: semaphores that lie in shared memory, and so end with it."""

from __future__ import annotations

import ctypes
import functools
import time
from typing import Any

from mprunner.shm.system import is_linux

SEMAPHORE_BYTES = 128  # musl's sem_t; glibc's has 32


def has_semaphores() -> bool:
    return is_linux() and hasattr(_libc()[0], "sem_timedwait")


@functools.cache
def _libc() -> tuple[Any, Any]:
    """For calls that keep the GIL, and for calls that release it."""
    return ctypes.PyDLL(None), ctypes.CDLL(None)


class Semaphore:
    """What one process wrote before `post`, another sees after it has taken that post."""

    def __init__(self, address: int, create: bool) -> None:
        """The memory at `address` must outlive this object."""
        quick, blocking = _libc()
        pointer = ctypes.c_void_p(address)
        if create and quick.sem_init(pointer, 1, 0):
            raise OSError("this system cannot share a semaphore between processes")
        self.post = functools.partial(quick.sem_post, pointer)
        self._deadline = (ctypes.c_long * 2)()
        self._try = functools.partial(quick.sem_trywait, pointer)
        self._wait = functools.partial(blocking.sem_timedwait, pointer, self._deadline)

    def poll(self, _: float = 0) -> Any:
        """Take a post if there is one. Named so that a `Spinner` can spin on it."""
        return not self._try()

    def wait(self, seconds: float) -> bool:
        """Take a post. False after `seconds`, or after a signal."""
        self._deadline[0], self._deadline[1] = divmod(time.time_ns() + int(seconds * 1e9), 1_000_000_000)
        return not self._wait()
