"""The Linux-only calls behind workers, each with a portable fallback."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import math
import os
import signal
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mprunner.shm.system import cgroup_folders, is_linux

_SOCKET_BUFFER = 1 << 18
_THREAD_CALLS = {  # what a library's file name contains -> its (get, set) functions
    "openblas": [
        (f"{prefix}openblas_get_num_threads{suffix}", f"{prefix}openblas_set_num_threads{suffix}")
        for prefix in ("", "scipy_")
        for suffix in ("", "64_")
    ],
    "mkl_rt": [("MKL_Get_Max_Threads", "MKL_Set_Num_Threads")],
    "omp": [("omp_get_max_threads", "omp_set_num_threads")],
}


def default_start_method() -> str:
    return "fork" if is_linux() else "spawn"


def message_pair() -> tuple[socket.socket, socket.socket]:
    """Two connected sockets that deliver whole messages or nothing."""
    pair = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET if is_linux() else socket.SOCK_DGRAM)
    for end in pair:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BUFFER)
    return pair


def die_with(lifeline: int) -> None:
    """Kill this process group once the other end of the pipe `lifeline` closes.

    On Linux the kernel sends the SIGKILL itself, so it works on a worker that is stopped or stuck
    in C with the GIL. Unlike `PR_SET_PDEATHSIG`, it does not fire when the starting thread ends.
    """
    if not is_linux():
        threading.Thread(target=_wait_and_die, args=(lifeline,), daemon=True).start()
        return
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        _wait_and_die(lifeline)  # the parent may have gone before the lines above


def _wait_and_die(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def is_running(pid: int) -> bool | None:
    """Whether a process that is not our child has yet to exit. None if that cannot be told."""
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    with contextlib.suppress(OSError):
        if is_linux():
            return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] not in b"ZX"
    return None


def available_cores() -> int:
    """The cores that this process may use, within its affinity and its cgroup's quota."""
    if not is_linux():
        return os.cpu_count() or 1
    limits = [len(os.sched_getaffinity(0))]
    for folder in cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # ValueError: the quota is "max"
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Hold the loaded BLAS and OpenMP libraries to one thread, which a forked child inherits.

    Setting this in the child instead would make OpenBLAS start a pool of threads in each worker.
    Without `/proc` it does nothing: `spawn`, the default there, uses environment variables.
    """
    lines = Path("/proc/self/maps").read_text().splitlines() if is_linux() else []
    paths = {line[line.index("/") :] for line in lines if ".so" in line and "/" in line}
    counts = [(put, get()) for path in paths for get, put in _thread_calls(path)]
    for put, _ in counts:
        put(1)
    pid = os.getpid()
    try:
        yield
    finally:
        for put, count in counts if os.getpid() == pid else ():
            put(count)


@functools.cache
def _thread_calls(path: str) -> list[tuple[Any, Any]]:
    file = os.path.basename(path)
    names = [pair for part, pairs in _THREAD_CALLS.items() if part in file for pair in pairs]
    if not names or not file.startswith("lib"):
        return []
    try:
        library = ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
    except OSError:
        return []
    return [(getattr(library, get), getattr(library, put)) for get, put in names if hasattr(library, get)]
