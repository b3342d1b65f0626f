"""A fork copies locks and thread pools, but not their threads. This finds the workers that would wait for ever."""

from __future__ import annotations

import os
import platform
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from mprunner import handlers
from mprunner.shm.system import is_linux
from mprunner.workers import system

ADVICE = (
    "Every thread of it waits for another. A forked worker has its parent's locks and thread pools, but none of their "
    'threads: if the parent has used JAX or another library with threads, pass start_method="forkserver"'
)
_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())  # the system call
_PRIVATE_WAITS = (128, 128 | 9)  # FUTEX_WAIT and FUTEX_WAIT_BITSET, from which no other process can wake
_REALTIME = 256


JAX_WOULD_HANG = (
    "this worker was forked after JAX had run, and JAX would hang without its threads. "
    'Pass start_method="spawn" to the runner'
)


def has_jax_run() -> bool:
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def guard_jax() -> None:
    """Call this after a fork. JAX's compiler waits in short naps, so `standstill` would never find it."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(JAX_WOULD_HANG)

    if has_jax_run() and (compiler := sys.modules.get("jax._src.compiler")) is not None:
        vars(compiler)["compile_or_get_cached"] = refuse


def standstill(pid: int) -> list[str] | None:
    """None unless each thread waits, without a time limit, for one of the others.

    The threads are looked at in turn, so it takes two equal results to be sure.
    """
    if not is_linux() or _FUTEX is None:
        return None
    found = []
    with handlers.suppress(OSError):  # it has ended, or the system does not tell
        for thread in sorted(os.listdir(f"/proc/{pid}/task"), key=int):
            folder = Path(f"/proc/{pid}/task/{thread}")
            call = (folder / "syscall").read_text().split()
            if call[:1] != [_FUTEX] or int(call[2], 16) & ~_REALTIME not in _PRIVATE_WAITS or int(call[4], 16):
                return None
            found += [thread, *(line for line in (folder / "status").read_text().splitlines() if "switches" in line)]
        return None if system.catches(pid, signal.SIGALRM) else found  # an alarm is a time limit too
    return None
